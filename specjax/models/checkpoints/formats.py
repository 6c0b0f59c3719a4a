"""The tensors of safetensors files, mapped and not copied.

FP8 with scales, MXFP4, and experts that are stored one by one are widened or stacked as they load.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.models.config import ModelConfig
from specjax.models.family import View
from specjax.utils.errors import SpecjaxError, brief

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
DTYPES = FLOATS | {"I64": "int64", "I32": "int32", "U8": "uint8"}
DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_TOKEN_IDS = ("d2t", "masked_embedding.token_ordering")  # the tables of drafts that hold integers
_CODES = {"fp8": "F8_E4M3", "mxfp4": "U8"}
Index = int | EllipsisType  # an expert, or the whole of a matrix


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    key: str

    def read(self, view: View) -> np.ndarray:
        return view(self.mapped())

    def mapped(self) -> np.ndarray:
        dtype = jnp.dtype(DTYPES[self.dtype])
        if not math.prod(self.shape):
            return np.zeros(self.shape, dtype)
        flat = np.memmap(self.path, dtype, "r", self.offset, math.prod(self.shape))
        return flat.view(np.ndarray).reshape(self.shape)


def tensors_in(path: Path) -> Iterator[tuple[str, Tensor]]:
    """safetensors checks the file. We map it ourselves, as its reader copies, which doubles loading time."""
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            keys = checked.keys()
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        remedy = f"delete {str(path.resolve())!r} and fetch it again"
        raise SpecjaxError(f"{path.name} is truncated or damaged ({brief(error)}); {remedy}") from None
    for key in keys:
        entry = header[key]
        offset = data_start + entry["data_offsets"][0]
        yield key, Tensor(path, offset, entry["dtype"], tuple(entry["shape"]), key)


@dataclass(frozen=True)
class Computed:
    shape: tuple[int, ...]
    matrix: Callable[[Index], np.ndarray]
    key: str | tuple[str, ...]  # experts that are stored one by one have a key each

    def read(self, view: View) -> np.ndarray:
        if len(self.shape) < 3:
            return view(self.matrix(...))
        first = view(self.matrix(0))
        stack = np.empty((self.shape[0], *first.shape), first.dtype)
        for expert in range(len(stack)):
            stack[expert] = view(self.matrix(expert)) if expert else first
        return stack


Source = Tensor | Computed


def _powers_of_two(exponents: np.ndarray) -> np.ndarray:
    return np.exp2(exponents.view(np.uint8) - 127.0)


def _fp8(name: str, codes: Tensor, scales: Tensor, tile: tuple[int, ...]) -> Computed:
    """Each tile of a matrix has a scale. Despite its name, `scale_inv`, it multiplies."""
    *experts, rows, columns = codes.shape
    tall, wide = tile if tile and math.prod(scales.shape) > math.prod(experts) else (rows, columns)
    grid = *experts, math.ceil(rows / tall), math.ceil(columns / wide)
    fits = scales.shape == grid or math.prod(scales.shape) == math.prod(grid) == math.prod(experts)
    if not fits or scales.dtype not in (*FLOATS, "U8", "F8_E8M0"):
        raise SpecjaxError(
            f"the scales of {name!r} are {scales.dtype} of shape {scales.shape}, not {grid}; "
            "check that weight_block_size in config.json and the weights belong together"
        )
    values = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)

    def matrix(index: Index) -> np.ndarray:
        stored, factors = codes.mapped()[index].view(np.uint8), scales.mapped().reshape(grid)[index]
        factors = (factors if scales.dtype in FLOATS else _powers_of_two(factors)).astype(np.float32)
        result = np.empty((rows, columns), np.float32)
        for row in range(0, rows, step := math.gcd(tall, 128)):
            band = slice(row, row + step)
            result[band] = values[stored[band]] * factors[row // tall].repeat(wide)[:columns]
        return result

    return Computed(codes.shape, matrix, codes.key)


@functools.cache
def _mxfp4_pairs() -> np.ndarray:
    """The two bfloat16 weights of a byte, low half first, for each exponent and byte. None is rounded."""
    sizes, byte = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), np.arange(256, dtype=np.uint8)
    pairs = np.concatenate([sizes, -sizes])[np.stack([byte & 15, byte >> 4], -1)]
    with np.errstate(over="ignore"):
        return (pairs * _powers_of_two(byte)[:, None, None]).astype(jnp.bfloat16).view(np.uint32).ravel()


def _mxfp4(name: str, blocks: Tensor, scales: Tensor) -> Computed:
    """Blocks of 32 weights are stored [experts, out, in], whereas plain gpt-oss has [experts, in, out]."""
    fits = len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16)
    if not fits or {blocks.dtype, scales.dtype} != {"U8"}:
        raise SpecjaxError(f"the blocks and scales of {name!r} are not MXFP4; fetch the weights again")
    experts, outputs, groups = scales.shape

    def matrix(index: Index) -> np.ndarray:
        entries = scales.mapped()[index].astype(np.uint16)[..., None] << 8 | blocks.mapped()[index]
        return _mxfp4_pairs()[entries].view(jnp.bfloat16).reshape(outputs, -1).T

    return Computed((experts, 32 * groups, outputs), matrix, blocks.key.removesuffix("_blocks"))


def _stacked(name: str, experts: Mapping[int, Source]) -> Computed:
    if sorted(experts) != list(range(len(experts))) or len({x.shape for x in experts.values()}) > 1:
        raise SpecjaxError(
            f"some experts of {name!r} are missing or of another shape; fetch the weights again"
        )
    keys = tuple(str(experts[index].key) for index in range(len(experts)))
    return Computed((len(experts), *experts[0].shape), lambda index: experts[index].read(np.asarray), keys)  # type: ignore[index]


def sources_of(
    tensors: Mapping[str, Tensor], config: ModelConfig, adapted: Callable[[dict], dict[str, Source]] = dict
) -> dict[str, Source]:
    """The tensors as an unquantised checkpoint with stacked experts would have them."""
    sources: dict[str, Source] = dict(tensors)
    is_fp8 = config.quantisation == "fp8"
    for name, tensor in tensors.items():
        stem, scales = name.removesuffix("_blocks"), f"{name}_scale_inv"
        if is_fp8 and name.endswith("activation_scale"):  # activations are not quantised here
            del sources[name]
        elif is_fp8 and tensor.dtype == "F8_E4M3" and len(tensor.shape) > 1 and scales in tensors:
            sources[name] = _fp8(name, tensor, tensors[scales], config.fp8_tile)
            del sources[scales]
        elif config.quantisation == "mxfp4" and stem != name and f"{stem}_scales" in tensors:
            sources[stem] = _mxfp4(stem, tensor, tensors[f"{stem}_scales"])
            del sources[name], sources[f"{stem}_scales"]
    for name, source in sources.items():
        plain = ("I64", "I32") if name in _TOKEN_IDS else tuple(FLOATS)
        if isinstance(source, Tensor) and source.dtype not in plain:
            remedy = "use an unquantised model, or one whose quantization_config says fp8 or mxfp4"
            if source.dtype == _CODES.get(config.quantisation):
                remedy = "its scales are missing, so fetch or quantise the weights again"
            raise SpecjaxError(f"the weight {name!r} is {source.dtype}; {remedy}")
    sources, experts = adapted(sources), dict[str, dict[int, Source]]()
    for name in list(sources):
        if found := re.fullmatch(r"(.*\.experts\.)(\d{1,6})\.(\w+\.weight)", name):
            experts.setdefault(found[1] + found[3], {})[int(found[2])] = sources.pop(name)
    return sources | {name: _stacked(name, each) for name, each in experts.items()}
