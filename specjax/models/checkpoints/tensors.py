"""The tensors of a safetensors file, mapped and not copied."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.models.config import View
from specjax.utils.errors import SpecjaxError, brief

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
DTYPES = FLOATS | {"I64": "int64", "I32": "int32", "U8": "uint8"}
DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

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
        yield key, Tensor(path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
