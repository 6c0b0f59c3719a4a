"""Quantised matrices: one form for every checkpoint format, and for weights that are quantised at load.

    weight = (value of its code - zero point of its group) * scale of its group * gain of its row

The arrays may be NumPy's or JAX's, or shapes alone. The CPU kernels hold the same numbers in panels.
"""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Shaped, UInt8

# int4 codes run from 0 to 15. int8 codes are in two's complement, fp4 is E2M1 and fp8 is E4M3.
Kind = Literal["int4", "int8", "fp4", "fp8"]
ZERO_STEPS = 16  # zero points are in sixteenths of a code


class Scheme(NamedTuple):
    """How a matrix is quantised."""

    kind: Kind
    group: int  # inputs that share a scale. A row's last group may be shorter
    scale_dtype: str = "float32"  # or another float, "float8_e8m0fnu" with fp4, or "uint8" with gains
    has_zeros: bool = False  # int4 alone may. Without them its zero point is 8

    @property
    def bits(self) -> int:
        return int(self.kind[-1])

    def shapes(self, shape: tuple[int, ...], dtype: DTypeLike) -> "Quantised":
        """Of a matrix of that shape, or of a stack of them."""
        *rows, width = shape

        def part(columns: int, of: DTypeLike) -> Any:
            return jax.ShapeDtypeStruct((*rows, columns), jnp.dtype(of))

        groups = -(-width // self.group)
        return Quantised(
            part(-(-width * self.bits // 8), "uint8"),
            part(groups, self.scale_dtype),
            part(groups, "uint8") if self.has_zeros else None,
            part(1, "float32") if self.scale_dtype == "uint8" else None,
            self,
            jnp.dtype(dtype),
        )


@struct.dataclass
class Quantised:
    # With 4 bits, byte j has input 2j in its low half. Compiled programs on a CPU refuse JAX's 4-bit arrays.
    codes: UInt8[Array, "*E O bytes"]
    scales: Shaped[Array, "*E O groups"]
    zeros: UInt8[Array, "*E O groups"] | None
    gains: Float32[Array, "*E O 1"] | None  # they let a scale fit in a byte
    scheme: Scheme = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)  # the model's, in which it is multiplied

    def __getitem__(self, index: Any) -> Self:
        """Along the axes before the last."""
        return jax.tree.map(lambda part: part[index], self)

    def dequantised(self, width: int) -> Float32[Array, "*E O K"]:
        """NumPy's arrays give one of NumPy's."""
        xp, (kind, group, *_) = self.codes.__array_namespace__(), self.scheme
        codes = self.codes
        if self.scheme.bits == 4:
            codes = xp.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)[..., :width]

        def spread(part: Array) -> Array:
            return xp.repeat(part.astype(xp.float32), min(group, width), -1)[..., :width]

        weights = values_of(codes, kind)
        if kind == "int4":
            weights -= 8 if self.zeros is None else spread(self.zeros) / ZERO_STEPS
        return weights * spread(self.scales if self.gains is None else self.scales * self.gains)


def values_of(codes: UInt8[Array, "*shape"], kind: Kind) -> Float32[Array, "*shape"]:
    """Of codes that have a byte each."""
    if kind == "fp4":  # its bits, moved to where E4M3 has them, are a 64th of its value
        return values_of(codes >> 3 << 7 | (codes & 7) << 2, "fp8") * 64
    return codes.view({"int4": jnp.uint8, "int8": jnp.int8, "fp8": jnp.float8_e4m3fn}[kind]).astype("float32")
