"""Reads weights from safetensors files, under our names and in [out, in] order."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.utils.errors import SpecjaxError, brief

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INTEGERS = {"I64": "int64", "I32": "int32"}  # for a head's `d2t` alone
# Buffers that old files hold, and what a head needs only in training.
_NOT_WEIGHTS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^t2d$|^verifier_")
EMBEDDING = "embed_tokens.weight"
_GPT2_NAMES = {
    "wte.": "embed_tokens.",
    "wpe.": "embed_positions.",
    "ln_f.": "norm.",
    "ln_1.": "input_layernorm.",
    "ln_2.": "post_attention_layernorm.",
    "attn.c_proj.": "self_attn.o_proj.",
    "mlp.c_fc.": "mlp.up_proj.",
    "mlp.c_proj.": "mlp.down_proj.",
}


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


def _from_gpt2(name: str) -> dict[str, int | None]:
    """Our names for one of GPT-2's tensors. Queries, keys and values each take a third of one."""
    name = re.sub(r"^h\.", "layers.", name)
    for theirs, ours in _GPT2_NAMES.items():
        name = name.replace(theirs, ours)
    if "attn.c_attn." not in name:
        return {name: None}
    return {name.replace("attn.c_attn.", f"self_attn.{part}_proj."): i for i, part in enumerate("qkv")}


def published(weights: dict[str, np.ndarray], family: str) -> dict[str, np.ndarray]:
    """A language model's weights under the names, and in the order of axes, that transformers expects."""
    if family != "gpt2":
        return {"model." * (name != "lm_head.weight") + name: value for name, value in weights.items()}
    renamed = {}
    for name, value in weights.items():
        if ".q_proj." in name:
            value = np.concatenate([weights[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        elif re.search(r"\.[kv]_proj\.", name):
            continue
        value = value.T if name.startswith("layers.") else value
        for theirs, ours in (_GPT2_NAMES | {"attn.c_attn.": "self_attn.q_proj.", "h.": "layers."}).items():
            name = re.sub(rf"\b{re.escape(ours)}", theirs, name)
        renamed["transformer." * (name != "lm_head.weight") + name] = value
    return renamed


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
        self._is_gpt2 = family == "gpt2"
        self._stored = {
            ours: (tensor, third)
            for path in paths
            for name, tensor in _tensors(path)
            for ours, third in (_from_gpt2(name) if self._is_gpt2 else {name: None}).items()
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
        tensor, third = self._stored[name]
        values = tensor.mapped()
        if self._is_gpt2 and name.startswith("layers."):
            values = values.T
        return values if third is None else np.array_split(values, 3)[third]
