"""Drafts with an EAGLE-3 head.

Slot t of its cache is made from the target's features at token t, together with token t + 1. Drafting fills
slots from the head's guesses at those features, so `read_features` writes the accepted ones again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from specjax.kernels.cache import KeyValues
from specjax.models.head import HeadModel
from specjax.protocols import Context, Draft, Drafter, Span, Tree


class HeadState(NamedTuple):
    cache: KeyValues
    newest: Float32[Array, "B H"]  # the fused features at the last token that the target has read


class HeadDrafter(Drafter):
    def __init__(self, model: HeadModel) -> None:
        self.model, self.params, self.taps = model, model.params, model.config.taps

    def init(self, rows: int, capacity: int) -> HeadState:
        return HeadState(
            self.model.init_cache(rows, capacity)[0], jnp.zeros((rows, self.model.config.hidden))
        )

    def read_features(self, params: Tree, state: Tree, span: Span, features: Float32[Array, "B N F"]) -> Tree:
        head, ops = self.model.module(params), self.model.ops
        fused = jnp.concatenate([state.newest[:, None], head.fuse(ops, features, span.live)], 1)
        skip = (span.start == 0).astype(jnp.int32)  # nothing comes before a text's first token

        def shifted(x: Array) -> Array:
            return jax.vmap(lambda row, by: jnp.where(by, jnp.roll(row, -1, 0), row))(x, skip)

        pairs = Span(shifted(span.tokens), span.start - 1 + skip, jnp.maximum(span.count - skip, 0))
        *_, cache = head(ops, shifted(fused)[:, :-1], state.cache, pairs)
        return HeadState(cache, jnp.take_along_axis(fused, span.count[:, None, None], 1, mode="clip")[:, 0])

    def propose(self, params: Tree, state: Tree, context: Context, width: int) -> tuple[Draft, Tree]:
        head, ready = self.model.module(params), context.active & (context.length > 1)

        def step(carry: tuple, index: Array) -> tuple[tuple, Array]:
            cache, before, token, drafts = carry
            span = Span(token, jnp.maximum(context.length - 2, 0) + index, ready.astype(jnp.int32))
            hidden, before, cache = head(self.model.ops, before, cache, span)
            token, logq = context.draw(self.model.unembed(params, hidden, span.live)[:, 0], index, drafts)
            return (cache, before, token[:, None], drafts.at[:, index].set(token)), logq

        blank = jnp.zeros((len(ready), width), jnp.int32)
        first = state.cache, state.newest[:, None], context.last(1), blank
        (cache, *_, drafts), logq = jax.lax.scan(step, first, jnp.arange(width))
        valid = jnp.broadcast_to(ready[:, None], drafts.shape)
        return Draft(drafts, valid, logq.swapaxes(0, 1)), HeadState(cache, state.newest)
