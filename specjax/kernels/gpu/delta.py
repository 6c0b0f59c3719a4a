"""The gated delta rule for a round, in two kernels and one more to commit.

Columns of a head's state do not meet, so each program keeps a few in registers and takes plain steps on them.
A node whose parent was not the last one read walks its path again from the committed state.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float32, Int

from specjax.kernels.gpu import tiles
from specjax.kernels.operands import DeltaWeights
from specjax.kernels.xla.delta import Inputs, Nodes

COLUMNS = 32


class Prepared(NamedTuple):
    """Takes the place of `cache.Pending`. A commit repeats the very steps, so that it rounds as they did."""

    inputs: Inputs
    nodes: Nodes


def _like(arrays: tuple) -> tuple:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), arrays)


def prepare(raw: Nodes, weights: DeltaWeights, recent: Inputs, parents: Int[Array, "B N"]) -> Nodes:
    """From the projections: q, k, v, a and b."""
    (rows, length, heads), lags = raw.strength.shape, recent[0].shape[2]

    def kernel(raw: Nodes, weights: DeltaWeights, recent: Inputs, parents: jax.Ref, out: Nodes) -> None:
        head, node, row = map(pl.program_id, range(3))
        places = [node]
        for _ in range(lags):  # places below 0 are in the cache
            places.append(jnp.where(places[-1] > 0, parents[row, jnp.maximum(places[-1], 0)], places[-1] - 1))

        def convolve(part: int) -> None:
            dim = raw[part].shape[3]
            lane = jnp.arange(tiles.covering(dim))
            total, inside = jnp.zeros(len(lane), jnp.float32), lane < dim
            for lag, place in enumerate(places):
                x = tiles.load(raw[part], (row, place, head, lane), inside & (place >= 0))
                x += tiles.load(recent[part], (row, head, lags + place, lane), inside & (place < 0))
                total += x * tiles.load(weights.taps[part], (head * dim + lane, lags - lag), inside)
            x = jax.nn.silu(total)
            if part < 2:
                x *= jax.lax.rsqrt(((x * x).sum() + 1e-6) * (dim if part == 0 else 1))
            tiles.store(out[part], (row, node, head, lane), x, inside)

        @pl.when(head < raw.q.shape[2])
        def queries_and_keys() -> None:
            convolve(0)
            convolve(1)

        convolve(2)
        at = row, node, head
        time = raw.log_decay[at] + weights.bias[head]
        softplus = jnp.maximum(time, 0) + jnp.log1p(jnp.exp(-jnp.abs(time)))
        out.log_decay[at] = -jnp.exp(weights.log_rate[head]) * softplus  # type: ignore[index]
        out.strength[at] = jax.nn.sigmoid(raw.strength[at])  # type: ignore[index]

    call = tiles.launch(kernel, "delta_inputs", [_like(raw)], (heads, length, rows), warps=1)
    return call(raw, weights, recent, parents)[0]


class _Columns:
    """One program's part of a state."""

    def __init__(self, nodes: Nodes) -> None:
        block, self.head, self.row = map(pl.program_id, range(3))
        (key_heads, key_dim), (heads, dim) = nodes.k.shape[2:], nodes.v.shape[2:]
        self.nodes, self.key_head = nodes, jax.lax.div(self.head, heads // key_heads)
        self.line, self.column = jnp.arange(tiles.covering(key_dim)), block * COLUMNS + jnp.arange(COLUMNS)
        self.is_line, self.is_column = self.line < key_dim, self.column < dim
        self.place = self.row, self.head, self.line[:, None], self.column[None]
        self.inside = self.is_line[:, None] & self.is_column[None]

    def along_lines(self, ref: tiles.Ref, node: Array) -> Float32[Array, "Dk 1"]:
        return tiles.load(ref, (self.row, node, self.key_head, self.line), self.is_line)[:, None]

    def step(self, node: Array, state: Float32[Array, "Dk C"]) -> Float32[Array, "Dk C"]:
        at, key = (self.row, node, self.head), self.along_lines(self.nodes.k, node)
        value = tiles.load(self.nodes.v, (*at, self.column), self.is_column)
        state *= jnp.exp(self.nodes.log_decay[at])
        return state + key * (self.nodes.strength[at] * (value - (state * key).sum(0)))[None]


def _grid(state: Float32[Array, "B heads Dk Dv"]) -> tuple[int, ...]:
    return pl.cdiv(state.shape[3], COLUMNS), state.shape[1], len(state)


def read(
    nodes: Nodes,
    state: Float32[Array, "B heads Dk Dv"],
    count: Int[Array, " B"],
    parents: Int[Array, "B N"],
    sees: Bool[Array, "B N N"] | None,
) -> Float32[Array, "B N heads Dv"]:
    """A node that is not live gets zeros."""

    def kernel(
        nodes: Nodes, state: jax.Ref, count: jax.Ref, parents: jax.Ref, sees: jax.Ref | None, out: jax.Ref
    ) -> None:
        own = _Columns(nodes)
        committed = tiles.load(state, own.place, own.inside)

        def visit(node: Array, state: Array) -> Array:
            is_live, follows = node < count[own.row], parents[own.row, node] == node - 1

            def walk(other: Array, state: Array) -> Array:
                if sees is None:
                    return own.step(other, state)
                is_ancestor = sees[own.row, node, other] > 0
                return jax.lax.cond(is_ancestor, lambda: own.step(other, state), lambda: state)

            first, end = node * follows.astype(jnp.int32), (node + 1) * is_live.astype(jnp.int32)
            state = jax.lax.fori_loop(first, end, walk, jnp.where(follows, state, committed))
            output = jnp.where(is_live, (state * own.along_lines(nodes.q, node)).sum(0), 0.0)
            tiles.store(out, (own.row, node, own.head, own.column), output, own.is_column)
            return state

        jax.lax.fori_loop(0, out.shape[1], visit, committed)

    call = tiles.launch(kernel, "delta_rule", _like((nodes.v,)), _grid(state))
    return call(nodes, state, count, parents, None if sees is None else sees.astype(jnp.int32))[0]


def commit(
    state: Float32[Array, "B heads Dk Dv"],
    recent: Inputs,
    pending: Prepared,
    path: Int[Array, "B N"],
    count: Int[Array, " B"],
) -> tuple[Float32[Array, "B heads Dk Dv"], Inputs]:
    lags = recent[0].shape[2]

    def kernel(
        _: tuple, pending: Prepared, path: jax.Ref, count: jax.Ref, state: jax.Ref, recent: Inputs
    ) -> None:
        own = _Columns(pending.nodes)
        row, head, accepted = own.row, own.head, count[own.row]
        before = tiles.load(state, own.place, own.inside)
        after = jax.lax.fori_loop(0, accepted, lambda turn, state: own.step(path[row, turn], state), before)
        tiles.store(state, own.place, after, own.inside)

        def shift(kept: Array, new: Array) -> None:
            lag = jnp.arange(tiles.covering(lags))[:, None]
            lane = jnp.arange(tiles.covering(kept.shape[3]))[None]
            turn, inside = accepted + lag - lags, (lag < lags) & (lane < kept.shape[3])
            node = tiles.load(path, (row, turn), (lag < lags) & (turn >= 0))
            entries = tiles.load(new, (row, node, head, lane), inside & (turn >= 0))
            entries += tiles.load(kept, (row, head, accepted + lag, lane), inside & (turn < 0))
            tiles.barrier()  # one input's old place is another's new one
            tiles.store(kept, (row, head, lag, lane), entries, inside)

        for kept, new in zip(recent, pending.inputs, strict=True):
            pl.when((pl.program_id(0) == 0) & (head < kept.shape[1]))(functools.partial(shift, kept, new))

    aliases = {index: index for index in range(1 + len(recent))}
    call = tiles.launch(kernel, "commit_state", _like((state, recent)), _grid(state), aliases=aliases)
    return call((state, recent), pending, path, count)
