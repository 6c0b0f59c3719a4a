"""An EAGLE-3 head for SmolLM2-360M-Instruct, on the same data as distill_equal_dflash.py and _dspark.py.

It needs the two files that distill_small.py names. The three share runs/equal/data, so the target's answers
are generated once. experiments/block_drafts.py gives each the same time to train, and compares them.

    specjax distill configs/distill_equal_eagle3.py --out runs/equal/eagle3 \\
        --config.data.prompts=PATH/train.jsonl --config.eval.prompts=PATH/question.jsonl

It is sized for an hour or two on two cores.
"""

from ml_collections import ConfigDict
from spec_bench import MT_BENCH

from specjax.distill import default_config

TAPS, VOCABULARY, KV_HEADS = (16, 29, 32), 4096, 15  # stored features are shared only if the taps are


def shared_config() -> ConfigDict:
    config = default_config()
    config.target = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.data.prompts, config.data.count, config.data.cache_features = "train.jsonl", 2800, True
    config.data.max_new_tokens, config.data.folder = 144, "runs/equal/data"
    config.train.optimiser, config.train.learning_rate, config.train.remat = "muon", 2e-3, False
    config.train.epochs, config.train.rows, config.train.length = 2, 10, 288
    config.eval.held_out, config.eval.gamma, config.eval.times = 32, 5, 5
    config.eval.prompts, config.eval.rename = "question.jsonl", dict.fromkeys(MT_BENCH, "conversation")
    config.eval.focus, config.eval.per_category = "math_reasoning", 5
    return config


def get_config() -> ConfigDict:
    config = shared_config()
    config.student, config.head.unroll = "eagle3", 2
    config.head.taps, config.head.vocabulary, config.head.kv_heads = TAPS, VOCABULARY, KV_HEADS
    return config
