"""Attention over a cache, a block of slots at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches
from specjax.kernels.cache import KeyValues
from specjax.kernels.xla.operations import product


def ages(slot: Int[Array, " S"], own: Int[Array, "B N"], branches: Branches | None) -> Int[Array, "B N S"]:
    """How many tokens before each node a slot comes. Negative if the node cannot see it."""
    if branches is None:
        return own[..., None] - slot
    base, ancestor_mask = branches
    offset, depth = slot - base[:, None, None], ancestor_mask.sum(-1, keepdims=True)
    in_tree = jnp.where(ancestor_mask, depth - ancestor_mask.cumsum(-1), -1)[..., None]
    at_slots = jnp.where(offset[:, :, None] == jnp.arange(ancestor_mask.shape[2])[:, None], in_tree, -1).max(
        2
    )
    return jnp.where(offset < 0, depth - 1 - offset, at_slots)


def attend_in_blocks(
    queries: Float32[Array, "B N kv_heads G D"],
    cache: KeyValues,
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    window: int,
    branches: Branches | None,
    block_size: int,
    by_head: Callable[[Array], Float[Array, "B kv_heads slots D"]],
) -> Float32[Array, "B N kv_heads G D"]:
    """Attends to those blocks of the cache that some live node can see."""
    (_, nodes, *_, dim), capacity = queries.shape, cache.keys.shape[-2]
    slots, size = start[:, None] + jnp.arange(nodes), min(block_size, capacity)

    def block_of(stored: Array, first: Array) -> Array:
        return by_head(jax.lax.dynamic_slice_in_dim(stored, first, size, stored.ndim - 2))

    def read_block(block: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A step of the online softmax (Milakov and Gimelshein, 2018)."""
        peak, total, mixed = carry
        first = jnp.minimum(block * size, capacity - size)  # the last block may overlap the one before
        keys, values = block_of(cache.keys, first), block_of(cache.values, first)
        slot = first + jnp.arange(size)
        age = ages(slot, slots, branches)[:, None, :, None]
        visible = (slot >= block * size) & (age >= 0) & (age < (window or capacity))
        scores = jnp.where(visible, product("bnhgd,bhsd->bhngs", queries, keys) * dim**-0.5, -1e30)
        higher = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
        weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        total = total * fade + weights.sum(-1, keepdims=True)
        return higher, total, mixed * fade + product("bhngs,bhsd->bhngd", weights, values)

    mixed = jnp.zeros_like(queries).swapaxes(1, 2)
    carry = mixed[..., :1] - 1e29, mixed[..., :1], mixed
    if capacity == size:
        _, total, mixed = read_block(0, carry)
    elif nodes > capacity - size:  # a whole text at once: fixed bounds make the loop differentiable
        _, total, mixed = jax.lax.fori_loop(0, -(-capacity // size), read_block, carry)
    else:
        root = start if branches is None else branches[0]
        oldest = jnp.where(count > 0, jnp.maximum(root - window + 1, 0), capacity).min() if window else 0
        newest = jnp.where(count > 0, start + count - 1, -1).max()
        _, total, mixed = jax.lax.fori_loop(oldest // size, newest // size + 1, read_block, carry)
    return (mixed / jnp.maximum(total, 1e-9)).swapaxes(1, 2)
