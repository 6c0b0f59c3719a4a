"""Models that need no download or no training: for smoke tests, and for seeing a useless draft at work."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from filelock import FileLock
from safetensors.numpy import save
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from specjax.kernels.xla.backend import Backend
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.naming import Published
from specjax.models.families import parse_config
from specjax.models.family import as_stored
from specjax.models.model import LanguageModel
from specjax.models.sharding import make_mesh
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.files import Json, explained_writing, write_atomically
from specjax.utils.paths import cache_folder, is_intact, seal

END = 256  # the byte tokenizer's one special token
CONFIG = {
    "model_type": "llama",
    "vocab_size": END + 1,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "eos_token_id": END,
}
LAYERS = {"toy:target": 2, "toy:draft": 1}  # the draft is the target without its last layer
_SPOKEN = list(b" abcdefghijklmnopqrstuvwxyz.")


def toy_model(name: str) -> Checkpoint:
    if name not in LAYERS:
        raise SpecjaxError(f"there is no model {name!r}; {suggestion(name, LAYERS)}")
    with explained_writing(Path("SPECJAX_CACHE")):
        folder = cache_folder("toy") / f"layers-{LAYERS[name]}"
        with FileLock(folder.with_suffix(".lock")):
            if not is_intact(folder):
                folder.mkdir(exist_ok=True)
                write_toy(folder, CONFIG | {"num_hidden_layers": LAYERS[name]})
                seal(folder)
    checkpoint = Checkpoint(folder)
    checkpoint.name = name
    return checkpoint


def _random_weight(name: str, shape: tuple[int, ...], spread: float) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32) * spread


class Untrained(Checkpoint):
    """A model's shapes and tokenizer, with random weights. It is its own `StoredWeights`."""

    def __init__(self, name: str, model: Checkpoint) -> None:
        vars(self).update(vars(model), name=name)

    def weights(self, expected: dict[str, tuple[int, ...]], fallback_weights: object = None) -> Any:
        self._shapes = expected
        return self

    def published(self, names: Iterable[str]) -> list[Published]:
        return [Published(name, self._shapes[name], {name: as_stored}) for name in names]

    def read(self, name: str) -> np.ndarray:
        return _random_weight(name, self._shapes[name], 0.02)


def stored_shapes(config: Json) -> dict[str, tuple[int, ...]]:
    mesh = make_mesh({}, jax.local_devices())
    return LanguageModel(parse_config(config), "float32", Backend(mesh)).stored_shapes()


def write_toy(folder: Path, config: Json) -> None:
    spreads = {"embed_tokens.weight": 1.0, "lm_head.weight": 0.6}
    weights = {
        name: _random_weight(name, shape, spreads.get(name, 0.1 if "layers.1." in name else 0.2))
        for name, shape in stored_shapes(config).items()
    }
    weights["lm_head.weight"][~np.isin(np.arange(END + 1), _SPOKEN)] = 0  # so that it babbles in letters
    write_atomically(folder / "model.safetensors", save(weights))  # a process may have the old one mapped
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


def write_tokenizer(folder: Path, order: Iterable[int] = range(256)) -> None:
    """Token i is byte `order[i]`."""
    letters = bytes_to_unicode()
    tokenizer = Tokenizer(models.BPE({letters[byte]: i for i, byte in enumerate(order)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}>"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
