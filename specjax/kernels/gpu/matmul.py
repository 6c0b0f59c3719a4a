"""One input through several matrices in one launch, with the activation or the residual sum folded in.

Each output is summed in one order, however many rows there are: Triton folds the running sum into the tensor
cores' own, which take the inputs in turn at any depth of tile. cuBLAS chooses its order by the shape.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from specjax.kernels.gpu import tiles
from specjax.kernels.operands import Activation
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.experts import Runs, most_tiles
from specjax.kernels.xla.operations import activated

SHALLOWEST = 64  # inputs in a tile
ROW_BYTES = 256  # of one output's weights in a tile, where that fits: two whole cache lines
PROGRAMS = 128  # about one for each multiprocessor: fewer cannot draw the memory's whole bandwidth

Weight = Array | Quantised  # [O, K], in 8 bits if it is quantised


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int  # inputs in one turn of the loop
    stages: int  # turns whose loads are on their way
    warps: int


# For each variant, what it does to the rule's tile: outputs, depth and warps are multiplied by these.
VARIANTS = ((1, 1, 1), (0.5, 1, 1), (2, 1, 1), (1, 2, 1), (0.5, 2, 0.5), (1, 1, 2))


def tiling(rows: int, outputs: int, inputs: int, weights: Sequence[Weight], variant: int = 0) -> Tiling:
    """The largest tiles that still fill the card. A program multiplies a tile of each of `weights`."""
    itemsize, stored = input_dtype(weights[0]).itemsize, _codes(weights[0]).dtype.itemsize
    matrices = len(weights)
    (wider, deeper, busier), down = VARIANTS[variant], min(tiles.covering(rows), 256 // itemsize)
    filling = pl.next_power_of_2(outputs * pl.cdiv(rows, down) // PROGRAMS + 1) // 2
    across = max(tiles.SMALLEST, int(wider * min(filling, max(down, 64) // matrices)))
    bytes_deep, depth = down * itemsize + matrices * across * stored, ROW_BYTES // stored * deeper
    while depth > SHALLOWEST and (inputs % depth or 4 * depth * bytes_deep > deeper * tiles.SHARED_BYTES):
        depth //= 2
    stages = max(min(6, tiles.SHARED_BYTES // (depth * bytes_deep)), 2)
    return Tiling(down, across, depth, stages, int(busier * (8 if down * across * matrices >= 2**14 else 4)))


def input_dtype(weight: Weight) -> jnp.dtype:
    return weight.dtype


def _codes(weight: Weight) -> Array:
    return weight.codes if isinstance(weight, Quantised) else weight


def _accumulate(
    total: Float32[Array, "O M"], weights: Array, x: Float[Array, "M K"]
) -> Float32[Array, "O M"]:
    """Weights go on the left, where a tensor core takes codes that were widened in registers."""
    return total + tiles.dot(weights, x)


def _tile(
    tile: Tiling,
    activation: Activation | None,
    x: jax.Ref,
    weights: Sequence[Weight],
    residual: jax.Ref | None,
    out: jax.Ref,
    first_row: Array,
    first: Array,
    run: tuple[Array, Array] | None = None,
) -> None:
    """An expert's `run` is where its rows end, and where its matrix starts among the weights."""
    (rows, outputs), inputs = out.shape, x.shape[1]
    row, output = first_row + jnp.arange(tile.rows), first + jnp.arange(tile.outputs)

    end, offset = run or (rows, 0)
    is_ragged = run is not None, outputs % tile.outputs > 0

    def read(ref: tiles.Ref, start: Array, size: int, column: Array, is_ragged: bool) -> Array:
        mask, index = None, start + jnp.arange(size)
        if ref.shape[0] % size or inputs % tile.depth or is_ragged:
            mask = (index < ref.shape[0])[:, None] & (column + jnp.arange(tile.depth) < inputs)[None]
        return tiles.load(ref, (pl.ds(start, size), pl.ds(column, tile.depth)), mask)

    def add(turn: Array, sums: list[Array]) -> list[Array]:
        column = turn * tile.depth
        part = read(x, first_row, tile.rows, column, is_ragged[0])
        codes = (read(_codes(each), offset + first, tile.outputs, column, is_ragged[1]) for each in weights)
        return [_accumulate(total, each, part) for total, each in zip(sums, codes, strict=True)]

    def scaled(total: Array, weight: Weight) -> Array:
        if not isinstance(weight, Quantised):
            return total
        scales = tiles.load(weight.scales, (output, 0), output < outputs)
        return total * scales.astype(jnp.float32)[:, None]

    zeros = [jnp.zeros((tile.outputs, tile.rows), jnp.float32)] * len(weights)
    sums = jax.lax.fori_loop(0, pl.cdiv(inputs, tile.depth), add, zeros)
    result, *gain = map(scaled, sums, weights)
    if activation:
        result = activated(activation, result, gain[0])
    place, inside = ((row[None], output[:, None]), (row < end)[None] & (output < outputs)[:, None])
    if residual is not None:
        result += tiles.load(residual, place, inside)
    tiles.store(out, place, result, inside)


