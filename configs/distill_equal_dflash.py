"""A small DFlash draft for SmolLM2-360M-Instruct. distill_equal_eagle3.py says what it shares, and with whom.

    specjax distill configs/distill_equal_dflash.py --out runs/equal/dflash \\
        --config.data.prompts=PATH/train.jsonl --config.eval.prompts=PATH/question.jsonl

It is sized for an hour or two on two cores. Its settings are untuned.
"""

from distill_equal_eagle3 import KV_HEADS, TAPS, VOCABULARY, shared_config
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = shared_config()
    config.student, config.block.size, config.block.anchors = "dflash", 6, 80
    config.block.taps, config.block.vocabulary, config.block.kv_heads = TAPS, VOCABULARY, KV_HEADS
    config.block.layers, config.block.mlp = 2, 1280
    # With little data, the target's whole distribution says more than the one token that it chose.
    config.train.loss = "forward_kl"
    return config
