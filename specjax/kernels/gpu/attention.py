"""Attention over a cache's live slots.

In a round, each program takes one stretch of one head's slots, as in Flash-Decoding (Dao et al., 2023). It
stores the new entries that fall there and then reads, so no program waits for another. A second kernel merges
the stretches. They and the tiles have fixed sizes, so a node's sums run in one order in any chain and cache.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Branches
from specjax.kernels.gpu import tiles
from specjax.kernels.protocols import Rotation

STRETCH = 256  # slots
MERGED_AT_ONCE = 32  # stretches

Stored = tuple[Float[Array, "B kv_heads S D"], Float[Array, "B kv_heads S D"]]


class Tree(NamedTuple):
    base: Int[Array, " B"]
    depth: Int[Array, "B N"]  # the root's is 1
    ages: Int[Array, "B N M"]  # how many tokens before each node a slot from `base` comes; -1 off its path


@struct.dataclass
class Nodes:
    """Arrays, or inside a kernel their references."""

    q: Float32[Array, "B N heads D"]
    rotation: Rotation | None
    start: Int[Array, " B"]
    count: Int[Array, " B"]
    tree: Tree | None


def tree_of(branches: Branches | None) -> Tree | None:
    if branches is None:
        return None
    base, ancestor_mask = branches
    depth = ancestor_mask.sum(-1, dtype=jnp.int32)
    later = depth[..., None] - ancestor_mask.cumsum(-1, dtype=jnp.int32)
    return Tree(base, depth, jnp.where(ancestor_mask, later, -1))


def _rotated(
    ref: Array, rotation: Rotation | None, row: Array, node: Array, head: Array, live: Bool[Array, "Q 1"]
) -> Float32[Array, "Q D"]:
    dim = ref.shape[3]
    lane, half = jnp.arange(tiles.covering(dim))[None], dim // 2
    inside = live & (lane < dim)
    x = tiles.load(ref, (row, node, head, lane), inside)
    if rotation is None:
        return x
    is_first = lane < half
    cos, sin = (
        tiles.load(part, (row, node, jnp.where(is_first, lane, lane - half)), inside) for part in rotation
    )
    twin = tiles.load(ref, (row, node, head, jnp.where(is_first, lane + half, lane - half)), inside)
    return x * cos + twin * jnp.where(is_first, -sin, sin)


def _visible_slots(nodes: Nodes, row: Array, window: int) -> tuple[Array, Array]:
    """The first that any of a row's nodes sees, and one past the last."""
    start, count = nodes.start[row], nodes.count[row]
    root = start if nodes.tree is None else nodes.tree.base[row]
    return jnp.maximum(root - window + 1, 0) if window else jnp.int32(0), jnp.where(
        count > 0, start + count, 0
    )


def _queries(
    size: int, group: int, kv_head: Array, tile: Array
) -> tuple[Int[Array, "Q 1"], Int[Array, "Q 1"]]:
    """A tile's nodes and heads. The heads that share a key-value head lie side by side."""
    query = (tile * size + jnp.arange(size))[:, None]
    return jax.lax.div(query, group), kv_head * group + jax.lax.rem(query, group)


def _read(
    nodes: Nodes, stored: Stored, window: int, at: tuple[Array, ...], first: Array, end: Array
) -> tiles.Softmax:
    """One tile of queries, over the slots from `first` to `end`."""
    (row, kv_head, node, head), (*_, capacity, dim), tree = at, stored[0].shape, nodes.tree
    live, size = node < nodes.count[row], tiles.block_and_stages(dim, stored[0].dtype)[0]
    q = _rotated(nodes.q, nodes.rotation, row, node, head, live).astype(stored[0].dtype)
    if tree is None:
        position = nodes.start[row] + node
    else:
        position = tree.base[row] + tiles.load(tree.depth, (row, node), live) - 1

    def block(index: Array) -> tuple[Array, Array, Array]:
        slot = index * size + jnp.arange(size)
        inside = (slot < end)[:, None] & (jnp.arange(q.shape[1]) < dim)[None]
        # The start is traced, as Pallas refuses a static slice past the end, even under a mask.
        place = row, kv_head, pl.ds(index * size, size), pl.ds(row * 0, q.shape[1])
        keys, values = (tiles.load(half, place, inside) for half in stored)
        age = position - slot[None]
        if tree is not None:
            offset = (slot - tree.base[row])[None]
            in_tree = (offset >= 0) & (offset < tree.ages.shape[2])
            found = tiles.load(tree.ages, (row, node, offset), live & in_tree)
            age = jnp.where(offset < 0, age, jnp.where(in_tree, found, -1))
        visible = (age >= 0) & (age < (window or capacity)) & (slot < end)[None]
        return tiles.dot(q, keys) * dim**-0.5, visible, values

    return tiles.online_softmax(q.shape, jax.lax.div(first, size), pl.cdiv(end, size), block)


def attend_to_prompt(
    nodes: Nodes, stored: Stored, window: int, interpret: bool
) -> Float[Array, "B N heads D"]:
    """For a long chain whose entries are stored already. Its tiles fill the card with no stretches."""
    (rows, length, heads, dim), kv_heads, dtype = nodes.q.shape, stored[0].shape[1], stored[0].dtype
    group = heads // kv_heads
    size, stages = tiles.block_and_stages(dim, dtype)

    def kernel(nodes: Nodes, stored: Stored, out: jax.Ref) -> None:
        tile, kv_head, row = map(pl.program_id, range(3))
        node, head = _queries(size, group, kv_head, tile)
        start, count, earliest = nodes.start[row], nodes.count[row], node.min()
        first = jnp.maximum(start + earliest - window + 1, 0) if window else jnp.int32(0)
        end = jnp.where(earliest < count, start + jnp.minimum(node.max() + 1, count), 0)
        _, total, mixed = _read(nodes, stored, window, (row, kv_head, node, head), first, end)
        lane = jnp.arange(mixed.shape[1])[None]
        mixed /= jnp.maximum(total, 1e-9)[:, None]
        tiles.store(out, (row, node, head, lane), mixed, (node < length) & (lane < dim))

    grid, result = (pl.cdiv(length * group, size), kv_heads, rows), jax.ShapeDtypeStruct(nodes.q.shape, dtype)
    return tiles.launch(kernel, "attend_to_prompt", result, grid, interpret, stages=stages)(nodes, stored)


