"""The CPU form of the operations in `xla.py`, which documents them. `build.load()` must come first."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels import build
from specjax.kernels.cache import SLOT_BLOCK, KeyValues, Rotation

_NONE = np.zeros(0, np.float32)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def arrange(matrix: Float[np.ndarray, "O K"]) -> Float[np.ndarray, "panels lanes panel parts"]:
    """Panels of outputs, in which each 32-bit lane holds neighbouring inputs of one output (see linear.h)."""
    library = build.load()
    assert library is not None
    panel, parts = library.specjax_panel(), 4 // matrix.itemsize
    missing = (0, -matrix.shape[0] % panel), (0, -matrix.shape[1] % parts)
    lanes = np.ascontiguousarray(np.pad(matrix, missing) if np.any(missing) else matrix).view(np.uint32)
    panels = lanes.reshape(-1, panel, lanes.shape[1]).swapaxes(1, 2)
    # JAX adopts memory that is aligned to 64 bytes, and NumPy's comes in huge pages, which stream faster.
    memory = np.empty(panels.nbytes + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][: panels.nbytes].view(np.uint32).reshape(panels.shape)
    aligned[...] = panels
    return aligned.view(matrix.dtype).reshape(*panels.shape, parts)


def embed(table: Array, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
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


def attend(
    q: Float32[Array, "B N heads D"],
    k: Float32[Array, "B N kv_heads D"],
    v: Float32[Array, "B N kv_heads D"],
    rotation: Rotation | None,
    cache: KeyValues,
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    window: int,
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
        window=np.int64(window),
    )
    return out, KeyValues(keys, values, cache.split)
