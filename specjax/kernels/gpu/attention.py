"""Attention over a cache's live slots.

In a round, each program takes one stretch of one head's slots, as in Flash-Decoding (Dao et al., 2023). It
stores the new entries that fall there and then reads, so no program waits for another. A second kernel merges
the stretches. They and the tiles have fixed places, so a node's sums run in one order in any chain and cache.
A ring's stretches count from the text's start too, and go to its programs in turn.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.gpu import tiles
from specjax.kernels.operands import Rotation
from specjax.kernels.pallas.backend import AttentionOptions, Entries, Queries, Stored

# The slots in a stretch. Those at a text's start are short, or a short text would leave the card idle.
SHORT, LONG, SHORT_STRETCHES = 64, 256, 16
_HEAD_START = SHORT_STRETCHES - SHORT_STRETCHES * SHORT // LONG
MERGED_AT_ONCE = 32  # stretches
EXTRA_STAGES = (0, -1, 1)  # for each variant


def _stretch_of(slot: Array) -> Array:
    return jnp.minimum(jax.lax.div(slot, SHORT), jax.lax.div(slot, LONG) + _HEAD_START)


def _first_slot(stretch: Array) -> Array:
    return jnp.maximum(stretch * SHORT, (stretch - _HEAD_START) * LONG)


def _rotated(
    ref: Array, rotation: Rotation | None, row: Array, node: Array, head: Array, live: Bool[Array, "Q 1"]
) -> Float32[Array, "Q D"]:
    dim = ref.shape[3]
    lane = jnp.arange(tiles.covering(dim))[None]
    x = tiles.load(ref, (row, node, head, lane), live & (lane < dim))
    if rotation is None:
        return x
    half = rotation[0].shape[2]
    is_first, turns = lane < half, live & (lane < 2 * half)
    cos, sin = (
        tiles.load(part, (row, node, jnp.where(is_first, lane, lane - half)), turns) for part in rotation
    )
    twin = tiles.load(ref, (row, node, head, jnp.where(is_first, lane + half, lane - half)), turns)
    turned = x * cos + twin * jnp.where(is_first, -sin, sin)
    return turned if 2 * half == dim else jnp.where(turns, turned, x)


def _visible_slots(nodes: Queries, row: Array, window: int) -> tuple[Array, Array]:
    """The first that any of a row's nodes sees, and one past the last."""
    start, count = nodes.start[row], nodes.count[row]
    root = start if nodes.tree is None else nodes.tree.base[row] - 1  # a node's mask may be empty
    first = jnp.maximum(root - window + 1, 0) if window else jnp.int32(0)
    return first, jnp.where(count > 0, start + count, 0)


def _stretch(index: Array, first: Array, stretches: int, how: AttentionOptions) -> Array:
    """The one that falls to a program, when `first` is the first visible slot."""
    if not how.wraps:
        return index
    earliest = _stretch_of(first)
    return earliest + jax.lax.rem(index + stretches - jax.lax.rem(earliest, stretches), stretches)


def _queries(
    size: int, group: int, kv_head: Array, tile: Array
) -> tuple[Int[Array, "Q 1"], Int[Array, "Q 1"]]:
    """A tile's nodes and heads. The heads that share a key-value head lie side by side."""
    query = (tile * size + jnp.arange(size))[:, None]
    return jax.lax.div(query, group), kv_head * group + jax.lax.rem(query, group)


