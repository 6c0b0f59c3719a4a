"""Drafts with a language model that has recurrent layers, whose state cannot simply be written over."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float32

from specjax.core.protocols import Context, Draft, Model, PyTree, Span
from specjax.drafters.model import DraftState, ModelDrafter
from specjax.kernels.cache import Recurrent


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
