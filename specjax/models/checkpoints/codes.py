"""Each quantised format, as a function from a matrix's tensors to the parts of a `Quantised`."""

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32, Shaped, UInt8

from specjax.kernels.quantised import ZERO_STEPS, Kind, Quantised, Scheme
from specjax.models.checkpoints.formats import FLOATS, Computed, Source, Tensor
from specjax.models.config import Storage
from specjax.models.matrices import Index
from specjax.utils.errors import SpecjaxError

_OF_ACTIVATIONS = re.compile(r"activation_scale$|\.(input|output)_(scale|zero_point)$")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs is
_REMEDY = "fetch or quantise the weights again"


class Parts(NamedTuple):
    """Of a matrix [out, in]. Each is read when it is called."""

    kind: Kind
    shape: tuple[int, ...]
    codes: Callable[[Index], UInt8[np.ndarray, "O bytes"]]
    scales: Callable[[], Shaped[np.ndarray, "*E tiles groups"]]
    zeros: Callable[[], UInt8[np.ndarray, "O groups"]] | None = None


class Matrix(NamedTuple):
    """The tensors of one matrix, whose names start alike."""

    stem: str
    tensors: dict  # all that are left, of any matrix
    storage: Storage
    is_transposed: bool  # the family's unquantised tensor is [in, out]

    def has(self, ending: str) -> bool:
        return self.stem + ending in self.tensors

    def take(self, ending: str, *dtypes: str) -> Tensor:
        self.require(self.has(ending), f"lacks {self.stem + ending!r}")
        tensor = self.tensors.pop(self.stem + ending)
        self.require(tensor.dtype in dtypes, f"has a {ending.strip('_')} that is {tensor.dtype}")
        return tensor

    def require(self, condition: object, cause: str, remedy: str = _REMEDY) -> None:
        if not condition:
            raise SpecjaxError(f"the quantised weight {self.stem.removesuffix('.')!r} {cause}; {remedy}")

    def require_in_order(self, ending: str, width: int) -> None:
        if self.has(ending):
            groups = self.take(ending, "I32", "I64").mapped()
            in_order = (np.arange(width) // wide for _, wide in (*self.storage.tiles, (1, width)))
            is_ordered = any(np.array_equal(groups, each) for each in in_order) or (groups < 0).all()
            self.require(is_ordered, "has act-order in its g_idx", "use a model quantised without act-order")


def _fields(words: Int32[np.ndarray, "A B"], bits: int) -> UInt8[np.ndarray, "A fields"]:
    """Lowest first."""
    held = np.ascontiguousarray(words).view(np.uint8)
    return held if bits == 8 else np.stack([held & 15, held >> 4], -1).reshape(len(held), -1)


def _integers(
    matrix: Matrix,
    shape: tuple[int, ...],
    bits: int,
    words: Callable,
    scales: Callable,
    zeros: Callable | None,
) -> Parts:
    """From unsigned codes, which fill each row's words lowest first."""

    def codes(_: Index) -> np.ndarray:
        held = np.ascontiguousarray(words()).view(np.uint8)[:, : math.ceil(shape[1] * bits / 8)]
        return held if bits == 4 else held ^ 128

    if bits == 4:
        return Parts("int4", shape, codes, scales, zeros)
    is_symmetric = zeros is None or (zeros() == 128).all()
    matrix.require(is_symmetric, "has 8 bits and zero points", "use a symmetric model, or one with 4 bits")
    return Parts("int8", shape, codes, scales)


def _bytes(matrix: Matrix) -> Parts:
    """FP8 or int8, as the family stores the matrix. Despite its name, `scale_inv` multiplies."""
    codes = matrix.take("", "F8_E4M3", "I8")
    scales = matrix.take("_scale" if matrix.has("_scale") else "_scale_inv", *FLOATS, "U8", "F8_E8M0")
    if matrix.has("_zero_point"):
        zeros = matrix.take("_zero_point", "I8", "F8_E4M3").mapped().view(np.uint8)
        matrix.require(not zeros.any(), "has 8 bits and zero points", "use a symmetric model")
    experts = codes.shape[:-2]

    def turned(x: np.ndarray) -> np.ndarray:
        return x.mT if matrix.is_transposed and x.ndim > 1 else x

    def factors() -> np.ndarray:
        found = scales.mapped()
        found = found if scales.dtype in FLOATS else found.view(jnp.float8_e8m0fnu).astype(np.float32)
        return found.reshape(*experts, 1, 1) if found.size == math.prod(experts) else turned(found)

    kind: Kind = "int8" if codes.dtype == "I8" else "fp8"
    return Parts(kind, turned(codes.mapped()).shape, lambda i: turned(codes.mapped()[i].view("B")), factors)


def _mxfp4(matrix: Matrix) -> Parts:
    blocks, scales = matrix.take("_blocks", "U8"), matrix.take("_scales", "U8")
    matrix.require(len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16), "is not MXFP4")
    experts, outputs, groups = scales.shape
    return Parts(
        "fp4",
        (experts, outputs, 32 * groups),
        lambda expert: blocks.mapped()[expert].reshape(outputs, -1),
        lambda: scales.mapped().view(jnp.float8_e8m0fnu),
    )


