"""Decoding with the GPU kernels. Each device runs them on its own rows, heads and weights."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import WIDEST_ROUND, KeyValues, Recurrent
from specjax.kernels.gpu import attention, commit, delta, packed_attention, products
from specjax.kernels.gpu.operations import GpuOperations
from specjax.kernels.pallas import backend, trials
from specjax.kernels.protocols import DeltaWeights
from specjax.kernels.xla import training
from specjax.kernels.xla.delta import Nodes, parents_of
from specjax.kernels.xla.operations import rotate


@dataclass(frozen=True)
class GpuBackend(GpuOperations):
    name = "gpu"
    tilings: ClassVar = {
        "product": len(products.VARIANTS),
        "experts": len(products.VARIANTS),
        "attention": len(attention.EXTRA_STAGES),
    }

    def _store_and_attend(
        self,
        nodes: backend.Nodes,
        new: tuple[Float32[Array, "B N kv_heads D"], ...],
        stored: backend.Stored,
        how: backend.Reading,
    ) -> tuple[Float[Array, "B N heads D"], backend.Stored]:
        if nodes.q.shape[1] <= WIDEST_ROUND or nodes.tree is not None:
            return attention.store_and_attend(nodes, new, stored, how)
        if new:
            cache = KeyValues(stored[0], stored[1], ring=stored[0].shape[2] * how.wraps)
            cache = self._store(cache, rotate(new[0], nodes.rotation), new[1], nodes.start, nodes.count)
            stored = cache.keys, cache.values
        return attention.attend_to_prompt(nodes, stored, how), new and stored

    def _commit_paths(
        self, stored: list[Array], start: Array, path: Array, count: Array, wraps: bool
    ) -> list[Array]:
        return commit.commit(stored, start, path, count, wraps, self.on_cpu)

    def _multiply_runs(self, *arrays: PyTree, variant: int) -> list[Float32[Array, "M O"]]:
        return products.grouped_products(*arrays, variant=variant, interpret=self.on_cpu)  # type: ignore[misc]

    def attend_to_passes(self, *arguments: PyTree) -> Float32[Array, "B N kv_heads G D"]:
        kernel = functools.partial(packed_attention.attend_to_texts, interpret=self.on_cpu)
        return training.attend_to_passes(*arguments, attend_to_first=kernel)  # type: ignore[misc]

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
        rows, new, stored = self._specs(len(q))
        (*_, key_heads, key_dim), (*_, heads, dim) = (x.shape for x in self.shards((q, v), new))
        case = key_heads, heads, key_dim, dim, weights.taps[0].shape[1], max(q.shape[1], 2)
        if q.shape[1] > WIDEST_ROUND or self.variant_for(trials.delta_rule, *case) is None:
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

        call = self.on_each_device(kernels, (new, P(self._model_axis), stored, rows, rows, rows), new)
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
        call = self.on_each_device(kernel, (stored, stored, new, rows, rows), stored)
        state, recent = call(cache.state, cache.recent, cache.pending, path, count)
        return replace(cache, state=state, recent=recent, pending=None)
