"""Qwen2 is Llama with biases on q, k and v. Qwen3 normalises its queries and keys instead."""

from dataclasses import replace

from specjax.models.config import Family
from specjax.models.families.llama import describe

FAMILIES = [
    Family("qwen2", "Qwen2ForCausalLM", lambda given: replace(describe(given), qkv_bias=True)),
    Family("qwen3", "Qwen3ForCausalLM", lambda given: replace(describe(given), head_norm=True)),
]
