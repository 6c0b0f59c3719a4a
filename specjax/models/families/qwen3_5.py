"""Qwen3.5: most layers are Gated DeltaNet. The rest are gated attention with RoPE on part of each head."""

import re
from dataclasses import replace

import numpy as np

from specjax.models.config import LayerConfig, ModelConfig, RecurrenceConfig, read_size, require_setting
from specjax.models.families import llama, qwen
from specjax.models.family import Arrays, Family, View, joined, pieces, plus_one, with_norms_less_one
from specjax.models.layers.rope import read_frequencies
from specjax.utils.files import Json

_is_offset_norm = re.compile(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$").search
_PROJECTIONS = [f"linear_attn.{part}_proj.weight" for part in "qkv"]
_CONVOLUTIONS = [f"linear_attn.{part}_conv" for part in "qkv"]
_SETTINGS: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(("partial_rotary_factor", "full_attention_interval", "mtp_num_hidden_layers")),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "norm_topk_prob": (True,),
}


def _describe(given: Json) -> ModelConfig:
    # The mrope keys place images, and do nothing to text.
    rope = {key: value for key, value in given["rope_parameters"].items() if not key.startswith("mrope_")}
    head_dim = llama.read_head_dim(given)
    if (turned := int(head_dim * rope.pop("partial_rotary_factor", 1))) not in range(2, head_dim + 1, 2):
        raise ValueError("partial_rotary_factor must leave an even number of a head's channels")
    kinds = {
        "full_attention": LayerConfig(frequencies=read_frequencies(rope, turned)),
        "linear_attention": LayerConfig(is_recurrent=True),
    }
    for kind in given["layer_types"]:
        require_setting("layer_types", kind, tuple(kinds))
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    delta = RecurrenceConfig(*(read_size(given, f"linear_{key}") for key in keys))
    if delta.value_heads % delta.key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    config = llama.describe(given, tuple(kinds[kind] for kind in given["layer_types"]))
    return replace(config, head_norm=True, attention_gate=True, recurrence=delta)


def _describe_moe(given: Json) -> ModelConfig:
    shared = read_size(given, "shared_expert_intermediate_size")
    experts = replace(qwen.read_experts(given, "num_experts"), shared=shared)
    # No layer is dense, but a new head takes its MLP's width from here.
    config = _describe(given | {"intermediate_size": experts.top * experts.width + shared})
    return replace(config, layers=tuple(replace(x, is_sparse=True) for x in config.layers), experts=experts)


def _views(name: str, config: ModelConfig) -> dict[str, View]:
    assert config.recurrence is not None
    ends = np.array([1, 2]) * config.recurrence.key_heads * config.recurrence.key_dim
    stem = name.partition("linear_attn.")[0]

    def query_and_gate(x: np.ndarray) -> list[np.ndarray]:
        by_head = x.reshape(-1, 2, config.head_dim, *x.shape[1:])
        return [by_head[:, side].reshape(-1, *x.shape[1:]) for side in (0, 1)]

    if name.endswith("in_proj_qkv.weight"):
        return pieces([stem + x for x in _PROJECTIONS], lambda x: np.split(x, ends))
    if name.endswith("conv1d.weight"):
        return pieces([stem + x for x in _CONVOLUTIONS], lambda x: np.split(x.squeeze(1), ends))
    if "self_attn.q_proj." in name:
        return pieces([name, name.replace("q_proj", "gate_proj")], query_and_gate)
    return {name: plus_one} if _is_offset_norm(name) else qwen.moe_views(name, config)


def _published(weights: Arrays) -> dict[str, np.ndarray]:
    head_dim = next((len(x) for name, x in weights.items() if name.endswith("q_norm.weight")), 0)

    def interleaved(parts: list[np.ndarray]) -> np.ndarray:
        rest = parts[0].shape[1:]
        return np.stack([x.reshape(-1, head_dim, *rest) for x in parts], 1).reshape(-1, *rest)

    weights = joined(weights, _PROJECTIONS, "linear_attn.in_proj_qkv.weight", np.concatenate)
    weights = joined(
        weights, _CONVOLUTIONS, "linear_attn.conv1d.weight", lambda x: np.concatenate(x)[:, None]
    )
    for kind in ("weight", "bias"):
        query, gate = f"self_attn.q_proj.{kind}", f"self_attn.gate_proj.{kind}"
        weights = joined(weights, [query, gate], query, interleaved)
    return qwen.moe_published(with_norms_less_one(weights, _is_offset_norm))


_DENSE = Family("qwen3_5_text", "Qwen3_5ForCausalLM", _describe, _views, _published, settings=_SETTINGS)
_MOE = replace(
    _DENSE, model_type="qwen3_5_moe_text", architecture="Qwen3_5MoeForCausalLM", describe=_describe_moe
)
FAMILIES = [*_DENSE.with_multimodal(), *_MOE.with_multimodal()]
