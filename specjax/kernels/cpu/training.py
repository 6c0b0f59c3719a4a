"""Training on one CPU device: the C++ kernel multiplies by weights, and gives the gradients of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.cpu import panels
from specjax.kernels.operands import Matrix
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.training import Sequences, TrainingOperations


def _times(x: Float32[Array, "M K"], arranged: Array, outputs: int) -> Float32[Array, "M O"]:
    # Rows of zeros, such as the gradient at a prompt, cost nothing.
    return panels.linear(x[None], [Matrix(arranged, outputs)], (x != 0).any(-1)[None])[0][0]


@jax.custom_vjp
def _matmul(x: Float32[Array, "M K"], matrix: Array, forward: Array, backward: Array) -> Array:
    return _times(x, forward, len(matrix))


def _gradients(kept: tuple[Array, Array], gradient: Float32[Array, "M O"]) -> tuple:
    x, backward = kept
    by_matrix = _times(gradient.T, panels.arranged(x.astype(backward.dtype).T), x.shape[1])
    return _times(gradient, backward, x.shape[1]), by_matrix.astype(backward.dtype), None, None


_matmul.defvjp(lambda x, *matrices: (_matmul(x, *matrices), (x, matrices[-1])), _gradients)


@dataclass(frozen=True)
class CpuTraining(TrainingOperations):
    @property
    def fastest_dtype(self) -> str:
        return "bfloat16"

    def multiplier(self, matrix: Float[Array, "O K"] | Quantised) -> Callable[[Array], Array]:
        """The matrix is arranged once, however often the function is called."""
        if isinstance(matrix, Quantised):
            return super().multiplier(matrix)
        forward, backward = panels.arranged(matrix), panels.arranged(matrix.T)

        def apply(x: Array) -> Array:
            flat = _matmul(x.reshape(-1, x.shape[-1]), matrix, forward, backward)
            return flat.reshape(*x.shape[:-1], -1)

        return apply

    def linear(
        self, x: Float32[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        return [self.multiplier(matrix.weight)(x) for matrix in matrices]

    def sequences(self, positions: Int[Array, "B N"], dtype: DTypeLike) -> Sequences:
        """Attention is XLA's, which on a CPU is faster in float32."""
        return Sequences(positions, jnp.float32)
