"""Reads parts of weights from safetensors files, under our names and in [out, in] order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.errors import SpecjaxError, brief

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
_NOT_WEIGHTS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$")  # buffers that old files hold


@dataclass(frozen=True)
class _Stored:
    path: Path
    key: str
    shape: tuple[int, ...]  # in our order
    transposed: bool = False
    first_row: int = 0


def _from_gpt2(name: str, path: Path, key: str, shape: tuple[int, ...]) -> dict[str, _Stored]:
    """GPT-2's layers store [in, out], with queries, keys and values in one matrix."""
    in_layer = name.startswith("h.")
    if in_layer:
        name, shape = "layers." + name.removeprefix("h."), shape[::-1]
    for theirs, ours in _GPT2_NAMES.items():
        name = name.replace(theirs, ours)
    if "attn.c_attn." not in name:
        return {name: _Stored(path, key, shape, in_layer)}
    third = shape[0] // 3
    return {
        name.replace("attn.c_attn.", f"self_attn.{part}_proj."): _Stored(
            path, key, (third, *shape[1:]), True, i * third
        )
        for i, part in enumerate("qkv")
    }


class StoredWeights:
    """Checks every name, shape and type from the files' headers, before any weight is read."""

    def __init__(self, paths: Sequence[Path], family: str, expected: dict[str, tuple[int, ...]]) -> None:
        self._stored: dict[str, _Stored] = {}
        for path in paths:
            try:
                self._index(path, family)
            except (SafetensorError, OSError) as error:
                remedy = f"delete {str(path.resolve())!r} and fetch it again"
                raise SpecjaxError(
                    f"{path.name} is truncated or damaged ({brief(error)}); {remedy}"
                ) from None
        remedy = "check that config.json and the weights belong together"
        for name, shape in expected.items():
            if name not in self._stored:
                raise SpecjaxError(f"the weight {name} is missing; {remedy}")
            if self._stored[name].shape != shape:
                raise SpecjaxError(
                    f"the weight {name} has shape {self._stored[name].shape}, not {shape}; {remedy}"
                )
        for name in sorted(self._stored.keys() - expected.keys()):
            if name != "lm_head.weight" or not self._repeats_embedding(name):
                raise SpecjaxError(f"the config has no place for the weight {name!r}; {remedy}")

    def _index(self, path: Path, family: str) -> None:
        with safe_open(path, framework="numpy") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if _NOT_WEIGHTS.search(key):
                    continue
                header = file.get_slice(key)
                if header.get_dtype() not in ("F32", "F16", "BF16"):
                    raise SpecjaxError(
                        f"the weight {key!r} is {header.get_dtype()}; use an unquantised model"
                    )
                name, shape = re.sub(r"^(model|transformer)\.", "", key), tuple(header.get_shape())
                self._stored |= (
                    _from_gpt2(name, path, key, shape)
                    if family == "gpt2"
                    else {name: _Stored(path, key, shape)}
                )

    def _repeats_embedding(self, name: str) -> bool:
        """Some tied models store the matrix twice. Its first rows tell a copy from a head of its own."""
        embedding = self._stored["embed_tokens.weight"]
        sample = (slice(0, min(64, embedding.shape[0])), slice(0, embedding.shape[1]))
        return self._stored[name].shape == embedding.shape and np.array_equal(
            self.read(name, sample), self.read("embed_tokens.weight", sample)
        )

    def read(self, name: str, box: tuple[slice, ...]) -> np.ndarray:
        stored = self._stored[name]
        box = (slice(box[0].start + stored.first_row, box[0].stop + stored.first_row), *box[1:])
        # Opened for each read, or the mapped file would count as our memory until the last.
        with safe_open(stored.path, framework="numpy") as file:
            whole = file.get_slice(stored.key)
            return whole[box[::-1]].T if stored.transposed else whole[box]
