"""An EAGLE-3 head: one layer that reads the target's features at a token, together with the next token.

Attribute names follow the checkpoints of `speculators`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float32

from specjax.core.protocols import PyTree, Span
from specjax.drafters.eagle.config import HeadConfig
from specjax.kernels.protocols import Backend, Operations
from specjax.models.layers.attention import Attention
from specjax.models.layers.linear import Embedding, Linear, Sizes, project
from specjax.models.layers.mlp import Mlp
from specjax.models.layers.norm import Norm
from specjax.models.layers.rope import rotation_at
from specjax.models.network import AS_STORED, Network, WeightFormat, Weights
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

Hidden = Float32[Array, "B N H"]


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
        pair = jnp.concatenate(
            [layer.input_layernorm(ops, self.embed_tokens.rows(ops, span.tokens)), normed], -1
        )
        residual = normed if config.norm_before_residual else before
        x, cache = layer.self_attn(
            ops, residual, pair, cache, span, rotation_at(config.layers[0].frequencies, span)
        )
        x = layer.mlp(ops, x, layer.post_attention_layernorm(ops, x, layer.mlp.up_proj), span.live)
        final = self.norm(ops, x)
        return final, final if config.norm_output else x, cache


class HeadModel(Network[Head]):
    """Beside the weights, `params` has `columns`: each target token's place among the head's, or -1."""

    config: HeadConfig

    def __init__(
        self,
        config: HeadConfig,
        dtype: str,
        backend: Backend,
        split: bool = True,
        weight_format: WeightFormat = AS_STORED,
    ) -> None:
        super().__init__(config, dtype, backend, split, weight_format)
        everywhere = sharding(self.mesh, ())
        self.params["columns"] = jax.ShapeDtypeStruct((self.vocabulary,), jnp.int32, sharding=everywhere)
        self.is_reduced = self.config.draft_vocabulary != self.vocabulary

    def _build(self, sizes: Sizes) -> Head:
        return Head(self.config, sizes)

    def stored_layout(self) -> dict[str, jax.ShapeDtypeStruct]:
        """`d2t` holds offsets: the head's token i is the target's i + d2t[i]."""
        size, everywhere = self.config.draft_vocabulary, sharding(self.mesh, ())
        offsets = {"d2t": jax.ShapeDtypeStruct((size,), jnp.int32, sharding=everywhere)}
        return super().stored_layout() | (offsets if self.is_reduced else {})

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        own = np.arange(self.config.draft_vocabulary)
        ids = own + read("d2t").astype(np.int64) if self.is_reduced else own
        if ids.min() < 0 or ids.max() >= self.vocabulary or len(np.unique(ids)) < len(ids):
            raise SpecjaxError(
                "the head's d2t does not give distinct tokens of the target; store offsets in it"
            )
        columns = np.full(self.vocabulary, -1, np.int32)
        columns[ids] = own
        super().load_weights(read)
        self.params["columns"] = jax.make_array_from_callback(
            columns.shape, sharding(self.mesh, ()), columns.__getitem__
        )

    def unembed(self, params: Weights, hidden: Hidden, live: Bool[Array, "B N"]) -> Float32[Array, "B N V"]:
        """Over the target's vocabulary. Tokens that the head lacks have no probability."""
        logits = project(self.backend, hidden, live, self.module(params).lm_head)[0]
        return jnp.where(
            params["columns"] >= 0, jnp.take(logits, params["columns"], -1, mode="clip"), -jnp.inf
        )
