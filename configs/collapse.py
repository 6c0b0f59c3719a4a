"""How badly can speculation lose? Ordinary, hard and misleading prompts, and a useless draft.

    specjax run configs/collapse.py --out runs/collapse

About 7 minutes on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.gamma = 4
    config.prompts = "builtin:collapse"
    config.draft = (config.draft, "lookup", f"random:{config.draft}")
    config.max_new_tokens = 32
    return config
