"""Kernels with a program for each row."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from specjax.kernels.gpu import tiles


def normalise(
    x: Float32[Array, "*rows K"],
    scale: Float32[Array, " K"],
    bias: Float32[Array, " K"] | None,
    epsilon: float,
    dtype: jnp.dtype,
) -> Float[Array, "*rows K"]:
    """XLA would choose the order of a row's sum by the shape."""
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
    call = tiles.launch(kernel, "normalise", result, (len(flat),), warps)
    return call(flat, scale, bias).reshape(x.shape)


def route(
    logits: Float32[Array, "B N E"], top: int, renormalise: bool
) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
    """A token's experts and their shares. XLA takes a sort and two sums."""
    rows, nodes, experts = logits.shape

    def kernel(logits: jax.Ref, chosen: jax.Ref, shares: jax.Ref) -> None:
        (node, row), each = map(pl.program_id, range(2)), jnp.arange(tiles.covering(experts))
        scores = jnp.where(each < experts, tiles.load(logits, (row, node, each), each < experts), -jnp.inf)
        weights, left, best = jnp.exp(scores - scores.max()), scores, []
        for _ in range(top):
            best.append(jnp.where(left == left.max(), each, experts - 1).min())
            left = jnp.where(each == best[-1], -jnp.inf, left)
        total = (jnp.where(left == scores, 0.0, weights) if renormalise else weights).sum()
        for rank, expert in enumerate(best):
            chosen[row, node, rank] = expert
            shares[row, node, rank] = jnp.where(each == expert, weights, 0.0).sum() / total

    results = tuple(jax.ShapeDtypeStruct((rows, nodes, top), dtype) for dtype in (jnp.int32, jnp.float32))
    return tiles.launch(kernel, "route", results, (nodes, rows), warps=1)(logits)
