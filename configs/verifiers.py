"""Which verifier is fastest when sampling? The winner is confirmed on prompts that did not choose it.

    specjax run configs/verifiers.py --out runs/verifiers

TIME_VERIFIERS
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.verifier = ("token", "block", "coupled")
    config.temperature = 1.0
    config.turns = 1
    config.max_new_tokens = 64
    config.verdict.least_speedup = 1.2
    config.verdict.least_category_speedup = 0.9
    config.verdict.most_p95_ratio = 1.1
    config.verdict.exact = True
    config.verdict.confirmation = 0.5
    return config
