"""`Quantised.dequantised` inside a tile, to the same bits, by moving codes to where float32 has its own.

It takes 32-bit operations alone. An A100 casts no 8-bit float, a GPU is slow to cast integers, and a TPU's
vector unit has no 8-bit shifts and no float16.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax.lax import bitcast_convert_type
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from specjax.kernels.quantised import ZERO_STEPS, Quantised
from specjax.kernels.xla.matrices import Weight

LOADED_AS_THEY_ARE = "float32", "bfloat16", "uint8"


def loadable(weight: Weight) -> Weight:
    """For a kernel's operand. Scales of any other type go in as their bits."""
    if not isinstance(weight, Quantised) or weight.scheme.scale_dtype in LOADED_AS_THEY_ARE:
        return weight
    return replace(weight, scales=weight.scales.view(f"uint{8 * weight.scales.dtype.itemsize}"))


def in_words(x: Array) -> Array:
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


def _small_float(bits: Int32[Array, "*shape"], dtype: DTypeLike) -> Float32[Array, "*shape"]:
    """From the lowest bits, if they are finite. No step is subnormal in float32, which chips may flush."""
    exponent, fraction = jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant
    bias, sign = 2 ** (exponent - 1) - 1, exponent + fraction
    size = bitcast_convert_type(((bits & 2**sign - 1) << 23 - fraction) + (127 - bias << 23), jnp.float32)
    if not fraction:
        return size
    size = jnp.minimum(size, 2 * size - 2.0 ** (1 - bias))  # a subnormal has no leading 1
    return bitcast_convert_type(bitcast_convert_type(size, jnp.int32) | bits >> sign << 31, jnp.float32)


def of_groups(weight: Quantised, read: Callable[[Array], Array]) -> tuple[Array, Array | None]:
    """A tile's scales and zero points, in float32. `read` gives its share of each `loadable` part."""
    scales, stored = in_words(read(weight.scales)), weight.scheme.scale_dtype
    scales = scales.astype(jnp.float32) if stored in LOADED_AS_THEY_ARE else _small_float(scales, stored)
    zeros = None if weight.zeros is None else in_words(read(weight.zeros)) * (1 / ZERO_STEPS)
    return scales if weight.gains is None else scales * read(weight.gains), zeros


def unpacked(
    like: Quantised, codes: Int32[Array, "*shape"], scales: Array, zeros: Array | None
) -> Float[Array, "*shape"]:
    """Of the code in each word's lowest bits."""
    kind, bits = like.scheme.kind, like.scheme.bits
    if kind in ("fp4", "fp8"):
        values = _small_float(codes, jnp.float4_e2m1fn if bits == 4 else jnp.float8_e4m3fn)
    else:  # as the fraction of a float from 2**bits up, whose steps are then 1
        codes = (codes & 15 if bits == 4 else codes ^ 128) << 23 - bits | 127 + bits << 23
        middle = 2 ** (bits - 1) if zeros is None else zeros
        values = bitcast_convert_type(codes, jnp.float32) - (2**bits + middle)
    return (values * scales).astype(like.dtype)