def matmul(
    x: Float[Array, "B N K"],
    weights: Sequence[Weight],
    residual: Float32[Array, "B N O"] | None,
    activation: Activation | None,
    variant: int,
) -> list[Float[Array, "B N _"]]:
    """A result for each matrix. With an activation, the two are a gate and its gain, and give one result."""
    dtype, rows = input_dtype(weights[0]), x.shape[0] * x.shape[1]
    groups = [list(weights)] if activation else [[weight] for weight in weights]
    widths = [len(_codes(group[0])) for group in groups]
    tile = tiling(rows, sum(widths), x.shape[2], groups[0], variant)
    counts = [pl.cdiv(width, tile.outputs) for width in widths]

    def kernel(x: jax.Ref, groups: list[list[Weight]], residual: jax.Ref | None, *outs: jax.Ref) -> None:
        first_row, index = pl.program_id(0) * tile.rows, pl.program_id(1)
        for group, out, count in zip(groups, outs, counts, strict=True):
            first = index * tile.outputs
            work = functools.partial(_tile, tile, activation, x, group, residual, out, first_row, first)
            pl.when((index >= 0) & (index < count))(work)
            index -= count

    results = [jax.ShapeDtypeStruct((rows, width), dtype if activation else jnp.float32) for width in widths]
    # Neighbouring programs share a tile of weights, which the second then finds in the L2 cache.
    grid = pl.cdiv(rows, tile.rows), sum(counts)
    call = tiles.launch(kernel, "matmul", results, grid, tile.warps, tile.stages)
    residual = None if residual is None else residual.reshape(rows, -1)
    flat = call(x.astype(dtype).reshape(rows, -1), groups, residual)
    return [each.reshape(*x.shape[:2], -1) for each in flat]


def grouped_matmul(
    x: Float[Array, "M K"], stacks: list[Float[Array, "E O K"]], runs: Runs, variant: int
) -> list[Float32[Array, "M O"]]:
    """As `jax.lax.ragged_dot`, which a GPU's compiler would run through every expert.

    A program takes one tile of one expert's rows, so an expert that has none is not read.
    """
    (experts, outputs, inputs), dtype, awake = stacks[0].shape, stacks[0].dtype, min(len(stacks[0]), len(x))
    tile = tiling(pl.cdiv(len(x), awake), awake * outputs * len(stacks), inputs, stacks[:1], variant)

    def kernel(x: jax.Ref, stacks: list[jax.Ref], sizes: jax.Ref, *outs: jax.Ref) -> None:
        (index, block, which), each = map(pl.program_id, range(3)), jnp.arange(tiles.covering(experts))
        size = tiles.load(sizes, [each], each < experts)
        needed = pl.cdiv(size, tile.rows)
        is_earlier = (jnp.cumsum(needed) <= index).astype(jnp.int32)
        expert, start = is_earlier.sum(), (size * is_earlier).sum()
        first_row = start + (index - (needed * is_earlier).sum()) * tile.rows

        def work(stack: jax.Ref, out: jax.Ref) -> None:
            run = start + sizes[expert], expert * outputs
            _tile(tile, None, x, [stack], None, out, first_row, block * tile.outputs, run)  # type: ignore[list-item]

        for number, pair in enumerate(zip(stacks, outs, strict=True)):
            pl.when((expert < experts) & (which == number))(functools.partial(work, *pair))

    results = [jax.ShapeDtypeStruct((len(x), outputs), jnp.float32)] * len(stacks)
    grid = most_tiles(len(x), experts, tile.rows), pl.cdiv(outputs, tile.outputs), len(stacks)
    call = tiles.launch(kernel, "grouped_matmul", results, grid, tile.warps, tile.stages)
    return list(call(x.astype(dtype), [each.reshape(-1, inputs) for each in stacks], runs.sizes))
