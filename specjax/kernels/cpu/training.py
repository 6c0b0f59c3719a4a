"""`packed.py` for one CPU device: the C++ kernel multiplies by weights, and gives the gradients of that."""

from collections.abc import Callable, Sequence

import jax
from jaxtyping import Array, Bool, Float, Float32

from specjax.kernels.cpu import backend as cpu
from specjax.kernels.xla.training import activate, attend, embed, normalise

__all__ = ["activate", "attend", "embed", "linear", "multiplier", "normalise"]


def _times(x: Float32[Array, "M K"], panels: Array, outputs: int) -> Float32[Array, "M O"]:
    # Rows of zeros, such as the gradient at a prompt, cost nothing.
    return cpu.linear(x[None], [panels], [outputs], (x != 0).any(-1)[None])[0][0]


def multiplier(matrix: Float[Array, "O K"]) -> Callable[[Array], Array]:
    """The matrix is arranged once, however often the function is called."""
    forward, backward = cpu.arranged(matrix), cpu.arranged(matrix.T)

    def apply(x: Array) -> Array:
        flat = _product(x.reshape(-1, x.shape[-1]), matrix, forward, backward)
        return flat.reshape(*x.shape[:-1], -1)

    return apply


@jax.custom_vjp
def _product(x: Float32[Array, "M K"], matrix: Array, forward: Array, backward: Array) -> Array:
    return _times(x, forward, len(matrix))


def _gradients(kept: tuple[Array, Array], gradient: Float32[Array, "M O"]) -> tuple:
    x, backward = kept
    by_matrix = _times(gradient.T, cpu.arranged(x.astype(backward.dtype).T), x.shape[1])
    return _times(gradient, backward, x.shape[1]), by_matrix.astype(backward.dtype), None, None


_product.defvjp(lambda x, *matrices: (_product(x, *matrices), (x, matrices[-1])), _gradients)


def linear(
    x: Float32[Array, "B N K"], matrices: Sequence[Array], widths: Sequence[int], live: Bool[Array, "B N"]
) -> Sequence[Float32[Array, "B N _"]]:
    return [multiplier(matrix)(x) for matrix in matrices]
