"""Gated DeltaNet (Yang et al., 2024): a recurrent layer, whose state does not grow with the text."""

from flax import nnx
from jaxtyping import Array, Float, Float32

from specjax.core.protocols import PyTree, Span
from specjax.kernels.operands import DeltaInputs, DeltaWeights, Rotation
from specjax.kernels.xla.operations import Operations
from specjax.models.config import ModelConfig
from specjax.models.layers.linear import FullLinear, Linear, Sizes, project, vector
from specjax.models.layers.norm import Norm


class DeltaNet(nnx.Module):
    """Checkpoints join q, k and v. Here they are apart, so that a mesh can split each by head."""

    def __init__(self, config: ModelConfig, sizes: Sizes) -> None:
        assert config.recurrence is not None
        axes = "key_heads", "key_heads", "value_heads"
        self.q_proj, self.k_proj, self.v_proj = (Linear(sizes, axis, "hidden") for axis in axes)
        self.q_conv, self.k_conv, self.v_conv = (vector(axis, "taps") for axis in axes)
        self.in_proj_z = Linear(sizes, "value_heads", "hidden")
        self.in_proj_a, self.in_proj_b = (FullLinear(sizes, "gates", "hidden") for _ in "ab")
        self.A_log, self.dt_bias = vector("gates"), vector("gates")
        self.norm = Norm(config, "value_dim")
        self.out_proj = Linear(sizes, "hidden", "value_heads")
        self.key_dim, self.value_dim = config.recurrence.key_dim, config.recurrence.value_dim

    def __call__(
        self,
        ops: Operations,
        residual: Float32[Array, "B N H"] | None,
        x: Float[Array, "B N H"],
        cache: PyTree,
        span: Span,
        rotation: Rotation | None = None,
    ) -> tuple[Float32[Array, "B N H"], PyTree]:
        """Takes the place of `Attention`. The cache that it gives must be committed."""
        wide = project(ops, x, span.live, self.q_proj, self.k_proj, self.v_proj, self.in_proj_z)
        dims = self.key_dim, self.key_dim, self.value_dim, self.value_dim
        q, k, v, z = (y.reshape(*x.shape[:2], -1, dim) for y, dim in zip(wide, dims, strict=True))
        a, b = project(ops, x, span.live, self.in_proj_a, self.in_proj_b)  # apart, as those may be quantised
        taps = tuple(each.get_value() for each in (self.q_conv, self.k_conv, self.v_conv))
        weights = DeltaWeights(taps, self.A_log.get_value(), self.dt_bias.get_value())
        mixed, cache = ops.delta_rule(DeltaInputs(q, k, v, a, b), weights, cache, span.count, span.branches)
        gated = ops.activate("silu", z, self.norm(ops, mixed))
        return self.out_proj.add_to(ops, residual, gated.reshape(*x.shape[:2], -1), span.live), cache
