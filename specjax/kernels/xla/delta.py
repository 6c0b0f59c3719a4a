"""The gated delta rule (Yang et al., 2025) in its chunked form, with ancestry in the place of order."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import Branches
from specjax.core.trees import pick
from specjax.kernels.cache import Pending, Recurrent
from specjax.kernels.operands import DeltaWeights

CHUNK = 64  # nodes of a chain that are solved for at once
Inputs = tuple[Float32[Array, "B N _ _"], ...]  # q, k and v
Results = tuple[Float32[Array, "B N heads Dv"], Float32[Array, "B N heads Dv"]]  # outputs and updates
_einsum = functools.partial(jnp.einsum, precision="highest")


class Nodes(NamedTuple):
    q: Float32[Array, "B N key_heads Dk"]
    k: Float32[Array, "B N key_heads Dk"]
    v: Float32[Array, "B N heads Dv"]
    log_decay: Float32[Array, "B N heads"]
    strength: Float32[Array, "B N heads"]


def _nodes(lagged: list[list[Array]], a: Array, b: Array, weights: DeltaWeights) -> Nodes:
    """`lagged` has, for q, k and v, each node's input and then those of the tokens before it."""
    q, k, v = (
        jax.nn.silu(sum(x * taps[:, -1 - lag].reshape(x.shape[2:]) for lag, x in enumerate(inputs)))
        for inputs, taps in zip(lagged, weights.taps, strict=True)
    )
    q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    log_decay = -jnp.exp(weights.log_rate) * jax.nn.softplus(a + weights.bias)
    return Nodes(q * q.shape[3] ** -0.5, k, v, log_decay, jax.nn.sigmoid(b))


