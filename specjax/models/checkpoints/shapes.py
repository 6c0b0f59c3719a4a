"""Models known by their shapes alone, for compiling and timing without weights."""

import os
import re

from specjax.models.checkpoints.adapters import model_files
from specjax.models.checkpoints.checkpoint import read_config
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json


def _sizes(layers: int, hidden: int, mlp: int, heads: int, head_dim: int, kv_heads: int = 8) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }


# RoPE's constants change no shape, and are left out.
_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072}
_QWEN = {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960}
_QWEN_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
_GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 1024}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
BUILT_IN: dict[str, Json] = {
    "Llama-3.1-8B": _LLAMA | _sizes(32, 4096, 14_336, 32, 128),
    "Llama-3.1-70B": _LLAMA | _sizes(80, 8192, 28_672, 64, 128),
    "Llama-3.2-1B": _LLAMA | _sizes(16, 2048, 8192, 32, 64) | {"tie_word_embeddings": True},
    "Qwen3-8B": _QWEN | _sizes(36, 4096, 12_288, 32, 128),
    "Qwen3-32B": _QWEN | _sizes(64, 5120, 25_600, 64, 128),
    "Qwen3-30B-A3B": _QWEN | _sizes(48, 2048, 6144, 32, 128, 4) | _QWEN_EXPERTS,
    # The sizes that are not given are transformers' defaults.
    "Qwen3.5-9B": {"model_type": "qwen3_5_text", "max_position_embeddings": 262_144},
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262_144},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32} | _MXFP4,
    "gemma-3-12b": _GEMMA3 | _sizes(48, 3840, 15_360, 16, 256),
    "gemma-4-E2B": _GEMMA4 | _sizes(35, 1536, 6144, 8, 256, 1),
}


class Shape:
    """Stands in for a `Checkpoint`: a built-in shape, or the config of a folder or a hub model."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        short = re.sub(r"^(meta-llama/(meta-)?|qwen/|google/|openai/)|-instruct$|-it$", "", self.name.lower())
        known = {} if os.path.isdir(name) else {key.lower(): raw for key, raw in BUILT_IN.items()}
        try:
            self.raw = known.get(short) or model_files(self.name).read_json("config.json")
            if self.raw is None:
                raise SpecjaxError("config.json is missing")
            self.config = read_config(self.raw)
        except SpecjaxError as error:
            raise SpecjaxError(f"{self.name!r}: {error}; built in are {', '.join(BUILT_IN)}") from None

    def require_same_tokenizer(self, draft: "Shape") -> None:
        """A shape has no tokenizer to compare."""
