"""gpt-oss: experts with biases and a clamped activation, and a sink for each attention head.

Its experts are stored [in, out], with the gate's outputs and the up projection's interleaved.
"""

from dataclasses import replace

import numpy as np

from specjax.models.config import ExpertsConfig, ModelConfig, read_size
from specjax.models.families import llama
from specjax.models.family import Arrays, Family, View, as_llama_names, as_stored, gate_and_up, joined, pieces
from specjax.utils.files import Json


def _describe(given: Json) -> ModelConfig:
    config = llama.describe(given)
    count, top = read_size(given, "num_local_experts"), read_size(given, "num_experts_per_tok")
    return replace(
        config,
        layers=tuple(replace(layer, is_sparse=True) for layer in config.layers),
        experts=ExpertsConfig(count, top, config.mlp, activation="clamped", bias=True),
        sinks=True,
    )


def _views(name: str, config: ModelConfig) -> dict[str, View]:
    stem, _, matrix = name.rpartition(".")
    if matrix == "gate_up_proj":
        return pieces(gate_and_up(f"{stem}."), lambda x: [x[..., ::2].mT, x[..., 1::2].mT])
    if matrix == "gate_up_proj_bias":
        return pieces([f"{stem}.gate_proj.bias", f"{stem}.up_proj.bias"], lambda x: [x[:, ::2], x[:, 1::2]])
    if matrix == "down_proj":
        return {f"{name}.weight": lambda x: x.mT}
    return {name.replace("down_proj_bias", "down_proj.bias"): as_stored}


def _interleaved(parts: list[np.ndarray]) -> np.ndarray:
    return np.stack(parts, -1).reshape(*parts[0].shape[:-1], -1)


def _published(weights: Arrays) -> dict[str, np.ndarray]:
    weights = {name: x.mT if x.ndim == 3 else x for name, x in weights.items()}
    for ours, theirs in (("weight", ""), ("bias", "_bias")):
        pair = [f"gate_proj.{ours}", f"up_proj.{ours}"]
        weights = joined(weights, pair, f"gate_up_proj{theirs}", _interleaved)
        weights = joined(weights, [f"down_proj.{ours}"], f"down_proj{theirs}", _interleaved)
    return as_llama_names(weights)


_SETTINGS = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,), "experts_per_token": None}
FAMILIES = [
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        _describe,
        _views,
        _published,
        settings=_SETTINGS,
        transposed="experts",
    )
]
