"""Llama, and the families that differ from it only in which layers slide or rotate.

Most other families start from its description.
"""

from dataclasses import replace

from specjax.models.config import LayerConfig, ModelConfig, read_size, require_setting
from specjax.models.family import Family
from specjax.models.layers.rope import read_frequencies
from specjax.utils.files import Json


def read_head_dim(given: Json) -> int:
    default = read_size(given, "hidden_size") // read_size(given, "num_attention_heads")
    if (head_dim := read_size(given, "head_dim", default)) % 2:
        raise ValueError("head_dim must be even")
    return head_dim


def read_kv_heads(given: Json) -> int:
    heads = read_size(given, "num_attention_heads")
    if heads % (kv_heads := read_size(given, "num_key_value_heads", heads)):
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    return kv_heads


def attention_layer(given: Json, kind: str, rope: Json) -> LayerConfig:
    require_setting("layer_types", kind, ("full_attention", "sliding_attention"))
    slides = kind == "sliding_attention" and given.get("sliding_window")
    window = read_size(given, "sliding_window") if slides else 0
    return LayerConfig(window, read_frequencies(rope, read_head_dim(given)))


def _context(given: Json) -> int:
    """Users switch YaRN on for longer texts, and leave max_position_embeddings as it was."""
    rope, stated = given["rope_parameters"], read_size(given, "max_position_embeddings")
    is_yarn = rope.get("rope_type") == "yarn"
    return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]) if is_yarn else 0)


def describe(given: Json, layers: tuple[LayerConfig, ...] = ()) -> ModelConfig:
    kinds = given.get("layer_types") or ["sliding_attention"] * read_size(given, "num_hidden_layers")
    return ModelConfig(
        family=given["model_type"],
        vocabulary=read_size(given, "vocab_size"),
        hidden=read_size(given, "hidden_size"),
        mlp=read_size(given, "intermediate_size"),
        heads=read_size(given, "num_attention_heads"),
        kv_heads=read_kv_heads(given),
        head_dim=read_head_dim(given),
        layers=layers or tuple(attention_layer(given, kind, given["rope_parameters"]) for kind in kinds),
        context=_context(given),
        epsilon=float(given["rms_norm_eps"]),
        tied=given["tie_word_embeddings"],
        qkv_bias=bool(given.get("attention_bias")),
        out_bias=bool(given.get("attention_bias")),
        mlp_bias=bool(given.get("mlp_bias")),
    )


def _describe_smollm3(given: Json) -> ModelConfig:
    config = describe(given)
    # Despite its name, the list has 1 for a layer with RoPE.
    rotating = zip(config.layers, given["no_rope_layers"][: len(config.layers)], strict=True)
    return replace(
        config, layers=tuple(x if rotates else replace(x, frequencies=None) for x, rotates in rotating)
    )


FAMILIES = [
    Family("llama", "LlamaForCausalLM", describe),
    Family("mistral", "MistralForCausalLM", describe),
    Family("ministral", "MinistralForCausalLM", describe),
    Family("smollm3", "SmolLM3ForCausalLM", _describe_smollm3, settings={"max_window_layers": None}),
]