def _read(
    nodes: Queries, stored: Stored, how: AttentionOptions, at: tuple[Array, ...], first: Array, end: Array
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
        offset = jax.lax.rem(index * size, capacity) if how.wraps else index * size
        place = row, kv_head, pl.ds(offset, size), pl.ds(row * 0, q.shape[1])
        keys, values = (tiles.load(half, place, inside) for half in stored)
        age = position - slot[None]
        if tree is not None:
            offset = (slot - tree.base[row])[None]
            in_tree = (offset >= 0) & (offset < tree.ages.shape[2])
            found = tiles.load(tree.ages, (row, node, offset), live & in_tree)
            age = jnp.where(offset < 0, age, jnp.where(in_tree, found, -1))
        visible = (age >= 0) & (age < (how.window or capacity)) & (slot < end)[None]
        return tiles.dot(q, keys) * how.scale, visible, values

    return tiles.online_softmax(q.shape, jax.lax.div(first, size), pl.cdiv(end, size), block)


def attend_to_prompt(nodes: Queries, stored: Stored, how: AttentionOptions) -> Float[Array, "B N heads D"]:
    """For a long chain whose entries are stored already. Its tiles fill the card with no stretches."""
    (rows, length, heads, dim), kv_heads, dtype = nodes.q.shape, stored[0].shape[1], stored[0].dtype
    group = heads // kv_heads
    size, stages = tiles.block_and_stages(dim, dtype)

    def kernel(nodes: Queries, stored: Stored, out: jax.Ref) -> None:
        tile, kv_head, row = map(pl.program_id, range(3))
        node, head = _queries(size, group, kv_head, tile)
        start, count, earliest = nodes.start[row], nodes.count[row], node.min()
        first = jnp.maximum(start + earliest - how.window + 1, 0) if how.window else jnp.int32(0)
        end = jnp.where(earliest < count, start + jnp.minimum(node.max() + 1, count), 0)
        peak, total, mixed = _read(nodes, stored, how, (row, kv_head, node, head), first, end)
        lane = jnp.arange(mixed.shape[1])[None]
        sink = 0.0 if nodes.sinks is None else jnp.exp(nodes.sinks[head] - peak[:, None])
        mixed /= jnp.maximum(total[:, None] + sink, 1e-9)
        tiles.store(out, (row, node, head, lane), mixed, (node < length) & (lane < dim))

    grid, result = (pl.cdiv(length * group, size), kv_heads, rows), jax.ShapeDtypeStruct(nodes.q.shape, dtype)
    return tiles.launch(kernel, "attend_to_prompt", result, grid, stages=stages)(nodes, stored)


def store_and_attend(
    nodes: Queries, new: Entries, stored: Stored, how: AttentionOptions
) -> tuple[Float[Array, "B N heads D"], Stored]:
    """With no `new` keys and values it only reads, and gives no caches back."""
    (rows, length, heads, dim), (_, kv_heads, capacity, _) = nodes.q.shape, stored[0].shape
    group, size, dtype = heads // kv_heads, tiles.SMALLEST, stored[0].dtype

    stretches = min(pl.cdiv(capacity, SHORT), pl.cdiv(capacity, LONG) + _HEAD_START)
    each = rows, length, heads, stretches + how.wraps

    def kernel(
        given: Stored, nodes: Queries, new: Stored, updated: Stored, sums: tuple[jax.Ref, ...]
    ) -> None:
        (tile, kv_head, index, row), stored = map(pl.program_id, range(4)), updated or given
        start, count = nodes.start[row], nodes.count[row]
        first, end = _visible_slots(nodes, row, how.window)
        stretch = _stretch(index, first, each[3], how)
        first = jnp.maximum(first, _first_slot(stretch))
        end = jnp.minimum(end if how.wraps else jnp.minimum(end, capacity), _first_slot(stretch + 1))
        lane = jnp.arange(tiles.covering(dim))[None]

        def write(chunk: Array, _: None) -> None:
            node = (chunk * size + jnp.arange(size))[:, None]
            is_here = (start + node >= first) & (start + node < end)
            slot = jax.lax.rem(start + node, capacity) if how.wraps else start + node
            for half, entries, rotation in zip(stored, new, (nodes.rotation, None), strict=True):
                values = _rotated(entries, rotation, row, node, kv_head, is_here)
                tiles.store(half, (row, kv_head, slot, lane), values, is_here & (lane < dim))

        @pl.when((first < end) & (tile * size < count * group))
        def write_and_read() -> None:
            if new:  # every tile of queries writes the same entries, so none depends on another's having run
                jax.lax.fori_loop(0, pl.cdiv(jnp.maximum(end - start, 0), size), write, None)
                tiles.barrier()
            node, head = _queries(size, group, kv_head, tile)
            peak, total, mixed = _read(nodes, stored, how, (row, kv_head, node, head), first, end)
            place, live = (row, node, head, index), node < count
            tiles.store(sums[0], place, peak[:, None], live)
            tiles.store(sums[1], place, total[:, None], live)
            tiles.store(sums[2], (*place, lane), mixed, live & (lane < dim))

    results = (
        tuple(jax.ShapeDtypeStruct(half.shape, dtype) for half in new and stored),
        tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (each, each, (*each, dim))),
    )
    grid = pl.cdiv(length * group, size), kv_heads, each[3], rows
    stages = tiles.block_and_stages(dim, dtype)[1] + EXTRA_STAGES[how.variant]
    call = tiles.launch(kernel, "attend", results, grid, stages=stages, aliases={0: 0, 1: 1} if new else {})
    stored, sums = call(stored, nodes, new)
    return _merged(sums, replace(nodes, q=None, rotation=None), how, dtype), stored  # type: ignore[arg-type]


def _merged(
    sums: tuple[Array, ...], nodes: Queries, how: AttentionOptions, dtype: jnp.dtype
) -> Float[Array, "B N heads D"]:
    """Reads only the stretches that were written. A node that is not live gets zeros."""
    rows, length, heads, stretches, dim = sums[2].shape

    def kernel(sums: tuple[jax.Ref, ...], nodes: Queries, out: jax.Ref) -> None:
        head, node, row = map(pl.program_id, range(3))
        first, end = _visible_slots(nodes, row, how.window)
        end = jnp.where(node < nodes.count[row], _stretch_of(jnp.maximum(end - 1, 0)) + 1, 0)
        lane = jnp.arange(tiles.covering(dim))

        def add(chunk: Array, merged: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index = chunk * MERGED_AT_ONCE + jnp.arange(MERGED_AT_ONCE)
            stretch = _stretch(index, first, stretches, how)
            written = (stretch >= _stretch_of(first)) & (stretch < end) & (index < stretches)
            peaks, totals = (tiles.load(ref, (row, node, head, index), written) for ref in sums[:2])
            inside = written[:, None] & (lane < dim)[None]
            parts = tiles.load(sums[2], (row, node, head, index[:, None], lane[None]), inside)
            (peak, total, mixed), peaks = merged, jnp.where(written, peaks, tiles.LOWEST)
            higher = jnp.maximum(peak, peaks.max())
            weights, fade = jnp.exp(peaks - higher), jnp.exp(peak - higher)
            total = total * fade + (weights * totals).sum()
            return higher, total, mixed * fade + (weights[:, None] * parts).sum(0)

        nothing = jnp.float32(tiles.LOWEST), jnp.float32(0), jnp.zeros(len(lane), jnp.float32)
        if nodes.sinks is not None:
            nothing = nodes.sinks[head], jnp.float32(1), nothing[2]
        turns = pl.cdiv(jnp.minimum(end, stretches), MERGED_AT_ONCE)
        _, total, mixed = jax.lax.fori_loop(0, turns, add, nothing)
        tiles.store(out, (row, node, head, lane), mixed / jnp.maximum(total, 1e-9), lane < dim)

    result = jax.ShapeDtypeStruct((rows, length, heads, dim), dtype)
    return tiles.launch(kernel, "merge_stretches", result, (heads, length, rows))(sums, nodes)
