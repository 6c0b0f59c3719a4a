"""The CPU form of the operations in `xla.py`, which documents them. `build.load()` must come first."""

import itertools
import math
from collections.abc import Sequence
from ctypes import CDLL, c_int64
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.cache import SLOT_BLOCK, Branches, KeyValues, Rotation
from specjax.kernels.cpu import build

_NONE = np.zeros(0, np.float32)
_CHAIN = np.zeros(0, np.int32), np.zeros(0, bool)
_GROUPS = {8: 64, 4: 32}  # weights that share a scale, by their bits, as in quantised.h


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _library() -> CDLL:
    library = build.load()
    assert library is not None
    return library


def allocate(matrices: Sequence[Any], bits: Sequence[int] = ()) -> list[np.ndarray]:
    """Room for [out, in] matrices, in the layout of linear.h, or with `bits` in that of quantised.h.

    It is all one NumPy block, because that comes in huge pages, which stream up to half as fast again.
    """
    panel, blanks = _library().specjax_panel(), []
    for matrix, size in itertools.zip_longest(matrices, bits):
        panels, parts = math.ceil(matrix.shape[0] / panel), 4 // matrix.dtype.itemsize
        shape = panels, math.ceil(matrix.shape[1] / parts), panel, parts
        if size:
            shape = panels, math.ceil(matrix.shape[1] / _GROUPS[size]), 1 + _GROUPS[size] * size // 32, panel
        blanks.append(jax.ShapeDtypeStruct(shape, np.uint32 if size else matrix.dtype))
    sizes = [x.size * x.dtype.itemsize for x in blanks]  # multiples of 64, the alignment that JAX adopts
    block = np.empty(sum(sizes) + 64, np.uint8)
    pieces = np.split(block[-block.ctypes.data % 64 :], np.cumsum(sizes))
    return [piece.view(x.dtype).reshape(x.shape) for piece, x in zip(pieces, blanks, strict=False)]


def arrange(matrix: Float[np.ndarray, "O K"], room: np.ndarray, bits: int = 0) -> None:
    if bits:
        matrix = np.ascontiguousarray(matrix, np.float32)
        _library().specjax_quantise(matrix.ctypes, *map(c_int64, matrix.shape), bits, room.ctypes)
        return
    panels, lanes, panel, parts = room.shape
    missing = (0, panels * panel - matrix.shape[0]), (0, lanes * parts - matrix.shape[1])
    matrix = np.ascontiguousarray(np.pad(matrix, missing) if np.any(missing) else matrix, room.dtype)
    _library().specjax_arrange(matrix.ctypes, c_int64(len(matrix)), c_int64(lanes), room.ctypes)


def arranged(matrix: Float[Array, "O K"]) -> Float[Array, "panels lanes panel parts"]:
    """As `arrange`, inside a program."""
    panel, parts = _library().specjax_panel(), 4 // matrix.dtype.itemsize
    matrix = jnp.pad(matrix, ((0, -matrix.shape[0] % panel), (0, -matrix.shape[1] % parts)))
    return matrix.reshape(len(matrix) // panel, panel, -1, parts).swapaxes(1, 2)


def embed(table: Array, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
    table, ids = jax.lax.optimization_barrier((table, ids))  # see `xla.embed`
    panel = table.shape[2]
    rows = table.at[ids // panel, :, ids % panel].get(mode="clip")
    return rows.reshape(*ids.shape, -1)[..., :width].astype(jnp.float32)


def linear(
    x: Float32[Array, "B N K"], matrices: Sequence[Array], widths: Sequence[int], live: Bool[Array, "B N"]
) -> Sequence[Float32[Array, "B N _"]]:
    shapes = [jax.ShapeDtypeStruct((*x.shape[:-1], width), jnp.float32) for width in widths]
    return jax.ffi.ffi_call("specjax_linear", shapes)(x, live, *matrices)


def normalise(
    x: Float32[Array, "... K"], scale: Float32[Array, " K"], bias: Float32[Array, " K"] | None, epsilon: float
) -> Float32[Array, "... K"]:
    call = jax.ffi.ffi_call("specjax_normalise", _like(x))
    return call(x, scale, _NONE if bias is None else bias, epsilon=np.float32(epsilon))


def activate(x: Float32[Array, "... K"], gain: Float32[Array, "... K"] | None) -> Float32[Array, "... K"]:
    return jax.ffi.ffi_call("specjax_activate", _like(x))(x, _NONE if gain is None else gain)


def cache_shape(rows: int, kv_heads: int, capacity: int, dim: int, platform: str) -> tuple[int, ...]:
    return rows, kv_heads, capacity, dim


def attend(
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
    shapes = [_like(q), _like(cache.keys), _like(cache.values)]
    call = jax.ffi.ffi_call("specjax_attend", shapes, input_output_aliases={7: 1, 8: 2})
    out, keys, values = call(
        q,
        k,
        v,
        *(rotation or (_NONE, _NONE)),
        start,
        count,
        cache.keys,
        cache.values,
        *(branches or _CHAIN),
        window=np.int64(window),
    )
    return out, KeyValues(keys, values, cache.split)


def keep(
    cache: KeyValues, start: Int[Array, " B"], path: Int[Array, "B N"], count: Int[Array, " B"]
) -> KeyValues:
    shapes = [_like(cache.keys), _like(cache.values)]
    call = jax.ffi.ffi_call("specjax_keep", shapes, input_output_aliases={3: 0, 4: 1})
    keys, values = call(start, path, count, cache.keys, cache.values)
    return KeyValues(keys, values, cache.split)
