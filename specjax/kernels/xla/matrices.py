"""What treats a matrix, or a stack of them, alike whether or not it is quantised."""

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from specjax.core.protocols import PyTree
from specjax.kernels.quantised import Quantised

Weight = Array | Quantised


def codes_of(weight: Weight) -> Array:
    return weight.codes if isinstance(weight, Quantised) else weight


def widened(weight: Weight, width: int) -> Float[Array, "*E O K"]:
    """In the type in which it is multiplied."""
    return weight.dequantised(width).astype(weight.dtype) if isinstance(weight, Quantised) else weight


def specs_of(weight: Weight, *axes: str | None) -> PyTree:
    """Each part is split as the matrix is, but a single column serves all inputs."""
    return jax.tree.map(lambda part: P(*axes[:-1], axes[-1] if part.shape[-1] > 1 else None), weight)
