"""Spec-Bench's protocol: all 480 questions, every turn, 1,024 new tokens, greedy, one at a time.

It needs question.jsonl from https://github.com/hemingkx/Spec-Bench (Xia et al., 2024; Apache-2.0). The
benchmark's own figure is the column Spec-Bench, or `spec_bench_speedup`.

    specjax run configs/spec_bench.py --out runs/spec_bench --config.prompts=PATH/question.jsonl

At 9 tokens a second on two cores that may take up to a day. `configs/spec_bench.py:short` takes about 25
minutes: 24 questions, first turns and 128 tokens, at gamma 4, greedy and sampled.
"""

from ml_collections import ConfigDict

from specjax.study import default_config

MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


def get_config(size: str = "whole") -> ConfigDict:
    config = default_config()
    config.prompts = "question.jsonl"
    config.rename = dict.fromkeys(MT_BENCH, "conversation")
    config.max_new_tokens = {"whole": 1024, "short": 128}[size]
    if size == "short":
        config.per_category, config.turns = 4, 1
        config.gamma = 4
        config.temperature = (0.0, 1.0)
    return config
