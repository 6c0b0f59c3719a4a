"""Attention over a cache's live blocks, for a step, a chain, a tree or a chunk of a prompt.

A block holds whole slots, so it is one contiguous read. Within it the softmax advances CHUNK slots at a time
(Milakov and Gimelshein, 2018), so the size of a block never changes a result.

Heads that are narrower than a register are taken several at a time, as a bundle. A query is as wide as its
bundle, with zeros under the other heads, and so no slice of a block is unaligned.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int

from specjax.kernels.pallas.backend import LOWEST, AttentionOptions, Queries, Stored, dot
from specjax.kernels.tpu import tiles
from specjax.kernels.xla.operations import rotate

CHUNK = 256  # slots
QUERIES = 512  # in a tile, at most
BLOCK_BYTES = (2**20, 2**19, 2**21, 2**22)  # of keys, for each variant. A smaller read is not at full speed


class AttentionTiling(NamedTuple):
    queries: int
    bundles: int
    slots: int


def tiling(q: jax.ShapeDtypeStruct, capacity: int, how: AttentionOptions) -> AttentionTiling:
    """For queries [B, bundles, Q, width]. Each of a chip's cores gets bundles of its own."""
    (_, bundles, queries, width), chunk = q.shape, min(CHUNK, capacity)
    queries = min(tiles.round_up(queries, tiles.SUBLANES), QUERIES * tiles.LANES // max(width, tiles.LANES))
    queries = max(queries // tiles.SUBLANES, 1) * tiles.SUBLANES

    def fits(some: int, slots: int) -> bool:
        moved = 4 * tiles.vmem_bytes((some, queries + slots, width), q.dtype)
        sums = tiles.vmem_bytes((some, queries, width + 4 * tiles.LANES), jnp.float32)  # with the sinks
        bounds = tiles.vmem_bytes((queries, 6 * tiles.LANES), jnp.float32)
        return moved + sums + bounds <= tiles.budget()

    cores = tiles.chip().num_cores
    some = tiles.largest_part(bundles, lambda some: some * cores <= bundles and fits(some, chunk))
    wanted = min(
        BLOCK_BYTES[how.variant] // (some * width * q.dtype.itemsize), how.window or capacity, capacity
    )
    sizes = [slots for slots in range(chunk, wanted + 1, chunk) if fits(some, slots)]
    return AttentionTiling(queries, some, max(sizes, default=chunk))


class Visibility(NamedTuple):
    """What each query sees: the slots from `lowest` up to `below`, and those of the tree that `mask` has."""

    lowest: Int[Array, "B Q 1"]
    below: Int[Array, "B Q 1"]
    mask: Float[Array, "B Q M"] | None


class Schedule(NamedTuple):
    """For each tile of each row's queries, the slots that it can see and the blocks that hold them."""

    first: Int[Array, " tiles"]
    end: Int[Array, " tiles"]
    base: Int[Array, " tiles"]  # of the tree
    blocks: Int[Array, " tiles"]
    wrapped: Int[Array, " tiles"]  # those of them that lie at a ring's start
    gap: Int[Array, " tiles"]  # dead blocks before the others

    def block(self, tile: Array, step: Array) -> Array:
        """Past the last one it stays there, and Pallas does not read a block twice running."""
        step = jnp.maximum(jnp.minimum(step, self.blocks[tile] - 1), 0)
        return jnp.where(step < self.wrapped[tile], step, step + self.gap[tile])


def _sight(nodes: Queries, window: int, per_node: int, size: int, dtype: jnp.dtype) -> Visibility:
    node, tree, mask = jnp.arange(nodes.q.shape[1]), nodes.tree, None
    position = nodes.start[:, None] + node
    live, below = node < nodes.count[:, None], position + 1
    if tree is not None:
        position, below = tree.base[:, None] + tree.depth - 1, tree.base[:, None]
        mask = (tree.ages >= 0) & (tree.ages < window if window else True)
        mask = jnp.pad(mask, ((0, 0), (0, 0), (0, -mask.shape[2] % tiles.LANES))).astype(dtype)
    lowest = (position - window + 1).clip(0, below) if window else jnp.zeros_like(position)

    def by_query(x: Array) -> Array:
        x = x.repeat(per_node, 1)
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0)))

    return jax.tree.map(by_query, Visibility(lowest[..., None], jnp.where(live, below, 0)[..., None], mask))


