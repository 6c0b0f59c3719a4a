"""Times the head that distill_head.py trains, against plain decoding and the 135M draft.

    specjax run configs/head_speed.py --out runs/head_speed --config.prompts=PATH/question.jsonl

About five minutes on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.draft = ("runs/distill_head/draft", "HuggingFaceTB/SmolLM2-135M-Instruct")
    config.prompts, config.categories, config.per_category = "question.jsonl", ("math_reasoning",), 12
    config.gamma, config.lookup = (3, "auto"), True  # as `load` has it
    return config
