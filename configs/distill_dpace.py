"""D-PACE against the fixed decay by depth: a small DFlash draft for SmolLM2-135M-Instruct, trained with each.

train.jsonl has GSM8K's training questions, as for distill_small.py. No test prompt is trained on.

    tail -n 100 PATH/train.jsonl > test.jsonl
    specjax distill configs/distill_dpace.py --out runs/dpace \\
        --config.data.prompts=PATH/train.jsonl --config.eval.prompts=test.jsonl

Both runs start from the same weights, and see the same batches and anchors.
The sweep takes under 20 minutes of one core, and less on two cores. Its results are in
experiments/results/dpace.
"""

from ml_collections import ConfigDict

from specjax.distill import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.student, config.block.size, config.block.anchors = "dflash", 8, 96
    config.block.taps, config.block.vocabulary, config.block.kv_heads = (15, 27, 30), 2048, 9
    config.block.layers, config.block.mlp = 1, 768
    config.data.prompts, config.data.count, config.data.cache_features = "train.jsonl", 320, True
    config.data.max_new_tokens, config.data.batch_size = 96, 48
    config.train.loss = ["cross_entropy", "dpace"]
    config.train.optimiser, config.train.learning_rate, config.train.remat = "muon", 3e-3, False
    config.train.steps, config.train.rows, config.train.length = 120, 3, 256
    config.eval.held_out, config.eval.times, config.eval.prompts = 8, 2, "test.jsonl"
    config.eval.gamma, config.eval.max_new_tokens = 7, 96
    return config