def _pack_quantized(matrix: Matrix) -> Parts:
    """Of compressed-tensors. Its zero points are packed along the outputs, or in old files not at all."""
    words, scales = matrix.take("_packed", "I32"), matrix.take("_scale", *FLOATS)
    outputs, width = shape = tuple(matrix.take("_shape", "I32", "I64").mapped().tolist())
    bits = next((x for x in (4, 8) if words.shape == (outputs, math.ceil(width * x / 32))), 0)
    matrix.require(bits, f"has codes of shape {words.shape}, which are not 4 or 8 bits for each of {shape}")
    matrix.require_in_order("_g_idx", width)
    has_zeros = matrix.has("_zero_point") or matrix.storage.scheme.has_zeros
    points = matrix.take("_zero_point", "I32", "I8") if has_zeros else None

    def zeros() -> np.ndarray:
        assert points is not None
        if points.dtype == "I8":
            return np.atleast_2d(points.mapped().view(np.uint8) + 2 ** (bits - 1))
        return _fields(points.mapped().T, bits).T[:outputs]

    return _integers(
        matrix, shape, bits, words.mapped, lambda: np.atleast_2d(scales.mapped()), zeros if points else None
    )


def _gptq(matrix: Matrix) -> Parts:
    """Codes are packed along the inputs, and zero points along the outputs. In version 1 those are less 1."""
    words, points = matrix.take("qweight", "I32"), matrix.take("qzeros", "I32")
    scales, (rows, outputs) = matrix.take("scales", *FLOATS), words.shape
    bits = next((x for x in (4, 8) if points.shape == (scales.shape[0], math.ceil(outputs * x / 32))), 0)
    matrix.require(bits, f"has qzeros of shape {points.shape}, which do not hold 4 or 8 bits for each scale")
    matrix.require_in_order("g_idx", width := rows * 32 // bits)
    ones = np.int32(0 if matrix.storage.layout == "gptq_v2" else 0x11111111 if bits == 4 else 0x01010101)

    def zeros() -> np.ndarray:
        return _fields(points.mapped() + ones, bits).T[:outputs]

    return _integers(
        matrix, (outputs, width), bits, lambda: words.mapped().T, lambda: scales.mapped().T, zeros
    )


def _awq(matrix: Matrix) -> Parts:
    """Codes and zero points are both packed along the outputs."""
    words, points = matrix.take("qweight", "I32"), matrix.take("qzeros", "I32")
    scales, (width, columns) = matrix.take("scales", *FLOATS), words.shape
    matrix.require(points.shape == (scales.shape[0], columns), "is not in AWQ's gemm layout")

    def by_output(packed: Tensor) -> np.ndarray:
        return _fields(packed.mapped(), 4).reshape(-1, columns, 8)[..., _AWQ_ORDER].reshape(-1, 8 * columns).T

    def codes(_: Index) -> np.ndarray:
        each = by_output(words)
        return each[:, ::2] | each[:, 1::2] << 4

    return Parts("int4", (8 * columns, width), codes, lambda: scales.mapped().T, lambda: by_output(points))


def _source(matrix: Matrix, parts: Parts, key: str) -> Computed:
    """Each row gets the scales of its tiles."""
    (*experts, outputs, width), scales = parts.shape, parts.scales()
    stated = [x[::-1] if matrix.is_transposed and parts.kind == "fp8" else x for x in matrix.storage.tiles]
    tiles = [*stated, (1, width), (outputs, width)]
    tiles = [x for x in tiles if scales.shape == (*experts, -(-outputs // x[0]), -(-width // x[1]))]
    remedy = "check that weight_block_size or group_size in config.json and the weights belong together"
    matrix.require(tiles, f"of shape {parts.shape} has scales of shape {scales.shape}", remedy)
    matrix.require(not parts.zeros or parts.zeros().shape == scales.shape, "has zero points that do not fit")
    (tall, wide), dtype = tiles[0], scales.dtype.name.replace("64", "32")
    scheme = Scheme(parts.kind, min(wide, width), dtype, parts.zeros is not None)

    def read(index: Index) -> Quantised:
        factors = parts.scales()[index].astype(dtype)[np.arange(outputs) // tall]
        zeros = parts.zeros and parts.zeros()[np.arange(outputs) // tall] * ZERO_STEPS
        return Quantised(parts.codes(index), factors, zeros, None, scheme, np.dtype("float32"))  # type: ignore[arg-type]

    shape = (*experts, width, outputs) if matrix.is_transposed else parts.shape
    return Computed(shape, read, key, scheme, matrix.is_transposed)


def with_codes(tensors: Mapping[str, Tensor], storage: Storage, transposed: str) -> dict[str, Source]:
    """A quantised matrix's tensors give way to one source, under the name that it would have unquantised."""
    sources: dict[str, Source] = {name: x for name, x in tensors.items() if not _OF_ACTIVATIONS.search(name)}
    for name, tensor in tensors.items():
        if name.endswith("_blocks") and storage.layout == "mxfp4":
            read, ending, own = _mxfp4, "_blocks", ""
        elif name.endswith("weight_packed") and storage.layout == "compressed-tensors":
            read, ending, own = _pack_quantized, "_packed", ""
        elif name.endswith(".qweight") and storage.layout in ("gptq", "gptq_v2", "awq"):
            read, ending, own = _awq if storage.layout == "awq" else _gptq, "qweight", "weight"
        elif tensor.dtype in ("F8_E4M3", "I8") and len(tensor.shape) > 1 and not name.endswith("zero_point"):
            read, ending, own = _bytes, "", ""
        else:
            continue
        stem = name.removesuffix(ending)
        matrix = Matrix(stem, sources, storage, bool(re.search(transposed, stem)))
        matrix.require(stem + own == name or stem + own not in tensors, "is stored in full too")
        try:
            sources[stem + own] = _source(matrix, read(matrix), tensor.key.removesuffix(ending) + own)
        except (ValueError, IndexError, TypeError):
            matrix.require(False, "has tensors whose shapes do not fit together")
    return sources
