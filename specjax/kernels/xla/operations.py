"""What a model asks of a chip, in plain JAX. Each backend overrides what it does faster.

Activations are float32, and are rounded to the weights' type only to enter a matmul. A result that can
only enter a matmul may come back rounded already. Nodes that are not live may give anything.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.devices import platform_of, row_axis
from specjax.kernels.operands import (
    Activation,
    AttentionInputs,
    DeltaInputs,
    DeltaWeights,
    Experts,
    LayerStep,
    Matrix,
    Rotation,
)
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.experts import GroupedMatmul, mix, ragged_matmul, tiled_matmul
from specjax.kernels.xla.matrices import Weight, codes_of, widened

CLAMP = 7.0
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "clamped": lambda x: jax.nn.silu(1.702 * jnp.minimum(x, CLAMP)) / 1.702,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "identity": lambda x: x,
}


def activated(activation: Activation, x: Array, gain: ArrayLike | None) -> Array:
    x = ACTIVATIONS[activation](x)
    if gain is None:
        return x
    return x * (jnp.clip(gain, -CLAMP, CLAMP) + 1 if activation == "clamped" else gain)


def matmul(pattern: str, x: Array, stored: Array) -> Array:
    # Accelerators multiply float32 at lower precision unless asked not to.
    precision = "highest" if stored.dtype == jnp.float32 else None
    return jnp.einsum(
        pattern, x.astype(stored.dtype), stored, precision=precision, preferred_element_type=jnp.float32
    )


def rotate(x: Float32[Array, "B N H D"], rotation: Rotation | None) -> Float32[Array, "B N H D"]:
    if rotation is None:
        return x
    cos, sin = (part[:, :, None] for part in rotation)
    first, second, rest = jnp.split(x, [cos.shape[3], 2 * cos.shape[3]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def through(x: Float[Array, "*rows K"], weight: Weight) -> Float32[Array, "*rows O"]:
    if isinstance(weight, Quantised):  # or XLA would widen it ahead of the loop, and read the wide copy in it
        weight, x = jax.lax.optimization_barrier((weight, x))
    return matmul("...k,ok->...o", x, widened(weight, x.shape[-1]))


@dataclass(frozen=True)
class Operations(ABC):
    """Those that decoding and training share. Hashable, so that it can be a static argument."""

    mesh: Mesh
    split: bool = True

    # Can a weight or a cache be an `InStack` at no cost, so that layers run in a loop? XLA copies the slice.
    stacks_layers = False

    @property
    def on_cpu(self) -> bool:
        return platform_of(self.mesh) == "cpu"

    def through_layers(
        self, apply: LayerStep, x: Float32[Array, "B N H"], layers: Sequence[PyTree]
    ) -> list[tuple[Float32[Array, "B N H"], PyTree]]:
        """Passes x through layers that are alike, in turn. Gives each one's output and cache."""
        results = []
        for layer in layers:
            x, cache = apply(x, layer)
            results.append((x, cache))
        return results

    def embed(self, table: Weight, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
        """Rows of a matrix, which are `width` long."""
        # On a CPU, XLA would otherwise widen the whole table to float32 ahead of the loop.
        table, ids = jax.lax.optimization_barrier((table, ids))
        size, ways = len(codes_of(table)), self.mesh.shape["model"] if self.split else 1

        def look_up(table: Weight, ids: Array) -> Array:
            rows = jax.tree.map(lambda part: jnp.take(part, ids, axis=0, mode="clip"), table)
            return widened(rows, width).astype(jnp.float32)

        if ways == 1 or size % ways:
            return look_up(table, ids)

        def own_rows(part: Weight, ids: Array) -> Array:
            """Left to itself, XLA gathers the whole table on every device."""
            own = ids.clip(0, size - 1) - jax.lax.axis_index("model") * (size // ways)
            is_own = (own >= 0) & (own < size // ways)
            return jax.lax.psum(jnp.where(is_own[..., None], look_up(part, own), 0), "model")

        rows = P(row_axis(self.mesh, len(ids)))
        return jax.shard_map(own_rows, mesh=self.mesh, in_specs=(P("model"), rows), out_specs=rows)(
            table, ids
        )

    def linear(
        self, x: Float[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        """x through each matrix."""
        nodes = x.shape[1]
        if nodes == 1 and self.on_cpu:  # XLA's one-row bfloat16 matmul is several times slower there
            x = jnp.pad(x, ((0, 0), (0, 1), (0, 0)))
        return [through(x, matrix.weight)[:, :nodes] for matrix in matrices]

    def add_linear(
        self,
        residual: Float32[Array, "B N O"],
        x: Float[Array, "B N K"],
        matrix: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]:
        return residual + self.linear(x, [matrix], live)[0]

    def gated_linear(
        self,
        activation: Activation,
        x: Float[Array, "B N K"],
        gate: Matrix,
        up: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float[Array, "B N O"]:
        """The activation of x through `gate`, times x through `up`."""
        return self.activate(activation, *self.linear(x, [gate, up], live))

    def normalise(
        self,
        x: Float32[Array, "*rows K"],
        scale: Float32[Array, " K"],
        bias: Float32[Array, " K"] | None,
        epsilon: float,
        feeds: Matrix | None = None,
    ) -> Float[Array, "*rows K"]:
        """RMS normalisation, or layer normalisation when there is a bias. `feeds` is where all of it goes."""
        x = x if bias is None else x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale
        return x if bias is None else x + bias

    def activate(
        self, activation: Activation, x: Float32[Array, "*rows K"], gain: ArrayLike | None
    ) -> Float32[Array, "*rows K"]:
        """Times `gain`, with broadcasting. On the CPU kernels, that product never fuses with a later sum."""
        return activated(activation, x, gain)

    def route(
        self, logits: Float32[Array, "B N E"], top: int, renormalise: bool
    ) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
        """The likeliest experts, and their shares of a softmax over all, or over those alone."""
        best, chosen = jax.lax.top_k(logits, top)
        return chosen, jnp.exp(best - jax.nn.logsumexp(best if renormalise else logits, -1, keepdims=True))

    def _grouped_matmul(self, experts: Experts, chosen: Int[Array, "B N top"]) -> GroupedMatmul:
        is_quantised = any(isinstance(matrix.weight, Quantised) for matrix in experts[:3])
        return ragged_matmul if platform_of(self.mesh) == "tpu" and not is_quantised else tiled_matmul

    def experts(
        self,
        activation: Activation,
        x: Float[Array, "B N H"],
        experts: Experts,
        chosen: Int[Array, "B N top"],
        shares: Float32[Array, "B N top"],
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N H"]:
        """The chosen experts' outputs, summed by their shares."""
        multiply = self._grouped_matmul(experts, chosen)
        activate = functools.partial(activated, activation)
        return mix(self.mesh, self.split, multiply, activate, x, experts, chosen, shares, live)

    def attend(
        self,
        q: Float32[Array, "B N heads D"],
        k: Float32[Array, "B N kv_heads D"] | None,
        v: Float32[Array, "B N kv_heads D"] | None,
        rotation: Rotation | None,
        cache: PyTree,
        start: Int[Array, " B"],
        count: Int[Array, " B"],
        window: int,
        branches: Branches | None = None,
        scale: float | None = None,
        sinks: Float32[Array, " heads"] | None = None,
        from_base: bool = False,
    ) -> tuple[Float[Array, "B N heads D"], PyTree]:
        """Stores each row's first `count` keys and values from slot `start`, then attends causally.

        A node sees the last `window` slots up to its own, or all of them when `window` is 0. In a tree,
        slots that its mask leaves out do not count, and any after its own that the mask has are seen too.
        With no keys and values, it only reads. `scale` multiplies the scores, in place of 1 / sqrt(D).
        A sink is one more score, with no value. With `from_base`, each node's window is the slots just
        below the tree, and it sees all of its mask besides.
        """
        new = () if k is None or v is None else (k, v)
        inputs = AttentionInputs(q, new, rotation, start, count, window, branches, scale, sinks, from_base)
        return self._attend(inputs, cache)

    @abstractmethod
    def _attend(self, inputs: AttentionInputs, cache: PyTree) -> tuple[Array, PyTree]: ...

    @abstractmethod
    def delta_rule(
        self, new: DeltaInputs, weights: DeltaWeights, cache: PyTree, count: Array, branches: Branches | None
    ) -> tuple[Float32[Array, "B N heads Dv"], PyTree]:
        """Gated DeltaNet, from the projections to just before the output's norm.

        q, k and v pass through a causal convolution and SiLU, and q and k are normalised. The state stays as
        it is until `commit`. A tree must come whole.
        """
