"""The form of the operations for training: `xla.py`'s, but a row holds several whole texts, and no cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Float32, Int

from specjax.kernels.cache import Rotation
from specjax.kernels.xla.backend import activate, embed, linear, normalise, product, rotate

__all__ = ["Texts", "activate", "attend", "embed", "linear", "multiplier", "normalise"]


@struct.dataclass
class Texts:
    """Takes a cache's place. Each pass over the same texts adds its keys and values to `passes`."""

    positions: Int[Array, "B N"]  # within each text
    dtype: Any = struct.field(pytree_node=False)
    passes: tuple[tuple[Float[Array, "B N kv_heads D"], Float[Array, "B N kv_heads D"]], ...] = ()


def multiplier(matrix: Float[Array, "O K"]) -> Callable[[Array], Array]:
    """The function x -> x @ matrix.T."""
    return lambda x: product("...k,ok->...o", x, matrix)


def attend(
    q: Float32[Array, "B N heads D"],
    k: Float32[Array, "B N kv_heads D"],
    v: Float32[Array, "B N kv_heads D"],
    rotation: Rotation | None,
    texts: Texts,
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    window: int,
    branches: None = None,
) -> tuple[Float32[Array, "B N heads D"], Texts]:
    """A node sees the first pass of its text up to itself, and its own place in each later pass.

    That is what a head sees in decoding: slots made from the target's features, and then its own drafts.
    """
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    passes = (*texts.passes, (k.astype(texts.dtype), v.astype(texts.dtype)))
    (keys, values), later = passes[0], passes[1:]
    queries = q.reshape(*k.shape[:3], -1, k.shape[3]) * k.shape[3] ** -0.5
    age = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    visible = (age >= 0) & (age <= texts.positions[..., None])
    if window:
        visible, later = visible & (age + len(later) < window), later[-window:]

    scores = jnp.where(visible[:, None, :, None], product("bnhgd,bshd->bhngs", queries, keys), -1e30)
    own = [(queries * key[:, :, :, None]).sum(-1, keepdims=True).swapaxes(1, 2) for key, _ in later]
    peak = jnp.concatenate([scores.max(-1, keepdims=True), *own], -1).max(-1, keepdims=True)
    peak = jax.lax.stop_gradient(peak)
    weights = jnp.exp(scores - peak)
    mixed, total = product("bhngs,bshd->bhngd", weights, values), weights.sum(-1, keepdims=True)
    for score, (_, value) in zip(own, later, strict=True):
        weight = jnp.exp(score - peak)
        mixed, total = mixed + weight * value.swapaxes(1, 2)[:, :, :, None], total + weight
    return (mixed / total).swapaxes(1, 2).reshape(q.shape), Texts(texts.positions, texts.dtype, passes)
