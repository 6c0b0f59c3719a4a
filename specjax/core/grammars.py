"""A grammar as a finite automaton on the device, and the drafts that it gives for nothing."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core import sampling
from specjax.core.protocols import Draft, Processor, Span, Steering

FREE, START = 0, 1  # states; the first allows everything, and follows a forbidden token
MOST_STATES = 32767  # what an int16 holds
TABLE_SIZES = (1 << 20, 1 << 24)  # a program is compiled for each
FORCED_WIDTH = 4  # of a round that has forced tokens alone


class Automaton(NamedTuple):
    """Zeros allow everything. Tokens that lead to the same places from every state share a class."""

    classes: Int[Array, "*rows V"]
    stride: Int[Array, "*rows"]  # the number of classes
    table: Int[Array, "*rows T"]  # at state x stride + class: the next state, or -1
    forced: Int[Array, "*rows states"]  # where the text can go on in one way only: 1 + a token for that


class Grammar(Processor):
    """Always the last processor. Its state is the automaton's."""

    def __init__(self, vocabulary: int, table_size: int) -> None:
        self.vocabulary, self.table_size = vocabulary, table_size

    def blank(self, rows: int) -> Automaton:
        classes, forced = (jnp.zeros((rows, size), jnp.int32) for size in (self.vocabulary, MOST_STATES))
        return Automaton(classes, classes[:, 0], jnp.zeros((rows, self.table_size), jnp.int16), forced)

    def init(self, prompts: Span) -> Int[Array, " B"]:
        return jnp.full_like(prompts.count, START, jnp.int32)

    def update(self, params: Automaton, state: Array, token: Int[Array, " B"]) -> Int[Array, " B"]:
        return jnp.maximum(_after(params, state, token), FREE)

    def process(self, params: Automaton, state: Array, logits: Array) -> Float32[Array, "B V"]:
        following = _each_row(params.table, (state * params.stride)[:, None] + params.classes)
        return jnp.where(following >= 0, logits, -jnp.inf)


def _each_row(values: Array, at: Array) -> Array:
    return jax.vmap(lambda row, index: row.at[index].get(mode="clip"))(values, at)


def _after(automaton: Automaton, state: Int[Array, " B"], token: Int[Array, " B"]) -> Int[Array, " B"]:
    entry = state * automaton.stride + _each_row(automaton.classes, token)
    return _each_row(automaton.table, entry).astype(jnp.int32)


def is_forced(steering: Steering) -> Bool[Array, " B"]:
    return _each_row(steering.rules[-1].forced, steering.states[-1]) > 0


def with_forced(draft: Draft, steering: Steering, logit_width: int) -> Draft:
    """Goes on with forced tokens where a chain ends, or where one that was not drawn leaves the grammar.

    A drawn token is never dropped for what it is, as that would bias the output. Trees stay as they are.
    """
    if draft.parents is not None:
        return draft
    automaton, everywhere = steering.rules[-1], jnp.ones(draft.tokens.shape, bool)

    def step(carry: tuple, given: tuple) -> tuple[tuple, tuple]:
        (state, is_own), (token, valid) = carry, given
        is_own &= valid & ((draft.logq is not None) | (_after(automaton, state, token) >= 0))
        forced = _each_row(automaton.forced, state) - 1
        token = jnp.where(is_own, token, jnp.maximum(forced, 0))
        state = jnp.maximum(_after(automaton, state, token), FREE)
        return (state, is_own), (token, is_own, is_own | (forced >= 0))

    given = draft.tokens.astype(jnp.int32).T, (everywhere if draft.valid is None else draft.valid > 0).T
    _, steps = jax.lax.scan(step, (steering.states[-1], everywhere[:, 0]), given)
    tokens, is_own, valid = (x.T for x in steps)
    logq = draft.logq
    if logq is not None:
        logq = jnp.where(is_own[..., None], logq, sampling.certain(tokens, logit_width))
    return replace(draft, tokens=tokens, valid=valid, logq=logq)
