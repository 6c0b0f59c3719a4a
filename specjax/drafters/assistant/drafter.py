"""Drafts with an assistant. Every step stands at the last token, and reads the target's caches below it."""

from dataclasses import replace
from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Float32

from specjax.core.protocols import Context, Draft, Drafter, PyTree, Span, TreeSpan
from specjax.core.trees import pick
from specjax.drafters import expansion
from specjax.drafters.assistant.network import AssistantModel
from specjax.models.model import LanguageModel

Last = Float32[Array, "B 1 T"]  # the output of the target's last layer, where it chose the last token


class AssistantDrafter(Drafter):
    def __init__(self, model: AssistantModel) -> None:
        self.model, self.params, self.taps = model, model.params, model.config.taps

    def init(self, rows: int, capacity: int) -> Last:
        return jnp.zeros((rows, 1, self.model.config.target_hidden), jnp.float32)

    def read_features(
        self, params: PyTree, state: Last, span: Span, features: Float32[Array, "B N T"]
    ) -> Last:
        return jnp.where(span.count[:, None, None] > 0, pick(features, span.count[:, None] - 1), state)

    def propose(self, params: PyTree, state: Last, context: Context, width: int) -> tuple[Draft, Last]:
        bound, anchor = context._target, jnp.maximum(context.length - 1, 0)
        assert bound is not None and bound.cache is not None
        target, ready = cast(LanguageModel, bound.model), context.active & (anchor > 0)
        caches = target.layer_caches(bound.cache)

        def advance(nodes: Span, before: Array, cache: None = None) -> expansion.Step:
            tokens, unseen = nodes.tokens, jnp.zeros((*nodes.tokens.shape, 1), bool)
            span = TreeSpan(tokens, anchor, nodes.count, anchor, unseen, jnp.zeros_like(tokens))
            pair = jnp.concatenate([target.module(bound.params).embed(target.backend, tokens), before], -1)
            return expansion.Step(*self.model.module(params)(self.model.backend, pair, caches, span), None)

        last = Span(jnp.maximum(context.last(1), 0), anchor, ready.astype(jnp.int32))
        root = advance(last, context.final_norm(state))
        expand = expansion.tree if context.effort and context.effort.branches else expansion.chain
        draft, _ = expand(advance, root, anchor, replace(context, active=ready), width)
        return replace(draft, valid=jnp.asarray(draft.valid) & ready[:, None]), state
