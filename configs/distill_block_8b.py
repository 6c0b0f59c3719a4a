"""DSpark for Qwen3-8B on eight GPUs, with the sizes and the schedule of DeepSpec's published recipe.

    specjax distill configs/distill_block_8b.py --topology h100:8    # compiles a step, with no GPU
    specjax distill configs/distill_block_8b.py --out runs/dspark_8b --config.data.prompts=PATH/prompts.jsonl

That recipe has 1.3 million prompts, from Open-PerfectBlend. For DFlash's, add --config.student=dflash
--config.train.length=3072 --config.train.epochs=6.

The step compiles in about a minute on two cores, and takes 46 GiB on each H100. Training has not been run.
"""

from ml_collections import ConfigDict

from specjax.distill import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target, config.student, config.mesh = "Qwen/Qwen3-8B", "dspark", {"data": 8, "model": 1}
    config.block.taps, config.block.mask_token = (2, 10, 18, 26, 34), 151_669
    config.data.prompts, config.data.max_new_tokens, config.data.batch_size = "prompts.jsonl", 3072, 128
    config.train.rows, config.train.length, config.train.accumulation = 8, 4096, 64
    config.train.epochs, config.train.learning_rate, config.train.warmup = 10, 6e-4, 0.04
    config.eval.held_out, config.eval.times, config.eval.gamma = 128, 20, 7
    config.eval.prompts = "builtin:tasks"
    return config
