"""Matrices in the layout that the C++ matmul streams."""

import functools
import math
import operator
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
from specjax.kernels.cpu.quantised_panels import Panels, scheme_rows
from specjax.kernels.cpu.stored_panels import Block
from specjax.kernels.operands import InStack, Matrix
from specjax.kernels.quantised import Quantised
from specjax.kernels.quantiser import SCHEMES

NONE = np.zeros(0, np.float32)  # an argument that is left out
_ARRANGED_AT_ONCE = 2**21  # weights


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
    matrices: Sequence[jax.ShapeDtypeStruct | Quantised], identity: object = None
) -> tuple[Block, list[np.ndarray | Panels]]:
    """Room for matrices or stacks of them, in the layout of linear.h or of quantised.h.

    It is all one block of huge pages, which stream up to half as fast again.
    """
    panel = _packing().specjax_panel()

    def shape_of(matrix: jax.ShapeDtypeStruct | Quantised) -> jax.ShapeDtypeStruct | Panels:
        if isinstance(matrix, Quantised):
            return Panels.shaped_for(matrix, panel)
        (*stacks, outputs, width), parts = matrix.shape, 4 // matrix.dtype.itemsize
        shape = *stacks, math.ceil(outputs / panel), math.ceil(width / parts), panel, parts
        return jax.ShapeDtypeStruct(shape, matrix.dtype)

    shapes, structure = jax.tree.flatten(list(map(shape_of, matrices)))
    sizes = [x.size * x.dtype.itemsize for x in shapes]  # multiples of 64, the alignment that JAX adopts
    block = Block(sum(sizes), identity and [identity, list(map(repr, matrices)), shapes])
    pieces = zip(np.split(block.memory, np.cumsum(sizes)), shapes, strict=False)
    return block, jax.tree.unflatten(structure, [piece.view(x.dtype).reshape(x.shape) for piece, x in pieces])


def arrange(matrix: Float[np.ndarray, "*E O K"] | Quantised, room: Any) -> None:
    """It takes a few rows of one matrix at a time, so `matrix` need never be whole in memory."""
    is_quantised = isinstance(room, Panels)
    words = room.words if is_quantised else room.view(np.uint32)[..., 0]
    *stacks, panels, lines, panel = words.shape
    step = max(1, _ARRANGED_AT_ONCE // (panel * lines * (32 // room.scheme.bits if is_quantised else 1)))
    for index in np.ndindex(*stacks):
        one: Any = functools.reduce(operator.getitem, index, matrix)
        for first in range(0, panels, step):
            rows, part = one[first * panel : (first + step) * panel], words[index][first : first + step]
            rows = room.rows_from(rows) if is_quantised else rows
            dtype = np.dtype(np.uint32 if is_quantised else room.dtype)
            missing = (0, len(part) * panel - len(rows)), (0, lines * 4 // dtype.itemsize - rows.shape[1])
            rows = np.ascontiguousarray(np.pad(rows, missing) if np.any(missing) else rows, dtype)
            _packing().specjax_arrange(rows.ctypes, c_int64(len(rows)), c_int64(lines), part.ctypes)


def quantise(matrix: Float[np.ndarray, "O K"], bits: int) -> Quantised:
    """As `quantiser.quantise`."""
    scheme, matrix = SCHEMES[bits], np.require(matrix, requirements=["C", "A"])
    padded = matrix.shape[1] + -matrix.shape[1] % (scheme.group * _packing().specjax_panel())
    shapes = scheme.shapes((len(matrix), padded), matrix.dtype)
    done = jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), shapes)
    parts = (None if x is None else x.ctypes for x in (done.codes, done.scales, done.zeros, done.gains))
    sizes = map(c_int64, (*matrix.shape, padded))
    _packing().specjax_quantise(matrix.ctypes, int(matrix.dtype == jnp.bfloat16), *sizes, bits, *parts)
    return jax.tree.map(
        lambda x, like: x[:, : like.shape[1]], done, scheme.shapes(matrix.shape, matrix.dtype)
    )


def rows_of(room: Any) -> Float[np.ndarray, "*E O K"]:
    """What `arrange` was given, with its padding."""
    is_quantised = isinstance(room, Panels)
    words = np.asarray(room.words) if is_quantised else np.asarray(room).view(np.uint32)[..., 0]
    rows = np.ascontiguousarray(words.swapaxes(-1, -2)).reshape(*words.shape[:-3], -1, words.shape[-2])
    return room.dequantised(rows) if is_quantised else rows.view(room.dtype)


def operands(matrices: Sequence[Matrix]) -> list[Any]:
    """As the kernels take them: a table of their schemes, and then each one's panels."""
    weights = [matrix.weight for matrix in matrices]
    return [scheme_rows(weights), *(each.words if isinstance(each, Panels) else each for each in weights)]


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
    return kernel("linear", shapes)(x, live, NONE if residual is None else residual, *operands(matrices))
