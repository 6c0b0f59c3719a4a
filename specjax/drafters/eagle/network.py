"""An EAGLE-3 head: one layer that reads the target's features at a token, together with the next token.

Attribute names follow the checkpoints of `speculators`.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float32

from specjax.core.protocols import PyTree, Span
from specjax.drafters.eagle.config import HeadConfig
from specjax.drafters.vocabulary import ReducedNetwork
from specjax.kernels.xla.operations import Operations
from specjax.models.layers.attention import Attention
from specjax.models.layers.blocks import Hidden
from specjax.models.layers.linear import Embedding, Linear, Sizes, project
from specjax.models.layers.mlp import Mlp
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at
from specjax.models.network import Weights


class HeadLayer(nnx.Module):
    def __init__(self, config: HeadConfig, sizes: Sizes) -> None:
        self.input_layernorm, self.hidden_norm = Norm(config), Norm(config)
        self.self_attn = Attention(config, config.layers[0], sizes, inputs="pair")
        self.post_attention_layernorm = Norm(config)
        self.mlp = Mlp(config, config.layers[0], sizes)


class Head(nnx.Module):
    def __init__(self, config: HeadConfig, sizes: Sizes) -> None:
        self.embed_tokens = Embedding(sizes, "vocabulary", "hidden")
        self.input_norm = Norm(config, "features") if config.norm_before_fc else None
        self.fc_norm = nnx.List([Norm(config, "feature") for _ in config.taps if config.fc_norm])
        self.fc = Linear(sizes, "hidden", "features")
        self.layers = nnx.List([HeadLayer(config, sizes)])
        self.norm = Norm(config)
        self.lm_head = Linear(sizes, "draft_vocabulary", "hidden")
        self.config = config

    def fuse(self, ops: Operations, features: Float32[Array, "B N F"], live: Bool[Array, "B N"]) -> Hidden:
        if self.input_norm is not None:
            features = self.input_norm(ops, features)
        if self.config.fc_norm:
            taps = jnp.split(features, len(self.fc_norm), -1)
            features = jnp.concatenate([norm(ops, x) for norm, x in zip(self.fc_norm, taps, strict=True)], -1)
        return project(ops, features, live, self.fc)[0]

    def __call__(
        self, ops: Operations, before: Hidden, cache: PyTree, span: Span
    ) -> tuple[Hidden, Hidden, PyTree]:
        """`before` stands for the text before each token: fused features, or the last step's guess at them.

        Gives what `lm_head` takes, the next step's `before`, and the cache.
        """
        layer, config = self.layers[0], self.config
        normed = layer.hidden_norm(ops, before)
        embedded = layer.input_layernorm(ops, self.embed_tokens.rows(ops, span.tokens))
        rotation = rotation_at(config.layers[0].frequencies, span)
        residual = normed if config.norm_before_residual else before
        x, cache = layer.self_attn(
            ops, residual, jnp.concatenate([embedded, normed], -1), cache, span, rotation
        )
        x = layer.mlp(ops, x, layer.post_attention_layernorm(ops, x, layer.mlp.up_proj), span.live)
        final = self.norm(ops, x)
        return final, final if config.norm_output else x, cache


class HeadModel(ReducedNetwork[Head]):
    config: HeadConfig

    def _build(self, sizes: Sizes) -> Head:
        return Head(self.config, sizes)

    def unembed(self, params: Weights, hidden: Hidden, live: Bool[Array, "B N"]) -> Float32[Array, "B N V"]:
        return self.over_target(params, project(self.backend, hidden, live, self.module(params).lm_head)[0])
