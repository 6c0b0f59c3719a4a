"""The GPU backend's operations that need no cache."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.devices import row_axis
from specjax.kernels.gpu import norm, products, router, tiles
from specjax.kernels.pallas import trials
from specjax.kernels.pallas.backend import TRIAL_OUTPUTS, PallasBackend
from specjax.kernels.protocols import Activation, Matrix
from specjax.kernels.quantised import Quantised

MOST_TRIAL_ROWS = 1024


@dataclass(frozen=True)
class GpuOperations(PallasBackend):
    def _products(
        self,
        x: Float[Array, "B N K"],
        matrices: Sequence[Matrix],
        residual: Float32[Array, "B N O"] | None = None,
        activation: Activation | None = None,
    ) -> list[Float[Array, "B N _"]] | None:
        """None if the XLA form must serve."""
        weights, rows = [matrix.weight for matrix in matrices], row_axis(self.mesh, len(x))
        if isinstance(weights[0], Quantised) and weights[0].bits == 4:
            return None
        outputs, inputs = (self._model_axis if matrices[0].model_axis == axis else None for axis in (0, 1))
        is_partial = inputs is not None and self.mesh.shape["model"] > 1
        weight, result = P(outputs, inputs), P(rows, None, outputs)
        specs = [Quantised(weight, P(outputs), 8) if isinstance(w, Quantised) else weight for w in weights]  # type: ignore[arg-type]
        held = jax.tree.map(
            lambda w, spec: self.shards(w, spec, TRIAL_OUTPUTS + len(w) % 128), weights, specs
        )
        tokens = math.prod(self.shards(x, P(rows)).shape[:2])
        # One check serves all counts of rows that get the same tiles. It leaves the last tile ragged.
        case = min(tiles.covering(tokens), MOST_TRIAL_ROWS) - 1, tuple(held), activation
        variant = self.variant_for(trials.product, *case, residual is not None and not is_partial)
        if variant is None:
            return None

        def kernel(x: Array, weights: list[products.Weight], residual: Array | None) -> list[Array]:
            own = None if is_partial else residual
            results = products.products(x, weights, own, activation, variant, self.on_cpu)
            if not is_partial:
                return results
            return [jax.lax.psum(each, inputs) + (0 if residual is None else residual) for each in results]

        return self.on_each_device(kernel, (P(rows, None, inputs), specs, result), result)(
            x, weights, residual
        )

    def linear(
        self, x: Float[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        return self._products(x, matrices) or super().linear(x, matrices, live)

    def add_linear(
        self,
        residual: Float32[Array, "B N O"],
        x: Float[Array, "B N K"],
        matrix: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]:
        found = self._products(x, [matrix], residual)
        return found[0] if found else super().add_linear(residual, x, matrix, live)

    def gated_linear(
        self,
        activation: Activation,
        x: Float[Array, "B N K"],
        gate: Matrix,
        up: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float[Array, "B N O"]:
        found = self._products(x, [gate, up], activation=activation)
        return found[0] if found else super().gated_linear(activation, x, gate, up, live)

    def normalise(
        self,
        x: Float32[Array, "*rows K"],
        scale: Float32[Array, " K"],
        bias: Float32[Array, " K"] | None,
        epsilon: float,
        feeds: Matrix | None = None,
    ) -> Float[Array, "*rows K"]:
        if self.variant_for(trials.normalisation, x.shape[-1], bias is not None) is None:
            return super().normalise(x, scale, bias, epsilon)
        dtype = jnp.dtype(jnp.float32) if feeds is None else products.input_dtype(feeds.weight)
        kernel = functools.partial(norm.normalise, epsilon=epsilon, dtype=dtype, interpret=self.on_cpu)
        rows = row_axis(self.mesh, len(x))
        spec = (
            P(rows, None, self._model_axis) if x.ndim == 4 else P(rows)
        )  # the first is a norm for each head
        return self.on_each_device(kernel, (spec, P(), P()), spec)(x, scale, bias)

    def route(
        self, logits: Float32[Array, "B N E"], top: int, renormalise: bool
    ) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
        if self.variant_for(trials.routing, logits.shape[2], top, renormalise) is None:
            return super().route(logits, top, renormalise)
        kernel = functools.partial(router.route, top=top, renormalise=renormalise, interpret=self.on_cpu)
        rows = self._specs(len(logits))[0]
        return self.on_each_device(kernel, (rows,), rows)(logits)
