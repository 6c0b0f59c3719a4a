"""Distils the toy draft toward the toy target, on prompts that the target writes. It needs no download.

    specjax distill configs/distill_smoke.py --out runs/distill_smoke

Under 30 seconds on two cores.
"""

from ml_collections import ConfigDict

from specjax.distill import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target, config.student = "toy:target", "toy:draft"
    config.data.count, config.data.max_new_tokens = 96, 32
    config.train.length, config.train.rows, config.train.steps = 64, 8, 150
    config.train.learning_rate = 1e-3
    config.eval.held_out, config.eval.max_new_tokens, config.eval.times = 48, 32, 2
    return config
