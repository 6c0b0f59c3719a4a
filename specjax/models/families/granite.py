"""Granite is Llama with four multipliers. Of Granite 4, the models with attention layers alone load."""

from dataclasses import replace

import numpy as np

from specjax.models.config import ModelConfig, require_setting
from specjax.models.families import llama
from specjax.models.family import (
    Arrays,
    Family,
    View,
    as_llama_names,
    as_stored,
    gate_and_up,
    halves,
    joined,
    pieces,
)
from specjax.utils.files import Json

_INPUT, _OUTPUT = "shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"


def _describe(given: Json) -> ModelConfig:
    return replace(
        llama.describe(given),
        embedding_scale=float(given["embedding_multiplier"]),
        residual_scale=float(given["residual_multiplier"]),
        score_scale=float(given["attention_multiplier"]),
        logit_scale=1 / given["logits_scaling"],
    )


def _describe_hybrid(given: Json) -> ModelConfig:
    config = _describe(given | {"intermediate_size": given["shared_intermediate_size"]})
    require_setting("num_local_experts", given["num_local_experts"], (0,))
    if given["position_embedding_type"] == "rope":
        return config
    return replace(config, layers=tuple(replace(layer, frequencies=None) for layer in config.layers))


def _views(name: str, config: ModelConfig) -> dict[str, View]:
    if name.endswith(_INPUT):
        return pieces(gate_and_up(name.replace(_INPUT, "mlp.")), halves)
    return {name.replace(_OUTPUT, "mlp.down_proj.weight"): as_stored}


def _published(weights: Arrays) -> dict[str, np.ndarray]:
    weights = joined(weights, gate_and_up("mlp."), _INPUT, np.concatenate)
    return as_llama_names(joined(weights, ["mlp.down_proj.weight"], _OUTPUT, np.concatenate))


FAMILIES = [
    Family("granite", "GraniteForCausalLM", _describe),
    Family(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        _describe_hybrid,
        _views,
        _published,
        settings={"normalization_function": ("rmsnorm",)},
    ),
]
