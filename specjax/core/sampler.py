"""Prefill and the whole loop, with no host between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Round, Span
from specjax.core.protocols.rounds import TRACE_ROUNDS
from specjax.core.state import Params, State


class Samples(NamedTuple):
    """The new tokens of each row. Past a row's length, `tokens` and `logprobs` are zeros."""

    tokens: Int[Array, "B T"]
    logprobs: Float32[Array, "B T"]  # as `logprobs_mode` says
    lengths: Int[Array, " B"]  # with the end token, if one came
    rounds: Int[Array, " B"]
    failed: Bool[Array, " B"]  # where `generate` would raise an error. Such a row's `logprobs` are NaN


def prefilled(loop: Loop, params: Params, state: State, longest: int, chunk: int) -> State:
    """After all but the last token of each prompt, none of which is longer than `longest`."""
    chunks = -(-(longest - 1) // chunk)
    if not chunks:
        return state
    size, unread = -(-(longest - 1) // chunks), state.rows.length - 1
    prompts = jnp.pad(state.rows.tokens, ((0, 0), (0, size)))

    def read(index: Array, state: State) -> State:
        tokens, start = jax.lax.dynamic_slice_in_dim(prompts, index * size, size, 1), index * size
        span = Span(tokens, jnp.minimum(start, unread), (unread - start).clip(0, size))
        return loop.prefill(params, state, span)

    return jax.lax.fori_loop(0, -(-unread.max() // size), read, state)


def decoded(loop: Loop, params: Params, state: State, most_tokens: int) -> Samples:
    """Runs every row to its end. The loop must record log-probabilities, and the caches must have room."""

    def call(carry: tuple[State, PyTree, Samples]) -> tuple[State, PyTree, Samples]:
        state, learnt, samples = carry
        done = loop.run(params._replace(policy=learnt), state, jnp.int32(TRACE_ROUNDS))
        return done.state, done.policy_params, _with_rounds(samples, done.trace)

    rows = len(state.rows.length)
    tokens, none = jnp.zeros((rows, most_tokens), jnp.int32), jnp.zeros(rows, jnp.int32)
    blank = Samples(tokens, tokens.astype(jnp.float32), none, none, none.astype(bool))
    return jax.lax.while_loop(lambda carry: carry[0].rows.active.any(), call, (state, params.policy, blank))[
        2
    ]


def _with_rounds(samples: Samples, trace: Round) -> Samples:
    """Rounds that did not happen have a count of 0."""
    assert trace.logprobs is not None
    (rows, most_tokens), node = samples.tokens.shape, jnp.arange(trace.tokens.shape[2])
    first = samples.lengths + trace.count.cumsum(0) - trace.count
    places = (
        jnp.arange(rows)[:, None],
        jnp.where(node < trace.count[..., None], first[..., None] + node, most_tokens),
    )
    return Samples(
        samples.tokens.at[places].set(trace.tokens, mode="drop"),
        samples.logprobs.at[places].set(trace.logprobs.chosen, mode="drop"),
        samples.lengths + trace.count.sum(0),
        samples.rounds + (trace.count > 0).sum(0),
        samples.failed | trace.failed.any(0),
    )
