"""Llama and Mistral. Most other families start from their description."""

from specjax.models.config import Family, LayerConfig, ModelConfig, read_size, require_setting
from specjax.models.layers.rope import read_frequencies
from specjax.utils.files import Json


def describe(given: Json) -> ModelConfig:
    hidden, heads = read_size(given, "hidden_size"), read_size(given, "num_attention_heads")
    kv_heads = read_size(given, "num_key_value_heads", heads)
    head_dim = read_size(given, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    kinds = given.get("layer_types") or ["sliding_attention"] * read_size(given, "num_hidden_layers")
    for kind in kinds:
        require_setting("layer_types", kind, ("full_attention", "sliding_attention"))
    window = read_size(given, "sliding_window") if given.get("sliding_window") else 0
    frequencies = tuple(read_frequencies(given["rope_parameters"], head_dim).tolist())
    return ModelConfig(
        family=given["model_type"],
        vocabulary=read_size(given, "vocab_size"),
        context=read_size(given, "max_position_embeddings"),
        hidden=hidden,
        mlp=read_size(given, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=tuple(LayerConfig(window * (kind == "sliding_attention"), frequencies) for kind in kinds),
        epsilon=float(given["rms_norm_eps"]),
        tied=given["tie_word_embeddings"],
        qkv_bias=bool(given.get("attention_bias")),
        out_bias=bool(given.get("attention_bias")),
        mlp_bias=bool(given.get("mlp_bias")),
    )


FAMILIES = [Family("llama", "LlamaForCausalLM", describe), Family("mistral", "MistralForCausalLM", describe)]
