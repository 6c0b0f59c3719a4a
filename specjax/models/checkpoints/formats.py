"""The tensors of safetensors files, mapped and not copied.

Experts that are stored one by one are stacked as they load.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.kernels.quantised import Scheme
from specjax.models.family import View
from specjax.models.matrices import Coded, Index
from specjax.utils.errors import SpecjaxError, brief

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
DTYPES = FLOATS | {"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8"}
DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_TOKEN_IDS = ("d2t", "masked_embedding.token_ordering")  # the tables of drafts that hold integers


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    key: str

    scheme = None

    def read(self, view: View) -> np.ndarray:
        return view(self.mapped())

    widened = read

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
    matrix: Callable[[Index], Any]  # an array, or with a scheme a `Quantised`, which is [out, in]
    key: str | tuple[str, ...]  # experts that are stored one by one have a key each
    scheme: Scheme | None = None
    is_transposed: bool = False  # `shape` is [in, out]

    def read(self, view: View) -> np.ndarray | Coded:
        *experts, outputs, width = self._shape_of_codes if self.scheme else (0, 0)
        if not self.scheme or (self.scheme.group % 8 and self.scheme.group < width):  # no kernel takes those
            return self.widened(view)
        # Views take whole rows, so the rows' numbers show what a view does.
        numbers = np.arange(outputs)[:, None].repeat(2, 1)
        rows = view(numbers.T if self.is_transposed else numbers)[:, 0]
        taken = slice(None) if np.array_equal(rows, numbers[:, 0]) else rows
        return Coded((*experts, len(rows), width), self.scheme, lambda index: self.matrix(index)[taken])

    @property
    def _shape_of_codes(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.is_transposed else self.shape

    def widened(self, view: View) -> np.ndarray:
        def matrix(index: Index) -> np.ndarray:
            found = self.matrix(index)
            found = found.dequantised(self._shape_of_codes[-1]) if self.scheme else found
            return view(found.T if self.is_transposed else found)

        if len(self.shape) < 3:
            return matrix(...)
        first = matrix(0)
        stack = np.empty((self.shape[0], *first.shape), first.dtype)
        for expert in range(len(stack)):
            stack[expert] = matrix(expert) if expert else first
        return stack


Source = Tensor | Computed


def _stacked(name: str, experts: Mapping[Any, Any]) -> Computed:
    """They stay quantised if all are alike."""
    if sorted(experts) != list(range(len(experts))) or len({x.shape for x in experts.values()}) > 1:
        raise SpecjaxError(
            f"some experts of {name!r} are missing or of another shape; fetch the weights again"
        )
    shape, keys = (len(experts), *experts[0].shape), tuple(experts[i].key for i in range(len(experts)))
    if (scheme := experts[0].scheme) and all(x.scheme == scheme for x in experts.values()):
        return Computed(shape, lambda index: experts[index].matrix(...), keys, scheme)
    return Computed(shape, lambda index: experts[index].widened(np.asarray), keys)


def sources_of(
    sources: Mapping[str, Source], adapted: Callable[[dict], dict[str, Source]] = dict
) -> dict[str, Source]:
    """As a checkpoint with stacked experts would have them."""
    for name, source in sources.items():
        plain = ("I64", "I32") if name in _TOKEN_IDS else tuple(FLOATS)
        if isinstance(source, Tensor) and source.dtype not in plain:
            remedy = "use an unquantised model, or check that its quantization_config names its format"
            raise SpecjaxError(f"the weight {name!r} is {source.dtype}; {remedy}")
    sources, experts = adapted(dict(sources)), dict[str, dict[int, Source]]()
    for name in list(sources):
        if found := re.fullmatch(r"(.*\.experts\.)(\d{1,6})\.(\w+\.weight)", name):
            experts.setdefault(found[1] + found[3], {})[int(found[2])] = sources.pop(name)
    return sources | {name: _stacked(name, each) for name, each in experts.items()}
