"""Attention over packed sequences with its gradient, in memory that is linear in their length.

As in FlashAttention-2 (Dao, 2023), the backward pass computes the scores again from the softmax's divisor.
That divisor is a result too, with a gradient, because a head's later passes add to it. cuDNN's has none.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.gpu import tiles

# Inside the kernels a key-value head's queries are one sequence, in which query i belongs to node i // G.
Queries = Float[Array, "B kv_heads NG D"]
Keys = Float[Array, "B kv_heads N D"]
PerQuery = Float32[Array, "B kv_heads NG"]


def attend_to_texts(
    queries: Float32[Array, "B N kv_heads G D"],
    keys: Float[Array, "B N kv_heads D"],
    values: Float[Array, "B N kv_heads D"],
    reach: Int[Array, "B N"],
) -> tuple[Float32[Array, "B N kv_heads G D"], Float32[Array, "B N kv_heads G 1"]]:
    """No node may reach further back than the one before it."""
    rows, length, kv_heads, group, dim = queries.shape
    size, padding = tiles.block_and_stages(dim, keys.dtype)[0], tiles.covering(dim) - dim

    def by_head(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 3), (0, padding)])
        return x.swapaxes(1, 2).reshape(rows, kv_heads, -1, dim + padding)

    def by_node(x: Array) -> Array:
        return x.reshape(rows, kv_heads, -1, group, x.shape[-1]).swapaxes(1, 2)[:, :length, ..., :dim]

    reach = jnp.pad(reach, ((0, 0), (0, -length % size)))
    oldest = (jnp.arange(reach.shape[1]) + 1 - reach).repeat(group, 1).astype(jnp.int32)
    mixed, log_total = _attend(by_head(queries), by_head(keys), by_head(values), oldest)
    return by_node(mixed), by_node(log_total[..., None])


class _Program:
    """One tile of one head, in any of the three kernels."""

    def __init__(self, q: jax.Ref, k: jax.Ref, oldest: jax.Ref) -> None:
        self.tile, self._head, self.row = map(pl.program_id, range(3))
        self.size, self.group = tiles.block_and_stages(k.shape[3], k.dtype)[0], q.shape[2] // k.shape[2]
        self._oldest = oldest

    def at(self, tile: Array) -> tuple[Array, Array, pl.Slice | slice]:
        return self.row, self._head, pl.ds(tile * self.size, self.size)

    def key_tiles(self) -> tuple[Array, Array]:
        """Those that this tile of queries sees."""
        first = jax.lax.div(self._oldest[self.row, self.tile * self.size], self.size)
        return first, jax.lax.div(self.tile, self.group) + 1

    def visible(self, queries: Array, keys: Array) -> Bool[Array, "Q S"]:
        node = jax.lax.div(queries * self.size + jnp.arange(self.size), self.group)
        oldest = self._oldest[self.row, pl.ds(queries * self.size, self.size)]
        key = (keys * self.size + jnp.arange(self.size))[None]
        return (key >= oldest[:, None]) & (key <= node[:, None])

    def weights_and_gradient(
        self, refs: tuple[jax.Ref, ...], queries: Array, keys: Array
    ) -> tuple[Array, Array]:
        """The softmax, and the gradient of its scores."""
        (q, k, v, log_total, by_mixed, offset), here, there = refs, self.at(queries), self.at(keys)
        scores = tiles.dot(q[here], k[there]) - log_total[here][:, None]
        weights = jnp.exp(jnp.where(self.visible(queries, keys), scores, tiles.LOWEST))
        return weights, weights * (tiles.dot(by_mixed[here], v[there]) - offset[here][:, None])


def _forward_kernel(
    q: jax.Ref, k: jax.Ref, v: jax.Ref, oldest: jax.Ref, out: jax.Ref, log_total: jax.Ref
) -> None:
    program = _Program(q, k, oldest)
    here = program.at(program.tile)
    queries = q[here]

    def block(keys: Array) -> tuple[Array, Array, Array]:
        scores = tiles.dot(queries, k[program.at(keys)])
        return scores, program.visible(program.tile, keys), v[program.at(keys)]

    peak, total, mixed = tiles.online_softmax(queries.shape, *program.key_tiles(), block)
    total = jnp.maximum(total, 1e-9)
    out[here], log_total[here] = mixed / total[:, None], peak + jnp.log(total)


def _by_queries_kernel(refs: tuple[jax.Ref, ...], oldest: jax.Ref, out: jax.Ref) -> None:
    program = _Program(refs[0], refs[1], oldest)

    def add(keys: Array, total: Array) -> Array:
        _, by_scores = program.weights_and_gradient(refs, program.tile, keys)
        return total + tiles.dot(by_scores, refs[1][program.at(keys)], 0)

    zeros = jnp.zeros((program.size, out.shape[3]), jnp.float32)
    out[program.at(program.tile)] = jax.lax.fori_loop(*program.key_tiles(), add, zeros)


def _by_entries_kernel(refs: tuple[jax.Ref, ...], oldest: jax.Ref, ends: jax.Ref, *outs: jax.Ref) -> None:
    program = _Program(refs[0], refs[1], oldest)

    def add(queries: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, by_scores = program.weights_and_gradient(refs, queries, program.tile)
        here = program.at(queries)
        by_keys = totals[0] + tiles.dot(by_scores.T, refs[0][here], 0)
        return by_keys, totals[1] + tiles.dot(weights.T, refs[4][here], 0)

    zeros = jnp.zeros((program.size, outs[0].shape[3]), jnp.float32)
    first, end = program.tile * program.group, ends[program.row, program.tile]
    for out, total in zip(outs, jax.lax.fori_loop(first, end, add, (zeros, zeros)), strict=True):
        out[program.at(program.tile)] = total.astype(out.dtype)


def _grid(tiled: Array, keys: Keys) -> tuple[int, int, int]:
    return tiled.shape[2] // tiles.block_and_stages(keys.shape[3], keys.dtype)[0], *keys.shape[1::-1]  # type: ignore[return-value]


@jax.custom_vjp
def _attend(q: Queries, k: Keys, v: Keys, oldest: Int[Array, "B NG"]) -> tuple[Queries, PerQuery]:
    results = jax.ShapeDtypeStruct(q.shape, jnp.float32), jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    call = tiles.launch(_forward_kernel, "attend_to_texts", results, _grid(q, k), stages=2)
    return call(q.astype(k.dtype), k, v, oldest)


def _attend_and_keep(q: Queries, k: Keys, v: Keys, oldest: Array) -> tuple[tuple, tuple]:
    results = _attend(q, k, v, oldest)
    return results, (q.astype(k.dtype), k, v, oldest, *results)


def _gradients(kept: tuple, by_results: tuple[Queries, PerQuery]) -> tuple:
    (q, k, v, oldest, mixed, log_total), (by_mixed, by_log_total) = kept, by_results
    refs = q, k, v, log_total, by_mixed.astype(k.dtype), (by_mixed * mixed).sum(-1) - by_log_total
    result = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    by_q = tiles.launch(_by_queries_kernel, "by_queries", result, _grid(q, k), stages=2)(refs, oldest)

    # For each tile of keys, one past the last tile of queries that sees it.
    size = k.shape[2] // _grid(k, k)[0]
    sees = oldest[:, None, ::size] < jnp.arange(size, k.shape[2] + 1, size)[:, None]
    ends = sees.sum(-1, dtype=jnp.int32)
    results = [jax.ShapeDtypeStruct(k.shape, k.dtype)] * 2
    call = tiles.launch(_by_entries_kernel, "by_entries", results, _grid(k, k), warps=8)
    return by_q, *call(refs, oldest, ends), None


_attend.defvjp(_attend_and_keep, _gradients)
