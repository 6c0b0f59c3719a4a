"""Decoding and training with the GPU kernels. Each device runs them on its own rows, heads and weights."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import KeyValues
from specjax.kernels.devices import row_axis
from specjax.kernels.gpu import attention, checks, commit, norm, packed_attention, products
from specjax.kernels.protocols import Activation, LayerStep, Matrix, Rotation, TrainingOperations
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.attention import tree_of
from specjax.kernels.xla.backend import XlaBackend
from specjax.kernels.xla.operations import rotate
from specjax.kernels.xla.training import XlaTraining

WIDEST_ROUND = 65  # nodes. A longer chain is a chunk of a prompt


def _on_each_device(mesh: Mesh, kernel: Callable, arguments: tuple, results: PyTree) -> Callable:
    """On one device too, as it tells Pallas which card to lower for."""
    return jax.shard_map(kernel, mesh=mesh, in_specs=arguments, out_specs=results, check_vma=False)


@dataclass(frozen=True)
class GpuBackend(XlaBackend):
    """A kernel that fails its check gives way to the XLA form, which has the same layouts."""

    checks_kernels: bool = True

    name = "gpu"

    @property
    def is_emulated(self) -> bool:
        return self.on_cpu

    @property
    def training(self) -> TrainingOperations:
        return GpuTraining(self.mesh, checks_kernels=self.checks_kernels)

    def _has(self, check: checks.Check, *case: object) -> bool:
        return not self.checks_kernels or checks.passes(check, GpuBackend, self.mesh, *case)

    def check_kernels(self, dtype: DTypeLike, head_dim: int, bits: int) -> None:
        self._has(checks.normalisation)
        self._has(checks.attention, jnp.dtype(dtype), head_dim)
        if bits != 4:
            self._has(checks.product, jnp.dtype(dtype), bits)

    def _cache_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return dtype

    @property
    def _model_axis(self) -> str | None:
        return "model" if self.split else None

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
        return _on_each_device(self.mesh, kernel, (P(rows, None, inputs), specs, result), result)(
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
        return _on_each_device(self.mesh, kernel, (spec, P(), P()), spec)(x, scale, bias)

    def attend(
        self,
        q: Float32[Array, "B N heads D"],
        k: Float32[Array, "B N kv_heads D"] | None,
        v: Float32[Array, "B N kv_heads D"] | None,
        rotation: Rotation | None,
        cache: KeyValues,
        start: Int[Array, " B"],
        count: Int[Array, " B"],
        window: int,
        branches: Branches | None = None,
        scale: float | None = None,
        sinks: Float32[Array, " heads"] | None = None,
        from_base: bool = False,
    ) -> tuple[Float[Array, "B N heads D"], KeyValues]:
        if not self._has(checks.attention, cache.keys.dtype, q.shape[3]):
            return super().attend(
                q, k, v, rotation, cache, start, count, window, branches, scale, sinks, from_base
            )
        cache.require_room(q.shape[1], window, branches)
        nodes = attention.Nodes(q, rotation, start, count, tree_of(branches, start, count, from_base), sinks)
        how = attention.Reading(window, scale or q.shape[3] ** -0.5, cache.wraps, self.on_cpu)
        rows = row_axis(self.mesh, len(q))
        new, stored = P(rows, None, self._model_axis), P(rows, self._model_axis)
        of_nodes = attention.Nodes(new, *[P(rows)] * 4, P(self._model_axis))  # type: ignore[arg-type, call-arg]
        if q.shape[1] > WIDEST_ROUND and branches is None:
            if k is not None and v is not None:
                cache = self._store(cache, rotate(k, rotation), v, start, count)
            kernel = functools.partial(attention.attend_to_prompt, how=how)
            call = _on_each_device(self.mesh, kernel, (of_nodes, stored), new)
            return call(nodes, (cache.keys, cache.values)), cache
        both = functools.partial(attention.store_and_attend, how=how)
        call = _on_each_device(self.mesh, both, (of_nodes, new, stored), (new, stored))
        mixed, updated = call(nodes, () if k is None else (k, v), (cache.keys, cache.values))
        return mixed, replace(cache, keys=updated[0], values=updated[1]) if updated else cache

    def _move(
        self,
        caches: list[KeyValues],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
    ) -> list[KeyValues]:
        if not self._has(checks.attention, caches[0].keys.dtype, caches[0].keys.shape[3]):
            return super()._move(caches, start, path, count)
        rows, (halves, structure) = row_axis(self.mesh, len(start)), jax.tree.flatten(list(caches))
        kernel, stored = (
            functools.partial(commit.commit, wraps=caches[0].wraps, interpret=self.on_cpu),
            P(rows, self._model_axis),
        )
        call = _on_each_device(self.mesh, kernel, (stored, *[P(rows)] * 3), stored)
        return jax.tree.unflatten(structure, call(halves, start, path, count))


@dataclass(frozen=True)
class GpuTraining(XlaTraining):
    """Products stay with XLA: training's are large, and need no fixed order."""

    checks_kernels: bool = True

    def _attend_to_texts(
        self,
        queries: Float32[Array, "B N kv_heads G D"],
        keys: Float[Array, "B N kv_heads D"],
        values: Float[Array, "B N kv_heads D"],
        reach: Int[Array, "B N"],
    ) -> tuple[Float32[Array, "B N kv_heads G D"], Float32[Array, "B N kv_heads G 1"]]:
        case = checks.training_attention, GpuBackend, self.mesh, keys.dtype, keys.shape[3]
        if self.checks_kernels and not checks.passes(*case):
            return super()._attend_to_texts(queries, keys, values, reach)
        rows = row_axis(self.mesh, len(keys))
        kernel, spec = (
            functools.partial(packed_attention.attend_to_texts, interpret=self.on_cpu),
            P(rows, None, "model"),
        )
        return _on_each_device(self.mesh, kernel, (spec, spec, spec, P(rows)), spec)(
            queries, keys, values, reach
        )
