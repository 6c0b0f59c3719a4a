"""The decoder of every family, as a Flax NNX module."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float32, Int

from specjax.core.protocols import PyTree, Span
from specjax.core.protocols.spans import PrefillSpan
from specjax.kernels.cache import Recurrent
from specjax.kernels.operands import InStack, Rotation
from specjax.kernels.xla.operations import Operations
from specjax.models.config import ModelConfig
from specjax.models.layers.blocks import Block, Hidden, SandwichBlock
from specjax.models.layers.linear import Embedding, Linear, Sizes, TokenEmbedding, project, scaled
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at
from specjax.models.stacks import Stacks


class Pass(NamedTuple):
    hidden: Hidden
    features: Float32[Array, "B N F"] | None
    caches: list[PyTree]
    chosen: Int[Array, "layers B N top"] | None  # the experts, in each sparse layer


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        self.embed_tokens = TokenEmbedding(sizes, "vocabulary", "hidden")
        self.embed_positions = Embedding(sizes, "context", "hidden") if config.learned_positions else None
        if config.per_layer_input:
            self.embed_tokens_per_layer = TokenEmbedding(sizes, "vocabulary", "all_layers")
            self.per_layer_model_projection = Linear(sizes, "all_layers", "hidden")
            self.per_layer_projection_norm = Norm(config, "per_layer")
        block = SandwichBlock if config.sandwich else Block
        self.layers = nnx.List([block(config, layer, sizes) for layer in config.layers])
        self.norm = Norm(config)
        outputs = "draft_vocabulary" if "draft_vocabulary" in sizes else "vocabulary"
        self.lm_head = None if config.tied else Linear(sizes, outputs, "hidden")
        self.config = config

    def embed(self, ops: Operations, tokens: Int[Array, "B N"]) -> Hidden:
        return self.embed_tokens.scaled_rows(ops, tokens, self.config.embedding_scale)

    def _own_inputs(self, ops: Operations, x: Hidden, span: Span) -> Callable[[ArrayLike], tuple[Array, ...]]:
        """Gives what a layer takes besides the residual stream."""
        if not (width := self.config.per_layer_input):
            return lambda layer: ()
        looked_up = self.embed_tokens_per_layer.scaled_rows(ops, span.tokens, width**0.5)
        projected = project(ops, x, span.live, self.per_layer_model_projection)[0] * x.shape[2] ** -0.5
        normed = self.per_layer_projection_norm(ops, projected.reshape(len(x), -1, width))
        joined = (looked_up + normed.reshape(looked_up.shape)) * 0.5**0.5
        return lambda layer: (joined.reshape(*x.shape[:2], -1, width)[:, :, layer],)

    def __call__(
        self,
        ops: Operations,
        caches: Sequence[PyTree],
        span: Span,
        taps: tuple[int, ...] = (),
        remat: bool = False,
    ) -> tuple[Hidden, Float32[Array, "B N F"] | None, list[PyTree]]:
        """With `remat`, a gradient computes each layer's insides again instead of keeping them."""
        return self.run(ops, caches, span, taps, remat)[:3]

    def run(
        self,
        ops: Operations,
        caches: Sequence[PyTree],
        span: Span,
        taps: tuple[int, ...],
        remat: bool = False,
        stacks: Stacks | None = None,
    ) -> Pass:
        x = self.embed(ops, span.tokens)
        if self.embed_positions is not None:
            x = x + self.embed_positions.rows(ops, span.positions)
        if stacks:
            done = self._looped(ops, x, caches, span, taps, stacks)
        else:
            done = self._unrolled(ops, x, caches, span, taps, remat)
        return done._replace(hidden=self.norm(ops, done.hidden))

    def _unrolled(
        self,
        ops: Operations,
        x: Hidden,
        caches: Sequence[PyTree],
        span: Span,
        taps: tuple[int, ...],
        remat: bool,
    ) -> Pass:
        """With a cache for each layer."""
        call = type(self.layers[0]).__call__
        apply = jax.checkpoint(call, static_argnums=1) if remat else call

        def step(rotation: Rotation | None, lent: PyTree, x: Array, layer: PyTree) -> tuple[Array, PyTree]:
            block, cache, own = layer
            x, cache, chosen = apply(block, ops, x, cache if lent is None else lent, span, rotation, *own)
            return x, (cache if lent is None else None, chosen)

        stream: list[tuple[Array, PyTree]] = [(x, None)]
        own_inputs = map(self._own_inputs(ops, x, span), range(len(self.layers)))
        layers = zip(self.config.layers, self.layers, caches, own_inputs, strict=True)
        for (described, _), alike in itertools.groupby(layers, lambda x: (x[0], jax.tree.structure(x[1]))):
            lent = None if described.keys_from is None else stream[described.keys_from + 1][1][0]
            rotated = functools.partial(step, rotation_at(described.frequencies, span), lent)
            stream += ops.through_layers(rotated, stream[-1][0], [each[1:] for each in alike])
        outputs, kept = zip(*stream, strict=True)
        features = jnp.concatenate([outputs[tap] for tap in taps], -1) if taps else None
        chosen = [each for _, each in kept[1:] if each is not None]
        return Pass(
            outputs[-1], features, [each for each, _ in kept[1:]], jnp.stack(chosen) if chosen else None
        )

    def _looped(
        self,
        ops: Operations,
        x: Hidden,
        caches: Sequence[PyTree],
        span: Span,
        taps: tuple[int, ...],
        stacks: Stacks,
    ) -> Pass:
        """With a cache for each stack of like layers. The first block of each holds the weights of all."""
        layers, own_inputs = self.config.layers, self._own_inputs(ops, x, span)
        sparse = np.cumsum([layer.is_sparse for layer in layers])
        rotations = [rotation_at(layers[first].frequencies, span) for first, *_ in stacks.members]
        tap_of_channel = np.repeat(taps, x.shape[2]) % (len(layers) + 1)

        def span_for(layer: Array) -> Span:
            """XLA drops a last layer's unused output by itself, but not from a loop."""
            if not isinstance(span, PrefillSpan) or len(layers) in tap_of_channel:
                return span
            return replace(span, needs_output=layer < len(layers) - 1)

        def step(stack: int, index: Array, layer: Array, done: Pass) -> Pass:
            first, (x, features, caches, all_chosen) = stacks.members[stack][0], done
            block = jax.tree.map(lambda weight: InStack(weight, index), self.layers[first])
            lender = layers[first].keys_from
            holder, place = (stack, index) if lender is None else stacks.places[lender]
            cache = InStack(caches[holder], place)
            x, cache, chosen = block(ops, x, cache, span_for(layer), rotations[stack], *own_inputs(layer))
            if lender is None:
                caches = [*caches[:stack], cache, *caches[stack + 1 :]]
            if features is not None:
                features = jnp.where(tap_of_channel == layer + 1, jnp.tile(x, len(taps)), features)
            if all_chosen is not None and chosen is not None:
                all_chosen = all_chosen.at[jnp.asarray(sparse - 1)[layer]].set(chosen)
            return Pass(x, features, caches, all_chosen)

        caches = [each.with_room_for(x.shape[1]) if isinstance(each, Recurrent) else each for each in caches]
        top = self.config.experts.top if self.config.experts else 0
        chosen = jnp.zeros((sparse[-1], *x.shape[:2], top), jnp.int32) if sparse[-1] else None
        return stacks.loop(step, Pass(x, jnp.tile(x, len(taps)) if taps else None, caches, chosen))

    @property
    def output_layer(self) -> Linear:
        return self.lm_head or self.embed_tokens

    def finished_logits(
        self, logits: Float32[Array, "*rows V"], ops: Operations | None = None
    ) -> Float32[Array, "*rows V"]:
        """All that follows the output layer's matmul. With `ops`, it rounds as they do."""
        scale, cap = self.config.logit_scale, self.config.logit_cap
        if cap:
            inner = logits * (scale / cap)
            logits = jnp.tanh(inner) * cap if ops is None else ops.activate("tanh", inner, np.float32(cap))
        elif scale != 1:
            logits = logits * scale if ops is None else scaled(ops, logits, scale)
        if logits.shape[-1] <= self.config.vocabulary:
            return logits
        return jnp.where(jnp.arange(logits.shape[-1]) < self.config.vocabulary, logits, -1e30)
