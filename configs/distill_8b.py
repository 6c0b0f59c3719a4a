"""An EAGLE-3 head for Llama-3.1-8B-Instruct on eight GPUs or TPUs, from prompts that the target writes.

    specjax distill configs/distill_8b.py --topology h100:8    # compiles a step, with no GPU and no download
    specjax distill configs/distill_8b.py --out runs/distill_8b

The step compiles for eight H100s in about a minute on two cores, and takes 8.3 GiB on each. Training has not
been run, and the settings are untuned.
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
