"""The decoder of every family, as a Flax NNX module."""

import functools
import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32

from specjax.core.protocols import PyTree, Span
from specjax.kernels.protocols import Operations, Rotation
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.attention import Attention
from specjax.models.layers.linear import Embedding, Linear, Sizes
from specjax.models.layers.mlp import Mlp
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, sizes: Sizes) -> None:
        self.input_layernorm = Norm(config)
        self.self_attn = Attention(config, layer, sizes)
        self.post_attention_layernorm = Norm(config)
        self.mlp = Mlp(config, layer, sizes)

    @functools.partial(jax.jit, static_argnums=1)  # so that like layers are traced once between them
    def __call__(
        self,
        ops: Operations,
        x: Float32[Array, "B N H"],
        cache: PyTree,
        span: Span,
        rotation: Rotation | None,
    ) -> tuple[Float32[Array, "B N H"], PyTree]:
        normed = self.input_layernorm(ops, x, self.self_attn.q_proj)
        x, cache = self.self_attn(ops, x, normed, cache, span, rotation)
        return self.mlp(ops, x, self.post_attention_layernorm(ops, x, self.mlp.up_proj), span.live), cache


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        self.embed_tokens = Embedding(sizes, "vocabulary", "hidden")
        self.embed_positions = Embedding(sizes, "context", "hidden") if config.learned_positions else None
        self.layers = nnx.List([Block(config, layer, sizes) for layer in config.layers])
        self.norm = Norm(config)
        outputs = "draft_vocabulary" if "draft_vocabulary" in sizes else "vocabulary"
        self.lm_head = None if config.tied else Linear(sizes, outputs, "hidden")
        self.config = config

    def __call__(
        self,
        ops: Operations,
        caches: Sequence[PyTree],
        span: Span,
        taps: tuple[int, ...] = (),
        remat: bool = False,
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, list[PyTree]]:
        """With `remat`, a gradient computes each layer's insides again instead of keeping them."""
        x = self.embed_tokens.rows(ops, span.tokens)
        if self.embed_positions is not None:
            x = x + self.embed_positions.rows(ops, span.positions)
        apply = jax.checkpoint(Block.__call__, static_argnums=1) if remat else Block.__call__

        def step(rotation: Rotation | None, x: Array, layer: tuple[Block, PyTree]) -> tuple[Array, PyTree]:
            return apply(layer[0], ops, x, layer[1], span, rotation)

        stream: list[tuple[Array, PyTree]] = [(x, None)]
        layers = zip(self.config.layers, self.layers, caches, strict=True)
        for described, alike in itertools.groupby(layers, operator.itemgetter(0)):
            rotated = functools.partial(step, rotation_at(described.frequencies, span))
            stream += ops.through_layers(rotated, stream[-1][0], [each[1:] for each in alike])
        outputs, updated = zip(*stream, strict=True)
        features = jnp.concatenate([outputs[tap] for tap in taps], -1) if taps else None
        return self.norm(ops, outputs[-1]), features, list(updated[1:])

    @property
    def output_layer(self) -> Linear:
        return self.lm_head or self.embed_tokens

    def finished_logits(self, products: Float32[Array, "*rows V"]) -> Float32[Array, "*rows V"]:
        """All that follows the output layer's product."""
        if products.shape[-1] <= self.config.vocabulary:
            return products
        return jnp.where(jnp.arange(products.shape[-1]) < self.config.vocabulary, products, -1e30)
