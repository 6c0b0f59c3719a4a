"""A model's architecture, read from a Hugging Face config. What we cannot honour is refused by name."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32
from transformers import AutoConfig

from specjax.utils.errors import SpecjaxError, brief

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# Settings that transformers honours, and the only values of them that we do.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
}
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}
# Published configs carry all kinds of notes. A key that the family does not define is taken for a note,
# unless it is switched on and is named like something that would change the arithmetic.
_ARITHMETIC = re.compile(
    "rope|rotary|alibi|position|attn|attention|window|norm|bias|logit|cap|clip|scal|multipl|residual"
    "|expert|moe|quant|head|layer|activation|auto_map"
)
_HONOURED_EXTRAS = {"head_dim", "attn_implementation"}


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocabulary: int
    context: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # one for each layer; 0 is full attention
    epsilon: float
    tied: bool
    frequencies: tuple[float, ...] | None  # RoPE's; None means learned positions
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False  # RMS-normalised queries and keys
    layer_norm: bool = False  # instead of RMS norm
    gated: bool = True  # SwiGLU instead of GELU


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise SpecjaxError(f"model_type {family!r} is not supported; use one of {', '.join(ARCHITECTURES)}")
    require_setting("architectures", raw.get("architectures"), ([ARCHITECTURES[family]],))
    for key, allowed in _FIXED.items():
        require_setting(key, raw.get(key), allowed)
    try:
        # transformers supplies each family's defaults, and updates older spellings.
        given = AutoConfig.for_model(**raw).to_dict()
        defined = AutoConfig.for_model(family).to_dict().keys() | _HONOURED_EXTRAS | _FIXED.keys()
        for key in sorted(given.keys() - defined):
            if given[key] and not key.startswith("_") and _ARITHMETIC.search(key):
                require_setting(key, given[key], ())
        return _gpt2(given) if family == "gpt2" else _llama_like(given)
    except SpecjaxError:
        raise
    except Exception as error:  # transformers' validation raises many kinds
        raise SpecjaxError(f"the config is not valid ({brief(error)}); mend config.json") from None


def require_setting(key: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value is not None and value not in allowed:
        remedy = f"has {' or '.join(map(repr, allowed))}" if allowed else "does without it"
        raise SpecjaxError(f"the setting {key}={value!r:.80} is not supported; use a model that {remedy}")


def read_size(given: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if given.get(key) is None else given[key]
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}, not a positive integer")
    return value


def _gpt2(given: dict[str, Any]) -> ModelConfig:
    hidden, heads = read_size(given, "n_embd"), read_size(given, "n_head")
    return ModelConfig(
        family="gpt2",
        vocabulary=read_size(given, "vocab_size"),
        context=read_size(given, "n_positions"),
        hidden=hidden,
        mlp=read_size(given, "n_inner", 4 * hidden),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        windows=(0,) * read_size(given, "n_layer"),
        epsilon=float(given["layer_norm_epsilon"]),
        tied=given["tie_word_embeddings"],
        frequencies=None,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        layer_norm=True,
        gated=False,
    )


def _llama_like(given: dict[str, Any]) -> ModelConfig:
    family, hidden, heads = (
        given["model_type"],
        read_size(given, "hidden_size"),
        read_size(given, "num_attention_heads"),
    )
    kv_heads, head_dim = (
        read_size(given, "num_key_value_heads", heads),
        read_size(given, "head_dim", hidden // heads),
    )
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    kinds = given.get("layer_types") or ["sliding_attention"] * read_size(given, "num_hidden_layers")
    for kind in kinds:
        require_setting("layer_types", kind, ("full_attention", "sliding_attention"))
    window = read_size(given, "sliding_window") if given.get("sliding_window") else 0
    return ModelConfig(
        family=family,
        vocabulary=read_size(given, "vocab_size"),
        context=read_size(given, "max_position_embeddings"),
        hidden=hidden,
        mlp=read_size(given, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=tuple(window if kind == "sliding_attention" else 0 for kind in kinds),
        epsilon=float(given["rms_norm_eps"]),
        tied=given["tie_word_embeddings"],
        frequencies=tuple(_frequencies(given["rope_parameters"], head_dim).tolist()),
        qkv_bias=family == "qwen2" or bool(given.get("attention_bias")),
        out_bias=bool(given.get("attention_bias")),
        mlp_bias=bool(given.get("mlp_bias")),
        head_norm=family == "qwen3",
    )


def _frequencies(rope: dict[str, Any], head_dim: int) -> Float32[np.ndarray, " half"]:
    kind = rope["rope_type"]
    require_setting("rope_type", kind, tuple(_ROPE_KEYS))
    for key in sorted(rope.keys() - _ROPE_KEYS[kind] - {"rope_type", "type", "rope_theta"}):
        require_setting(f"rope_parameters.{key}", rope[key], _FIXED.get(key, ()))
    plain = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    if kind != "llama3":
        return plain / rope.get("factor", 1)
    # Waves that turn often within the original context stay, slow ones are stretched, and the rest blend.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    kept = np.clip(
        (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
    )
    return kept * plain + (1 - kept) * plain / rope["factor"]