def _schedule(
    nodes: Queries, sight: Visibility, per_node: int, tile: AttentionTiling, capacity: int, wraps: bool
) -> Schedule:
    lowest, below = (x.reshape(len(x), -1, tile.queries) for x in sight[:2])  # type: ignore[union-attr]
    live = jnp.arange(lowest[0].size).reshape(lowest.shape[1:]) < per_node * nodes.count[:, None, None]
    if nodes.tree is None:
        end = below.max(2)
    else:
        end = jnp.where(live.any(2), (nodes.start + nodes.count)[:, None], 0)
    end = end if wraps else jnp.minimum(end, capacity)
    first = jnp.minimum(jnp.where(live, lowest, end[..., None]).min(2), end)
    oldest, newest = first % capacity // tile.slots, (end - 1) % capacity // tile.slots
    laps = first // capacity < (end - 1) // capacity
    wrapped = jnp.where(laps, newest + 1, 0)
    gap = jnp.maximum(oldest - wrapped, 0)
    blocks = jnp.where(first < end, jnp.where(laps, pl.cdiv(capacity, tile.slots), newest + 1) - gap, 0)
    base = jnp.zeros_like(end) + (0 if nodes.tree is None else nodes.tree.base[:, None])
    return Schedule(*(x.ravel().astype(jnp.int32) for x in (first, end, base, blocks, wrapped, gap)))


def attend(nodes: Queries, stored: Stored, how: AttentionOptions) -> Float[Array, "B N heads D"]:
    """The nodes' own entries are stored already."""
    (rows, length, heads, dim), (_, capacity, width), dtype = nodes.q.shape, stored[0].shape, stored[0].dtype
    kv_heads, aligned = width // dim, tiles.LANES // math.gcd(dim, tiles.LANES)
    together = kv_heads if kv_heads % aligned else aligned
    bundles, per_node = kv_heads // together, heads // kv_heads * together
    is_own = jnp.eye(together, dtype=bool)[:, None, :, None]

    q = rotate(nodes.q, nodes.rotation).astype(dtype).reshape(rows, length, bundles, together, -1, 1, dim)
    q = jnp.where(is_own, q, 0).swapaxes(1, 2).reshape(rows, bundles, length * per_node, together * dim)
    tile = tiling(jax.ShapeDtypeStruct(q.shape, dtype), capacity, how)
    padding = (0, 0), (0, -q.shape[2] % tile.queries), (0, 0)
    sinks = None
    if nodes.sinks is not None:
        sinks = jnp.pad(jnp.tile(nodes.sinks.reshape(bundles, per_node, 1), (1, length, 1)), padding)
    sight = _sight(nodes, how.window, per_node, tile.queries, dtype)
    walk = _schedule(nodes, sight, per_node, tile, capacity, how.wraps)
    mixed = _read(jnp.pad(q, ((0, 0), *padding)), stored, sight, sinks, walk, tile, how)
    mixed = mixed[:, :, : q.shape[2]].reshape(rows, bundles, length, together, -1, together, dim)
    return jnp.where(is_own, mixed, 0).sum(5).swapaxes(1, 2).reshape(nodes.q.shape)


