"""Reads weights from safetensors files, under our names and in [out, in] order."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.models.config import EMBEDDING
from specjax.models.families import FAMILIES
from specjax.utils.errors import SpecjaxError, brief

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INTEGERS = {"I64": "int64", "I32": "int32"}  # for a head's `d2t` alone
# Buffers that old files hold, and what a head needs only in training.
_NOT_WEIGHTS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^t2d$|^verifier_")


@dataclass(frozen=True)
class _Tensor:
    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape).view(np.ndarray)


def _tensors(path: Path) -> Iterator[tuple[str, _Tensor]]:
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
        if _NOT_WEIGHTS.search(key):
            continue
        entry = header[key]
        dtypes = _INTEGERS if key == "d2t" else _DTYPES
        if entry["dtype"] not in dtypes:
            raise SpecjaxError(f"the weight {key!r} is {entry['dtype']}; use an unquantised model")
        offset, dtype = data_start + entry["data_offsets"][0], jnp.dtype(dtypes[entry["dtype"]])
        name = re.sub(r"^(model|transformer)\.", "", key).replace("midlayer.", "layers.0.")
        yield name, _Tensor(path, offset, dtype, tuple(entry["shape"]))


def mapped_tensors(path: Path) -> dict[str, np.ndarray]:
    return {name: tensor.mapped() for name, tensor in _tensors(path)}


class StoredWeights:
    """Checks every name, shape and type from the files' headers, before any weight is read.

    `fallback_weights` gives the weights whose embedding stands in for a missing one.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        family: str,
        expected: dict[str, tuple[int, ...]],
        fallback_weights: Callable[[], "StoredWeights"] | None = None,
    ) -> None:
        self._stored = {
            ours: (tensor, view)
            for path in paths
            for name, tensor in _tensors(path)
            for ours, view in FAMILIES[family].views(name).items()
        }
        self._fallback_weights = (
            fallback_weights() if fallback_weights and EMBEDDING not in self._stored else None
        )
        remedy = "check that config.json and the weights belong together"
        for name, shape in expected.items():
            if name not in self._stored and not (self._fallback_weights and name == EMBEDDING):
                raise SpecjaxError(f"the weight {name} is missing; {remedy}")
            if (found := self.read(name).shape) != shape:
                raise SpecjaxError(f"the weight {name} has shape {found}, not {shape}; {remedy}")
        for name in sorted(self._stored.keys() - expected.keys() - {"d2t"}):
            if name != "lm_head.weight":
                raise SpecjaxError(f"the config has no place for the weight {name!r}; {remedy}")
            # Some tied models store the matrix twice. Its first rows tell a copy from a head of its own.
            if not np.array_equal(self.read(name)[:64], self.read(EMBEDDING)[:64]):
                raise SpecjaxError("lm_head differs from the embedding; set tie_word_embeddings to false")

    def sample(self) -> list[bytes]:
        """A little of some weights: enough to tell a model from its fine-tuned copy."""
        names = sorted(self._stored)
        return [self.read(name).flat[:64].tobytes() for name in names[:: len(names) // 32 + 1]]

    def read(self, name: str) -> np.ndarray:
        """A view of the file: only the parts that are touched take memory, and only while it is held."""
        if self._fallback_weights and name == EMBEDDING:
            return self._fallback_weights.read(name)
        tensor, view = self._stored[name]
        return view(tensor.mapped())
