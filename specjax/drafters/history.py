"""Drafts what followed the text's end elsewhere: in the text itself, and in other answers to its prompt.

The idea is that of SuffixDecoding (Oliaro et al., 2025). The longest matches each give a continuation, and
those that agree share their nodes. A token's probability interpolates its counts over the matches' lengths.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from specjax.core import trees
from specjax.core.protocols import Context, Draft, Drafter, PyTree
from specjax.core.protocols.answers import LONGEST_MATCH
from specjax.core.trees import pick
from specjax.drafters.lookup import match_lengths

MATCHES = 64
ANSWERS = 8  # a row reads so many siblings, and so many times its capacity of earlier answers
# By a match's length: how many counts the shorter matches' estimate is worth. See experiments/history.py.
PRIOR = (60, 3, 7, 12, 12, 12, 3)


class _Paths(NamedTuple):
    """A continuation for each of K matches."""

    tokens: Int[Array, "B D K"]
    probs: Float32[Array, "B D K"]  # given the tokens before; 0 past a continuation's end
    first: Int[Array, "B D K"]  # the first continuation that is the same so far, which stands for the node


def _continuations(context: Context, depth: int, count: int) -> tuple[Int[Array, "B D K"], Int[Array, "B K"]]:
    """After the longest matches, the latest of equals, with -1 past an answer's end. And their lengths."""
    rows, capacity = context.tokens.shape
    own = jnp.where(jnp.arange(capacity) < context.length[:, None], context.tokens, -1)
    others = context.earlier_answers(ANSWERS * capacity), context.siblings(ANSWERS - 1).reshape(rows, -1)
    text = jnp.concatenate([*others, jnp.full((rows, 1), -1), own], 1)
    size = text.shape[1]
    matched = jnp.where(text >= 0, match_lengths(text, context.last(LONGEST_MATCH)), -1)
    source = jax.lax.top_k(matched + jnp.arange(size) / size, min(count, size))[1]
    # A copy that reaches the end of its own text goes on from its start, which continues a repetition.
    period = jnp.where(source >= size - capacity, size - capacity + context.length[:, None] - source, depth)
    places = source[:, None] + jnp.arange(depth)[:, None] % jnp.maximum(period, 1)[:, None]
    return pick(text, places.reshape(rows, -1)).reshape(places.shape), pick(matched, source)


def _paths(context: Context, depth: int, count: int) -> _Paths:
    tokens, matched = _continuations(context, depth, count)
    index, step = jnp.arange(tokens.shape[2]), jnp.arange(depth)[:, None]
    is_real = (tokens < 0).cumsum(1) == 0

    # For each two continuations: do they have the same parent at a depth, and the same node?
    shared = jnp.where(tokens[..., None] != tokens[:, :, None], step[..., None], depth).min(1)[:, None]
    has_parent, has_node = shared >= step[..., None], shared > step[..., None]
    first = jnp.where(has_node, index, len(index)).min(-1)

    reaches = is_real[..., None] & ((matched[:, None] + step)[..., None] >= jnp.arange(len(PRIOR)))
    votes, voters = (x.astype(jnp.float32) @ reaches.astype(jnp.float32) for x in (has_node, has_parent))
    probs = jnp.zeros(tokens.shape)
    for length, prior in enumerate(PRIOR):
        probs = (votes[..., length] + prior * probs) / (voters[..., length] + prior)
    return _Paths(jnp.maximum(tokens, 0), probs * is_real, first)


def likeliest_chain(
    context: Context, depth: int, count: int = MATCHES
) -> tuple[Int[Array, "B D"], Float32[Array, "B D"]]:
    """The continuation with the most expected tokens, and each one's probability."""
    paths = _paths(context, depth, count)
    best = paths.probs.cumprod(1).sum(1).argmax(1)[:, None, None]
    tokens, probs = (jnp.take_along_axis(x, best, 2)[..., 0] for x in paths[:2])
    return tokens, probs


class HistoryDrafter(Drafter):
    """What `draft="history"` names. It weighs the `matches` longest matches."""

    reads_history = True

    def __init__(self, matches: int = MATCHES) -> None:
        self.matches = matches

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        effort, parents = context.effort, None
        if effort and effort.branches:
            depth = min(effort.depth or width, width)
            paths, rows = _paths(context, depth, max(self.matches, width)), len(context.length)
            index = jnp.arange(paths.first.shape[2])
            before = jnp.roll(paths.first, 1, 1) + (jnp.arange(depth)[:, None] - 1) * len(index)
            path_probs = paths.probs.cumprod(1) * (paths.first == index)
            chosen, path_probs, parents = trees.likeliest_nodes(path_probs, before, width)
            tokens, probs = (pick(x.reshape(rows, -1), chosen) for x in paths[:2])
        else:
            tokens, probs = likeliest_chain(context, width, self.matches)
            path_probs = probs.cumprod(1)
        valid = (path_probs > 0) & (path_probs >= (effort.least_node if effort else 0))
        return Draft(tokens, valid, parents=parents, probs=probs if context.is_traced else None), state
