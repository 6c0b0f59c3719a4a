"""Quantises weights as they load. Every device gives the same codes, as all that decides them is exact."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from specjax.kernels.quantised import ZERO_STEPS, Quantised, Scheme

SCHEMES = {4: Scheme("int4", 32, "uint8", has_zeros=True), 8: Scheme("int8", 64, "uint8")}


def _divided(x: Float32[Array, "O K"], by: Float32[Array, "O 1"]) -> tuple[Int[Array, "O K"], Array]:
    """To whole numbers, and the divisor as it was rounded. Accelerators divide floats inexactly."""
    fraction, exponent = jnp.frexp(jnp.maximum(by, 1e-30))
    digits = jnp.ceil(fraction * 256).astype(jnp.int32)
    power = lambda n: ((n + 127) << 23).view(jnp.float32)  # noqa: E731
    inverse = (2**30 // digits).astype(jnp.float32) * power(-22 - exponent)
    return jnp.round(x * inverse).astype(jnp.int32), digits * power(exponent - 8)


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantise(matrix: Float[Array, "*E O K"], bits: int, dtype: jnp.dtype) -> Quantised:
    """In `SCHEMES[bits]`. A row's codes depend on that row alone."""
    scheme, (*rows, width) = SCHEMES[bits], matrix.shape
    matrix = jnp.pad(matrix.astype(jnp.float32).reshape(-1, width), ((0, 0), (0, -width % scheme.group)))
    steps = 127 if bits == 8 else 7.5
    units, gains = _divided(matrix, abs(matrix).max(-1, keepdims=True) * (1 / (255 * steps * ZERO_STEPS)))
    units = units.reshape(len(matrix), -1, scheme.group)
    low, high = units.min(-1, keepdims=True).clip(max=0), units.max(-1, keepdims=True).clip(0)
    if bits == 8:
        scales, zeros = (-(-jnp.maximum(high, -low) // (127 * 16))).clip(1, 255), None
        codes = ((units + 8 * scales) // (16 * scales)).clip(-127, 127).astype(jnp.int8).view(jnp.uint8)
        codes = codes.reshape(*rows, -1)[..., :width]
    else:
        scales = ((high - low + 120) // 240).clip(1, 255)
        zeros = (-low // scales).clip(0, 255)
        codes = ((units // scales + zeros + 8) // 16).clip(0, 15).astype(jnp.uint8).reshape(*rows, -1, 2)
        codes = (codes[..., 0] | codes[..., 1] << 4)[..., : -(-width // 2)]
    small = [None if x is None else x.astype(jnp.uint8).reshape(*rows, -1) for x in (scales, zeros)]
    return Quantised(codes, *small, gains.reshape(*rows, 1) * ZERO_STEPS, scheme, jnp.dtype(dtype))
