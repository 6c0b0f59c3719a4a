"""Muon (Jordan et al., 2024). optax's own multiplies in float32 with XLA: on a CPU, half of a head's step."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from specjax.kernels.protocols import TrainingOperations

COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
ADAM_SIZE = 0.2  # the usual size of AdamW's updates, so that one learning rate serves both (Liu et al., 2025)


def orthogonalised(
    matrix: Float32[Array, "O K"], ops: TrainingOperations, dtype: DTypeLike
) -> Float32[Array, "O K"]:
    """Newton-Schulz iteration, which takes every singular value to about 1."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], COEFFICIENTS

    def times_transposed(left: Array, right: Array) -> Array:
        return ops.multiplier(right.astype(dtype))(left)

    def iterate(_: Array, x: Array) -> Array:
        square = times_transposed(x, x)
        return a * x + times_transposed(b * square + c * times_transposed(square, square), x.T)

    wide = (matrix.T if is_tall else matrix) / (jnp.linalg.norm(matrix) + 1e-8)
    wide = jax.lax.fori_loop(0, ITERATIONS, iterate, wide)
    return (wide.T if is_tall else wide) * ADAM_SIZE * max(matrix.shape) ** 0.5


def muon(
    schedule: optax.Schedule, decay: float, ops: TrainingOperations, dtype: DTypeLike
) -> optax.GradientTransformation:
    """For matrices."""
    return optax.chain(
        optax.trace(0.9, nesterov=True),
        optax.stateless_with_tree_map(lambda update, _: orthogonalised(update, ops, dtype)),
        optax.add_decayed_weights(decay),
        optax.scale_by_learning_rate(schedule),
    )
