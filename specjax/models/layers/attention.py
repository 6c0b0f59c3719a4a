"""Grouped-query attention."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from specjax.core.protocols import PyTree, Span
from specjax.kernels.operands import Rotation
from specjax.kernels.xla.operations import Operations
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.linear import Linear, Sizes, project, vector
from specjax.models.layers.norm import Norm


class Attention(nnx.Module):
    """A layer that reads another's cache has no keys or values of its own, and leaves that cache as it is."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, sizes: Sizes, inputs: str = "hidden") -> None:
        heads, kv_heads, head_dim = map(layer.axis, ("heads", "kv_heads", "head_dim"))
        has_keys = layer.keys_from is None
        has_values = has_keys and not layer.values_from_keys
        self.q_proj = Linear(sizes, heads, inputs, config.qkv_bias)
        self.k_proj = Linear(sizes, kv_heads, inputs, config.qkv_bias) if has_keys else None
        self.v_proj = Linear(sizes, kv_heads, inputs, config.qkv_bias) if has_values else None
        self.gate_proj = Linear(sizes, heads, inputs, config.qkv_bias) if config.attention_gate else None
        self.o_proj = Linear(sizes, "hidden", heads, config.out_bias)
        self.q_norm = Norm(config, head_dim) if config.head_norm else None
        self.k_norm = Norm(config, head_dim) if config.head_norm and has_keys else None
        self.sinks = vector(layer.axis("sinks")) if config.sinks else None
        self.head_dim, self.window, self.scale = sizes[head_dim], layer.window, config.score_scale
        self.value_epsilon = config.epsilon if config.value_norm else None

    def __call__(
        self,
        ops: Operations,
        residual: Float32[Array, "B N H"] | None,
        x: Float[Array, "B N K"],
        cache: PyTree,
        span: Span,
        rotation: Rotation | None,
    ) -> tuple[Float32[Array, "B N H"], PyTree]:
        """Adds its output to `residual`, if there is one."""
        layers = {"q": self.q_proj, "k": self.k_proj, "v": self.v_proj, "gate": self.gate_proj}
        present = {name: layer for name, layer in layers.items() if layer is not None}
        projected = zip(present, project(ops, x, span.live, *present.values()), strict=True)
        heads = {name: y.reshape(*x.shape[:2], -1, self.head_dim) for name, y in projected}
        q, k, v = heads["q"], heads.get("k"), heads.get("v", heads.get("k"))
        if self.q_norm is not None:
            q = self.q_norm(ops, q)
        if self.k_norm is not None and k is not None:
            k = self.k_norm(ops, k)
        if self.value_epsilon is not None and v is not None:
            v = ops.normalise(v, jnp.ones(self.head_dim, jnp.float32), None, self.value_epsilon)
        sinks = None if self.sinks is None else self.sinks.get_value()
        mixed, cache = ops.attend(
            q, k, v, rotation, cache, span.start, span.count, self.window, span.branches, self.scale, sinks
        )
        if "gate" in heads:
            mixed = ops.activate("sigmoid", heads["gate"], mixed)
        return self.o_proj.add_to(ops, residual, mixed.reshape(*x.shape[:2], -1), span.live_outputs), cache
