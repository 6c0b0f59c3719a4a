"""What a round records on request: its tokens' log-probabilities, and every drafted node."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from specjax.core import sampling, trees


class Logprobs(NamedTuple):
    chosen: Float32[Array, "B N"]
    top_tokens: Int[Array, "B N K"]
    top: Float32[Array, "B N K"]


def along(
    logits: Float32[Array, "B N V"],
    path: Int[Array, "B N"],
    tokens: Int[Array, "B N"],
    count: Int[Array, " B"],
    top: int,
) -> Logprobs:
    """Of each committed token, and of the `top` likeliest in its place. Rejected nodes cost nothing."""

    def add(index: Array, found: Logprobs) -> Logprobs:
        own = trees.pick(logits, path[:, index, None])[:, 0]
        total, (best, ids) = jax.nn.logsumexp(own, -1), sampling.top(own, top)
        new = Logprobs(sampling.value_at(own, tokens[:, index]) - total, ids, best - total[:, None])
        return jax.tree.map(lambda old, x: old.at[:, index].set(x), found, new)

    blank = jnp.zeros((*path.shape, top), jnp.float32)
    return jax.lax.fori_loop(0, count.max(), add, Logprobs(blank.sum(-1), blank.astype(jnp.int32), blank))


class Nodes(NamedTuple):
    """A round's drafts. p and q are before any processor or sampling setting."""

    token: Int[Array, "B W"]
    parent: Int[Array, "B W"]
    p: Float32[Array, "B W"]
    q: Float32[Array, "B W"]  # NaN if the drafter gives none
    rank: Int[Array, "B W"]  # among the target's logits, from 1


def of_drafts(
    logits: Float32[Array, "B N V"],
    tokens: Int[Array, "B W"],
    parents: Int[Array, "B W"] | None,
    q: Float32[Array, "B W"] | None,
) -> Nodes:
    parents = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape) if parents is None else parents
    before = trees.pick(logits, parents)
    own = sampling.value_at(before, tokens)
    p, rank = jnp.exp(own - jax.nn.logsumexp(before, -1)), 1 + (before > own[..., None]).sum(-1)
    return Nodes(tokens, parents, p, jnp.full_like(p, jnp.nan) if q is None else q.astype(p.dtype), rank)
