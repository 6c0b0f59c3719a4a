"""An EAGLE-3 head for Llama-3.1-8B-Instruct on eight TPU v5e chips, from prompts that the target writes.

    specjax distill configs/distill_8b.py --topology v5e:2x4    # compiles a step, with no TPU and no download
    specjax distill configs/distill_8b.py --out runs/distill_8b

Neither has been run. The step lowers for a TPU in seconds on two cores, but whether it fits in these chips'
memory is unknown, and the settings are untuned.
"""

from ml_collections import ConfigDict

from specjax.distill import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target, config.student = "meta-llama/Llama-3.1-8B-Instruct", "eagle3"
    config.mesh, config.head.unroll = {"data": 1, "model": 8}, 5
    config.data.count, config.data.max_new_tokens, config.data.batch_size = 100_000, 768, 128
    config.train.rows, config.train.length, config.train.accumulation = 4, 2048, 4
    config.train.epochs, config.train.loss, config.train.embeddings = 4, "lk", True
    config.eval.held_out, config.eval.times = 128, 20
    config.eval.prompts = "builtin:tasks"
    return config
