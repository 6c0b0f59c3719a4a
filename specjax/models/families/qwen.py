"""Qwen2 is Llama with biases on q, k and v. Qwen3 normalises its queries and keys instead."""

from dataclasses import replace

import numpy as np

from specjax.models.config import ExpertsConfig, ModelConfig, read_size
from specjax.models.families.llama import describe
from specjax.models.family import Arrays, Family, View, as_llama_names, expert_views, with_fused_experts
from specjax.utils.files import Json


def read_experts(given: Json, count_key: str, top_key: str = "num_experts_per_tok") -> ExpertsConfig:
    count, top, width = (read_size(given, key) for key in (count_key, top_key, "moe_intermediate_size"))
    return ExpertsConfig(count, top, width)


def _describe_moe(given: Json) -> ModelConfig:
    config, step = describe(given), read_size(given, "decoder_sparse_step")
    layers = tuple(
        replace(layer, is_sparse=(index + 1) % step == 0 and index not in given["mlp_only_layers"])
        for index, layer in enumerate(config.layers)
    )
    experts = replace(read_experts(given, "num_local_experts"), renormalise=given["norm_topk_prob"])
    return replace(config, layers=layers, head_norm=True, experts=experts)


def moe_views(name: str, config: ModelConfig) -> dict[str, View]:
    return expert_views(name.replace("mlp.gate.", "mlp.router."))


def moe_published(weights: Arrays) -> dict[str, np.ndarray]:
    renamed = {name.replace("mlp.router.", "mlp.gate."): x for name, x in weights.items()}
    return as_llama_names(with_fused_experts(renamed))


FAMILIES = [
    Family("qwen2", "Qwen2ForCausalLM", lambda given: replace(describe(given), qkv_bias=True)),
    Family("qwen3", "Qwen3ForCausalLM", lambda given: replace(describe(given), head_norm=True)),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _describe_moe,
        moe_views,
        moe_published,
        settings={"max_window_layers": None, "use_qk_norm": (True,)},
    ),
]
