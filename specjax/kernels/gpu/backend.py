"""Decoding with the GPU kernels. Each device runs them on its own rows, heads and weights."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import WIDEST_ROUND, KeyValues, Recurrent
from specjax.kernels.gpu import attention, commit, delta, matmul, packed_attention, rowwise
from specjax.kernels.operands import DeltaInputs, DeltaWeights, Matrix
from specjax.kernels.pallas import trials
from specjax.kernels.pallas.backend import AttentionOptions, Entries, Kernels, PallasBackend, Queries, Stored
from specjax.kernels.xla import training
from specjax.kernels.xla.delta import parents_of
from specjax.kernels.xla.operations import rotate


@dataclass(frozen=True)
class GpuBackend(PallasBackend):
    name = "gpu"
    tilings: ClassVar = {
        "matmul": len(matmul.VARIANTS),
        "experts": len(matmul.VARIANTS),
        "attention": len(attention.EXTRA_STAGES),
    }

    @property
    def kernels(self) -> Kernels:
        train = functools.partial(training.attend_to_passes, attend_to_first=packed_attention.attend_to_texts)
        return Kernels(self._store_and_attend, commit.commit, matmul.matmul, matmul.grouped_matmul, train)

    def _store_and_attend(
        self, nodes: Queries, new: Entries, stored: Stored, how: AttentionOptions
    ) -> tuple[Float[Array, "B N heads D"], Stored]:
        if nodes.q.shape[1] <= WIDEST_ROUND or nodes.tree is not None:
            return attention.store_and_attend(nodes, new, stored, how)
        if new:
            cache = KeyValues(stored[0], stored[1], ring=stored[0].shape[2] * how.wraps)
            cache = self._store(cache, rotate(new[0], nodes.rotation), new[1], nodes.start, nodes.count)
            stored = cache.keys, cache.values
        return attention.attend_to_prompt(nodes, stored, how), new and stored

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
        dtype = jnp.dtype(jnp.float32) if feeds is None else feeds.weight.dtype
        rows, by_head, _ = self._specs(len(x))
        spec = by_head if x.ndim == 4 else rows
        call = self.on_each_device(rowwise.normalise, (spec, P(), P()), spec, epsilon=epsilon, dtype=dtype)
        return call(x, scale, bias)

    def route(
        self, logits: Float32[Array, "B N E"], top: int, renormalise: bool
    ) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
        if self.variant_for(trials.routing, logits.shape[2], top, renormalise) is None:
            return super().route(logits, top, renormalise)
        rows = self._specs(len(logits))[0]
        return self.on_each_device(rowwise.route, (rows,), rows, top=top, renormalise=renormalise)(logits)

    def delta_rule(
        self, raw: DeltaInputs, weights: DeltaWeights, cache: PyTree, count: Array, branches: Branches | None
    ) -> tuple[Float32[Array, "B N heads Dv"], Recurrent]:
        """A prompt takes the XLA form, whose chunks are matmuls."""
        (q, k, v, a, b), (rows, new, stored) = raw, self._specs(len(raw.q))
        (*_, key_heads, key_dim), (*_, heads, dim) = (x.shape for x in self.shards((q, v), new))
        case = key_heads, heads, key_dim, dim, weights.taps[0].shape[1], max(q.shape[1], 2)
        if q.shape[1] > WIDEST_ROUND or self.variant_for(trials.delta_rule, *case) is None:
            return super().delta_rule(raw, weights, cache, count, branches)

        def kernel(raw: delta.Nodes, weights: DeltaWeights, cache: Recurrent, *tree: Array) -> tuple:
            count, parents, sees = tree
            nodes = delta.prepare(raw, weights, cache.recent, parents)
            return delta.read(nodes, cache.state, count, parents, sees), nodes

        call = self.on_each_device(kernel, (new, P(self._model_axis), stored, rows, rows, rows), new)
        tree = parents_of(branches, *q.shape[:2]), branches[1] if branches else None
        outputs, nodes = call(delta.Nodes(q, k, v, a, b), weights, cache, count, *tree)
        return outputs, replace(cache, pending=delta.Prepared((q, k, v), nodes))

    def _commit_state(self, cache: Recurrent, path: Int[Array, "B N"], count: Int[Array, " B"]) -> Recurrent:
        if not isinstance(cache.pending, delta.Prepared):
            return super()._commit_state(cache, path, count)
        rows, new, stored = self._specs(len(path))
        call = self.on_each_device(delta.commit, (stored, stored, new, rows, rows), stored)
        state, recent = call(cache.state, cache.recent, cache.pending, path, count)
        return replace(cache, state=state, recent=recent, pending=None)
