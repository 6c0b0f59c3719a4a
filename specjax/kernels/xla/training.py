"""Training in plain JAX."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.operands import AttentionInputs, DeltaInputs, DeltaWeights, LayerStep
from specjax.kernels.xla import delta
from specjax.kernels.xla.matrices import Weight
from specjax.kernels.xla.operations import Operations, matmul, rotate, through


@struct.dataclass
class Sequences:
    """Takes a cache's place. Each pass over the same texts adds its keys and values to `passes`."""

    positions: Int[Array, "B N"]  # within each text
    dtype: DTypeLike = struct.field(pytree_node=False)
    passes: tuple[tuple[Float[Array, "B N kv_heads D"], Float[Array, "B N kv_heads D"]], ...] = ()


@dataclass(frozen=True)
class TrainingOperations(Operations):
    """With gradients, on unpacked weights. A row holds several whole sequences, and no cache."""

    loops: bool = False  # over like layers, which then compile once, for a copy of their weights

    @property
    def fastest_dtype(self) -> str:
        return "float32" if self.on_cpu else "bfloat16"

    def multiplier(self, matrix: Weight) -> Callable[[Array], Array]:
        """The function x -> x @ matrix.T."""
        return lambda x: through(x, matrix)

    def through_layers(
        self, apply: LayerStep, x: Float32[Array, "B N H"], layers: Sequence[PyTree]
    ) -> list[tuple[Float32[Array, "B N H"], PyTree]]:
        if not self.loops or len(layers) == 1:
            return super().through_layers(apply, x, layers)

        def stacked(*each: Array) -> Array:
            """On a CPU, XLA would widen a bfloat16 stack, whole, for every layer."""
            return jnp.stack(each, dtype=jnp.float32 if each[0].dtype == jnp.bfloat16 else None)

        def step(x: Array, layer: PyTree) -> tuple[Array, PyTree]:
            x, kept = apply(x, jax.tree.map(lambda wide, like: wide.astype(like.dtype), layer, layers[0]))
            return x, (x, kept)

        x, each = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), x, jax.tree.map(stacked, *layers))
        results = [jax.tree.map(operator.itemgetter(index), each) for index in range(len(layers))]
        return [*results[:-1], (x, results[-1][1])]

    def sequences(self, positions: Int[Array, "B N"], dtype: DTypeLike) -> Sequences:
        """Takes the place of a layer's cache. `positions` count from 0 in each text."""
        return Sequences(positions, dtype)

    def _attend(self, inputs: AttentionInputs, cache: Sequences) -> tuple[Array, Sequences]:
        """A node sees the first pass of its text up to itself, and its own place in each later pass.

        That is what a head sees in decoding: slots made from the target's features, and then its own drafts.
        """
        q, new, rotation, _, _, window, _, scale, sinks, _ = inputs
        passes, dim = cache.passes, q.shape[3]
        if new:
            passes += ((rotate(new[0], rotation).astype(cache.dtype), new[1].astype(cache.dtype)),)
        queries = rotate(q, rotation).reshape(*passes[0][0].shape[:3], -1, dim) * (scale or dim**-0.5)
        texts = Sequences(cache.positions, cache.dtype, passes)
        sinks = None if sinks is None else sinks.reshape(queries.shape[2:4])
        return self._attend_to_passes(queries, texts, window, sinks).reshape(q.shape), texts

    def _attend_to_passes(self, queries: Array, texts: Sequences, window: int, sinks: Array | None) -> Array:
        return attend_to_passes(queries, texts, window, sinks)

    def delta_rule(
        self, new: DeltaInputs, weights: DeltaWeights, cache: PyTree, count: Array, branches: Branches | None
    ) -> tuple[Float32[Array, "B N heads Dv"], Sequences]:
        return delta.over_texts(new[:3], new.a, new.b, weights, cache.positions), cache


def attend_to_texts(
    queries: Float32[Array, "B N kv_heads G D"],
    keys: Float[Array, "B N kv_heads D"],
    values: Float[Array, "B N kv_heads D"],
    reach: Int[Array, "B N"],
) -> tuple[Float32[Array, "B N kv_heads G D"], Float32[Array, "B N kv_heads G 1"]]:
    """Each node sees the `reach` places up to its own. Also gives the log of the softmax's divisor."""
    age = jnp.arange(keys.shape[1])[:, None] - jnp.arange(keys.shape[1])
    visible = ((age >= 0) & (age < reach[..., None]))[:, None, :, None]
    scores = jnp.where(visible, matmul("bnhgd,bshd->bhngs", queries, keys), -1e30)
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    mixed = matmul("bhngs,bshd->bhngd", weights, values) / total
    return mixed.swapaxes(1, 2), (peak + jnp.log(total)).swapaxes(1, 2)


def attend_to_passes(
    queries: Float32[Array, "B N kv_heads G D"],
    texts: Sequences,
    window: int,
    sinks: Float32[Array, "kv_heads G"] | None,
    attend_to_first: Callable[..., tuple[Array, Array]] = attend_to_texts,
) -> Float32[Array, "B N kv_heads G D"]:
    """Each later pass adds one score to the softmax over the first."""
    later, reach = texts.passes[1:], texts.positions + 1
    if window:
        later, reach = later[-window:], reach.clip(max=max(window - len(later), 0))
    mixed, log_total = attend_to_first(queries, *texts.passes[0], reach)
    for key, value in later:
        score = (queries * key[:, :, :, None]).sum(-1, keepdims=True)
        before, log_total = log_total, jnp.logaddexp(log_total, score)
        mixed = mixed * jnp.exp(before - log_total) + value[:, :, :, None] * jnp.exp(score - log_total)
    return mixed if sinks is None else mixed * jax.nn.sigmoid(log_total - sinks[..., None])
