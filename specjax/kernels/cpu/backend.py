"""Decoding with the C++ kernels. `build.load()` must come first."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import SLOT_BLOCK, KeyValues, Pending, Recurrent
from specjax.kernels.cpu import panels
from specjax.kernels.cpu.panels import NONE
from specjax.kernels.cpu.quantised_panels import Panels
from specjax.kernels.cpu.training import CpuTraining
from specjax.kernels.operands import (
    Activation,
    AttentionInputs,
    DeltaInputs,
    DeltaWeights,
    Experts,
    InStack,
    Matrix,
    Packer,
)
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.backend import Backend
from specjax.kernels.xla.delta import parents_of
from specjax.kernels.xla.training import TrainingOperations

_CHAIN = np.zeros(0, np.int32), np.zeros(0, bool)


def _like(*arrays: Array) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _opened(cache: PyTree) -> InStack:
    """To the kernels, a lone layer's cache is a stack of one."""
    return cache if isinstance(cache, InStack) else InStack(cache, 0)


def _kind(activation: Activation) -> np.int64:
    return np.int64(get_args(Activation).index(activation))  # as in rowwise.h


@dataclass(frozen=True)
class CpuBackend(Backend):
    name = "cpu"
    draft_weights = "int8"
    stacks_layers = True
    is_bit_exact = True

    @property
    def loop_compiler_options(self) -> dict[str, str | int | bool]:
        """They shorten the compilation, and the loop runs no slower."""
        # That pass splits a reduction of integers into four kernels. Later versions lack the older emitters.
        emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
        return {"xla_disable_hlo_passes": "tree_reduction_rewriter", **emitters}

    @property
    def custom_calls(self) -> Sequence[str]:
        return panels.registered_kernels()

    @property
    def training(self) -> TrainingOperations:
        return CpuTraining(self.mesh)

    @property
    def unpacked(self) -> Backend:
        return Backend(self.mesh, self.split)

    def packers(
        self, matrices: Mapping[str, jax.ShapeDtypeStruct | Quantised], identity: object = None
    ) -> Mapping[str, Packer]:
        def pack(room: np.ndarray | Panels, matrix: Float[np.ndarray, "*E O K"]) -> Array:
            if not block.is_filled:
                panels.arrange(matrix, room)
                if next(packed) == len(matrices):
                    block.keep()
            return jax.device_put(room, NamedSharding(self.mesh, PartitionSpec()), may_alias=True)

        identity, packed = identity and [identity, list(matrices)], itertools.count(1)
        block, rooms = panels.allocate(list(matrices.values()), identity)
        return {name: functools.partial(pack, room) for name, room in zip(matrices, rooms, strict=True)}

    def quantise(self, matrix: Float[np.ndarray, "O K"], bits: int) -> Quantised:
        return panels.quantise(matrix, bits)

    def unpack(self, held: PyTree, shape: tuple[int, ...]) -> Float[np.ndarray, "*E O K"]:
        return panels.rows_of(held)[..., : shape[-2], : shape[-1]]

    def _cache_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return dtype

    def embed(self, table: PyTree, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
        table, ids = jax.lax.optimization_barrier((table, ids))  # as in the XLA form
        stored = table.words if isinstance(table, Panels) else table
        rows = stored.at[ids // stored.shape[2], :, ids % stored.shape[2]].get(mode="clip")
        rows = table.dequantised(rows) if isinstance(table, Panels) else rows
        return rows.reshape(*ids.shape, -1)[..., :width].astype(jnp.float32)

    def linear(
        self, x: Float32[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        return panels.linear(x, matrices, live)

    def add_linear(
        self,
        residual: Float32[Array, "B N O"],
        x: Float32[Array, "B N K"],
        matrix: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]:
        """Or XLA would compile a kernel of its own for each layer's sum."""
        return panels.linear(x, [matrix], live, jnp.broadcast_to(residual, (*x.shape[:2], matrix.outputs)))[0]

    def normalise(
        self,
        x: Float32[Array, "*rows K"],
        scale: Float32[Array, " K"],
        bias: Float32[Array, " K"] | None,
        epsilon: float,
        feeds: Matrix | None = None,
    ) -> Float32[Array, "*rows K"]:
        call = panels.kernel("normalise", _like(x))
        return call(x, scale, NONE if bias is None else bias, epsilon=np.float32(epsilon))[0]

    def activate(
        self, activation: Activation, x: Float32[Array, "*rows K"], gain: ArrayLike | None
    ) -> Float32[Array, "*rows K"]:
        gain = NONE if gain is None else jnp.asarray(gain, jnp.float32)
        if gain.size and gain.ndim:
            x, gain = jnp.broadcast_arrays(x, gain)
        return panels.kernel("activate", _like(x))(x, gain, kind=_kind(activation))[0]

    def route(
        self, logits: Float32[Array, "B N E"], top: int, renormalise: bool
    ) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
        results = [
            jax.ShapeDtypeStruct((*logits.shape[:2], top), dtype) for dtype in (jnp.int32, jnp.float32)
        ]
        chosen, shares = panels.kernel("route", results)(logits, renormalise=bool(renormalise))
        return chosen, shares

    def experts(
        self,
        activation: Activation,
        x: Float[Array, "B N H"],
        experts: Experts,
        chosen: Int[Array, "B N top"],
        shares: Float32[Array, "B N top"],
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N H"]:
        weights, biases = panels.operands(experts[:3]), experts.biases or [NONE] * 3
        call, inner = panels.kernel("experts", _like(x)), np.int64(experts.gate.outputs)
        return call(x, chosen, shares, live, *weights, *biases, inner=inner, kind=_kind(activation))[0]

    def _attend(self, inputs: AttentionInputs, cache: KeyValues | InStack) -> tuple[Array, KeyValues]:
        q, new, rotation, start, count, window, branches, scale, sinks, from_base = inputs
        held, layer = _opened(cache)
        assert held.keys.shape[-2] % SLOT_BLOCK == 0
        held.require_room(q.shape[1], window, branches)
        stored = held.keys, held.values
        arguments = (
            q,
            *(new or (NONE, NONE)),
            *(rotation or (NONE, NONE)),
            start,
            count,
            *stored,
            *(branches or _CHAIN),
        )
        results, aliases = (_like(q, *stored), {7: 1, 8: 2}) if new else (_like(q), {})
        out, *updated = panels.kernel("attend", results, aliases)(
            *arguments,
            NONE if sinks is None else sinks,
            window=np.int64(window),
            scale=np.float32(scale or 1 / np.sqrt(np.float32(q.shape[3]))),
            wraps=held.wraps,
            from_base=bool(from_base),
            layer=layer,
        )
        return out, replace(held, keys=updated[0], values=updated[1]) if updated else held

    def delta_rule(
        self, new: DeltaInputs, weights: DeltaWeights, cache: PyTree, count: Array, branches: Branches | None
    ) -> tuple[Float32[Array, "B N heads Dv"], Recurrent]:
        q, k, v, a, b = new
        call, parents = panels.kernel("delta_rule", _like(v, k, v, a)), parents_of(branches, *a.shape[:2])
        held, layer = _opened(cache)
        gates = a, b, weights.log_rate, weights.bias
        out, *kept = call(
            count, parents, q, k, v, *held.recent, *weights.taps, *gates, held.state, layer=layer
        )
        pending = Pending((q, k, v), *kept)
        if isinstance(cache, InStack):
            pending = jax.tree.map(lambda stack, new: stack.at[:, layer].set(new), held.pending, pending)
        return out, replace(held, pending=pending)

    def _commit_state(self, cache: Recurrent, path: Int[Array, "B N"], count: Int[Array, " B"]) -> Recurrent:
        held, aliases = (*cache.recent, cache.state), {index: index for index in range(4)}
        call = panels.kernel("commit_state", _like(*held), aliases)
        *recent, state = call(*held, *jax.tree.leaves(cache.pending), path, count)
        return replace(cache, state=state, recent=tuple(recent), pending=None)

    def _move(
        self,
        caches: list[KeyValues],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
    ) -> list[KeyValues]:
        def commit_layer(cache: KeyValues) -> KeyValues:
            stored = cache.keys, cache.values
            call = panels.kernel("commit", _like(*stored), {3: 0, 4: 1})
            keys, values = call(start, path, count, *stored, wraps=cache.wraps)
            return replace(cache, keys=keys, values=values)

        return list(map(commit_layer, caches))
