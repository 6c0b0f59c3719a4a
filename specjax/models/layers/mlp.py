"""The feed-forward layer, gated or not."""

from flax import nnx
from jaxtyping import Array, Bool, Float, Float32

from specjax.kernels.protocols import Operations
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.linear import Linear, Sizes, project


class Mlp(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, sizes: Sizes, axis: str = "mlp") -> None:
        axis = layer.axis(axis)
        self.gate_proj = Linear(sizes, axis, "hidden", config.mlp_bias) if layer.gated else None
        self.up_proj = Linear(sizes, axis, "hidden", config.mlp_bias)
        self.down_proj = Linear(sizes, "hidden", axis, config.mlp_bias)
        self.activation = layer.activation

    def __call__(
        self,
        ops: Operations,
        residual: Float32[Array, "B N H"] | None,
        x: Float[Array, "B N H"],
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N H"]:
        """Adds its output to `residual`, if there is one."""
        if self.gate_proj is None:
            inner = ops.activate(self.activation, project(ops, x, live, self.up_proj)[0], None)
        elif self.up_proj.bias is None:
            inner = ops.gated_linear(self.activation, x, self.gate_proj.matrix, self.up_proj.matrix, live)
        else:
            inner = ops.activate(self.activation, *project(ops, x, live, self.gate_proj, self.up_proj))
        return self.down_proj.add_to(ops, residual, inner, live)