def _for_each_head(x: Float32[Array, "B N key_heads D"], heads: int) -> Float32[Array, "B N heads D"]:
    return x.repeat(heads // x.shape[2], 2)


def _inverse(lower: Float32[Array, "... N N"]) -> Float32[Array, "... N N"]:
    """Of the identity plus the part below the diagonal, by diagonal blocks that double.

    It is all matmuls, which shard and fit in a CUDA graph, as a library's triangular solve may not.
    """
    index = jnp.arange(lower.shape[-1])
    inverse = jnp.broadcast_to(jnp.eye(len(index)), lower.shape)
    for level in range((len(index) - 1).bit_length()):
        block = index >> level
        joins = jnp.where((block[:, None] == block + 1) & (block % 2 == 0), lower, 0)
        inverse -= _einsum("...ij,...jk,...kl->...il", inverse, joins, inverse) if level else joins
    return inverse


def _chunk(
    state: Float32[Array, "B heads Dk Dv"],
    nodes: Nodes,
    sees: Bool[Array, "B N N"],
    sees_state: Bool[Array, "B N"],
) -> tuple[Float32[Array, "B heads Dk Dv"], Results]:
    """Also gives the state after the last node."""
    q, k = (_for_each_head(x, nodes.v.shape[2]) for x in nodes[:2])
    on_path = jnp.where(sees[:, None], nodes.log_decay.swapaxes(1, 2)[:, :, None], 0)
    # Summed over the nodes between the two, as a difference of two long sums would lose digits.
    between = _einsum("bhim,bjm->bhij", on_path, (~sees).astype(jnp.float32))
    decay = jnp.where(sees[:, None], jnp.exp(between), 0)
    kept = (jnp.exp(on_path.sum(-1)).swapaxes(1, 2) * sees_state[..., None])[..., None]
    recalled = kept * _einsum("xbnhk,bhkv->xbnhv", jnp.stack([k, q]), state)
    overlaps = decay * _einsum("xbihk,bjhk->xbhij", jnp.stack([k, q]), k)
    inverse = _inverse(nodes.strength.swapaxes(1, 2)[..., None] * overlaps[0])
    updates = _einsum("bhij,bjhv->bihv", inverse, nodes.strength[..., None] * (nodes.v - recalled[0]))
    outputs = recalled[1] + _einsum("bhij,bjhv->bihv", overlaps[1], updates)
    added = _einsum("bjhk,bjhv->bhkv", k * decay[:, :, -1].swapaxes(1, 2)[..., None], updates)
    return kept[:, -1, ..., None] * state + added, (outputs, updates)


def _chains(state: Float32[Array, "B heads Dk Dv"], nodes: Nodes, reach: Int[Array, "B N"]) -> Results:
    """Each node follows the `reach` places before it. The state stands for all before the first."""
    (rows, length), size = reach.shape, min(reach.shape[1], CHUNK)
    age = jnp.arange(size)[:, None] - jnp.arange(size)

    def step(state: Array, chunk: tuple[Nodes, Array]) -> tuple[Array, Results]:
        nodes, reach = chunk
        return _chunk(state, nodes, (age >= 0) & (age <= reach[..., None]), reach > jnp.arange(size))

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    if length == size:
        return step(state, (nodes, reach))[1]
    _, results = jax.lax.scan(jax.checkpoint(step), state, jax.tree.map(in_chunks, (nodes, reach)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :length], results)


def over_texts(
    inputs: Inputs, a: Array, b: Array, weights: DeltaWeights, positions: Int[Array, "B N"]
) -> Float32[Array, "B N heads Dv"]:
    lags, (q, _, v) = range(weights.taps[0].shape[1]), inputs
    lagged = [
        [jnp.where(positions[..., None, None] >= lag, jnp.roll(x, lag, 1), 0) for lag in lags] for x in inputs
    ]
    nothing = jnp.zeros((len(v), v.shape[2], q.shape[3], v.shape[3]))
    return _chains(nothing, _nodes(lagged, a, b, weights), positions)[0]


def parents_of(branches: Branches | None, rows: int, nodes: int) -> Int[Array, "B N"]:
    """The root's is -1."""
    node = jnp.arange(nodes, dtype=jnp.int32)
    if branches is None:
        return jnp.broadcast_to(node - 1, (rows, nodes))
    if branches[1].shape[2] != nodes:
        raise ValueError("a recurrent layer reads a tree whole, and not a depth at a time")
    return jnp.where(branches[1] & (node < node[:, None]), node, -1).max(-1)


def _where_live(count: Int[Array, " B"], x: Array) -> Array:
    live = jnp.arange(x.shape[1]) < count[:, None]
    return jnp.where(live.reshape(*live.shape, *[1] * (x.ndim - 2)), x, 0)


def verify(
    inputs: Inputs,
    a: Array,
    b: Array,
    weights: DeltaWeights,
    cache: Recurrent,
    count: Int[Array, " B"],
    branches: Branches | None,
) -> tuple[Float32[Array, "B N heads Dv"], Recurrent]:
    (rows, length, _), lags = a.shape, cache.recent[0].shape[2]
    parents, places = parents_of(branches, rows, length), [jnp.tile(jnp.arange(length), (rows, 1))]
    for _ in range(lags):  # places below 0 are in the cache
        places.append(jnp.where(places[-1] > 0, pick(parents, places[-1]), places[-1] - 1))

    def lagged(recent: Array, x: Array) -> list[Array]:
        both = jnp.concatenate([recent.swapaxes(1, 2), x], 1)
        if branches is None:
            return [both[:, lags - lag :][:, :length] for lag in range(lags + 1)]
        return [pick(both, lags + place) for place in places]

    nodes = _nodes(list(map(lagged, cache.recent, inputs)), a, b, weights)
    nodes = jax.tree.map(functools.partial(_where_live, count), nodes)
    if branches is None:
        outputs, updates = _chains(cache.state, nodes, places[0] + 1)
    else:
        _, (outputs, updates) = _chunk(cache.state, nodes, branches[1], jnp.ones((rows, length), bool))
    return outputs, replace(cache, pending=Pending(inputs, nodes.k, updates, nodes.log_decay))


def commit(cache: Recurrent, path: Int[Array, "B N"], count: Int[Array, " B"]) -> Recurrent:
    accepted = jax.tree.map(lambda x: _where_live(count, pick(x, path)), cache.pending)
    onwards = jnp.pad(jax.lax.cumsum(accepted.log_decays, 1, reverse=True), ((0, 0), (0, 1), (0, 0)))
    keys = _for_each_head(accepted.keys, cache.state.shape[1]) * jnp.exp(onwards[:, 1:, :, None])
    added = _einsum("bnhk,bnhv->bhkv", keys, accepted.updates)

    def shifted(recent: Array, x: Array) -> Array:
        both = jnp.concatenate([recent.swapaxes(1, 2), x], 1)
        return pick(both, count[:, None] + jnp.arange(recent.shape[2])).swapaxes(1, 2)

    state = jnp.exp(onwards[:, 0, :, None, None]) * cache.state + added
    return replace(
        cache, state=state, recent=tuple(map(shifted, cache.recent, accepted.inputs)), pending=None
    )
