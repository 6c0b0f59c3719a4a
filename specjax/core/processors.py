"""The built-in processors, and how every processor's state follows a round's nodes."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from specjax.core import sampling, trees
from specjax.core.extras import Extras
from specjax.core.grammars import Grammar
from specjax.core.protocols import Draft, Processor, PyTree, Span, Steering
from specjax.core.protocols.processor import BoundProcessors
from specjax.core.state import Round, Rows


class Adjustments(NamedTuple):
    """Zeros change nothing."""

    bias: Float32[Array, "B V"]
    presence: Float32[Array, " B"]
    frequency: Float32[Array, " B"]
    min_new_tokens: Int[Array, " B"]
    is_end: Bool[Array, "B V"]


class Adjuster(Processor):
    """`logit_bias`, the penalties and `min_new_tokens`. Its state counts each token in the answer so far."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary

    def blank(self, rows: int) -> Adjustments:
        bias, penalty = jnp.zeros((rows, self.vocabulary), jnp.float32), jnp.zeros(rows, jnp.float32)
        return Adjustments(bias, penalty, penalty, penalty.astype(jnp.int32), bias.astype(bool))

    def init(self, prompts: Span) -> Int[Array, "B V"]:
        return jnp.zeros((len(prompts.count), self.vocabulary), jnp.int32)

    def update(self, params: Adjustments, state: Array, token: Int[Array, " B"]) -> Int[Array, "B V"]:
        return state + sampling.one_hot(token, self.vocabulary)

    def process(self, params: Adjustments, state: Array, logits: Array) -> Float32[Array, "B V"]:
        state = sampling.unsplit(state)  # a draft reads it too
        penalty = jnp.where(state > 0, params.presence[:, None] + params.frequency[:, None] * state, 0)
        is_early = state.sum(1) < params.min_new_tokens
        # Finite, so that an answer still ends where a grammar leaves nothing else.
        return jnp.where(params.is_end & is_early[:, None], -1e30, logits + params.bias - penalty)


def in_order(own: tuple[Processor, ...], params: PyTree, extras: Extras, vocabulary: int) -> BoundProcessors:
    """The user's own come between the built-in ones. `params` are theirs."""
    pairs: list[tuple[Processor, PyTree]] = list(zip(own, params or [None] * len(own), strict=True))
    if extras.adjusts:
        pairs.insert(0, (Adjuster(vocabulary), None))
    if extras.table_size:
        pairs.append((Grammar(vocabulary, extras.table_size), None))
    return BoundProcessors(tuple(x for x, _ in pairs), tuple(x for _, x in pairs), vocabulary)


def start(bound: BoundProcessors, rows: Rows) -> Steering | None:
    """With blank rules, for the host to replace."""
    prompts = Span(jnp.asarray(rows.tokens), jnp.zeros_like(rows.length), jnp.asarray(rows.length))
    states = tuple(jax.tree.map(jnp.asarray, each.init(prompts)) for each in bound.processors)
    rules = (
        x.blank(len(rows.length)) if isinstance(x, Adjuster | Grammar) else None for x in bound.processors
    )
    return Steering(states, tuple(rules)) if states else None


def at_nodes(steering: Steering, draft: Draft) -> Steering:
    """The states after the root and after each draft, as [B, N, ...]."""
    rows, width = draft.tokens.shape
    parents = jnp.tile(jnp.arange(width), (rows, 1)) if draft.parents is None else draft.parents

    def add(index: Array, states: PyTree) -> PyTree:
        child = _at(replace(steering, states=states), parents[:, index]).after(draft.tokens[:, index])
        return jax.tree.map(lambda nodes, new: nodes.at[:, index + 1].set(new), states, child.states)

    states = jax.tree.map(lambda x: x[:, None].repeat(width + 1, 1), steering.states)
    return replace(steering, states=jax.lax.fori_loop(0, width, add, states) if width else states)


def _at(nodes: Steering, node: Int[Array, " B"]) -> Steering:
    return replace(nodes, states=jax.tree.map(lambda x: trees.pick(x, node[:, None])[:, 0], nodes.states))


def processed(nodes: Steering, logits: Float32[Array, "B N V"]) -> tuple[Array, Bool[Array, "B N"]]:
    return jax.vmap(lambda states, x: replace(nodes, states=states).processed(x), 1, 1)(nodes.states, logits)


def committed(nodes: Steering | None, path: Int[Array, "B N"], record: Round) -> Steering | None:
    """After the round's last token, as it is kept between rounds."""
    if nodes is None:
        return None
    node, token = (
        trees.pick(x, jnp.maximum(record.count - 1, 0)[:, None])[:, 0] for x in (path, record.tokens)
    )
    return replace(_at(nodes, node).after(jnp.where(record.count > 0, token, -1)), bound=None)
