"""Products with quantised matrices. A block of codes is unpacked in VMEM, a stretch of inputs at a time.

A register cannot interleave or repeat along its lanes. So codes are transposed, and a group's scale spreads
down the sublanes; and the inputs are parted into those of the low halves of bytes, and those of the high.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from specjax.kernels.operands import Activation
from specjax.kernels.pallas import unpacking
from specjax.kernels.pallas.backend import dot
from specjax.kernels.quantised import Quantised
from specjax.kernels.tpu import stock, tiles
from specjax.kernels.xla.experts import Runs
from specjax.kernels.xla.matrices import Weight
from specjax.kernels.xla.operations import activated, through

STRETCH = 512  # bytes of each row that are unpacked at once
MOST_ROWS, MOST_OUTPUTS = 256, 1024  # in a block


def _block_product(x: jax.Ref, block: Quantised) -> Float32[Array, "M O"]:
    """`x` is [codes in a byte, M, bytes]. A part that is a single column comes transposed already."""
    (halves, rows, size), outputs = x.shape, block.codes.shape[0]

    def by_input(part: Array) -> Array:
        return part[...] if part.shape == (1, outputs) else unpacking.in_words(part[...]).T

    def spread(part: Array, first: int, count: int) -> Array:
        if len(part) == 1:
            return part
        return jnp.repeat(part[first // group : pl.cdiv(first + count, group)], group, 0)[:count]

    groups, total = unpacking.of_groups(block, by_input), jnp.zeros((rows, outputs), jnp.float32)
    group = 1 if len(groups[0]) == 1 else block.scheme.group // halves  # in bytes
    for first in range(0, size, stretch := math.lcm(STRETCH, group)):
        span = pl.ds(first, min(stretch, size - first))
        codes = block.codes[:, span].astype(jnp.int32).T
        scales, zeros = jax.tree.map(functools.partial(spread, first=first, count=len(codes)), groups)
        for half in range(halves):
            total += dot(x[half, :, span], unpacking.unpacked(block, codes >> 4 * half, scales, zeros), 0)
    return total


@functools.partial(jax.jit, static_argnums=3)  # so that like layers are traced once
def _product(
    x: Float[Array, "M K"], stack: Quantised, sizes: Int[Array, " E"], variant: int
) -> Float32[Array, "M O"]:
    """Each run of rows through its own matrix. A step takes one matrix, and a block that has rows of it."""
    (experts, outputs, size), halves, rows = stack.codes.shape, 8 // stack.scheme.bits, len(x)
    fitting = tiles.budget() // (4 * halves * size * stack.dtype.itemsize) // tiles.SUBLANES * tiles.SUBLANES
    down = tiles.round_up(min(pl.cdiv(rows, experts), MOST_ROWS, max(fitting, 1)), tiles.SUBLANES)
    across = min(stock.WEIGHT_BYTES[variant], tiles.budget() // 8) // size // tiles.LANES * tiles.LANES
    across = min(max(across, tiles.LANES), MOST_OUTPUTS, outputs)
    x = jnp.pad(x.astype(stack.dtype), ((0, -rows % down), (0, halves * size - x.shape[1])))

    ends, step = sizes.cumsum(), jnp.arange(len(x) // down + experts - 1)
    starts = ends - sizes
    visits = jnp.where(sizes > 0, (ends - 1) // down - starts // down + 1, 0)
    owner = (visits.cumsum() <= step[:, None]).sum(1).clip(max=experts - 1)
    place = ((starts // down + visits - visits.cumsum())[owner] + step).clip(max=len(x) // down - 1)

    def kernel(scalars: tuple[jax.Ref, ...], x: jax.Ref, block: Quantised, out: jax.Ref) -> None:
        _, place, start, end = (each[pl.program_id(1)] for each in scalars)
        row = place * down + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
        out[...] = jnp.where((row >= start) & (row < end), _block_product(x, block), out[...])

    def is_column(part: Array) -> bool:
        """Then each of its numbers would be padded to a whole row of lanes."""
        return part.shape[2] == 1 < size

    def block_of(part: Array) -> pl.BlockSpec:
        if is_column(part):
            return pl.BlockSpec((None, 1, across), lambda column, step, at: (at[0][step], 0, column))
        return pl.BlockSpec((None, across, part.shape[2]), lambda column, step, at: (at[0][step], column, 0))

    parted = x.reshape(len(x), size, halves).transpose(2, 0, 1)
    held = jax.tree.map(lambda part: part.mT if is_column(part) else part, unpacking.loadable(stack))
    of_x = pl.BlockSpec((halves, down, size), lambda column, step, at: (0, at[1][step], 0))
    of_result = pl.BlockSpec((down, across), lambda column, step, at: (at[1][step], column))
    return tiles.launch(
        kernel,
        "quantised_matmul",
        grid=(pl.cdiv(outputs, across), visits.sum()),
        scalars=(owner, place, starts[owner], ends[owner]),
        inputs=((parted, held), (of_x, jax.tree.map(block_of, stack))),
        results=(jax.ShapeDtypeStruct((len(x), outputs), jnp.float32), of_result),
        scratch=(),
    )[:rows]


def matmul(
    x: Float[Array, "B N K"],
    weights: Sequence[Weight],
    residual: Float32[Array, "B N O"] | None,
    activation: Activation | None,
    variant: int,
) -> list[Float[Array, "B N _"]]:
    """A matrix is a stack of one. XLA fuses what follows."""
    flat, sizes = x.reshape(-1, x.shape[2]), jnp.array([x.size // x.shape[2]])
    results = [
        _product(flat, w[None], sizes, variant) if isinstance(w, Quantised) else through(flat, w)
        for w in weights
    ]
    results = [each.reshape(*x.shape[:2], -1) for each in results]
    results = [activated(activation, *results)] if activation else results
    return results if residual is None else [residual + results[0]]


def grouped_matmul(
    x: Float[Array, "M K"], stacks: list[Weight], runs: Runs, variant: int
) -> list[Float32[Array, "M O"]]:
    return [
        _product(x, each, runs.sizes, variant)
        if isinstance(each, Quantised)
        else stock.grouped_matmul(x, each, runs, variant)
        for each in stacks
    ]