def store_and_attend(
    nodes: Nodes,
    k: Float32[Array, "B N kv_heads D"],
    v: Float32[Array, "B N kv_heads D"],
    stored: Stored,
    window: int,
    interpret: bool,
) -> tuple[Float[Array, "B N heads D"], Stored]:
    (rows, length, heads, dim), (_, kv_heads, capacity, _) = nodes.q.shape, stored[0].shape
    group, size, dtype = heads // kv_heads, tiles.SMALLEST, stored[0].dtype

    def kernel(_: Stored, nodes: Nodes, new: Stored, stored: Stored, sums: tuple[jax.Ref, ...]) -> None:
        tile, kv_head, stretch, row = map(pl.program_id, range(4))
        start, count, (first, end) = nodes.start[row], nodes.count[row], _visible_slots(nodes, row, window)
        first = jnp.maximum(first, stretch * STRETCH)
        end = jnp.minimum(end, jnp.minimum((stretch + 1) * STRETCH, capacity))
        lane = jnp.arange(tiles.covering(dim))[None]

        def write(chunk: Array, _: None) -> None:
            node = (chunk * size + jnp.arange(size))[:, None]
            is_here = (start + node >= first) & (start + node < end)
            for half, entries, rotation in zip(stored, new, (nodes.rotation, None), strict=True):
                values = _rotated(entries, rotation, row, node, kv_head, is_here)
                tiles.store(half, (row, kv_head, start + node, lane), values, is_here & (lane < dim))

        @pl.when((first < end) & (tile * size < count * group))
        def write_and_read() -> None:
            # Every tile of queries writes the same entries, so none depends on another's having run.
            jax.lax.fori_loop(0, pl.cdiv(jnp.maximum(end - start, 0), size), write, None)
            tiles.barrier(interpret)
            node, head = _queries(size, group, kv_head, tile)
            peak, total, mixed = _read(nodes, stored, window, (row, kv_head, node, head), first, end)
            place, live = (row, node, head, stretch), node < count
            tiles.store(sums[0], place, peak[:, None], live)
            tiles.store(sums[1], place, total[:, None], live)
            tiles.store(sums[2], (*place, lane), mixed, live & (lane < dim))

    each = rows, length, heads, pl.cdiv(capacity, STRETCH)
    results = (
        tuple(jax.ShapeDtypeStruct(half.shape, dtype) for half in stored),
        tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (each, each, (*each, dim))),
    )
    grid, stages = (
        (pl.cdiv(length * group, size), kv_heads, each[3], rows),
        tiles.block_and_stages(dim, dtype)[1],
    )
    call = tiles.launch(kernel, "attend", results, grid, interpret, stages=stages, aliases={0: 0, 1: 1})
    stored, sums = call(stored, nodes, (k, v))
    return _merged(sums, replace(nodes, q=None, rotation=None), window, dtype, interpret), stored  # type: ignore[arg-type]


def _merged(
    sums: tuple[Array, ...], nodes: Nodes, window: int, dtype: jnp.dtype, interpret: bool
) -> Float[Array, "B N heads D"]:
    """Reads only the stretches that were written. A node that is not live gets zeros."""
    rows, length, heads, stretches, dim = sums[2].shape

    def kernel(sums: tuple[jax.Ref, ...], nodes: Nodes, out: jax.Ref) -> None:
        head, node, row = map(pl.program_id, range(3))
        first, end = _visible_slots(nodes, row, window)
        first = jax.lax.div(first, STRETCH)
        end = jnp.where(node < nodes.count[row], jnp.minimum(pl.cdiv(end, STRETCH), stretches), 0)
        lane = jnp.arange(tiles.covering(dim))

        def add(chunk: Array, merged: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            stretch = chunk * MERGED_AT_ONCE + jnp.arange(MERGED_AT_ONCE)
            written = (stretch >= first) & (stretch < end)
            peaks, totals = (tiles.load(ref, (row, node, head, stretch), written) for ref in sums[:2])
            inside = written[:, None] & (lane < dim)[None]
            parts = tiles.load(sums[2], (row, node, head, stretch[:, None], lane[None]), inside)
            (peak, total, mixed), peaks = merged, jnp.where(written, peaks, tiles.LOWEST)
            higher = jnp.maximum(peak, peaks.max())
            weights, fade = jnp.exp(peaks - higher), jnp.exp(peak - higher)
            return (
                higher,
                total * fade + (weights * totals).sum(),
                mixed * fade + (weights[:, None] * parts).sum(0),
            )

        nothing = jnp.float32(tiles.LOWEST), jnp.float32(0), jnp.zeros(len(lane), jnp.float32)
        _, total, mixed = jax.lax.fori_loop(0, pl.cdiv(end, MERGED_AT_ONCE), add, nothing)
        tiles.store(out, (row, node, head, lane), mixed / jnp.maximum(total, 1e-9), lane < dim)

    result = jax.ShapeDtypeStruct((rows, length, heads, dim), dtype)
    return tiles.launch(kernel, "merge_stretches", result, (heads, length, rows), interpret)(sums, nodes)
