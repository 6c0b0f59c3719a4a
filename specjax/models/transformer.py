"""The decoder of every family, as a Flax NNX module."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32, Int

from specjax.core.protocols import PyTree, Span
from specjax.kernels.protocols import Operations, Rotation
from specjax.models.config import ModelConfig
from specjax.models.layers.blocks import Block, Hidden, SandwichBlock
from specjax.models.layers.experts import Chosen
from specjax.models.layers.linear import Embedding, Linear, Sizes, project, scaled
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at


class Pass(NamedTuple):
    hidden: Hidden  # after the final norm
    features: Float32[Array, "B N F"] | None
    caches: list[PyTree]
    chosen: list[Chosen]  # in each sparse layer


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        self.embed_tokens = Embedding(sizes, "vocabulary", "hidden")
        self.embed_positions = Embedding(sizes, "context", "hidden") if config.learned_positions else None
        if config.per_layer_input:
            self.embed_tokens_per_layer = Embedding(sizes, "vocabulary", "all_layers")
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

    def _own_inputs(self, ops: Operations, x: Hidden, span: Span) -> list[tuple[Array, ...]]:
        """What each layer takes besides the stream."""
        width, depth = self.config.per_layer_input, len(self.layers)
        if not width:
            return [()] * depth
        looked_up = self.embed_tokens_per_layer.scaled_rows(ops, span.tokens, width**0.5)
        projected = project(ops, x, span.live, self.per_layer_model_projection)[0] * x.shape[2] ** -0.5
        normed = self.per_layer_projection_norm(ops, projected.reshape(len(x), -1, width))
        joined = (looked_up + normed.reshape(looked_up.shape)) * 0.5**0.5
        return [(part,) for part in jnp.split(joined, depth, -1)]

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
    ) -> Pass:
        x = self.embed(ops, span.tokens)
        if self.embed_positions is not None:
            x = x + self.embed_positions.rows(ops, span.positions)
        call = type(self.layers[0]).__call__
        apply = jax.checkpoint(call, static_argnums=1) if remat else call

        def step(rotation: Rotation | None, lent: PyTree, x: Array, layer: PyTree) -> tuple[Array, PyTree]:
            block, cache, own = layer
            x, cache, chosen = apply(block, ops, x, cache if lent is None else lent, span, rotation, *own)
            return x, (cache if lent is None else None, chosen)

        stream: list[tuple[Array, PyTree]] = [(x, None)]
        layers = zip(self.config.layers, self.layers, caches, self._own_inputs(ops, x, span), strict=True)
        for described, alike in itertools.groupby(layers, lambda layer: layer[0]):
            lent = None if described.keys_from is None else stream[described.keys_from + 1][1][0]
            rotated = functools.partial(step, rotation_at(described.frequencies, span), lent)
            stream += ops.through_layers(rotated, stream[-1][0], [each[1:] for each in alike])
        outputs, kept = zip(*stream, strict=True)
        features = jnp.concatenate([outputs[tap] for tap in taps], -1) if taps else None
        updated, chosen = zip(*kept[1:], strict=True)
        return Pass(
            self.norm(ops, outputs[-1]), features, list(updated), [x for x in chosen if x is not None]
        )

    @property
    def output_layer(self) -> Linear:
        return self.lm_head or self.embed_tokens

    def finished_logits(
        self, products: Float32[Array, "*rows V"], ops: Operations | None = None
    ) -> Float32[Array, "*rows V"]:
        """All that follows the output layer's product. With `ops`, it rounds as they do."""
        scale, cap = self.config.logit_scale, self.config.logit_cap
        if cap:
            inner = products * (scale / cap)
            products = jnp.tanh(inner) * cap if ops is None else ops.activate("tanh", inner, np.float32(cap))
        elif scale != 1:
            products = products * scale if ops is None else scaled(ops, products, scale)
        if products.shape[-1] <= self.config.vocabulary:
            return products
        return jnp.where(jnp.arange(products.shape[-1]) < self.config.vocabulary, products, -1e30)
