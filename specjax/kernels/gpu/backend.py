"""Decoding with the GPU kernels. Each device runs them on its own rows, heads and weights."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import KeyValues, Recurrent
from specjax.kernels.devices import row_axis
from specjax.kernels.gpu import attention, checks, commit, delta, norm, products, router
from specjax.kernels.gpu.tiles import on_each_device
from specjax.kernels.gpu.training import GpuTraining
from specjax.kernels.protocols import (
    Activation,
    DeltaWeights,
    LayerStep,
    Matrix,
    Rotation,
    TrainingOperations,
)
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.attention import tree_of
from specjax.kernels.xla.backend import XlaBackend
from specjax.kernels.xla.delta import Nodes, parents_of
from specjax.kernels.xla.experts import GroupedProducts
from specjax.kernels.xla.operations import rotate

WIDEST_ROUND = 65  # nodes. A longer chain is a chunk of a prompt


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
        return GpuTraining(self.mesh, decoding=GpuBackend if self.checks_kernels else None)

    def _has(self, check: checks.Check, *case: object) -> bool:
        return not self.checks_kernels or checks.passes(check, GpuBackend, self.mesh, *case)

    def check_kernels(self, dtype: DTypeLike, head_dim: int, bits: int) -> None:
        self._has(checks.normalisation)
        self._has(checks.attention, jnp.dtype(dtype), head_dim, True)
        if bits != 4:
            self._has(checks.product, jnp.dtype(dtype), bits)

    def _cache_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return dtype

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
        is_whole = rotation is None or 2 * rotation[0].shape[2] == q.shape[3]
        is_plain = is_whole and sinks is None and not cache.wraps
        if not self._has(checks.attention, cache.keys.dtype, q.shape[3], is_plain):
            return super().attend(
                q, k, v, rotation, cache, start, count, window, branches, scale, sinks, from_base
            )
        cache.require_room(q.shape[1], window, branches)
        nodes = attention.Nodes(q, rotation, start, count, tree_of(branches, start, count, from_base), sinks)
        how = attention.Reading(window, scale or q.shape[3] ** -0.5, cache.wraps, self.on_cpu)
        rows, new, stored = self._specs(len(q))
        of_nodes = attention.Nodes(new, *[rows] * 4, P(self._model_axis))  # type: ignore[arg-type, call-arg]
        if q.shape[1] > WIDEST_ROUND and branches is None:
            if k is not None and v is not None:
                cache = self._store(cache, rotate(k, rotation), v, start, count)
            kernel = functools.partial(attention.attend_to_prompt, how=how)
            call = on_each_device(self.mesh, kernel, (of_nodes, stored), new)
            return call(nodes, (cache.keys, cache.values)), cache
        both = functools.partial(attention.store_and_attend, how=how)
        call = on_each_device(self.mesh, both, (of_nodes, new, stored), (new, stored))
        mixed, updated = call(nodes, () if k is None else (k, v), (cache.keys, cache.values))
        return mixed, replace(cache, keys=updated[0], values=updated[1]) if updated else cache

    def _move(
        self,
        caches: list[KeyValues],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
    ) -> list[KeyValues]:
        if not self._has(
            checks.attention, caches[0].keys.dtype, caches[0].keys.shape[3], not caches[0].wraps
        ):
            return super()._move(caches, start, path, count)
        (rows, _, stored), (halves, structure) = self._specs(len(start)), jax.tree.flatten(caches)
        kernel = functools.partial(commit.commit, wraps=caches[0].wraps, interpret=self.on_cpu)
        call = on_each_device(self.mesh, kernel, (stored, rows, rows, rows), stored)
        return jax.tree.unflatten(structure, call(halves, start, path, count))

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

    def delta_rule(
        self,
        q: Float32[Array, "B N key_heads Dk"],
        k: Float32[Array, "B N key_heads Dk"],
        v: Float32[Array, "B N heads Dv"],
        a: Float32[Array, "B N heads"],
        b: Float32[Array, "B N heads"],
        weights: DeltaWeights,
        cache: Recurrent,
        count: Int[Array, " B"],
        branches: Branches | None = None,
    ) -> tuple[Float32[Array, "B N heads Dv"], Recurrent]:
        """A prompt takes the XLA form, whose chunks are products."""
        if q.shape[1] > WIDEST_ROUND or not self._has(
            checks.delta_rule, cache.state.dtype, *cache.state.shape[2:]
        ):
            return super().delta_rule(q, k, v, a, b, weights, cache, count, branches)

        def kernels(
            raw: Nodes,
            weights: DeltaWeights,
            cache: Recurrent,
            count: Array,
            parents: Array,
            sees: Array | None,
        ) -> tuple[Array, Nodes]:
            nodes = delta.prepare(raw, weights, cache.recent, parents, self.on_cpu)
            return delta.read(nodes, cache.state, count, parents, sees, self.on_cpu), nodes

        rows, new, stored = self._specs(len(q))
        call = on_each_device(self.mesh, kernels, (new, P(self._model_axis), stored, rows, rows, rows), new)
        tree = parents_of(branches, *q.shape[:2]), branches[1] if branches else None
        outputs, nodes = call(Nodes(q, k, v, a, b), weights, cache, count, *tree)
        return outputs, replace(cache, pending=delta.Prepared((q, k, v), nodes))

    def _commit_state(self, cache: Recurrent, path: Int[Array, "B N"], count: Int[Array, " B"]) -> Recurrent:
        if not isinstance(cache.pending, delta.Prepared):
            return super()._commit_state(cache, path, count)
        (rows, new, stored), kernel = (
            self._specs(len(path)),
            functools.partial(delta.commit, interpret=self.on_cpu),
        )
        call = on_each_device(self.mesh, kernel, (stored, stored, new, rows, rows), stored)
        state, recent = call(cache.state, cache.recent, cache.pending, path, count)
        return replace(cache, state=state, recent=recent, pending=None)
