"""A token's experts and their shares, with a program for each token. XLA takes a sort and two sums."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int

from specjax.kernels.gpu import tiles


def route(
    logits: Float32[Array, "B N E"], top: int, renormalise: bool, interpret: bool
) -> tuple[Int[Array, "B N top"], Float32[Array, "B N top"]]:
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
    return tiles.launch(kernel, "route", results, (nodes, rows), interpret, warps=1)(logits)
