"""One input through several matrices in one launch, with the activation or the residual sum folded in.

Each output is summed in one order, however many rows there are: Triton folds the running sum into the tensor
cores' own, which take the inputs in turn at any depth of tile. cuBLAS chooses its order by the shape.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from specjax.kernels.gpu import tiles
from specjax.kernels.operands import Activation
from specjax.kernels.pallas import unpacking
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.experts import Runs, most_tiles
from specjax.kernels.xla.matrices import Weight, codes_of
from specjax.kernels.xla.operations import activated

SHALLOWEST = 64  # inputs in a tile
ROW_BYTES = 256  # of one output's weights in a tile, where that fits: two whole cache lines
PROGRAMS = 128  # about one for each multiprocessor: fewer cannot draw the memory's whole bandwidth
# Outputs in a tile of codes. With fewer, Hopper takes an instruction for which Triton reorders the inputs.
NARROWEST_CODES = 64


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int  # inputs in one turn of the loop
    stages: int  # turns whose loads are on their way
    warps: int


# For each variant, what it does to the rule's tile: outputs, depth and warps are multiplied by these.
VARIANTS = ((1, 1, 1), (0.5, 1, 1), (2, 1, 1), (1, 2, 1), (0.5, 2, 0.5), (1, 1, 2))


def _bytes_each(weight: Weight) -> float:
    """With an allowance for scales."""
    return (weight.scheme.bits + 2) / 8 if isinstance(weight, Quantised) else weight.dtype.itemsize


def tiling(
    rows: int, outputs: int, inputs: int, groups: Sequence[Sequence[Weight]], variant: int = 0
) -> Tiling:
    """The largest tiles that still fill the card. A program multiplies a tile of each weight in one group."""
    itemsize, matrices = groups[0][0].dtype.itemsize, len(groups[0])
    has_codes = any(isinstance(weight, Quantised) for group in groups for weight in group)
    (wider, deeper, busier), down = VARIANTS[variant], min(tiles.covering(rows), 256 // itemsize)
    filling = pl.next_power_of_2(outputs * pl.cdiv(rows, down) // PROGRAMS + 1) // 2
    across = max(min(filling, max(down, 64) // matrices), NARROWEST_CODES * has_codes)
    across = max(tiles.SMALLEST, int(wider * across))
    staged = down * itemsize + across * max(sum(map(_bytes_each, group)) for group in groups)
    # Codes take deep tiles even if the last is ragged: Triton does not prefetch a few bytes of scales.
    depth, fewest, whole = (ROW_BYTES, 3, 0) if has_codes else (ROW_BYTES // itemsize, 4, inputs)
    depth *= deeper
    while depth > SHALLOWEST and (whole % depth or fewest * depth * staged > deeper * tiles.SHARED_BYTES):
        depth //= 2
    stages = max(min(6, int(tiles.SHARED_BYTES / (depth * staged))), 2)
    return Tiling(down, across, depth, stages, int(busier * (8 if down * across * matrices >= 2**14 else 4)))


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

    def read(ref: tiles.Ref, start: Array, size: int, turn: Array, depth: int, is_ragged: bool) -> Array:
        mask, index, column = None, start + jnp.arange(size), turn * depth
        if ref.shape[0] % size or inputs % tile.depth or is_ragged:
            mask = (index < ref.shape[0])[:, None] & (column + jnp.arange(depth) < ref.shape[1])[None]
        return tiles.load(ref, (pl.ds(start, size), pl.ds(column, depth)), mask)

    def weights_at(turn: Array, weight: Weight) -> Float[Array, "O K"]:
        def own(part: tiles.Ref, depth: int) -> Array:
            return read(part, offset + first, tile.outputs, turn, depth, is_ragged[1])

        if not isinstance(weight, Quantised):
            return own(weight, tile.depth)
        group, codes = weight.scheme.group, own(weight.codes, tile.depth * weight.scheme.bits // 8)
        alike = tile.depth if weight.scales.shape[1] == 1 else math.gcd(group, tile.depth)  # inputs in a row

        def of_tile(part: tiles.Ref) -> Array:
            if part.shape[1] > 1 and alike == group:
                return own(part, tile.depth // group)
            index, place = (offset + output)[:, None], jnp.zeros((1, 1), jnp.int32)
            if part.shape[1] > 1:
                place = (turn * tile.depth + alike * jnp.arange(tile.depth // alike)[None]) // group
            return tiles.load(part, (index, place), (index < part.shape[0]) & (place < part.shape[1]))

        codes = jnp.stack([codes, codes >> 4], -1) if weight.scheme.bits == 4 else codes
        codes = codes.reshape(tile.outputs, -1, alike).astype(jnp.int32)
        groups = unpacking.of_groups(weight, lambda part: of_tile(part)[..., None])
        return unpacking.unpacked(weight, codes, *groups).reshape(tile.outputs, -1)

    def add(turn: Array, sums: list[Array]) -> list[Array]:
        part = read(x, first_row, tile.rows, turn, tile.depth, is_ragged[0])
        return [_accumulate(total, weights_at(turn, w), part) for total, w in zip(sums, weights, strict=True)]

    zeros = [jnp.zeros((tile.outputs, tile.rows), jnp.float32)] * len(weights)
    result, *gain = jax.lax.fori_loop(0, pl.cdiv(inputs, tile.depth), add, zeros)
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
    dtype, rows = weights[0].dtype, x.shape[0] * x.shape[1]
    weights = list(map(unpacking.loadable, weights))
    groups = [list(weights)] if activation else [[weight] for weight in weights]
    widths = [len(codes_of(group[0])) for group in groups]
    tile = tiling(rows, sum(widths), x.shape[2], groups, variant)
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
    x: Float[Array, "M K"], stacks: list[Weight], runs: Runs, variant: int
) -> list[Float32[Array, "M O"]]:
    """As `jax.lax.ragged_dot`, which a GPU's compiler would run through every expert.

    A program takes one tile of one expert's rows, so an expert that has none is not read.
    """
    (experts, outputs, _), dtype = codes_of(stacks[0]).shape, stacks[0].dtype
    awake, groups = min(experts, len(x)), [[each] for each in stacks]
    tile = tiling(pl.cdiv(len(x), awake), awake * outputs * len(stacks), x.shape[1], groups, variant)

    def kernel(x: jax.Ref, stacks: list[Weight], sizes: jax.Ref, *outs: jax.Ref) -> None:
        (index, block, which), each = map(pl.program_id, range(3)), jnp.arange(tiles.covering(experts))
        size = tiles.load(sizes, [each], each < experts)
        needed = pl.cdiv(size, tile.rows)
        is_earlier = (jnp.cumsum(needed) <= index).astype(jnp.int32)
        expert, start = is_earlier.sum(), (size * is_earlier).sum()
        first_row = start + (index - (needed * is_earlier).sum()) * tile.rows

        def work(stack: Weight, out: jax.Ref) -> None:
            run = start + sizes[expert], expert * outputs
            _tile(tile, None, x, [stack], None, out, first_row, block * tile.outputs, run)

        for number, pair in enumerate(zip(stacks, outs, strict=True)):
            pl.when((expert < experts) & (which == number))(functools.partial(work, *pair))

    results = [jax.ShapeDtypeStruct((len(x), outputs), jnp.float32)] * len(stacks)
    grid = most_tiles(len(x), experts, tile.rows), pl.cdiv(outputs, tile.outputs), len(stacks)
    call = tiles.launch(kernel, "grouped_matmul", results, grid, tile.warps, tile.stages)
    flat = jax.tree.map(lambda part: part.reshape(-1, part.shape[2]), list(map(unpacking.loadable, stacks)))
    return list(call(x.astype(dtype), flat, runs.sizes))
