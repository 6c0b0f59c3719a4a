"""At which load does speculation stop paying? For Poisson arrivals too, add --config.rate=0.05,0.1,0.2.

    specjax run configs/load.py --out runs/load

About 20 minutes on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.gamma = (4, "auto")
    config.batch_size = 8
    config.concurrency = (1, 2, 4, 8)
    config.per_category, config.turns = 4, 1
    config.max_new_tokens = 32
    return config
