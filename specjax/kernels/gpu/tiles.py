"""What the kernels share. Each sees whole arrays, and finds its own tiles from its place in the grid."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32

from specjax.core.protocols import PyTree
from specjax.kernels.pallas.backend import LOWEST, dot, is_interpreted

SMALLEST = 16  # side of a tile that a tensor core multiplies
SHARED_BYTES = 96 * 2**10  # of shared memory, which every card from Ampere on gives a program
Ref = jax.Ref | Array  # a PyTree of arrays reaches a kernel as the same PyTree of references
Index = Sequence[ArrayLike | pl.Slice | slice]


def covering(size: int) -> int:
    """Tiles have sides that are powers of two."""
    return max(SMALLEST, pl.next_power_of_2(size))


def launch(
    kernel: Callable[..., None],
    name: str,
    results: PyTree,
    grid: tuple[int, ...],
    warps: int = 4,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
) -> Callable[..., PyTree]:
    return pl.pallas_call(
        kernel,
        results,
        grid=grid,
        name=name,
        interpret=is_interpreted(),
        input_output_aliases=aliases or {},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
    )


def load(ref: Ref, index: Index, mask: Bool[Array, "..."] | None) -> Array:
    """Zeros where `mask` is off. An index mixes scalars with slices or with arrays, but not with both."""
    if mask is None:
        return ref[tuple(index)]
    return triton.load(ref.at[tuple(index)], mask=mask, other=jnp.zeros((), ref.dtype))  # type: ignore[arg-type]


def store(ref: Ref, index: Index, values: Array, mask: Bool[Array, "..."]) -> None:
    """Even masked lanes must have distinct places, as the interpreter writes their old values back."""
    triton.store(ref.at[tuple(index)], values.astype(ref.dtype), mask=mask)  # type: ignore[arg-type]


def barrier() -> None:
    """What this program's threads have written, all of them can now read."""
    if not is_interpreted():
        triton.debug_barrier()


Softmax = tuple[Float32[Array, " Q"], Float32[Array, " Q"], Float32[Array, "Q D"]]  # peak, total, output


def online_softmax(
    shape: tuple[int, ...],
    first: ArrayLike,
    end: ArrayLike,
    block: Callable[[Array], tuple[Float32[Array, "Q S"], Bool[Array, "Q S"], Float[Array, "S D"]]],
) -> Softmax:
    """Over the scores, visibility and values of blocks `first` to `end` (Milakov and Gimelshein, 2018).

    A block that a query cannot see leaves its sums as they were, bit for bit.
    """

    def step(index: Array, sums: Softmax) -> Softmax:
        (peak, total, mixed), (scores, visible, values) = sums, block(index)
        scores = jnp.where(visible, scores, 10 * LOWEST)
        higher = jnp.maximum(peak, scores.max(1))
        weights, fade = jnp.exp(scores - higher[:, None]), jnp.exp(peak - higher)
        return higher, total * fade + weights.sum(1), mixed * fade[:, None] + dot(weights, values, 0)

    zeros = jnp.zeros(shape[0], jnp.float32)
    return jax.lax.fori_loop(first, end, step, (zeros + LOWEST, zeros, jnp.zeros(shape, jnp.float32)))


def block_and_stages(dim: int, dtype: jnp.dtype) -> tuple[int, int]:
    """How many keys and values attention reads at once, and how many such blocks are on their way."""
    block = max(SMALLEST, min(64, 2**14 // (covering(dim) * dtype.itemsize)))
    return block, 3 if block * covering(dim) * dtype.itemsize <= 2**14 else 2
