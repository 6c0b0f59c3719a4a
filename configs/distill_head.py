"""Trains an EAGLE-3 head for SmolLM2-360M-Instruct, on its answers to GSM8K's questions.

It needs the two files that distill_small.py names.

    specjax distill configs/distill_head.py --out runs/distill_head \\
        --config.data.prompts=PATH/train.jsonl --config.eval.prompts=PATH/question.jsonl

Allow a few hours on two cores. docs/results/drafts.md has such a head, trained on fewer answers.
"""

from ml_collections import ConfigDict
from spec_bench import MT_BENCH

from specjax.distill import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target, config.student = "HuggingFaceTB/SmolLM2-360M-Instruct", "eagle3"
    config.head.taps, config.head.vocabulary, config.head.kv_heads = (16, 29, 32), 4096, 15
    config.data.prompts, config.data.count, config.data.cache_features = "train.jsonl", 2800, True
    config.data.max_new_tokens = 144
    config.head.unroll, config.train.remat = 2, False
    config.train.optimiser, config.train.learning_rate = "muon", 2e-3
    config.train.epochs, config.train.rows, config.train.length = 2, 6, 480
    config.eval.held_out, config.eval.gamma, config.eval.times = 32, 3, 5
    config.eval.prompts, config.eval.rename = "question.jsonl", dict.fromkeys(MT_BENCH, "conversation")
    config.eval.focus, config.eval.per_category = "math_reasoning", 5
    return config
