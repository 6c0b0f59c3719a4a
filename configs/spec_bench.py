"""The standard workload, greedy and at temperature 1, for each verifier.

It needs question.jsonl from https://github.com/hemingkx/Spec-Bench (Xia et al., 2024; Apache-2.0). For the
whole benchmark, add --config.per_category=None --config.turns=None.

    specjax run configs/spec_bench.py --out runs/spec_bench --config.prompts=PATH/question.jsonl

About 50 minutes on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config

MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


def get_config() -> ConfigDict:
    config = default_config()
    config.prompts = "question.jsonl"
    config.rename = dict.fromkeys(MT_BENCH, "conversation")
    config.per_category, config.turns = 4, 1
    config.gamma = 4
    config.verifier = ("token", "block", "coupled")
    config.temperature = (0.0, 1.0)
    return config
