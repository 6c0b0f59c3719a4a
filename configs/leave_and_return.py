"""Does `gamma="auto"` leave speculation on a text that it cannot predict, and come back when it can?

    specjax run configs/leave_and_return.py --out runs/leave_and_return

The prompt, which is model-written, asks for new prose and then for a copy of some code. Lookup can predict
only the copy. The report plots the controller's choices along the answer. About a minute on two cores.
"""

from ml_collections import ConfigDict

from specjax.study import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.draft, config.prompts, config.max_new_tokens = "lookup", "leave_and_return.jsonl", 256
    return config
