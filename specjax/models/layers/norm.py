"""RMS and layer normalisation."""

from flax import nnx
from jaxtyping import Array, Float, Float32

from specjax.kernels.xla.operations import Operations
from specjax.models.config import ModelConfig
from specjax.models.layers.linear import Linear, vector


class Norm(nnx.Module):
    def __init__(self, config: ModelConfig, axis: str = "hidden") -> None:
        self.weight = vector(axis)
        self.bias = vector(axis) if config.layer_norm else None
        self.epsilon = config.epsilon

    def __call__(
        self, ops: Operations, x: Float32[Array, "*rows K"], feeds: Linear | None = None
    ) -> Float[Array, "*rows K"]:
        """If it `feeds` only matmuls like that one, it may come rounded for them."""
        bias = None if self.bias is None else self.bias.get_value()
        matrix = None if feeds is None else feeds.matrix
        return ops.normalise(x, self.weight.get_value(), bias, self.epsilon, matrix)
