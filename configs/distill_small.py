"""Distils SmolLM2-135M-Instruct toward SmolLM2-1.7B-Instruct, on the target's answers to GSM8K's questions.

It needs train.jsonl from https://github.com/openai/grade-school-math (Cobbe et al., 2021; MIT), and
question.jsonl from https://github.com/hemingkx/Spec-Bench (Xia et al., 2024; Apache-2.0).

    specjax distill configs/distill_small.py --out runs/distill_small \\
        --config.data.prompts=PATH/train.jsonl --config.eval.prompts=PATH/question.jsonl

Allow 90 minutes on two cores (one core took 86), and 14 GB of memory. See docs/results/drafts.md.
"""

from ml_collections import ConfigDict
from spec_bench import MT_BENCH

from specjax.distill import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.target, config.student = (
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    config.data.prompts, config.data.count, config.data.cache_features = "train.jsonl", 350, True
    config.train.epochs, config.train.learning_rate, config.train.remat = 1, 7e-5, False
    config.eval.held_out, config.eval.times = 24, 2
    config.eval.prompts, config.eval.rename = "question.jsonl", dict.fromkeys(MT_BENCH, "conversation")
    config.eval.focus, config.eval.per_category = "math_reasoning", 3
    return config
