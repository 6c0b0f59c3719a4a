"""A mixture of experts: tokens are sorted by expert, so that each expert multiplies one run of rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.devices import row_axis
from specjax.kernels.operands import Experts
from specjax.kernels.xla.matrices import Weight, codes_of, specs_of, widened

_LARGEST_TILE = 256  # rows
_BY_ROW = jax.lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])


class Runs(NamedTuple):
    owners: Int[Array, " M"]  # each row's expert, in rising order; E for the rows at the end that have none
    sizes: Int[Array, " E"]


# Each row through its expert's matrix, in each of several stacks. A row that has none may give anything.
GroupedMatmul = Callable[[Float[Array, "M K"], list[Weight], Runs], list[Float32[Array, "M O"]]]


def ragged_matmul(x: Float[Array, "M K"], stacks: list[Weight], runs: Runs) -> list[Float32[Array, "M O"]]:
    x, precision = x.astype(stacks[0].dtype), "highest" if stacks[0].dtype == jnp.float32 else None
    return [
        jax.lax.ragged_dot_general(x, codes_of(each), runs.sizes, _BY_ROW, precision, jnp.float32)
        for each in stacks
    ]


def most_tiles(rows: int, experts: int, size: int) -> int:
    """Of `size` rows, when each expert that has rows begins a new one."""
    return min(rows, experts) + max(rows - experts, 0) // size


def tiled_matmul(x: Float[Array, "M K"], stacks: list[Weight], runs: Runs) -> list[Float32[Array, "M O"]]:
    """A tile of one expert's rows at a time. Off a TPU, `ragged_dot` takes every row through every expert."""
    (experts, outputs, _), precision = (
        codes_of(stacks[0]).shape,
        "highest" if stacks[0].dtype == jnp.float32 else None,
    )
    size = min(max(len(x) // experts, 2), _LARGEST_TILE)
    padded, ends = jnp.pad(x.astype(stacks[0].dtype), ((0, size), (0, 0))), runs.sizes.cumsum()

    def through(owner: Array, rows: Array) -> list[Array]:
        # On a CPU, XLA would otherwise widen every expert to float32 ahead of the loop.
        held, owner = jax.lax.optimization_barrier((stacks, owner))
        wide = [widened(each[owner], x.shape[1]) for each in held]
        return [
            jnp.matmul(rows, each.T, precision=precision, preferred_element_type=jnp.float32) for each in wide
        ]

    def step(_: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        """A tile may run on into the next expert's rows, which a later one writes again."""
        first, results = carry
        owner = jnp.take(runs.owners, first, mode="clip").clip(max=experts - 1)
        tiles = zip(results, through(owner, jax.lax.dynamic_slice_in_dim(padded, first, size)), strict=True)
        written = [jax.lax.dynamic_update_slice_in_dim(old, new, first, 0) for old, new in tiles]
        return jnp.minimum(first + size, ends[owner]), written

    start = jnp.int32(0), [jnp.zeros((len(padded), outputs), jnp.float32)] * len(stacks)
    _, results = jax.lax.fori_loop(0, most_tiles(len(x), experts, size), jax.checkpoint(step), start)
    return [each[: len(x)] for each in results]


def expert_axes(mesh: Mesh, split: bool, experts: Experts) -> tuple[str | None, ...]:
    """The mesh's axes that the experts, and each one's width, are spread over."""
    return tuple(
        axis if split and (ways := mesh.shape.get(axis, 1)) > 1 and size % ways == 0 else None
        for axis, size in zip(("expert", "model"), codes_of(experts.gate.weight).shape, strict=False)
    )


def stack_axes(over: str | None, inner: str | None) -> list[tuple[str | None, ...]]:
    """Of the gate, the up and the down matrices."""
    return [(over, inner, None), (over, inner, None), (over, None, inner)]


def mix(
    mesh: Mesh,
    split: bool,
    multiply: GroupedMatmul,
    activate: Callable[[Array, Array], Array],
    x: Float[Array, "B N H"],
    experts: Experts,
    chosen: Int[Array, "B N top"],
    shares: Float32[Array, "B N top"],
    live: Bool[Array, "B N"],
) -> Float32[Array, "B N H"]:
    """Each device works on its own experts and its part of their width. One sum joins both."""
    weights = [matrix.weight for matrix in experts[:3]]
    over, inner = expert_axes(mesh, split, experts)

    def on_device(
        x: Array, chosen: Array, shares: Array, weights: list[Weight], biases: list[Array]
    ) -> Array:
        held, top = len(codes_of(weights[0])), chosen.shape[2]
        owners = chosen.ravel() - (jax.lax.axis_index(over) * held if over else 0)
        owners = jnp.where((owners >= 0) & (owners < held), owners, held)
        order = jnp.argsort(owners)
        runs = Runs(owners[order], (owners[:, None] == jnp.arange(held)).sum(0, dtype=jnp.int32))

        def finished(index: int, y: Array) -> Array:
            if biases:
                is_due = jax.lax.axis_index(inner) == 0 if inner and index == 2 else True
                y += jnp.take(biases[index], runs.owners, 0, mode="clip") * is_due
            return jnp.where(runs.owners[:, None] < held, y, 0)

        gate, up = multiply(x.reshape(-1, x.shape[2])[order // top], weights[:2], runs)
        outputs = finished(2, *multiply(activate(finished(0, gate), finished(1, up)), weights[2:], runs))
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        weighted = outputs[places].reshape(*chosen.shape, -1) * shares[..., None]
        total = sum(weighted[:, :, rank] for rank in range(top))  # a reduction's order may follow the shape
        return jax.lax.psum(total, tuple(filter(None, (over, inner))))

    rows, into = P(row_axis(mesh, len(x))), P(over, inner)
    parts = [specs_of(weight, *axes) for weight, axes in zip(weights, stack_axes(over, inner), strict=True)]
    specs = rows, rows, rows, parts, [into, into, P(over)][: len(experts.biases or ())]
    call = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    chosen, shares = jnp.where(live[..., None], chosen, -1), jnp.where(live[..., None], shares, 0)
    return call(x, chosen, shares, weights, list(experts.biases or ()))
