"""The XLA form of a quantised matrix. quantised.h has the CPU form."""

import math

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

GROUP = 32  # 4-bit weights that share a scale. A whole row of 8-bit ones does, which then follows the matmul


@struct.dataclass
class Quantised:
    codes: Int[Array, "O bytes"]  # JAX's own int4 arrays are refused by compiled programs on a CPU
    scales: Float[Array, "O groups"]
    bits: int = struct.field(pytree_node=False)

    def widened(self, width: int) -> Float[Array, "O K"]:
        """The codes, in the type of the scales."""
        codes = self.codes
        if self.bits == 4:
            codes = jnp.stack([codes << 4 >> 4, codes >> 4], -1).reshape(len(codes), -1)[:, :width]
        return codes.astype(self.scales.dtype)

    def dequantised(self, width: int) -> Float[Array, "O K"]:
        codes = self.widened(width)
        return (codes.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(codes.shape)


def quantise(matrix: Float[Array, "*layers O K"], bits: int) -> Quantised:
    """A group's extreme weight takes the lowest code, which has no positive twin."""
    *outputs, width = matrix.shape
    groups = matrix.astype(jnp.float32).reshape(*outputs, -1, width if bits == 8 else math.gcd(width, GROUP))
    least, most, lowest = groups.min(-1), groups.max(-1), -(2 ** (bits - 1))
    scales = (jnp.where(most > -least, most, least) / lowest).astype(matrix.dtype)
    codes = jnp.round(groups / jnp.where(scales == 0, 1, scales)[..., None]).clip(lowest, -lowest - 1)
    codes = codes.reshape(matrix.shape).astype(jnp.int8)
    if bits == 4:
        pairs = jnp.pad(codes, [(0, 0)] * len(outputs) + [(0, width % 2)]).reshape(*outputs, -1, 2)
        codes = pairs[..., 0] & 15 | pairs[..., 1] << 4
    return Quantised(codes, scales, bits)
