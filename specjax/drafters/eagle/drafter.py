"""Drafts with an EAGLE-3 head.

Slot t of its cache is made from the target's features at token t, together with token t + 1. Drafting fills
slots from the head's guesses at those features, and the next round writes the accepted ones again.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from specjax.core.protocols import PyTree, Span
from specjax.core.trees import pick
from specjax.drafters.eagle.network import HeadModel, Hidden
from specjax.drafters.model import DraftState, ModelDrafter


class HeadDrafter(ModelDrafter):
    """Drafts with an EAGLE-3 head. To subclass it, give it the `decoder.drafter.model` of a loaded one."""

    offset = 1
    defers_prefill = True
    cut_back = ModelDrafter.cut_back  # its features are addressed by position too
    model: HeadModel  # type: ignore[assignment]  # it reads features, so `_forward` is its own

    def __init__(self, model: HeadModel) -> None:
        super().__init__(model)  # type: ignore[arg-type]
        self.taps = model.config.taps

    def init(self, rows: int, capacity: int) -> DraftState:
        fused = jnp.zeros((rows, capacity, self.model.config.hidden), self.model.buffer_dtype)
        return super().init(rows, capacity)._replace(features=fused)

    def read_features(
        self, params: PyTree, state: PyTree, span: Span, features: Float32[Array, "B N F"]
    ) -> PyTree:
        fused = self.model.module(params).fuse(self.model.backend, features, span.live)
        return state._replace(features=span.write(state.features, fused))

    def _forward(
        self, params: PyTree, span: Span, carried: PyTree, cache: PyTree
    ) -> tuple[Hidden, Hidden, PyTree]:
        hidden, carried, layer = self.model.module(params)(self.model.backend, carried, cache[0], span)
        return hidden, carried, [layer]

    def _read(self, params: PyTree, state: DraftState, text: Span) -> tuple[Hidden, Hidden, PyTree]:
        skip = (text.start == 0).astype(jnp.int32)  # nothing comes before a text's first token
        tokens = jax.vmap(lambda row, by: jnp.where(by, jnp.roll(row, -1), row))(text.tokens, skip)
        pairs = Span(tokens, text.start - 1 + skip, jnp.maximum(text.count - skip, 0))
        before = pick(state.features, pairs.positions).astype(jnp.float32)
        return self._forward(params, pairs, before, state.cache)
