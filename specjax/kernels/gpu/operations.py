"""The GPU backend's operations that need no cache."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import PyTree
from specjax.kernels.devices import row_axis
from specjax.kernels.gpu import checks, norm, products, router
from specjax.kernels.gpu.tiles import on_each_device
from specjax.kernels.protocols import (
    Activation,
    LayerStep,
    Matrix,
)
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.backend import XlaBackend
from specjax.kernels.xla.experts import GroupedProducts


@dataclass(frozen=True)
class GpuOperations(XlaBackend):
    """A kernel that fails its check gives way to the XLA form, which has the same layouts."""

    checks_kernels: bool = True

    def _has(self, check: checks.Check, *case: object) -> bool:
        return not self.checks_kernels or checks.passes(check, type(self), self.mesh, *case)

    @property
    def _model_axis(self) -> str | None:
        return "model" if self.split else None

    def _specs(self, rows: int) -> tuple[P, P, P]:
        """Of an array by row, of one by row, node and head, and of a cache."""
        axis = row_axis(self.mesh, rows)
        return P(axis), P(axis, None, self._model_axis), P(axis, self._model_axis)

    def through_layers(
        self, apply: LayerStep, x: Float32[Array, "B N H"], layers: Sequence[PyTree]
    ) -> list[tuple[Float32[Array, "B N H"], PyTree]]:
        if not self.on_cpu:
            return super().through_layers(apply, x, layers)
        # An interpreted layer takes seconds to compile, so stacking the weights is the lesser cost.

        def step(x: Array, layer: PyTree) -> tuple[Array, PyTree]:
            result = apply(x, layer)
            return result[0], result

        _, stacked = jax.lax.scan(step, x, jax.tree.map(lambda *each: jnp.stack(each), *layers))
        return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(len(layers))]

    def _multiplies(self, matrix: Matrix) -> bool:
        bits = matrix.weight.bits if isinstance(matrix.weight, Quantised) else 0
        return bits != 4 and self._has(checks.product, products.input_dtype(matrix.weight), bits)

    def _products(
        self,
        x: Float[Array, "B N K"],
        matrices: Sequence[Matrix],
        residual: Float32[Array, "B N O"] | None = None,
        activation: Activation | None = None,
    ) -> list[Float[Array, "B N _"]]:
        rows = row_axis(self.mesh, len(x))
        outputs, inputs = (self._model_axis if matrices[0].model_axis == axis else None for axis in (0, 1))
        is_partial = inputs is not None and self.mesh.shape["model"] > 1

        def kernel(x: Array, weights: list[products.Weight], residual: Array | None) -> list[Array]:
            results = products.products(x, weights, None if is_partial else residual, activation, self.on_cpu)
            if not is_partial:
                return results
            return [jax.lax.psum(each, inputs) + (0 if residual is None else residual) for each in results]

        weights, weight, result = (
            [matrix.weight for matrix in matrices],
            P(outputs, inputs),
            P(rows, None, outputs),
        )
        specs = [Quantised(weight, P(outputs), 8) if isinstance(w, Quantised) else weight for w in weights]  # type: ignore[arg-type]
        return on_each_device(self.mesh, kernel, (P(rows, None, inputs), specs, result), result)(
            x, weights, residual
        )

    def linear(
        self, x: Float[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        return (
            self._products(x, matrices)
            if self._multiplies(matrices[0])
            else super().linear(x, matrices, live)
        )

    def add_linear(
        self,
        residual: Float32[Array, "B N O"],
        x: Float[Array, "B N K"],
        matrix: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]:
        if not self._multiplies(matrix):
            return super().add_linear(residual, x, matrix, live)
        return self._products(x, [matrix], residual)[0]

    def gated_linear(
        self,
        activation: Activation,
        x: Float[Array, "B N K"],
        gate: Matrix,
        up: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float[Array, "B N O"]:
        if not self._multiplies(gate):
            return super().gated_linear(activation, x, gate, up, live)
        return self._products(x, [gate, up], activation=activation)[0]

    def normalise(
        self,
        x: Float32[Array, "*rows K"],
        scale: Float32[Array, " K"],
        bias: Float32[Array, " K"] | None,
        epsilon: float,
        feeds: Matrix | None = None,
    ) -> Float[Array, "*rows K"]:
        if not self._has(checks.normalisation):
            return super().normalise(x, scale, bias, epsilon)
        dtype = jnp.dtype(jnp.float32) if feeds is None else products.input_dtype(feeds.weight)
        kernel = functools.partial(norm.normalise, epsilon=epsilon, dtype=dtype, interpret=self.on_cpu)
        rows = row_axis(self.mesh, len(x))
        spec = (
            P(rows, None, self._model_axis) if x.ndim == 4 else P(rows)
        )  # the first is a norm for each head
        return on_each_device(self.mesh, kernel, (spec, P(), P()), spec)(x, scale, bias)

    def route(
        self, logits: Float32[Array, "B N E"], top: int, renormalise: bool
    ) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
        if not self._has(checks.routing):
            return super().route(logits, top, renormalise)
        kernel = functools.partial(router.route, top=top, renormalise=renormalise, interpret=self.on_cpu)
        rows = self._specs(len(logits))[0]
        return on_each_device(self.mesh, kernel, (rows,), rows)(logits)

    def _grouped_products(self, dtype: jnp.dtype) -> GroupedProducts:
        if not self._has(checks.experts, dtype):
            return super()._grouped_products(dtype)
        return functools.partial(products.grouped_products, interpret=self.on_cpu)
