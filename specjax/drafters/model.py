"""Drafts with a smaller language model that shares the target's tokenizer."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specjax.protocols import Context, Draft, Drafter, Model, Span, Tree


class ModelDrafter(Drafter):
    def __init__(self, model: Model) -> None:
        self.model = model
        self.params = model.params

    def init(self, rows: int, capacity: int) -> Tree:
        return self.model.init_cache(rows, capacity)

    def prefill(self, params: Tree, state: Tree, chunk: Span) -> Tree:
        return self.model.forward(params, state, chunk)[-1]

    def propose(self, params: Tree, state: Tree, context: Context, width: int) -> tuple[Draft, Tree]:
        # After a fully accepted round the model has read neither its last draft nor the bonus token.
        # So the first step always reads the last two tokens, which costs no more than one.
        start = jnp.maximum(context.length - 2, 0)
        tokens = jnp.take_along_axis(context.tokens, start[:, None] + jnp.arange(2), axis=1, mode="clip")
        unread = Span(tokens, start, jnp.where(context.active, context.length - start, 0))

        def step(carry: tuple[Tree, Span, Array], index: Array) -> tuple[tuple[Tree, Span, Array], Array]:
            cache, span, drafts = carry
            hidden, _, cache = self.model.forward(params, cache, span)
            last = jnp.where(span.count[:, None, None] == 2, hidden[:, 1:], hidden[:, :1])
            logits = self.model.unembed(params, last, context.active[:, None])
            token, logq = context.draw(logits[:, 0], index, drafts)
            span = Span(jnp.stack([token, token], 1), span.start + span.count, jnp.minimum(span.count, 1))
            return (cache, span, drafts.at[:, index].set(token)), logq

        blank = jnp.zeros((len(tokens), width), jnp.int32)
        (state, _, drafts), logq = jax.lax.scan(step, (state, unread, blank), jnp.arange(width))
        return Draft(drafts, logq=logq.swapaxes(0, 1)), state
