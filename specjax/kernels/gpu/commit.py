"""Moves a tree's accepted path to a chain's slots, in many caches at once. XLA takes two kernels for each."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from specjax.kernels.gpu import tiles

AT_ONCE = 16  # arrays in one launch, which has a branch for each


def commit(
    stored: Sequence[Float[Array, "B kv_heads S D"]],
    start: Int[Array, " B"],
    path: Int[Array, "B N"],
    count: Int[Array, " B"],
    wraps: bool,
) -> list[Float[Array, "B kv_heads S D"]]:
    rows, kv_heads, capacity, dim = stored[0].shape

    def kernel(_: list[jax.Ref], start: jax.Ref, path: jax.Ref, count: jax.Ref, *stored: jax.Ref) -> None:
        head, index, row = map(pl.program_id, range(3))
        node, lane = jnp.arange(tiles.covering(path.shape[1]))[:, None], jnp.arange(tiles.covering(dim))[None]
        source = tiles.load(path, (row, node), node < count[row])
        moves, first = (node < count[row]) & (source != node) & (lane < dim), start[row]

        old, new = (jax.lax.rem(first + x, capacity) if wraps else first + x for x in (source, node))

        def move(ref: jax.Ref) -> None:
            entries = tiles.load(ref, (row, head, old, lane), moves)
            tiles.barrier()  # one node's old slot may be another's new one
            tiles.store(ref, (row, head, new, lane), entries, moves)

        for number, ref in enumerate(stored):
            pl.when(index == number)(functools.partial(move, ref))

    moved = []
    for first in range(0, len(stored), AT_ONCE):
        some = list(stored[first : first + AT_ONCE])
        in_place = {index: index for index in range(len(some))}
        call = tiles.launch(kernel, "commit", some, (kv_heads, len(some), rows), aliases=in_place)
        moved += call(some, start, path, count)
    return moved
