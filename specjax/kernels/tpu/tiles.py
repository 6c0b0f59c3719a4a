"""What the kernels share. Pallas moves their blocks between HBM and VMEM, a step ahead of the arithmetic."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specjax.core.protocols import PyTree
from specjax.kernels.chips import TPUS
from specjax.kernels.devices import chip_of
from specjax.kernels.pallas.backend import is_interpreted, traced_mesh

LANES, SUBLANES = 128, 16  # a register of bfloat16. A block's last two sides are multiples of these, or whole
STOCK_BUDGET = 10 * 2**20  # for the blocks of JAX's own kernels, which cannot ask for more than 16 MiB in all


def described(mesh: Mesh) -> pltpu.TpuInfo | None:
    """One core of the mesh's chip, if the kernels are for it. The interpreter stands for a v5p."""
    if (device := chip_of(mesh)).platform == "cpu":
        return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5P, 2)
    for name, tpu in TPUS.items():
        if device.device_kind in (tpu.kind, f"TPU {name}"):
            return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion[tpu.version], device.num_cores or 1)
    return None


def chip(mesh: Mesh | None = None) -> pltpu.TpuInfo:
    """By default, the one that a kernel is being traced for. An unknown one is taken for a v4."""
    known = described(mesh or traced_mesh())
    return known or pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V4, 1)


def round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def budget() -> int:
    """VMEM for a kernel's blocks and scratch. The rest is for registers that spill, and for XLA."""
    return chip().vmem_capacity_bytes // 2


def vmem_bytes(shape: Sequence[int | None], dtype: DTypeLike) -> int:
    *outer, rows, lanes = (size or 1 for size in shape)
    return math.prod(outer) * round_up(rows, SUBLANES) * round_up(lanes, LANES) * jnp.dtype(dtype).itemsize


def largest_part(whole: int, fits: Callable[[int], bool]) -> int:
    """The largest divisor that fits, or else 1."""
    return max(part for part in range(1, whole + 1) if part == 1 or (whole % part == 0 and fits(part)))


def launch(
    kernel: Callable[..., None],
    name: str,
    grid: tuple,
    scalars: PyTree,
    inputs: PyTree,
    results: PyTree,
    scratch: PyTree,
    in_place: int = 0,
) -> PyTree:
    """The grid's last axis runs in order, and a chip's cores share out the others.

    Each of `inputs` and `results` is a pair: arrays or shapes, and their blocks. `scalars` are there for the
    blocks' index maps. The first `in_place` results take the memory of the first inputs.
    """
    (arrays, input_blocks), (shapes, result_blocks) = inputs, results
    moved = zip(*map(jax.tree.leaves, ((arrays, shapes), (input_blocks, result_blocks))), strict=True)
    held = sum(2 * vmem_bytes(block.block_shape, x.dtype) for x, block in moved)
    held += sum(vmem_bytes(each.shape, each.dtype) for each in jax.tree.leaves(scratch))
    first = len(jax.tree.leaves(scalars))
    return pl.pallas_call(
        kernel,
        shapes,
        grid_spec=pltpu.PrefetchScalarGridSpec(1, grid, input_blocks, result_blocks, scratch),
        input_output_aliases={first + index: index for index in range(in_place)},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=(*["parallel"] * (len(grid) - 1), "arbitrary"),  # type: ignore[arg-type]
            vmem_limit_bytes=min(held + 16 * 2**20, chip().vmem_capacity_bytes * 7 // 8),
        ),
        name=name,
        interpret=is_interpreted(),
    )(scalars, *arrays)
