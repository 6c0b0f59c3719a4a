"""Gemma 3 and 4: norms on both sides of each sublayer, and a second RoPE for the sliding layers."""

import re
from dataclasses import replace

from specjax.models.config import LayerConfig, ModelConfig, read_optional_size, read_size, require_setting
from specjax.models.families import llama, qwen
from specjax.models.family import (
    Family,
    View,
    as_llama_names,
    as_stored,
    expert_views,
    plus_one,
    with_fused_experts,
    with_norms_less_one,
)
from specjax.utils.files import Json

_GELU = ("gelu_pytorch_tanh", "gelu_new")
_SETTINGS = {
    "hidden_activation": _GELU,
    "hidden_act": _GELU,
    "use_bidirectional_attention": (False, "vision"),
    "sliding_window_pattern": None,
}
_is_norm = re.compile(r"norm\.weight$").search


def _layer(given: Json, kind: str) -> LayerConfig:
    rope = given["rope_parameters"].get(kind, {})
    require_setting(f"rope_parameters.{kind}.truncate", rope.get("truncate"), (True,))
    return replace(llama.attention_layer(given, kind, rope), activation="gelu")


def _describe(given: Json, layers: tuple[LayerConfig, ...]) -> ModelConfig:
    config, cap = llama.describe(given, layers), float(given["final_logit_softcapping"] or 0)
    return replace(config, head_norm=True, sandwich=True, embedding_scale=config.hidden**0.5, logit_cap=cap)


def _describe_gemma3(given: Json) -> ModelConfig:
    config = _describe(given, tuple(_layer(given, kind) for kind in given["layer_types"]))
    return replace(config, score_scale=read_size(given, "query_pre_attn_scalar") ** -0.5)


def _gemma4_layer(given: Json, index: int) -> LayerConfig:
    """As if it had a cache of its own."""
    own = {int(key): sizes for key, sizes in (given.get("per_layer_config") or {}).items()}.get(index, {})
    for key in sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
        require_setting(f"per_layer_config.{key}", own[key], ())
    kind, sized = given["layer_types"][index], given | own
    return replace(
        _layer(sized, kind),
        kv_heads=llama.read_kv_heads(sized) if own else 0,
        head_dim=llama.read_head_dim(sized) if own else 0,
        values_from_keys=given["attention_k_eq_v"] and kind == "full_attention",
        is_sparse=bool(given.get("enable_moe_block")),
    )


def _describe_gemma4(given: Json) -> ModelConfig:
    kinds = given["layer_types"]
    layers = [_gemma4_layer(given, index) for index in range(len(kinds))]
    unshared = len(kinds) - given["num_kv_shared_layers"]
    owners = {kind: index for index, kind in enumerate(kinds[: max(unshared, 0)])}
    if owners.keys() != set(kinds):
        raise ValueError("num_kv_shared_layers leaves some kind of layer with no cache to read")
    width = 2 * read_size(given, "intermediate_size") if given["use_double_wide_mlp"] else 0
    for index in range(unshared, len(kinds)):
        layers[index] = replace(layers[index], keys_from=owners[kinds[index]], mlp=width)
    if per_layer := read_optional_size(given, "hidden_size_per_layer_input"):
        key = "vocab_size_per_layer_input"
        require_setting(key, given[key], (given["vocab_size"],))
    experts = given.get("enable_moe_block") and qwen.read_experts(given, "num_experts", "top_k_experts")
    return replace(
        _describe(given, tuple(layers)),
        score_scale=1.0,
        value_norm=True,
        layer_scalar=True,
        per_layer_input=per_layer,
        experts=replace(experts, activation="gelu") if experts else None,
    )


def _gemma4_views(name: str, config: ModelConfig) -> dict[str, View]:
    """Published files also hold key and value weights for the layers that use another's."""
    if name.startswith("vision_embedder."):
        return {}
    found = re.match(r"layers\.(\d+)\.self_attn\.[kv]_", name)
    sharing = [str(index) for index, layer in enumerate(config.layers) if layer.keys_from is not None]
    return {} if found and found[1] in sharing else expert_views(name)


_GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    _describe_gemma3,
    lambda name, config: {name: plus_one if _is_norm(name) else as_stored},
    lambda weights: as_llama_names(with_norms_less_one(weights, _is_norm)),
    settings=_SETTINGS,
)
_GEMMA4 = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _describe_gemma4,
    _gemma4_views,
    lambda weights: as_llama_names(with_fused_experts(weights)),
    settings=_SETTINGS | dict.fromkeys(("per_layer_config", "expert_intermediate_size")),
)
# Gemma 4 12B: the same text model, without experts or inputs for each layer.
_UNIFIED = replace(
    _GEMMA4,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    settings={
        **_GEMMA4.settings,
        "enable_moe_block": (False,),
        "hidden_size_per_layer_input": (0,),
        **dict.fromkeys(
            ("vocab_size_per_layer_input", "num_experts", "top_k_experts", "moe_intermediate_size")
        ),
    },
)
# transformers caps the logits of Gemma 3's text model, and not those of the multimodal one.
FAMILIES = [*_GEMMA3.with_multimodal(final_logit_softcapping=()), *_GEMMA4.with_multimodal()]
FAMILIES += _UNIFIED.with_multimodal()
