"""Drafts from one pass over a block.

Slot t of its cache is made from the target's features at token t. A block takes the slots from its anchor's
on, and the features of the accepted tokens then write over it.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core import sampling
from specjax.core.protocols import Context, Draft, Drafter, PyTree, Span
from specjax.drafters import expansion
from specjax.drafters.block.network import BlockModel, Heads, Sight
from specjax.kernels.cache import SLOT_BLOCK
from specjax.kernels.operands import Rotation
from specjax.kernels.xla.operations import Operations
from specjax.models.layers.linear import project

CHILDREN = 16
NODES_FOR_A_BEAM = 4  # where each node that has children needs logits of its own

# From a draft's number, and K tokens that may come before it. The step's `cache` is the next number.
StepAt = Callable[[Int[Array, ""], Int[Array, "B K"]], expansion.Step]


def _attend(
    ops: Operations,
    heads: tuple[Heads, Heads, Heads],
    rotation: Rotation | None,
    cache: PyTree,
    span: Span,
    sight: Sight,
) -> tuple[Float[Array, "B N heads D"], PyTree]:
    rows, size = span.tokens.shape
    mask = jnp.broadcast_to(jnp.tri(size, dtype=bool) | (not sight.causal), (rows, size, size))
    (q, k, v), branches = heads, (span.start, mask)
    return ops.attend(
        q, k, v, rotation, cache, span.start, span.count, sight.window, branches, from_base=sight.from_anchor
    )


class BlockDrafter(Drafter):
    def __init__(self, model: BlockModel) -> None:
        self.model, self.params, self.taps = model, model.params, model.config.taps
        self.block_size = model.config.drafts

    def init(self, rows: int, capacity: int) -> PyTree:
        """A block may reach further than the round's drafts."""
        needed = capacity + self.model.config.size
        return self.model.init_cache(rows, needed + -needed % SLOT_BLOCK)

    def read_features(
        self, params: PyTree, state: PyTree, span: Span, features: Float32[Array, "B N F"]
    ) -> PyTree:
        module, ops = self.model.module(params), self.model.backend
        rotation = module.rotation(span)
        # Attention is what stores. With a window of one slot, it does little else.
        return [
            ops.attend(k, k, v, rotation, cache, span.start, span.count, 1)[1]
            for (k, v), cache in zip(module.context(ops, features, span.live), state, strict=True)
        ]

    def cut_back(self, state: PyTree, length: Int[Array, " B"]) -> PyTree:
        return state

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        config, effort = self.model.config, context.effort
        anchors, depth = context.last(1), min(width, config.drafts)
        step_at, state = self.read_block(
            params, state, anchors[:, 0], context.length - 1, context.active, depth
        )

        def advance(span: Span, _: None, index: Int[Array, ""]) -> expansion.Step:
            return step_at(index, span.tokens)

        root = step_at(jnp.int32(0), anchors)
        if effort and not effort.top_k and not config.is_sequential:  # the pass has paid for every depth
            context = replace(context, effort=replace(effort, least_step=jnp.float32(1e-9)))
        if effort and effort.branches:
            beam = -(-width // NODES_FOR_A_BEAM) if config.is_sequential or context.has_processors else width
            shape = expansion.TreeShape(depth, beam, min(CHILDREN, width), 1.0)
            if effort.top_k:
                shape = expansion.TreeShape(min(depth, effort.depth), effort.top_k, effort.top_k)
            draft, _ = expansion.tree(advance, root, context.length, context, width, shape)
        else:
            draft, _ = expansion.chain(advance, root, context.length, context, width, depth)
        return draft if config.is_sequential else replace(draft, steps=1), state

    def read_block(
        self,
        params: PyTree,
        state: PyTree,
        anchors: Int[Array, " B"],
        positions: Int[Array, " B"],
        active: Bool[Array, " B"],
        depth: int,
    ) -> tuple[StepAt, PyTree]:
        """The whole block is read, as its length affects every slot. The first `depth` drafts get logits."""
        model, size = self.model, self.model.config.size
        module, ops = model.module(params), model.backend
        block = Span(module.block_of(anchors), positions, active * jnp.int32(size))
        hidden, state = module(ops, _attend, state, block)
        hidden = hidden[:, size - model.config.drafts :][:, :depth]
        markov, selector, confidence = module.markov_head, module.candidate_selector, module.confidence_head

        def through(layer: PyTree, x: Array) -> Array:
            return project(ops, x, jnp.broadcast_to(active[:, None], x.shape[:2]), layer)[0]

        logits = module.finished_logits(through(module.lm_head, hidden))
        if selector is not None:
            logits, candidates = sampling.top(model.over_target(params, logits), model.config.selector_top_k)
            projected = through(selector.hidden_projection, hidden)

        def step_at(index: Int[Array, ""], before: Int[Array, "B K"]) -> expansion.Step:
            scores, embedded, acceptance = logits[:, index, None], None, None
            if markov is not None:
                embedded = markov.markov_w1.rows(ops, before)
                scores = scores + through(markov.markov_w2, embedded)
            if confidence is not None:
                acceptance = jax.nn.sigmoid(confidence(hidden[:, index, None], embedded))
            if selector is None:
                return expansion.Step(model.over_target(params, scores), None, index + 1, acceptance)
            scores = scores + selector(ops, projected[:, index, None], before, candidates[:, index])
            nothing = jnp.full((*before.shape, model.vocabulary), -jnp.inf)
            ids = jnp.broadcast_to(candidates[:, index, None], scores.shape)
            return expansion.Step(
                jnp.put_along_axis(nothing, ids, scores, -1, inplace=False), None, index + 1
            )

        return step_at, state
