"""Drafts with a smaller language model that shares the target's tokenizer."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from specjax.core import sampling
from specjax.core.protocols import Context, Draft, Drafter, Model, PyTree, Span
from specjax.core.trees import pick
from specjax.drafters import expansion
from specjax.drafters.wrapped import ParamsOf
from specjax.kernels.cache import Recurrent

BACKLOG_CHUNK = 16  # tokens read at once under a controller, which may have drafted nothing for long


class DraftState(NamedTuple):
    cache: PyTree
    read: Int[Array, " B"]  # how many of the text's tokens the cache stands for
    features: PyTree = None


class ModelDrafter(Drafter):
    """Drafts with a `Model` whose cache is addressed by position. A subclass has it as `.model`.

    A round begins by reading all that the text has gained. So rounds with no draft cost it nothing, and
    whatever drafting left in the cache is simply written over.
    """

    defers_prefill = True
    offset = 0  # token t has the slot t - offset
    params: PyTree = ParamsOf("model")

    def __init__(self, model: Model) -> None:
        self.model = model

    def init(self, rows: int, capacity: int) -> DraftState:
        return DraftState(self.model.init_cache(rows, capacity), jnp.zeros(rows, jnp.int32))

    def _forward(
        self, params: PyTree, span: Span, carried: PyTree, cache: PyTree
    ) -> tuple[Float32[Array, "B N H"], PyTree, PyTree]:
        """Hidden states, what a node's child needs of it, and the cache."""
        hidden, _, cache = self.model.forward(params, cache, span)
        return hidden, None, cache

    def _read(
        self, params: PyTree, state: DraftState, text: Span
    ) -> tuple[Float32[Array, "B N H"], PyTree, PyTree]:
        return self._forward(params, text, None, state.cache)

    def prefill(self, params: PyTree, state: PyTree, chunk: Span) -> PyTree:
        return state._replace(cache=self._read(params, state, chunk)[-1], read=state.read + chunk.count)

    def cut_back(self, state: PyTree, length: Int[Array, " B"]) -> PyTree:
        return state._replace(read=jnp.minimum(state.read, length))

    def can_cut_back(self, read: int, keep: int) -> bool:
        first = keep - 1 - self.offset  # `catch_up` reads the last token again
        return super().can_cut_back(read, keep) and self.model.can_cut_back(read, first)

    def catch_up(self, params: PyTree, state: PyTree, context: Context) -> PyTree:
        return self._catch_up(params, state, context, BACKLOG_CHUNK)[0]

    def _catch_up(
        self, params: PyTree, state: DraftState, context: Context, size: int
    ) -> tuple[DraftState, PyTree]:
        """Also gives the hidden state at each row's last token, and what that carries."""

        def unread(state: DraftState) -> Int[Array, " B"]:
            return jnp.where(context.active, context.length - state.read, 0)

        def read_chunk(state: DraftState) -> tuple[DraftState, PyTree]:
            count = jnp.minimum(unread(state), size)
            text = Span(pick(context.tokens, state.read[:, None] + jnp.arange(size)), state.read, count)
            *outputs, cache = self._read(params, state, text)
            last = jax.tree.map(lambda x: pick(x, count[:, None] - 1), outputs)
            return state._replace(cache=cache, read=state.read + count), last

        def go_on(carry: tuple[DraftState, PyTree]) -> tuple[DraftState, PyTree]:
            state, last = read_chunk(carry[0])
            has_read = unread(carry[0])[:, None, None] > 0
            return state, jax.tree.map(lambda new, old: jnp.where(has_read, new, old), last, carry[1])

        state = state._replace(read=jnp.maximum(jnp.minimum(state.read, context.length - 1), self.offset))
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(read_chunk, state)[1])
        return jax.lax.while_loop(lambda carry: unread(carry[0]).any(), go_on, (state, nothing))

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        effort, ready = context.effort, context.active & (context.length > self.offset)
        context = replace(context, active=ready)
        state, (hidden, carried) = self._catch_up(
            params, state, context, BACKLOG_CHUNK if effort else width + 1
        )

        def as_held(over_vocabulary: Array) -> Array:
            return (
                over_vocabulary if getattr(self.model, "split", True) else sampling.unsplit(over_vocabulary)
            )

        def advance(span: Span, carried: PyTree, cache: PyTree) -> expansion.Step:
            hidden, carried, cache = self._forward(params, span, carried, cache)
            return expansion.Step(as_held(self.model.unembed(params, hidden, span.live)), carried, cache)

        root = expansion.Step(
            as_held(self.model.unembed(params, hidden, ready[:, None])), carried, state.cache
        )
        takes_trees = getattr(self.model, "takes_trees", True)  # a head is no `Model`, and does
        expand = expansion.tree if effort and effort.branches and takes_trees else expansion.chain
        draft, cache = expand(advance, root, context.length - self.offset, context, width)
        valid, logq = jnp.asarray(draft.valid) & ready[:, None], jax.tree.map(as_held, draft.logq)
        return replace(draft, valid=valid, logq=logq), state._replace(cache=cache)


class RecurrentDrafter(ModelDrafter):
    """It commits whatever it reads, and after drafting goes back to the state that stood for the text.

    A branch would need a state of its own, so it drafts chains.
    """

    cut_back = ModelDrafter.cut_back  # its model says where that is possible

    def _forward(
        self, params: PyTree, span: Span, carried: PyTree, cache: PyTree
    ) -> tuple[Float32[Array, "B N H"], PyTree, PyTree]:
        hidden, carried, cache = super()._forward(params, span, carried, cache)
        path = jnp.broadcast_to(jnp.arange(span.tokens.shape[1]), span.tokens.shape)
        return hidden, carried, self.model.commit(cache, span, path, span.count)

    def _catch_up(
        self, params: PyTree, state: DraftState, context: Context, size: int
    ) -> tuple[DraftState, PyTree]:
        """Until `propose` ends, `features` holds the states to go back to."""
        state, last = super()._catch_up(params, state, context, size)
        return state._replace(features=[x if isinstance(x, Recurrent) else None for x in state.cache]), last

    def catch_up(self, params: PyTree, state: PyTree, context: Context) -> PyTree:
        return super().catch_up(params, state, context)._replace(features=None)

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        if context.effort:
            context = replace(context, effort=replace(context.effort, branches=False))
        draft, state = super().propose(params, state, context, width)
        cache = [now if kept is None else kept for kept, now in zip(state.features, state.cache, strict=True)]
        return draft, state._replace(cache=cache, features=None)


def model_drafter(model: Model) -> ModelDrafter:
    return (RecurrentDrafter if getattr(model, "is_recurrent", False) else ModelDrafter)(model)
