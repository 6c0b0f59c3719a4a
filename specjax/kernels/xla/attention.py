"""Attention over a cache, a block of slots at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches
from specjax.kernels.cache import KeyValues
from specjax.kernels.xla.operations import matmul


class Tree(NamedTuple):
    base: Int[Array, " B"]
    depth: Int[Array, "B N"]  # the root's is 1
    ages: Int[Array, "B N M"]  # how many tokens before each node a slot from `base` comes; -1 if it is hidden


def tree_of(
    branches: Branches | None, start: Int[Array, " B"], count: Int[Array, " B"], from_base: bool
) -> Tree | None:
    """A slot after a node's own is as new as that."""
    if branches is None:
        return None
    base, mask = branches
    offset = (base - start)[:, None, None] + jnp.arange(mask.shape[2])
    ageing = mask & (offset <= jnp.arange(mask.shape[1])[:, None]) & (not from_base)
    so_far = ageing.cumsum(-1, dtype=jnp.int32)
    is_seen = mask & (offset < count[:, None, None])
    return Tree(base, so_far[..., -1], jnp.where(is_seen, so_far[..., -1:] - so_far, -1))


def ages(slot: Int[Array, "#B 1 S"], own: Int[Array, "B N"], tree: Tree | None) -> Int[Array, "B N S"]:
    """How many tokens before each node a slot comes. Negative if the node cannot see it."""
    if tree is None:
        return own[..., None] - slot
    offset = slot - tree.base[:, None, None]
    is_there = offset[:, :, None] == jnp.arange(tree.ages.shape[2])[:, None]
    in_tree = jnp.where(is_there, tree.ages[..., None], -1).max(2)
    return jnp.where(offset < 0, tree.depth[..., None] - 1 - offset, in_tree)


def attend_in_blocks(
    queries: Float32[Array, "B N kv_heads G D"],
    cache: KeyValues,
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    window: int,
    tree: Tree | None,
    scale: float,
    sinks: Float32[Array, " heads"] | None,
    block_size: int,
    by_head: Callable[[Array], Float[Array, "B kv_heads slots D"]],
) -> Float32[Array, "B N kv_heads G D"]:
    """Attends to those blocks of the cache that some live node can see."""
    nodes, capacity = queries.shape[1], cache.keys.shape[-2]
    slots, size = start[:, None] + jnp.arange(nodes), min(block_size, capacity)

    def block_of(stored: Array, first: Array) -> Array:
        return by_head(jax.lax.dynamic_slice_in_dim(stored, first, size, stored.ndim - 2))

    def read_block(block: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A step of the online softmax (Milakov and Gimelshein, 2018)."""
        peak, total, mixed = carry
        first = jnp.minimum(block * size, capacity - size)  # the last block may overlap the one before
        keys, values = block_of(cache.keys, first), block_of(cache.values, first)
        place = slot = first + jnp.arange(size)[None, None]
        is_new = place >= block * size
        if cache.wraps:  # a place holds the latest slot that falls on it, if any has
            slot = place + ((start + count - 1)[:, None, None] - place) // capacity * capacity
            is_new &= slot >= 0
        age = ages(slot, slots, tree)
        visible = (is_new & (age >= 0) & (age < (window or capacity)))[:, None, :, None]
        scores = jnp.where(visible, matmul("bnhgd,bhsd->bhngs", queries, keys) * scale, -1e30)
        higher = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
        weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        total = total * fade + weights.sum(-1, keepdims=True)
        return higher, total, mixed * fade + matmul("bhngs,bhsd->bhngd", weights, values)

    mixed = jnp.zeros_like(queries).swapaxes(1, 2)
    carry = mixed[..., :1] - 1e29, mixed[..., :1], mixed
    if sinks is not None:
        carry = carry[1] + sinks.reshape(queries.shape[2], 1, -1, 1), carry[1] + 1, mixed
    if capacity == size:
        _, total, mixed = read_block(0, carry)
    elif nodes > capacity - size:  # a whole text at once: fixed bounds make the loop differentiable
        _, total, mixed = jax.lax.fori_loop(0, -(-capacity // size), read_block, carry)
    else:
        root = start if tree is None else tree.base - 1  # a node's mask may be empty
        oldest = jnp.where(count > 0, jnp.maximum(root - window + 1, 0), capacity).min() if window else 0
        newest = jnp.where(count > 0, start + count - 1, -1).max()
        if cache.wraps:
            oldest, newest = 0, jnp.minimum(newest, capacity - 1)
        _, total, mixed = jax.lax.fori_loop(oldest // size, newest // size + 1, read_block, carry)
    return (mixed / jnp.maximum(total, 1e-9)).swapaxes(1, 2)
