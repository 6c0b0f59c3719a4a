"""distill_equal_dflash.py with DSpark's heads, and the same five drafts from a block.

    specjax distill configs/distill_equal_dspark.py --out runs/equal/dspark \\
        --config.data.prompts=PATH/train.jsonl --config.eval.prompts=PATH/question.jsonl

It is sized for an hour or two on two cores. Its settings are untuned.
"""

import distill_equal_dflash
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = distill_equal_dflash.get_config()
    config.student, config.block.size, config.block.markov_rank = "dspark", 5, 128
    return config
