"""Quantises weights as they load.

Chips round sums and quotients of floats differently. All that decides a code is therefore done in integers,
so that a quantised model is the same on every backend.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from specjax.kernels.quantised import ZERO_STEPS, Quantised, Scheme

SCHEMES = {4: Scheme("int4", 32, "uint8", has_zeros=True), 8: Scheme("int8", 64, "uint8")}
# The search's grids stop short of a group's least and greatest weights by so many sixteenths of a step.
_SHORTFALLS = np.array([(low, high) for low in (-3, 2, 7) for high in (-3, 2, 7)], np.int32)
_ROWS = 128
_POINT = 19  # binary places in a scale's reciprocal

# Weights in units, of which a step between codes has ZERO_STEPS times its group's scale.
Units = Int32[Array, "group groups"]
ByGroup = Int32[Array, "*grids groups"]


def _quotient(dividend: Array | int, divisor: Array | np.ndarray | int) -> Int32[Array, "..."]:
    """To the nearest, below 2**20. Dividing floats and correcting is several times as fast as `//`."""
    guess = jnp.round(jnp.divide(dividend, divisor)).astype(jnp.int32)
    twice_left = 2 * (dividend - guess * divisor)
    return guess + (twice_left >= divisor) - (twice_left < -divisor)


def _power_of_two(exponent: Int32[Array, "..."]) -> Float32[Array, "..."]:
    return (exponent + 127 << 23).view(jnp.float32)


def _in_units(
    matrix: Float32[Array, "O K"], most: float
) -> tuple[Int32[Array, "O K"], Float32[Array, "O 1"]]:
    """With each row's unit, in which its largest weight is nearly `most`. NaN and infinity spoil a row."""
    peak = abs(matrix).max(-1, keepdims=True)
    fraction, exponent = jnp.frexp(jnp.maximum(peak * (1 / most), 1e-30))
    digits = jnp.ceil(fraction * 256).astype(jnp.int32)
    inverse = (2**30 // digits).astype(jnp.float32) * _power_of_two(-22 - exponent)
    unit = jnp.where(
        jnp.isfinite(matrix).all(-1, keepdims=True), digits * _power_of_two(exponent - 8), jnp.nan
    )
    return jnp.round(matrix * inverse).astype(jnp.int32), unit


def _codes(
    units: Units, scales: ByGroup, zeros: ByGroup | int, most: int
) -> Int32[Array, "group *grids groups"]:
    inverse = _quotient(2**_POINT, scales)
    return ((units * inverse >> _POINT) + zeros + ZERO_STEPS // 2 >> 4).clip(0, most)


def _search(units: Units) -> tuple[ByGroup, ByGroup]:
    """Rounds to each grid, fits a scale and a zero point to its codes by least squares. Keeps the best."""
    low, high, count = units.min(0).clip(max=0), units.max(0).clip(0), len(units)
    scales = _quotient(high - low, 15 * ZERO_STEPS + _SHORTFALLS.sum(1, keepdims=True)).clip(1, 255)
    codes = _codes(units[:, None], scales, (_quotient(-low, scales) - _SHORTFALLS[:, :1]).clip(0, 255), 15)
    u, uu, uq = units.sum(0), (units * units).sum(0), (units[:, None] * codes).sum(0)
    q, qq = codes.sum(0), (codes * codes).sum(0)
    spread = count * qq - q * q
    fitted = _quotient(count * uq - q * u, ZERO_STEPS * spread.clip(1)).clip(1, 255)

    def zeros_for(scales: ByGroup) -> ByGroup:
        return _quotient(ZERO_STEPS * scales * q - u, count * scales)

    # The fit to weights of one sign may want a zero point that a byte cannot hold.
    scales = jnp.where((spread > 0) & (zeros_for(fitted) >> 8 == 0), fitted, scales)
    step, zeros = ZERO_STEPS * scales, zeros_for(scales).clip(0, 255)
    offset = scales * zeros
    # The squared error's terms may wrap around, but it fits in 32 bits.
    error = uu + step * (step * qq - 2 * uq - 2 * offset * q) + offset * (2 * u + count * offset)
    best = error.view(jnp.uint32).argmin(0)[None]
    return jnp.take_along_axis(scales, best, 0)[0], jnp.take_along_axis(zeros, best, 0)[0]


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantise(matrix: Float[Array, "*E O K"], bits: int, dtype: jnp.dtype) -> Quantised:
    """In `SCHEMES[bits]`. A row's codes depend on that row alone."""
    scheme, (*rows, width) = SCHEMES[bits], matrix.shape
    matrix = jnp.pad(matrix.astype(jnp.float32).reshape(-1, width), ((0, 0), (0, -width % scheme.group)))
    units, unit = _in_units(matrix, 255 * ZERO_STEPS * (127 if bits == 8 else 7.5))
    units = units.reshape(-1, scheme.group)
    if bits == 8:
        scales, zeros = (_quotient(abs(units).max(1), 127 * ZERO_STEPS) + 1).clip(max=255), None
        codes = (_codes(units, scales[:, None], 128 * ZERO_STEPS, 255) ^ 128).reshape(*rows, -1)[..., :width]
    else:
        scales, zeros = _search(units.T)
        pairs = _codes(units, scales[:, None], zeros[:, None], 15).reshape(*rows, -1, 2)
        codes = (pairs[..., 0] | pairs[..., 1] << 4)[..., : -(-width // 2)]
    whole = Quantised(codes, scales, zeros, None, scheme, jnp.dtype(dtype))
    in_bytes = jax.tree.map(lambda part: part.astype(jnp.uint8).reshape(*rows, -1), whole)
    return replace(in_bytes, gains=unit.reshape(*rows, 1) * ZERO_STEPS)


def quantise_from_host(matrix: Float[np.ndarray, "O K"], bits: int) -> Quantised:
    """And back to it. Rows go in blocks of one size, so that one program serves all matrices of a width."""
    blocks = np.split(matrix, range(_ROWS, len(matrix), _ROWS))
    blocks[-1] = np.pad(blocks[-1], ((0, -len(matrix) % _ROWS), (0, 0)))
    done = jax.device_get([quantise(block, bits, matrix.dtype) for block in blocks])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(matrix)], *done)
