"""Reads weights from safetensors files, under our names and in [out, in] order."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.models.checkpoints.adapters import Adapter
from specjax.models.checkpoints.codes import with_codes
from specjax.models.checkpoints.fingerprints import version_of
from specjax.models.checkpoints.formats import FLOATS, Source, Tensor, sources_of, tensors_in
from specjax.models.checkpoints.naming import MERGE, Published, plain_name
from specjax.models.config import EMBEDDING, OUTPUT, ModelConfig
from specjax.models.families import FAMILIES
from specjax.models.family import View
from specjax.utils.errors import SpecjaxError

_ADAPTER = re.compile(r"\b(lora_|ia3_|modules_to_save\.|trainable_tokens_)")
# The setting that decides whether a weight is there, and its shape. The first match counts.
_SETTINGS = {
    r"^(embed_tokens|lm_head)\.weight": "vocab_size",
    r"self_attn\..*bias": "attention_bias",
    r"mlp\..*bias": "mlp_bias",
    r"self_attn\.[kv]_proj\.weight": "num_key_value_heads",
    r"self_attn\.[qo]_proj\.weight": "num_attention_heads",
    r"mlp\.(gate|up|down)_proj\.weight": "intermediate_size",
}
_COMPARED_AT_ONCE = 4096  # rows


def mapped_tensors(path: Path) -> dict[str, np.ndarray]:
    return {name: tensor.mapped() for name, tensor in tensors_in(path) if tensor.dtype in FLOATS}


def _named_tensors(paths: Sequence[Path]) -> dict[str, Tensor]:
    """Those that can be weights, under their names without wrappers and prefixes."""
    if any(path.with_name("adapter_config.json").exists() for path in paths):
        raise SpecjaxError(f"adapter_config.json puts an adapter over these weights; {MERGE}")
    named: dict[str, Tensor] = {}
    for key, tensor in (each for path in paths for each in tensors_in(path)):
        if _ADAPTER.search(key):
            raise SpecjaxError(f"the weight {key!r} belongs to an adapter; {MERGE}")
        if (name := plain_name(key)) is None:
            continue
        if name in named:
            raise SpecjaxError(f"the weight {name!r} is stored twice; save the model in an empty folder")
        named[name] = tensor
    return named


class StoredWeights:
    """Checks every name, shape and type from the files' headers, before any weight is read.

    `fallback_weights` gives the weights whose embedding and output layer stand in for missing ones.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        config: ModelConfig,
        expected: dict[str, tuple[int, ...]],
        fallback_weights: Callable[[], "StoredWeights"] | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        #: Changes whenever a weight could.
        self.identity: list[object] = [config, *map(version_of, paths), adapter and adapter.identity]
        self._family = FAMILIES[config.family]
        tensors, storage = _named_tensors(paths), config.quantisation
        sources = with_codes(tensors, storage, self._family.transposed) if storage else tensors
        self._stored: dict[str, tuple[Source, View]] = {
            ours: (source, view)
            for name, source in sources_of(sources, adapter.merged if adapter else dict).items()
            for ours, view in self._family.views(name, config).items()
        }
        for name in (
            self._stored.keys() - expected.keys() if storage and storage.layout.startswith("gptq") else ()
        ):
            if name.endswith(".bias") and not self._read(name).any():  # AutoGPTQ gave every layer one
                del self._stored[name]
        #: Its names for the weights that it takes from `fallback_weights`, with their names there.
        self.borrowed: dict[str, str] = {}
        if fallback_weights and (missing := {EMBEDDING, OUTPUT} & expected.keys() - self._stored.keys()):
            other = fallback_weights()
            self.identity.append(other.identity)
            output = OUTPUT if OUTPUT in missing and other.has_own_output else EMBEDDING
            self.borrowed = {name: output if name == OUTPUT else name for name in missing}
            self._stored |= {name: other._stored[its] for name, its in self.borrowed.items()}
        self._is_tied = EMBEDDING in expected and OUTPUT not in expected
        if self._is_tied and OUTPUT in self._stored:
            expected = expected | {OUTPUT: expected[EMBEDDING]}
            self._stored.setdefault(EMBEDDING, self._stored[OUTPUT])  # either may stand for both
        self.check(expected)

    def check(self, expected: dict[str, tuple[int, ...]], of_head: bool = False) -> None:
        """The model's weights, or those of the prediction head that it keeps under "mtp."."""

        def refusal(name: str, cause: str) -> SpecjaxError:
            setting = next((key for pattern, key in _SETTINGS.items() if re.search(pattern, name)), None)
            if layer := re.match(r"layers\.\d+\.", name):
                in_both = (any(x.startswith(layer[0]) for x in names) for names in (expected, self._stored))
                setting = setting if all(in_both) else self._family.depth_key
            elif name == OUTPUT and name not in self._stored:
                setting = "tie_word_embeddings"
            where = f"{setting} in config.json" if setting else "config.json"
            return SpecjaxError(f"{cause}; check that {where} and the weights belong together")

        for name, shape in expected.items():
            if name not in self._stored:
                raise refusal(name, f"the weight {name} is missing")
            if (found := self._shape(name)) != shape:
                raise refusal(name, f"the weight {name} has shape {found}, not {shape}")
        for name in sorted(self._stored.keys() - expected.keys() - {"d2t"}):
            if name.startswith("mtp.") == of_head:
                raise refusal(name, f"the config has no place for the weight {name!r}")

    def _shape(self, name: str) -> tuple[int, ...]:
        source, view = self._stored[name]
        try:
            return view(np.broadcast_to(False, source.shape)).shape
        except (ValueError, IndexError):  # it is not even of a shape that can be split
            return source.shape

    def shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Of the weights whose names start so."""
        return {name: self._shape(name) for name in self._stored if name.startswith(prefix)}

    def published(self, names: Iterable[str]) -> list[Published]:
        """The tensors that hold these weights."""
        found: dict[object, Published] = {}
        for name in names:
            source, view = self._stored[name]
            found.setdefault(source.key, Published(source.key, source.shape, {})).views[name] = view
        return list(found.values())

    @functools.cached_property
    def has_own_output(self) -> bool:
        """As in transformers, a stored output layer that differs anywhere overrules a tied config."""
        if OUTPUT not in self._stored or not self._is_tied:
            return OUTPUT in self._stored
        is_mapped = all(isinstance(self._stored[name][0], Tensor) for name in (OUTPUT, EMBEDDING))
        firsts = range(0, rows := self._shape(OUTPUT)[0], _COMPARED_AT_ONCE if is_mapped else rows)
        blocks = (slice(first, first + firsts.step) for first in firsts)
        pairs = ([np.asarray(self._read(name))[x] for name in (OUTPUT, EMBEDDING)] for x in blocks)
        return not all(np.array_equal(output, table) for output, table in pairs)

    def read(self, name: str) -> Any:
        """A view of the file where one will do, so that only what is touched takes memory, or a `Coded`.

        An output layer that only repeats the embedding is a KeyError, like one that is not stored.
        """
        if name == OUTPUT and not self.has_own_output:
            raise KeyError(name)
        return self._read(name)

    def _read(self, name: str) -> Any:
        source, view = self._stored[name]
        return source.read(view)
