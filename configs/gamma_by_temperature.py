"""Which draft length is best, and does that depend on the temperature?

    specjax run configs/gamma_by_temperature.py --out runs/gamma_by_temperature

About 7 minutes on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.gamma = (2, 4, 6)
    config.temperature = (0.0, 1.0)
    config.per_category, config.turns = 1, 1
    config.max_new_tokens = 64
    return config
