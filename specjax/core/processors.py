"""The built-in processors, which are penalties and grammars, and how any follows a round's nodes."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core import sampling, trees
from specjax.core.protocols import Draft, Processor, ProcessorState, PyTree, Span
from specjax.core.state import Rows

FREE, START = 0, 1  # states; the first allows everything, and follows a forbidden token
MOST_STATES = 32767  # what an int16 holds
TABLE_SIZES = (1 << 20, 1 << 24)  # a program is compiled for each


class PenaltyParams(NamedTuple):
    """Zeros change nothing."""

    bias: Float32[Array, "B V"]
    presence: Float32[Array, " B"]
    frequency: Float32[Array, " B"]
    min_new_tokens: Int[Array, " B"]
    is_end: Bool[Array, "B V"]


class Penalties(Processor):
    """`logit_bias`, the penalties and `min_new_tokens`. Its state counts each token in the answer so far."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary

    def request_params(self, rows: int) -> PenaltyParams:
        bias, penalty = jnp.zeros((rows, self.vocabulary), jnp.float32), jnp.zeros(rows, jnp.float32)
        return PenaltyParams(bias, penalty, penalty, penalty.astype(jnp.int32), bias.astype(bool))

    def init(self, prompts: Span) -> Int[Array, "B V"]:
        return jnp.zeros((len(prompts.count), self.vocabulary), jnp.int32)

    def update(self, params: PenaltyParams, state: Array, token: Int[Array, " B"]) -> Int[Array, "B V"]:
        return state + sampling.one_hot(token, self.vocabulary)

    def process(self, params: PenaltyParams, state: Array, logits: Array) -> Float32[Array, "B V"]:
        state = sampling.unsplit(state)  # a draft reads it too
        penalty = jnp.where(state > 0, params.presence[:, None] + params.frequency[:, None] * state, 0)
        is_early = state.sum(1) < params.min_new_tokens
        # Finite, so that an answer still ends where a grammar leaves nothing else.
        return jnp.where(params.is_end & is_early[:, None], -1e30, logits + params.bias - penalty)


def initial_state(processors: tuple[Processor, ...], rows: Rows) -> ProcessorState | None:
    prompts = Span(jnp.asarray(rows.tokens), jnp.zeros_like(rows.length), jnp.asarray(rows.length))
    states = tuple(jax.tree.map(jnp.asarray, each.init(prompts)) for each in processors)
    blanks = tuple(each.request_params(len(rows.length)) for each in processors)
    return ProcessorState(states, blanks) if processors else None


def at_nodes(root: ProcessorState, draft: Draft) -> PyTree:
    """The states after the root and after each draft, as [B, N, ...]."""
    rows, width = draft.tokens.shape
    parents = jnp.tile(jnp.arange(width), (rows, 1)) if draft.parents is None else draft.parents

    def add(index: Array, states: PyTree) -> PyTree:
        parent = jax.tree.map(lambda x: trees.pick(x, parents[:, index, None])[:, 0], states)
        child = replace(root, states=parent).after(draft.tokens[:, index])
        return jax.tree.map(lambda nodes, new: nodes.at[:, index + 1].set(new), states, child.states)

    states = jax.tree.map(lambda x: x[:, None].repeat(width + 1, 1), root.states)
    return jax.lax.fori_loop(0, width, add, states) if width else states


def processed(
    root: ProcessorState, draft: Draft, logits: Float32[Array, "B N V"]
) -> tuple[Float32[Array, "B N V"], Bool[Array, "B N"]]:
    """As `ProcessorState.processed`, at each node."""
    at_node = jax.vmap(lambda states, x: replace(root, states=states).processed(x), 1, 1)
    return at_node(at_nodes(root, draft), logits)


def with_forced(draft: Draft, root: ProcessorState, logit_width: int) -> Draft:
    """Goes on with forced tokens where a chain ends, or where one that was not drawn is not allowed.

    A drawn token is never dropped for what it is, as that would bias the output. Trees stay as they are.
    """
    if draft.parents is not None:
        return draft

    def step(carry: tuple, given: tuple) -> tuple[tuple, tuple]:
        state, is_own, (token, valid) = replace(root, states=carry[0]), carry[1], given
        is_own &= valid & ((draft.logq is not None) | state.allows(token))
        forced = state.forced()
        token = jnp.where(is_own, token, jnp.maximum(forced, 0))
        return (state.after(token).states, is_own), (token, is_own, is_own | (forced >= 0))

    everywhere = jnp.ones(draft.tokens.shape, bool)
    given = draft.tokens.astype(jnp.int32).T, (everywhere if draft.valid is None else draft.valid > 0).T
    tokens, is_own, valid = (x.T for x in jax.lax.scan(step, (root.states, everywhere[:, 0]), given)[1])
    logq = draft.logq
    if logq is not None:
        logq = jnp.where(is_own[..., None], logq, sampling.certain(tokens, logit_width))
    return replace(draft, tokens=tokens, valid=valid, logq=logq)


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
