"""Matrices in the layout that the C++ matmul streams."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from ctypes import CDLL, c_int64
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32

from specjax.kernels.cpu import build
from specjax.kernels.cpu.stored_panels import Block
from specjax.kernels.operands import InStack, Matrix

NONE = np.zeros(0, np.float32)  # an argument that is left out
_GROUPS = {8: 64, 4: 32}  # weights that share a scale, by their bits, as in quantised.h
_ARRANGED_AT_ONCE = 2**22  # bytes


def _packing() -> CDLL:
    library = build.packing()
    assert library is not None
    return library


@functools.cache
def registered_kernels() -> list[str]:
    found = re.findall(r"KERNEL\((\w+)", (build.SOURCES / "bindings.cc").read_text())
    for name in (names := [f"specjax_{name}" for name in found]):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(build.load(), name)), platform="cpu")
    return names


def kernel(
    name: str, results: Sequence[jax.ShapeDtypeStruct], aliases: dict[int, int] | None = None
) -> Callable[..., Sequence[Array]]:
    """One of those in bindings.cc. `aliases` names the argument whose memory each result takes over."""
    registered_kernels()

    def call(*arguments: ArrayLike | InStack, layer: ArrayLike = 0, **attributes: Any) -> Sequence[Array]:
        """`layer` is for a stack of caches. Stacks of weights bring their own."""
        arrays, stacked = list(arguments), 0
        for index, argument in enumerate(arguments):
            if isinstance(argument, InStack):
                (arrays[index], layer), stacked = argument, stacked | 1 << index
        target = jax.ffi.ffi_call(f"specjax_{name}", results, input_output_aliases=aliases)
        return target(*arrays, jnp.asarray(layer, jnp.int32), stacked=np.int64(stacked), **attributes)

    return call


def allocate(
    matrices: Sequence[jax.ShapeDtypeStruct], bits: Sequence[int] = (), identity: object = None
) -> tuple[Block, list[np.ndarray]]:
    """Room for matrices or stacks of them, in the layout of linear.h, or with `bits` in that of quantised.h.

    It is all one block of huge pages, which stream up to half as fast again.
    """
    panel, shapes = _packing().specjax_panel(), []
    for matrix, size in itertools.zip_longest(matrices, bits):
        *stacks, outputs, width = matrix.shape
        panels, parts = math.ceil(outputs / panel), 4 // matrix.dtype.itemsize
        shape = *stacks, panels, math.ceil(width / parts), panel, parts
        if size:
            shape = *stacks, panels, math.ceil(width / _GROUPS[size]), 1 + _GROUPS[size] * size // 32, panel
        shapes.append(jax.ShapeDtypeStruct(shape, np.uint32 if size else matrix.dtype))
    sizes = [x.size * x.dtype.itemsize for x in shapes]  # multiples of 64, the alignment that JAX adopts
    block = Block(sum(sizes), identity and [identity, matrices, shapes, bits])
    pieces = np.split(block.memory, np.cumsum(sizes))
    return block, [piece.view(x.dtype).reshape(x.shape) for piece, x in zip(pieces, shapes, strict=False)]


def arrange(matrix: Float[np.ndarray, "*E O K"], room: np.ndarray, bits: int = 0) -> None:
    """It takes a few rows of one matrix at a time, so `matrix` need never be whole in memory."""
    if room.ndim > 4:
        for index, part in enumerate(room):
            arrange(matrix[index], part, bits)
        return
    panel, step = _packing().specjax_panel(), max(1, _ARRANGED_AT_ONCE // room[0].nbytes)
    for first in range(0, len(room), step):
        _arrange_rows(matrix[first * panel : (first + step) * panel], room[first : first + step], bits)


def _arrange_rows(matrix: Float[np.ndarray, "O K"], room: np.ndarray, bits: int) -> None:
    if bits:
        matrix = np.ascontiguousarray(matrix, np.float32)
        _packing().specjax_quantise(matrix.ctypes, *map(c_int64, matrix.shape), bits, room.ctypes)
        return
    panels, lanes, panel, parts = room.shape
    missing = (0, panels * panel - matrix.shape[0]), (0, lanes * parts - matrix.shape[1])
    matrix = np.ascontiguousarray(np.pad(matrix, missing) if np.any(missing) else matrix, room.dtype)
    _packing().specjax_arrange(matrix.ctypes, c_int64(len(matrix)), c_int64(lanes), room.ctypes)


def rows_of(room: np.ndarray, bits: int = 0) -> Float[np.ndarray, "*E O K"]:
    """What `arrange` was given, with its padding, and as it was rounded."""
    stacks, outputs = room.shape[:-4], room.shape[-4] * room.shape[-1 if bits else -2]
    if not bits:
        words = np.ascontiguousarray(room.view(np.uint32)[..., 0].swapaxes(-1, -2))
        return words.view(room.dtype).reshape(*stacks, outputs, -1)
    lines, order = np.moveaxis(room, -1, -3), np.arange(32 // bits, dtype=np.int32)
    ends = order % 2 * 16 + (order // 2 + 1) * bits  # of each code in its word
    codes = lines[..., 1:, None].view(np.int32) << 32 - ends >> 32 - bits
    return (codes.astype(np.float32) * lines[..., :1, None].view(np.float32)).reshape(*stacks, outputs, -1)


def arranged(matrix: Float[Array, "O K"]) -> Float[Array, "panels lanes panel parts"]:
    """As `arrange`, inside a program."""
    panel, parts = _packing().specjax_panel(), 4 // matrix.dtype.itemsize
    matrix = jnp.pad(matrix, ((0, -matrix.shape[0] % panel), (0, -matrix.shape[1] % parts)))
    return matrix.reshape(len(matrix) // panel, panel, -1, parts).swapaxes(1, 2)


def linear(
    x: Float32[Array, "B N K"],
    matrices: Sequence[Matrix],
    live: Bool[Array, "B N"],
    residual: Float32[Array, "B N O"] | None = None,
) -> Sequence[Float32[Array, "B N _"]]:
    shapes = [jax.ShapeDtypeStruct((*x.shape[:-1], each.outputs), jnp.float32) for each in matrices]
    return kernel("linear", shapes)(
        x, live, NONE if residual is None else residual, *(each.weight for each in matrices)
    )
