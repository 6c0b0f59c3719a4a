"""Matrices, and the weights that stand in for them until they are loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from flax import nnx
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.protocols import Matrix, Operations
from specjax.models.sharding import RULES

Sizes = Mapping[str, int]  # the length of each named axis
# A table's rows are looked up, so it is never quantised. Vectors stay in float32, and are not packed.
Role = Literal["matrix", "table", "vector"]


@dataclass(frozen=True)
class AbstractWeight:
    axes: tuple[str, ...]
    role: Role = "vector"


class Linear(nnx.Module):
    role: Role = "matrix"

    def __init__(self, sizes: Sizes, outputs: str, inputs: str, bias: bool = False) -> None:
        self.weight: nnx.Param = nnx.Param(AbstractWeight((outputs, inputs), self.role))
        self.bias: nnx.Param | None = nnx.Param(AbstractWeight((outputs,))) if bias else None
        self.outputs, self.inputs = sizes[outputs], sizes[inputs]
        self.model_axis = 0 if outputs in RULES else 1 if inputs in RULES else None

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight.get_value(), self.outputs, self.model_axis)

    def biased(self, y: Float32[Array, "B N O"]) -> Float32[Array, "B N O"]:
        return y if self.bias is None else y + self.bias.get_value()

    def add_to(
        self,
        ops: Operations,
        residual: Float32[Array, "B N O"],
        x: Float[Array, "B N K"],
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]:
        if self.bias is None:
            return ops.add_linear(residual, x, self.matrix, live)
        return residual + project(ops, x, live, self)[0]


class Embedding(Linear):
    role: Role = "table"

    def rows(self, ops: Operations, ids: Int[Array, "B N"]) -> Float32[Array, "B N inputs"]:
        return ops.embed(self.weight.get_value(), ids, self.inputs)


def project(
    ops: Operations, x: Float[Array, "B N K"], live: Bool[Array, "B N"], *layers: Linear
) -> Sequence[Float32[Array, "B N _"]]:
    """Applies several layers to one input, in one kernel call."""
    outputs = ops.linear(x, [layer.matrix for layer in layers], live)
    return [layer.biased(y) for y, layer in zip(outputs, layers, strict=True)]
