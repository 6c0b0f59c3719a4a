"""Decoding with the GPU kernels. Each device runs them on its own rows, heads and weights."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches
from specjax.kernels.cache import WIDEST_ROUND, KeyValues, Recurrent
from specjax.kernels.gpu import attention, checks, commit, delta
from specjax.kernels.gpu.operations import GpuOperations
from specjax.kernels.gpu.tiles import on_each_device
from specjax.kernels.gpu.training import GpuTraining
from specjax.kernels.protocols import (
    DeltaWeights,
    Rotation,
    TrainingOperations,
)
from specjax.kernels.xla.attention import tree_of
from specjax.kernels.xla.delta import Nodes, parents_of
from specjax.kernels.xla.operations import rotate


@dataclass(frozen=True)
class GpuBackend(GpuOperations):
    name = "gpu"

    @property
    def is_emulated(self) -> bool:
        return self.on_cpu

    @property
    def training(self) -> TrainingOperations:
        return GpuTraining(self.mesh, decoding=GpuBackend if self.checks_kernels else None)

    def check_kernels(self, dtype: DTypeLike, head_dim: int, bits: int) -> None:
        self._has(checks.normalisation)
        self._has(checks.attention, jnp.dtype(dtype), head_dim, True)
        if bits != 4:
            self._has(checks.product, jnp.dtype(dtype), bits)

    def _cache_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return dtype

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
