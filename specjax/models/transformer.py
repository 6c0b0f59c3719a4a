"""The decoder, as Flax NNX modules. Attribute names follow Llama's checkpoints.

Modules are built empty: each weight is a shape with named axes, which drives loading and sharding.
`ops` is either form of the kernels.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import Span
from specjax.kernels.cache import KeyValues, Rotation
from specjax.models.config import ModelConfig

Sizes = Mapping[str, int]  # the length of each named axis


@dataclass(frozen=True)
class AbstractWeight:
    """Stands in for a weight."""

    axes: tuple[str, ...]


class Linear(nnx.Module):
    def __init__(self, sizes: Sizes, outputs: str, inputs: str, bias: bool = False) -> None:
        self.weight: nnx.Param = nnx.Param(AbstractWeight((outputs, inputs)))
        self.bias: nnx.Param | None = nnx.Param(AbstractWeight((outputs,))) if bias else None
        self.outputs, self.inputs = sizes[outputs], sizes[inputs]

    def rows(self, ops: ModuleType, ids: Int[Array, "B N"]) -> Float32[Array, "B N inputs"]:
        return ops.embed(self.weight.get_value(), ids, self.inputs)


def project(
    ops: ModuleType, x: Float32[Array, "B N K"], live: Bool[Array, "B N"], *layers: Linear
) -> Sequence[Float32[Array, "B N _"]]:
    """Applies several layers to one input, in one kernel call."""
    matrices = [layer.weight.get_value() for layer in layers]
    outs = ops.linear(x, matrices, [layer.outputs for layer in layers], live)
    return [
        y if layer.bias is None else y + layer.bias.get_value() for y, layer in zip(outs, layers, strict=True)
    ]


def rotation_at(config: ModelConfig, span: Span) -> Rotation | None:
    if config.frequencies is None:
        return None
    angles = span.positions[..., None] * jnp.array(config.frequencies, jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


class Norm(nnx.Module):
    def __init__(self, config: ModelConfig, axis: str = "hidden") -> None:
        self.weight: nnx.Param = nnx.Param(AbstractWeight((axis,)))
        self.bias: nnx.Param | None = nnx.Param(AbstractWeight((axis,))) if config.layer_norm else None
        self.epsilon = config.epsilon

    def __call__(self, ops: ModuleType, x: Float32[Array, "... K"]) -> Float32[Array, "... K"]:
        bias = None if self.bias is None else self.bias.get_value()
        return ops.normalise(x, self.weight.get_value(), bias, self.epsilon)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes, window: int, inputs: str = "hidden") -> None:
        self.q_proj = Linear(sizes, "heads", inputs, config.qkv_bias)
        self.k_proj = Linear(sizes, "kv_heads", inputs, config.qkv_bias)
        self.v_proj = Linear(sizes, "kv_heads", inputs, config.qkv_bias)
        self.o_proj = Linear(sizes, "hidden", "heads", config.out_bias)
        self.q_norm = Norm(config, "head_dim") if config.head_norm else None
        self.k_norm = Norm(config, "head_dim") if config.head_norm else None
        self.head_dim, self.window = config.head_dim, window

    def __call__(
        self,
        ops: ModuleType,
        x: Float32[Array, "B N H"],
        cache: KeyValues,
        span: Span,
        rotation: Rotation | None,
    ) -> tuple[Float32[Array, "B N H"], KeyValues]:
        projected = project(ops, x, span.live, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (y.reshape(*x.shape[:2], -1, self.head_dim) for y in projected)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(ops, q), self.k_norm(ops, k)
        mixed, cache = ops.attend(
            q, k, v, rotation, cache, span.start, span.count, self.window, span.branches
        )
        return project(ops, mixed.reshape(*x.shape[:2], -1), span.live, self.o_proj)[0], cache


class Mlp(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        self.gate_proj = Linear(sizes, "mlp", "hidden", config.mlp_bias) if config.gated else None
        self.up_proj = Linear(sizes, "mlp", "hidden", config.mlp_bias)
        self.down_proj = Linear(sizes, "hidden", "mlp", config.mlp_bias)

    def __call__(
        self, ops: ModuleType, x: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N H"]:
        if self.gate_proj is None:
            inner = ops.activate(project(ops, x, live, self.up_proj)[0], None)
        else:
            inner = ops.activate(*project(ops, x, live, self.gate_proj, self.up_proj))
        return project(ops, inner, live, self.down_proj)[0]


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes, window: int) -> None:
        self.input_layernorm = Norm(config)
        self.self_attn = Attention(config, sizes, window)
        self.post_attention_layernorm = Norm(config)
        self.mlp = Mlp(config, sizes)

    @functools.partial(jax.jit, static_argnums=1)  # so that like layers are traced once between them
    def __call__(
        self,
        ops: ModuleType,
        x: Float32[Array, "B N H"],
        cache: KeyValues,
        span: Span,
        rotation: Rotation | None,
    ) -> tuple[Float32[Array, "B N H"], KeyValues]:
        attended, cache = self.self_attn(ops, self.input_layernorm(ops, x), cache, span, rotation)
        x = x + attended
        return x + self.mlp(ops, self.post_attention_layernorm(ops, x), span.live), cache


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        self.embed_tokens = Linear(sizes, "vocabulary", "hidden")
        self.embed_positions = Linear(sizes, "context", "hidden") if config.frequencies is None else None
        self.layers = nnx.List([Block(config, sizes, window) for window in config.windows])
        self.norm = Norm(config)
        outputs = "draft_vocabulary" if "draft_vocabulary" in sizes else "vocabulary"
        self.lm_head = None if config.tied else Linear(sizes, outputs, "hidden")
        self.config = config

    def __call__(
        self,
        ops: ModuleType,
        caches: Sequence[KeyValues],
        span: Span,
        taps: tuple[int, ...] = (),
        remat: bool = False,
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, list[KeyValues]]:
        """With `remat`, a gradient computes each layer's insides again instead of keeping them."""
        x, rotation = self.embed_tokens.rows(ops, span.tokens), rotation_at(self.config, span)
        if self.embed_positions is not None:
            x = x + self.embed_positions.rows(ops, span.positions)
        apply = jax.checkpoint(Block.__call__, static_argnums=1) if remat else Block.__call__
        updated, stream = [], [x]
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = apply(layer, ops, x, cache, span, rotation)
            updated.append(cache)
            stream.append(x)
        features = jnp.concatenate([stream[tap] for tap in taps], -1) if taps else None
        return self.norm(ops, x), features, updated

    def unembed(
        self, ops: ModuleType, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        logits = project(ops, hidden, live, self.lm_head or self.embed_tokens)[0]
        if logits.shape[-1] <= self.config.vocabulary:
            return logits
        return jnp.where(jnp.arange(logits.shape[-1]) < self.config.vocabulary, logits, -1e30)
