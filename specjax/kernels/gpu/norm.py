"""Normalisation with a program for each row. XLA would choose the order of a row's sum by the shape."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from specjax.kernels.gpu import tiles


def normalise(
    x: Float32[Array, "*rows K"],
    scale: Float32[Array, " K"],
    bias: Float32[Array, " K"] | None,
    epsilon: float,
    dtype: jnp.dtype,
    interpret: bool,
) -> Float[Array, "*rows K"]:
    flat, width = x.reshape(-1, x.shape[-1]), x.shape[-1]

    def kernel(x: jax.Ref, scale: jax.Ref, bias: jax.Ref | None, out: jax.Ref) -> None:
        lane = jnp.arange(tiles.covering(width))
        place, inside = (pl.program_id(0), lane), lane < width
        row = tiles.load(x, place, inside)
        if bias is not None:
            row = jnp.where(inside, row - row.sum() / width, 0.0)
        row = row * jax.lax.rsqrt((row * row).sum() / width + epsilon) * tiles.load(scale, [lane], inside)
        tiles.store(out, place, row if bias is None else row + tiles.load(bias, [lane], inside), inside)

    result, warps = jax.ShapeDtypeStruct(flat.shape, dtype), max(1, min(8, tiles.covering(width) // 256))
    call = tiles.launch(kernel, "normalise", result, (len(flat),), interpret, warps)
    return call(flat, scale, bias).reshape(x.shape)
