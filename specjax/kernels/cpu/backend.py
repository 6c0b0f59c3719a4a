"""Decoding with the C++ kernels. `build.load()` must come first."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Branches
from specjax.kernels.cache import SLOT_BLOCK, KeyValues
from specjax.kernels.cpu import panels
from specjax.kernels.cpu.training import CpuTraining
from specjax.kernels.protocols import Activation, Backend, Matrix, Packer, Rotation, TrainingOperations
from specjax.kernels.xla.backend import XlaBackend

_NONE = np.zeros(0, np.float32)
_CHAIN = np.zeros(0, np.int32), np.zeros(0, bool)


def _like(*arrays: Array) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


@dataclass(frozen=True)
class CpuBackend(XlaBackend):
    name = "cpu"
    draft_weights = "int8"

    @property
    def is_bit_exact(self) -> bool:
        return True

    @property
    def training(self) -> TrainingOperations:
        return CpuTraining(self.mesh)

    @property
    def unpacked(self) -> Backend:
        return XlaBackend(self.mesh, self.split)

    def packers(
        self, matrices: Mapping[str, jax.ShapeDtypeStruct], bits: Mapping[str, int]
    ) -> Mapping[str, Packer]:
        def pack(room: np.ndarray, size: int, matrix: Float[np.ndarray, "O K"]) -> Array:
            panels.arrange(matrix, room, size)
            return jax.device_put(room, NamedSharding(self.mesh, PartitionSpec()), may_alias=True)

        rooms = panels.allocate(list(matrices.values()), [bits[name] for name in matrices])
        return {
            name: functools.partial(pack, room, bits[name])
            for name, room in zip(matrices, rooms, strict=True)
        }

    def _cache_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return dtype

    def embed(self, table: Array, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
        table, ids = jax.lax.optimization_barrier((table, ids))  # as in the XLA form
        panel = table.shape[2]
        rows = table.at[ids // panel, :, ids % panel].get(mode="clip")
        return rows.reshape(*ids.shape, -1)[..., :width].astype(jnp.float32)

    def linear(
        self, x: Float32[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        return panels.linear(x, matrices, live)

    def normalise(
        self,
        x: Float32[Array, "*rows K"],
        scale: Float32[Array, " K"],
        bias: Float32[Array, " K"] | None,
        epsilon: float,
        feeds: Matrix | None = None,
    ) -> Float32[Array, "*rows K"]:
        call = jax.ffi.ffi_call("specjax_normalise", _like(x))
        return call(x, scale, _NONE if bias is None else bias, epsilon=np.float32(epsilon))[0]

    def activate(
        self, activation: Activation, x: Float32[Array, "*rows K"], gain: Float32[Array, "*rows K"] | None
    ) -> Float32[Array, "*rows K"]:
        call = jax.ffi.ffi_call("specjax_activate", _like(x))  # SiLU with a gain, and GELU without
        if activation == "silu":
            return call(x, jnp.ones_like(x) if gain is None else gain)[0]
        return call(x, _NONE)[0] if gain is None else call(x, _NONE)[0] * gain

    def attend(
        self,
        q: Float32[Array, "B N heads D"],
        k: Float32[Array, "B N kv_heads D"],
        v: Float32[Array, "B N kv_heads D"],
        rotation: Rotation | None,
        cache: KeyValues,
        start: Int[Array, " B"],
        count: Int[Array, " B"],
        window: int,
        branches: Branches | None = None,
    ) -> tuple[Float32[Array, "B N heads D"], KeyValues]:
        assert cache.keys.shape[2] % SLOT_BLOCK == 0
        stored = cache.keys, cache.values
        call = jax.ffi.ffi_call("specjax_attend", _like(q, *stored), input_output_aliases={7: 1, 8: 2})
        arguments = q, k, v, *(rotation or (_NONE, _NONE)), start, count, *stored, *(branches or _CHAIN)
        out, keys, values = call(*arguments, window=np.int64(window))
        return out, replace(cache, keys=keys, values=values)

    def commit(
        self,
        caches: Sequence[KeyValues],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
    ) -> list[KeyValues]:
        def commit_layer(cache: KeyValues) -> KeyValues:
            stored = cache.keys, cache.values
            call = jax.ffi.ffi_call("specjax_commit", _like(*stored), input_output_aliases={3: 0, 4: 1})
            keys, values = call(start, path, count, *stored)
            return replace(cache, keys=keys, values=values)

        return list(map(commit_layer, caches))
