"""Grouped-query attention."""

from flax import nnx
from jaxtyping import Array, Float, Float32

from specjax.core.protocols import PyTree, Span
from specjax.kernels.protocols import Operations, Rotation
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.linear import Linear, Sizes, project
from specjax.models.layers.norm import Norm


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, sizes: Sizes, inputs: str = "hidden") -> None:
        self.q_proj = Linear(sizes, "heads", inputs, config.qkv_bias)
        self.k_proj = Linear(sizes, "kv_heads", inputs, config.qkv_bias)
        self.v_proj = Linear(sizes, "kv_heads", inputs, config.qkv_bias)
        self.o_proj = Linear(sizes, "hidden", "heads", config.out_bias)
        self.q_norm = Norm(config, "head_dim") if config.head_norm else None
        self.k_norm = Norm(config, "head_dim") if config.head_norm else None
        self.head_dim, self.window = config.head_dim, layer.window

    def __call__(
        self,
        ops: Operations,
        residual: Float32[Array, "B N H"],
        x: Float[Array, "B N K"],
        cache: PyTree,
        span: Span,
        rotation: Rotation | None,
    ) -> tuple[Float32[Array, "B N H"], PyTree]:
        """Adds its output to `residual`."""
        projected = project(ops, x, span.live, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (y.reshape(*x.shape[:2], -1, self.head_dim) for y in projected)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(ops, q), self.k_norm(ops, k)
        mixed, cache = ops.attend(
            q, k, v, rotation, cache, span.start, span.count, self.window, span.branches
        )
        return self.o_proj.add_to(ops, residual, mixed.reshape(*x.shape[:2], -1), span.live), cache
