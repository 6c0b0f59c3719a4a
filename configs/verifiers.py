"""Which verifier is fastest when sampling? The winner is confirmed on prompts that did not choose it.

    specjax run configs/verifiers.py --out runs/verifiers

About 7 minutes on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.gamma = 4
    config.verifier = ("token", "block", "coupled")
    config.temperature = 1.0
    config.per_category, config.turns = 2, 1
    config.max_new_tokens = 48
    config.verdict.least_speedup = 1.2
    config.verdict.exact = True
    config.verdict.confirmation = 0.5
    return config