def _read(
    q: Float[Array, "B bundles Q width"],
    stored: Stored,
    sight: Visibility,
    sinks: Float32[Array, "bundles Q 1"] | None,
    walk: Schedule,
    tile: AttentionTiling,
    how: AttentionOptions,
) -> Float[Array, "B bundles Q width"]:
    (rows, bundles, queries, width), capacity = q.shape, stored[0].shape[1]
    tiles_in_row, chunk = queries // tile.queries, min(CHUNK, capacity)

    def kernel(
        walk: Schedule, q: jax.Ref, stored: Stored, sight: Visibility, sinks: jax.Ref | None, *refs: jax.Ref
    ) -> None:
        (out, peak, total, mixed), step = refs, pl.program_id(3)
        at = pl.program_id(0) * tiles_in_row + pl.program_id(1)
        first, end, block = walk.first[at], walk.end[at], walk.block(at, step)

        @pl.when(step == 0)
        def begin() -> None:
            peak[...] = jnp.full(peak.shape, LOWEST, jnp.float32) if sinks is None else sinks[...]
            total[...] = jnp.full(total.shape, sinks is not None, jnp.float32)
            mixed[...] = jnp.zeros(mixed.shape, jnp.float32)

        def read_chunk(index: Array, _: None) -> None:
            def slots(shape: tuple[int, int], axis: int) -> Array:
                """In a ring, a place holds the latest slot that falls on it. -1 is past the cache's end."""
                offset = block * tile.slots + index * chunk
                place = slot = offset + jax.lax.broadcasted_iota(jnp.int32, shape, axis)
                if how.wraps:
                    slot += jax.lax.div(end - 1, capacity) * capacity
                    slot = jnp.where(slot < end, slot, slot - capacity)
                return jnp.where(place < capacity, slot, -1)

            slot = slots((tile.queries, chunk), 1)
            visible = (slot >= sight.lowest[...]) & (slot < sight.below[...])
            if sight.mask is not None:  # a matmul shifts it along the lanes, by a number that is not static
                shape = sight.mask.shape[1], chunk
                is_node = slots(shape, 1) - walk.base[at] == jax.lax.broadcasted_iota(jnp.int32, shape, 0)
                visible |= dot(sight.mask[...], jnp.where(is_node, 1.0, 0.0).astype(q.dtype), 0) > 0.5
            slot = slots((chunk, width), 0)
            is_live = (slot >= first) & (slot < end)  # any other may hold a NaN, which no weight would hide
            within = pl.ds(pl.multiple_of(index * chunk, chunk), chunk)
            for each in range(tile.bundles):
                keys, values = (half[within, pl.ds(each * width, width)] for half in stored)
                values = jnp.where(is_live, values.astype(jnp.float32), 0.0).astype(q.dtype)
                scores = jnp.where(visible, dot(q[each], keys) * how.scale, 10 * LOWEST)
                higher = jnp.maximum(peak[each], scores.max(1, keepdims=True))
                weights, fade = jnp.exp(scores - higher), jnp.exp(peak[each] - higher)
                total[each] = total[each] * fade + weights.sum(1, keepdims=True)
                mixed[each] = mixed[each] * fade + dot(weights, values, 0)
                peak[each] = higher

        @pl.when(step < walk.blocks[at])
        def read_block() -> None:
            filled = jnp.minimum(jnp.minimum(end, capacity) - block * tile.slots, tile.slots)
            jax.lax.fori_loop(0, jax.lax.div(filled + chunk - 1, chunk), read_chunk, None)

        @pl.when(step == pl.num_programs(3) - 1)
        def finish() -> None:
            out[...] = (mixed[...] / jnp.maximum(total[...], 1e-9)).astype(out.dtype)

    def block_at(row: Array, index: Array, part: Array, step: Array, walk: Schedule) -> tuple[Array, ...]:
        return row, walk.block(row * tiles_in_row + index, step), part

    def of_queries(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, tile.queries, x.shape[2]), lambda row, index, *_: (row, index, 0))

    sums = tile.bundles, tile.queries
    in_q = pl.BlockSpec((None, *sums, width), lambda row, index, part, *_: (row, part, index, 0))
    in_cache = pl.BlockSpec((None, tile.slots, tile.bundles * width), block_at)
    in_sinks = (
        None if sinks is None else pl.BlockSpec((*sums, 1), lambda _, index, part, *__: (part, index, 0))
    )
    return tiles.launch(
        kernel,
        "attend",
        grid=(rows, tiles_in_row, bundles // tile.bundles, jnp.maximum(walk.blocks.max(), 1)),
        scalars=walk,
        inputs=(
            (q, stored, sight, sinks),
            (in_q, (in_cache,) * 2, jax.tree.map(of_queries, sight), in_sinks),
        ),
        results=(jax.ShapeDtypeStruct(q.shape, q.dtype), in_q),
        scratch=[pltpu.VMEM((*sums, lanes), jnp.float32) for lanes in (1, 1, width)],
    )
