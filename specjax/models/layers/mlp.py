"""Feed-forward layers: gated or not, and a mixture of experts, of which a router picks a few."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels import operands
from specjax.kernels.operands import Matrix
from specjax.kernels.xla.operations import Operations
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.linear import AbstractWeight, FullLinear, Linear, Sizes, project, vector

Chosen = Int[Array, "B N top"]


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


class _Stack(nnx.Module):
    """One matrix of every expert."""

    def __init__(self, sizes: Sizes, outputs: str, inputs: str, bias: bool) -> None:
        self.weight: nnx.Param = nnx.Param(AbstractWeight(("experts", outputs, inputs), "matrix"))
        self.bias = vector("experts", outputs) if bias else None
        self.outputs = sizes[outputs]


class Experts(nnx.Module):
    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        assert config.experts is not None
        self.config, bias = config.experts, config.experts.bias
        self.gate_proj, self.up_proj = (_Stack(sizes, "expert_mlp", "hidden", bias) for _ in range(2))
        self.down_proj = _Stack(sizes, "hidden", "expert_mlp", bias)

    def __call__(
        self,
        ops: Operations,
        x: Float[Array, "B N H"],
        logits: Float32[Array, "B N E"],
        live: Bool[Array, "B N"],
        gains: Float32[Array, " E"] | None = None,
    ) -> tuple[Float32[Array, "B N H"], Chosen]:
        chosen, shares = ops.route(logits, self.config.top, self.config.renormalise)
        if gains is not None:
            shares *= jnp.take(gains, chosen, mode="clip")
        stacks = self.gate_proj, self.up_proj, self.down_proj
        gate, up, down = (Matrix(each.weight.get_value(), each.outputs) for each in stacks)
        biases = tuple(each.bias.get_value() for each in stacks if each.bias is not None)
        weights = operands.Experts(gate, up, down, biases or None)
        return ops.experts(self.config.activation, x, weights, chosen, shares, live), chosen


class SparseMlp(nnx.Module):
    def __init__(self, config: ModelConfig, layer: LayerConfig, sizes: Sizes) -> None:
        self.experts = Experts(config, sizes)
        self.router = FullLinear(sizes, "routes", "hidden", self.experts.config.bias)
        is_shared = self.experts.config.shared
        self.shared_expert = Mlp(config, layer, sizes, "shared_mlp") if is_shared else None
        self.shared_expert_gate = FullLinear(sizes, "one", "hidden") if is_shared else None

    def __call__(
        self, ops: Operations, x: Float[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> tuple[Float32[Array, "B N H"], Chosen]:
        if self.shared_expert is None or self.shared_expert_gate is None:
            return self.experts(ops, x, project(ops, x, live, self.router)[0], live)
        logits, gate = project(ops, x, live, self.router, self.shared_expert_gate)
        mixed, chosen = self.experts(ops, x, logits, live)
        return mixed + ops.activate("sigmoid", gate, self.shared_expert(ops, None, x, live)), chosen
