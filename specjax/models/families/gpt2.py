"""GPT-2. Its layers' matrices are stored transposed, and q, k and v share one."""

import re

import numpy as np

from specjax.models.config import LayerConfig, ModelConfig, read_size
from specjax.models.family import Arrays, Family, View, as_stored, joined, pieces
from specjax.utils.files import Json

_NAMES = {
    "wte.": "embed_tokens.",
    "wpe.": "embed_positions.",
    "ln_f.": "norm.",
    "ln_1.": "input_layernorm.",
    "ln_2.": "post_attention_layernorm.",
    "attn.c_proj.": "self_attn.o_proj.",
    "mlp.c_fc.": "mlp.up_proj.",
    "mlp.c_proj.": "mlp.down_proj.",
}


def _describe(given: Json) -> ModelConfig:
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
        layers=(LayerConfig(activation="gelu", gated=False),) * read_size(given, "n_layer"),
        epsilon=float(given["layer_norm_epsilon"]),
        tied=given["tie_word_embeddings"],
        learned_positions=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        layer_norm=True,
    )


def _views(name: str, config: ModelConfig) -> dict[str, View]:
    name = re.sub(r"^h\.", "layers.", name)
    for theirs, ours in _NAMES.items():
        name = name.replace(theirs, ours)
    if "attn.c_attn." not in name:
        return {name: np.transpose if name.startswith("layers.") else as_stored}
    names = [name.replace("attn.c_attn.", f"self_attn.{part}_proj.") for part in "qkv"]
    return pieces(names, lambda x: np.array_split(x.T, 3))


def _published(weights: Arrays) -> dict[str, np.ndarray]:
    for kind in ("weight", "bias"):
        parts = [f"self_attn.{part}_proj.{kind}" for part in "qkv"]
        weights = joined(weights, parts, f"attn.c_attn.{kind}", np.concatenate)
    renamed = {}
    for name, value in weights.items():
        value = value.T if name.startswith("layers.") else value
        for theirs, ours in (_NAMES | {"h.": "layers."}).items():
            name = re.sub(rf"\b{re.escape(ours)}", theirs, name)
        renamed["transformer." * (name != "lm_head.weight") + name] = value
    return renamed


FAMILIES = [Family("gpt2", "GPT2LMHeadModel", _describe, _views, _published, "n_layer", transposed=r"^h\.")]
