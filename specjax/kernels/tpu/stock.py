"""The kernels that ship with JAX: megablox for experts, and splash for attention in training.

They are experimental, so each is imported where it is used. Should one move, its check fails and XLA serves.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32

from specjax.kernels.pallas.backend import is_interpreted
from specjax.kernels.tpu import tiles
from specjax.kernels.xla.experts import Runs
from specjax.kernels.xla.training import Sequences

WEIGHT_BYTES = (2**21, 2**20, 2**22)  # in a block, for each variant
LONGEST_SUM = 4096  # inputs in a block. It is the same in every variant, and so is the order of the sums


def grouped_matmul(
    x: Float[Array, "M K"], stack: Float[Array, "E O K"], runs: Runs, variant: int
) -> Float32[Array, "M O"]:
    """It visits only the experts that have rows."""
    from jax.experimental.pallas.ops.tpu import megablox

    (_, outputs, inputs), dtype = stack.shape, stack.dtype
    down = min(tiles.round_up(len(x), tiles.SUBLANES), tiles.LANES)
    deep = inputs if inputs <= LONGEST_SUM else LONGEST_SUM // 2

    def fits(across: int) -> bool:
        weights, rows = (tiles.vmem_bytes((side, deep), dtype) for side in (across, down))
        sums = tiles.vmem_bytes((down, across), jnp.float32)
        return weights <= WEIGHT_BYTES[variant] and 2 * (weights + rows) + 3 * sums <= tiles.STOCK_BUDGET

    sizes = filter(fits, [*range(tiles.LANES, outputs, tiles.LANES), outputs])
    tiling = down, deep, max(sizes, default=min(outputs, tiles.LANES))
    padded = jnp.pad(x.astype(dtype), ((0, -len(x) % down), (0, 0)))
    multiply = functools.partial(megablox.gmm, tiling=tiling, transpose_rhs=True, interpret=is_interpreted())
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        return multiply(padded, stack, runs.sizes)[: len(x)]


def attend_to_passes(
    queries: Float32[Array, "B N kv_heads G D"],
    texts: Sequences,
    window: int,
    sinks: Float32[Array, "kv_heads G"] | None,
) -> Float32[Array, "B N kv_heads G D"]:
    """The passes' keys lie end to end, under a static mask whose empty blocks are skipped."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    (rows, length, kv_heads, group, dim), passes = queries.shape, len(texts.passes)
    block = min(tiles.round_up(length, tiles.LANES), 512 if dim <= 256 else 256)
    padding = (0, 0), (0, -length % block)

    def by_head(x: Array) -> Array:
        return jnp.pad(x.reshape(rows, length, -1, dim), (*padding, (0, 0), (0, 0))).swapaxes(1, 2)

    keys, values = (jnp.concatenate(list(map(by_head, half)), 2) for half in zip(*texts.passes, strict=True))
    text = jnp.pad(jnp.arange(length) - texts.positions, padding, constant_values=-1)  # by its first place
    mask = splash.MultiHeadMask([splash.NumpyMask(_mask(text.shape[1], passes, window))] * kv_heads * group)
    sizes = splash.BlockSizes(*[block] * 8)  # type: ignore[arg-type]
    attend = splash.make_splash_mha_single_device(mask, block_sizes=sizes, interpret=is_interpreted())
    sinks = None if sinks is None else sinks.ravel().astype(texts.dtype)  # as their gradient will be
    segments = splash.SegmentIds(text, jnp.tile(text, passes))
    each_row = by_head(queries).astype(texts.dtype), keys, values, segments
    mixed = jax.lax.map(lambda row: attend(*row, sinks=sinks), each_row)
    return mixed.swapaxes(1, 2)[:, :length].reshape(queries.shape).astype(jnp.float32)


@functools.lru_cache(8)
def _mask(length: int, passes: int, window: int) -> Bool[np.ndarray, "N passes*N"]:
    """The first pass up to a node, and its own place in each later one. A window counts both."""
    age = np.arange(length)[:, None] - np.arange(length) + passes - 1
    seen = [(age >= passes - 1) & (age < (window or length + passes))]
    seen += [np.eye(length, dtype=bool) & (later < (window or passes)) for later in range(passes - 1)[::-1]]
    return np.concatenate(seen, 1)
