"""Matrices, and the weights that stand in for them until they are loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.operands import Matrix, unstacked
from specjax.kernels.xla.operations import Operations
from specjax.models.sharding import mesh_axis

Sizes = Mapping[str, int]  # the length of each named axis
# A table is not quantised at load. Vectors stay in float32, and are not packed.
Role = Literal["matrix", "table", "vector"]


@dataclass(frozen=True)
class AbstractWeight:
    axes: tuple[str, ...]
    role: Role = "vector"


def vector(*axes: str) -> nnx.Param:
    """A weight that enters no matmul."""
    return nnx.Param(AbstractWeight(axes))


class Linear(nnx.Module):
    role: Role = "matrix"

    def __init__(self, sizes: Sizes, outputs: str, inputs: str, bias: bool = False) -> None:
        self.weight: nnx.Param = nnx.Param(AbstractWeight((outputs, inputs), self.role))
        self.bias = vector(outputs) if bias else None
        self.outputs, self.inputs = sizes[outputs], sizes[inputs]
        self.model_axis = 0 if mesh_axis(outputs) else 1 if mesh_axis(inputs) else None

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight.get_value(), self.outputs, self.model_axis)

    def biased(self, y: Float32[Array, "B N O"]) -> Float32[Array, "B N O"]:
        return y if self.bias is None else y + unstacked(self.bias.get_value())

    def add_to(
        self,
        ops: Operations,
        residual: Float32[Array, "B N O"] | None,
        x: Float[Array, "B N K"],
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]:
        if residual is None:
            return project(ops, x, live, self)[0]
        if self.bias is None:
            return ops.add_linear(residual, x, self.matrix, live)
        return residual + project(ops, x, live, self)[0]


class FullLinear(Linear):
    """Never quantised. A small layer whose outputs decide much, such as a router, is one."""

    role: Role = "table"


class Embedding(FullLinear):
    def rows(self, ops: Operations, ids: Int[Array, "B N"]) -> Float32[Array, "B N inputs"]:
        return ops.embed(self.weight.get_value(), ids, self.inputs)

    def scaled_rows(
        self, ops: Operations, ids: Int[Array, "B N"], scale: float
    ) -> Float32[Array, "B N inputs"]:
        """Models are trained with the scale rounded to the table's type."""
        rounded = float(np.asarray(scale, self.weight.get_value().dtype))
        return scaled(ops, self.rows(ops, ids), rounded)


class TokenEmbedding(Embedding):
    """A language model's, which is large enough to quantise, and may be its output layer too."""

    role: Role = "matrix"


def scaled(ops: Operations, x: Float32[Array, "*rows K"], scale: float) -> Float32[Array, "*rows K"]:
    """Not `x * scale`, which XLA fuses with a later sum in some shapes and not in others."""
    return x if scale == 1 else ops.activate("identity", x, np.float32(scale))


def project(
    ops: Operations, x: Float[Array, "B N K"], live: Bool[Array, "B N"], *layers: Linear
) -> Sequence[Float32[Array, "B N _"]]:
    """Applies several layers to one input, in one kernel call."""
    outputs = ops.linear(x, [layer.matrix for layer in layers], live)
    return [layer.biased(y) for y, layer in zip(outputs, layers, strict=True)]
