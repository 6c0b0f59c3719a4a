"""Writes a few slots of caches in place: a pass's new entries, or a tree's accepted path.

Memory is written in whole tiles, so each tile is read, changed and put back. Entries reach their slots
through a matmul with a matrix of zeros and ones, which is exact, and needs no unaligned copy.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from specjax.kernels.cache import SLOT_BLOCK as TILE
from specjax.kernels.pallas.backend import dot
from specjax.kernels.tpu import tiles

Halves = Sequence[Float[Array, "B S W"]]  # keys or values, of any layers
AT_ONCE = 16  # halves in one launch


def _nodes_by_place(start: Int[Array, " B"], nodes: int, capacity: int, wraps: bool) -> Int[Array, "B P"]:
    """For each place in the tiles that so many nodes can touch, the node that falls on it."""
    places = min(tiles.round_up(nodes + TILE - 1, TILE), capacity)
    node = (start[:, None] // TILE * TILE + jnp.arange(places)) % capacity - start[:, None]
    return node % capacity if wraps else node


def store(
    stored: Halves,
    new: Sequence[Float[Array, "B N W"]],
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    wraps: bool,
) -> list[Float[Array, "B S W"]]:
    nodes = new[0].shape[1]
    node = _nodes_by_place(start, nodes, stored[0].shape[1], wraps)
    live, padding = (jnp.arange(nodes) < count[:, None])[..., None], (0, -nodes % tiles.SUBLANES)
    new = [jnp.pad(jnp.where(live, x, 0).astype(stored[0].dtype), ((0, 0), padding, (0, 0))) for x in new]
    return _rewrite("store", stored, new, start, jnp.where(node < count[:, None], node, -1))


def commit(
    stored: Halves, start: Int[Array, " B"], path: Int[Array, "B N"], count: Int[Array, " B"], wraps: bool
) -> list[Float[Array, "B S W"]]:
    node = _nodes_by_place(start, path.shape[1], stored[0].shape[1], wraps)
    source = jnp.take_along_axis(path, node, 1, mode="clip") + start[:, None] % TILE
    source = jnp.where((node >= 0) & (node < count[:, None]), source, -1)
    groups = (stored[first : first + AT_ONCE] for first in range(0, len(stored), AT_ONCE))
    return [x for some in groups for x in _rewrite("commit", some, [], start, source)]


def _rewrite(
    name: str,
    stored: Halves,
    new: Sequence[Float[Array, "B N W"]],
    start: Int[Array, " B"],
    source: Int[Array, "B P"],
) -> list[Float[Array, "B S W"]]:
    """Each place takes the row of `new` that `source` names, unless that is negative.

    With no `new`, the rows are the tiles' own. An entry only ever moves down, so the last tile goes first.
    """
    (rows, capacity, width), dtype, steps = stored[0].shape, stored[0].dtype, source.shape[1] // TILE
    entries = new[0].shape[1] if new else source.shape[1]

    def fits(registers: int) -> bool:
        each = tiles.vmem_bytes((4 * TILE + 2 * entries, registers * tiles.LANES), dtype)
        return len(stored) * each <= tiles.budget()

    lanes = width if width % tiles.LANES else tiles.largest_part(width // tiles.LANES, fits) * tiles.LANES

    def kernel(_: jax.Ref, old: list, new: list, source: jax.Ref, results: list, passed: list) -> None:
        step, wanted = pl.program_id(2), source[...]

        @pl.when(step == 0)
        def clear() -> None:
            for ref in passed:
                ref[...] = jnp.zeros(ref.shape, dtype)

        choice = jnp.where(wanted == jax.lax.broadcasted_iota(jnp.int32, (TILE, entries), 1), 1.0, 0.0)
        changes = jnp.broadcast_to(wanted, (TILE, lanes)) >= 0
        for before, pool, after in zip(old, new or passed, results, strict=True):
            tile = before[...].astype(jnp.float32)
            if not new:  # a dead slot may hold anything, and zero times infinity is not zero
                place = pl.ds(pl.multiple_of((steps - 1 - step) * TILE, TILE), TILE)
                pool[place, :] = jnp.where(jnp.abs(tile) < jnp.inf, tile, 0.0).astype(dtype)
            after[...] = jnp.where(changes, dot(choice, pool[...], 0), tile).astype(dtype)

    def tile_at(row: Array, part: Array, step: Array, first: jax.Ref) -> tuple[Array, Array, Array]:
        return row, jax.lax.rem(first[row] + steps - 1 - step, capacity // TILE), part

    in_cache = [pl.BlockSpec((None, TILE, lanes), tile_at)] * len(stored)
    in_new = [pl.BlockSpec((None, entries, lanes), lambda row, part, *_: (row, 0, part))] * len(new)
    in_source = pl.BlockSpec((None, TILE, 1), lambda row, _, step, __: (row, steps - 1 - step, 0))
    return tiles.launch(
        kernel,
        name,
        grid=(rows, width // lanes, steps),
        scalars=start % capacity // TILE,
        inputs=((list(stored), list(new), source[..., None]), (in_cache, in_new, in_source)),
        results=(([jax.ShapeDtypeStruct(x.shape, dtype) for x in stored],), (in_cache,)),
        scratch=([] if new else [pltpu.VMEM((entries, lanes), dtype)] * len(stored),),
        in_place=len(stored),
    )[0]
