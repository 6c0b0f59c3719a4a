"""Every part of a run, on toy models that need no download. Its figures mean nothing.

    specjax run configs/smoke.py --out runs/smoke

About 10 seconds on two cores, or 25 the first time, when the kernels are compiled.
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target, config.draft = "toy:target", "toy:draft"
    config.gamma = 4
    config.temperature = (0.0, 1.0)
    config.per_category = 1
    config.max_new_tokens = 16
    config.hourly_price = 0.1
    return config
