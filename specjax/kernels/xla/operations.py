"""The operations that decoding and training share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import PyTree
from specjax.kernels.devices import platform_of, row_axis
from specjax.kernels.protocols import Activation, Experts, LayerStep, Matrix, Rotation
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.experts import GroupedMatmul, mix, ragged_matmul, tiled_matmul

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


def product(pattern: str, x: Array, stored: Array) -> Array:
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


def _through(x: Float[Array, "B N K"], matrix: Array | Quantised) -> Float32[Array, "B N O"]:
    if not isinstance(matrix, Quantised):
        return product("bnk,ok->bno", x, matrix)
    # Or XLA would widen the codes ahead of the loop, and read the wide copy in it.
    held, x = jax.lax.optimization_barrier((matrix, x))
    weights, scales = held.widened(x.shape[2]), held.scales
    if scales.shape[1] == 1:
        return _through(x, weights) * scales[:, 0]
    return _through(x, (weights.reshape(*scales.shape, -1) * scales[..., None]).reshape(weights.shape))


@dataclass(frozen=True)
class XlaOperations:
    """All of `protocols.Operations` but those with a cache."""

    mesh: Mesh
    split: bool = True

    stacks_layers = False  # XLA would copy each layer's slice for its matmul

    @property
    def on_cpu(self) -> bool:
        return platform_of(self.mesh) == "cpu"

    def through_layers(
        self, apply: LayerStep, x: Float32[Array, "B N H"], layers: Sequence[PyTree]
    ) -> list[tuple[Float32[Array, "B N H"], PyTree]]:
        results = []
        for layer in layers:
            x, cache = apply(x, layer)
            results.append((x, cache))
        return results

    def embed(self, table: Array, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
        # On a CPU, XLA would otherwise widen the whole table to float32 ahead of the loop.
        table, ids = jax.lax.optimization_barrier((table, ids))
        ways = self.mesh.shape["model"] if self.split else 1
        if ways == 1 or len(table) % ways:
            return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)

        def own_rows(part: Array, ids: Array) -> Array:
            """Left to itself, XLA gathers the whole table on every device."""
            own = ids.clip(0, len(table) - 1) - jax.lax.axis_index("model") * len(part)
            rows = jnp.take(part, own, axis=0, mode="clip").astype(jnp.float32)
            return jax.lax.psum(jnp.where(((own >= 0) & (own < len(part)))[..., None], rows, 0), "model")

        rows = P(row_axis(self.mesh, len(ids)))
        return jax.shard_map(own_rows, mesh=self.mesh, in_specs=(P("model"), rows), out_specs=rows)(
            table, ids
        )

    def linear(
        self, x: Float[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        nodes = x.shape[1]
        if nodes == 1 and self.on_cpu:  # XLA's one-row bfloat16 matmul is several times slower there
            x = jnp.pad(x, ((0, 0), (0, 1), (0, 0)))
        return [_through(x, matrix.weight)[:, :nodes] for matrix in matrices]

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
        return self.activate(activation, *self.linear(x, [gate, up], live))

    def normalise(
        self,
        x: Float32[Array, "*rows K"],
        scale: Float32[Array, " K"],
        bias: Float32[Array, " K"] | None,
        epsilon: float,
        feeds: Matrix | None = None,
    ) -> Float[Array, "*rows K"]:
        x = x if bias is None else x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale
        return x if bias is None else x + bias

    def activate(
        self, activation: Activation, x: Float32[Array, "*rows K"], gain: ArrayLike | None
    ) -> Float32[Array, "*rows K"]:
        return activated(activation, x, gain)

    def route(
        self, logits: Float32[Array, "B N E"], top: int, renormalise: bool
    ) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
        best, chosen = jax.lax.top_k(logits, top)
        return chosen, jnp.exp(best - jax.nn.logsumexp(best if renormalise else logits, -1, keepdims=True))

    def _grouped_matmul(self, experts: Experts, chosen: Int[Array, "B N top"]) -> GroupedMatmul:
        return ragged_matmul if platform_of(self.mesh) == "tpu" else tiled_matmul

    def experts(
        self,
        activation: Activation,
        x: Float[Array, "B N H"],
        experts: Experts,
        chosen: Int[Array, "B N top"],
        shares: Float32[Array, "B N top"],
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N H"]:
        multiply = self._grouped_matmul(experts, chosen)
        activate = functools.partial(activated, activation)
        return mix(self.mesh, self.split, multiply, activate, x, experts, chosen, shares, live)
