"""A grammar as a finite automaton on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import Processor, Span

FREE, START = 0, 1  # states; the first allows everything, and follows a forbidden token
MOST_STATES = 32767  # what an int16 holds
TABLE_SIZES = (1 << 20, 1 << 24)  # a program is compiled for each


class Automaton(NamedTuple):
    """Zeros allow everything. Tokens that lead to the same places from every state share a class."""

    classes: Int[Array, "*rows V"]
    stride: Int[Array, "*rows"]  # the number of classes
    table: Int[Array, "*rows T"]  # at state x stride + class: the next state, or -1
    forced: Int[Array, "*rows states"]  # where the text can go on in one way only: 1 + a token for that


class Grammar(Processor):
    """Always the last processor. Its state is the automaton's."""

    forced_width = 4

    def __init__(self, vocabulary: int, table_size: int) -> None:
        self.vocabulary, self.table_size = vocabulary, table_size

    def request_params(self, rows: int) -> Automaton:
        classes, forced = (jnp.zeros((rows, size), jnp.int32) for size in (self.vocabulary, MOST_STATES))
        return Automaton(classes, classes[:, 0], jnp.zeros((rows, self.table_size), jnp.int16), forced)

    def init(self, prompts: Span) -> Int[Array, " B"]:
        return jnp.full_like(prompts.count, START, jnp.int32)

    def update(self, params: Automaton, state: Array, token: Int[Array, " B"]) -> Int[Array, " B"]:
        return jnp.maximum(_after(params, state, token), FREE)

    def process(self, params: Automaton, state: Array, logits: Array) -> Float32[Array, "B V"]:
        following = _each_row(params.table, (state * params.stride)[:, None] + params.classes)
        return jnp.where(following >= 0, logits, -jnp.inf)

    def forced(self, params: Automaton, state: Array) -> Int[Array, " B"]:
        return _each_row(params.forced, state) - 1

    def allows(self, params: Automaton, state: Array, token: Int[Array, " B"]) -> Bool[Array, " B"]:
        return _after(params, state, token) >= 0


def _each_row(values: Array, at: Array) -> Array:
    return jax.vmap(lambda row, index: row.at[index].get(mode="clip"))(values, at)


def _after(automaton: Automaton, state: Int[Array, " B"], token: Int[Array, " B"]) -> Int[Array, " B"]:
    entry = state * automaton.stride + _each_row(automaton.classes, token)
    return _each_row(automaton.table, entry).astype(jnp.int32)
