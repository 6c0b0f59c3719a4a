"""The target's own log-probabilities, before any processor or setting."""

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
