"""D-PACE against the fixed decay by depth: the DFlash draft of distill_equal_dflash.py, trained with each.

    specjax distill configs/distill_dpace.py --out runs/dpace \\
        --config.data.prompts=PATH/train.jsonl --config.eval.prompts=PATH/question.jsonl

Both runs start from the same weights, and see the same batches and anchors.
Each is sized for an hour or two on two cores.
"""

import distill_equal_dflash
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = distill_equal_dflash.get_config()
    config.train.loss = ["cross_entropy", "dpace"]
    return config
