"""A quantised matrix in the layout of quantised.h. Each output has a row of 32-bit words."""

from collections.abc import Sequence
from typing import Any, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float32, Int32, UInt32

from specjax.kernels.quantised import ZERO_STEPS, Kind, Quantised, Scheme

_PADDING = 64  # inputs
_SCALES = {"uint8": 1, "float8_e8m0fnu": 2}  # those that fit in a byte. Others are held as float32


def _padded(x: np.ndarray, columns: int) -> np.ndarray:
    return np.pad(x, ((0, 0), (0, columns - x.shape[1]))) if x.shape[1] < columns else np.ascontiguousarray(x)


@struct.dataclass
class Panels:
    words: UInt32[Array, "*E panels lines panel"]
    scheme: Scheme = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)  # with its padding

    @classmethod
    def shaped_for(cls, matrix: Quantised, panel: int) -> Self:
        (*stacks, outputs, size), scheme = matrix.codes.shape, matrix.scheme
        width = -(-size * 8 // scheme.bits // _PADDING) * _PADDING
        scheme = scheme._replace(group=width) if matrix.scales.shape[-1] == 1 else scheme
        assert scheme.group % 8 == 0
        lines = 1 + cls(matrix.codes, scheme, matrix.dtype, width).header_lines + width * scheme.bits // 32
        words: Any = jax.ShapeDtypeStruct((*stacks, -(-outputs // panel), lines, panel), np.uint32)
        return cls(words, scheme, matrix.dtype, width)

    @property
    def header_lines(self) -> int:
        return -(-self.width // (self.scheme.group * (2 if self.scheme.scale_dtype in _SCALES else 1)))

    def rows_from(self, matrix: Quantised) -> UInt32[np.ndarray, "O lines"]:
        codes, scales, zeros, gains = jax.device_get(
            (matrix.codes, matrix.scales, matrix.zeros, matrix.gains)
        )
        zeros = np.full(scales.shape, 8 * ZERO_STEPS, np.uint8) if zeros is None else zeros
        if self.scheme.scale_dtype in _SCALES:
            header = np.stack([scales.view(np.uint8), zeros], -1).reshape(len(codes), -1)
        else:
            header = scales.astype(np.float32, order="C").view(np.uint8)
            if self.scheme.kind == "int4":  # a 16-bit scale loses nothing by it
                header[:, ::4] = zeros
        parts = (
            (np.ones((len(codes), 1), np.float32) if gains is None else gains).view(np.uint8),
            _padded(header, 4 * self.header_lines),
            _padded(codes ^ 128 if self.scheme.kind == "int8" else codes, self.width * self.scheme.bits // 8),
        )
        return np.hstack(parts).view(np.uint32)

    def dequantised(self, rows: UInt32[Array, "*rows lines"]) -> Float32[Array, "*rows K"]:
        """The other way, for NumPy's arrays or JAX's."""
        (kind, group, scale_dtype, _), first = self.scheme, 1 + self.header_lines
        header, codes = rows[..., 1:first], rows[..., first:].view(jnp.uint8)
        if scale_dtype in _SCALES:
            pairs = header.view(jnp.uint8)[..., : 2 * -(-self.width // group)]
            scales, zeros = pairs[..., ::2].view(jnp.dtype(scale_dtype)), pairs[..., 1::2]
        else:
            scales, zeros = (header >> 8 << 8 if kind == "int4" else header).view(jnp.float32), header & 255
        codes, gains = codes ^ 128 if kind == "int8" else codes, rows[..., :1].view(jnp.float32)
        whole = Quantised(codes, scales.astype(jnp.float32), zeros, gains, self.scheme, self.dtype)
        return whole.dequantised(self.width)


def scheme_rows(weights: Sequence[object]) -> Int32[np.ndarray, "matrices 5"]:
    """quantised.h's `Scheme` for each. A model in bfloat16 has its inputs rounded, and one in float32 not."""
    rows = np.zeros((len(weights), 5), np.int32)
    for row, each in zip(rows, weights, strict=True):
        if isinstance(each, Panels):
            (kind, group, scales, _), rounds = each.scheme, each.dtype != jnp.float32
            row[:] = get_args(Kind).index(kind), _SCALES.get(scales, 0), group, each.header_lines, rounds
    return rows
