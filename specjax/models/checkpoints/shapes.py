"""Models known by their shapes alone, for compiling and timing without weights."""

import os
import re

from specjax.models.checkpoints.configs import read_config
from specjax.models.checkpoints.hub import ModelFiles
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json


def _sizes(layers: int, hidden: int, mlp: int, heads: int, head_dim: int) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": head_dim,
    }


# RoPE's constants change no shape, and are left out.
_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072}
_QWEN = {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960}
BUILT_IN = {
    "Llama-3.1-8B": _LLAMA | _sizes(32, 4096, 14_336, 32, 128),
    "Llama-3.1-70B": _LLAMA | _sizes(80, 8192, 28_672, 64, 128),
    "Llama-3.2-1B": _LLAMA | _sizes(16, 2048, 8192, 32, 64) | {"tie_word_embeddings": True},
    "Qwen3-8B": _QWEN | _sizes(36, 4096, 12_288, 32, 128),
    "Qwen3-32B": _QWEN | _sizes(64, 5120, 25_600, 64, 128),
}


class Shape:
    """Stands in for a `Checkpoint`: a built-in shape, or the config of a folder or a hub model."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        short = re.sub(r"^(meta-llama/(meta-)?|qwen/)|-instruct$", "", self.name.lower())
        known = {} if os.path.isdir(name) else {key.lower(): raw for key, raw in BUILT_IN.items()}
        try:
            self.raw = known.get(short) or ModelFiles(self.name).read_json("config.json")
            if self.raw is None:
                raise SpecjaxError("config.json is missing")
            self.config = read_config(self.raw)
        except SpecjaxError as error:
            raise SpecjaxError(f"{self.name!r}: {error}; built in are {', '.join(BUILT_IN)}") from None

    def require_same_tokenizer(self, draft: "Shape") -> None:
        """A shape has no tokenizer to compare."""
