"""Block drafts for tests. tests/record_blocks.py made the recorded ones."""

import jax
import jax.numpy as jnp
import numpy as np

from specjax import Span
from specjax.drafters.block.config import BlockConfig
from specjax.drafters.block.drafter import BlockDrafter
from specjax.drafters.block.network import BlockModel
from tests import tiny

RECORDED = {
    name: tiny.REFERENCE / f"block-{name}"
    for name in ("zlab", "zlab2", "dflash", "dspark", "dflash2", "deepspec")
}
ANCHORS = np.array([3, 15])


def random_block(kind, vocabulary=3, **settings):
    """It reads a table's logits as features."""
    layer = {"num_hidden_layers": 1, "vocab_size": vocabulary, "hidden_size": vocabulary, "head_dim": 2}
    layer |= {"num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 4}
    raw = {
        "speculators_model_type": kind,
        "transformer_layer_config": layer,
        "aux_hidden_state_layer_ids": [0],
    }
    raw |= {"block_size": 4, "mask_token_id": 0, "draft_vocab_size": vocabulary, "markov_rank": 2}
    raw |= {"conv_group_size": 1, "selector_rank": 2, "selector_top_k": 2}
    model, random = (
        BlockModel(BlockConfig.read(raw | settings), "float32", tiny.backend()),
        np.random.default_rng(0),
    )
    weights = {name: random.normal(0.2, 0.7, shape) for name, shape in model.stored_shapes().items()}
    model.load_weights((weights | {"d2t": np.arange(model.config.draft_vocabulary)}).get)
    return BlockDrafter(model)


def drafted(decoder, tokens):
    """The logits and confidences of the drafts after each of ANCHORS, given the text's own tokens.

    The context comes in two ragged chunks, and a block is drafted between them, for the second to write over.
    """
    loop, rows = decoder._runner.loop, len(ANCHORS)
    drafter, active = loop.drafter, jnp.ones(rows, bool)

    @jax.jit
    def draft(params, tokens):
        def read(carry, bounds):
            (cache, state), (start, end) = carry, bounds
            span = Span(tokens[start[:, None] + jnp.arange(12)], start, end - start)
            _, features, cache = loop.target.forward(params.target, cache, span, drafter.taps)
            state = drafter.read_features(params.drafter, state, span, features)
            step_at, state = drafter.read_block(params.drafter, state, tokens[end], end, active, 99)
            steps = jax.lax.map(
                lambda k: step_at(k, tokens[end + k, None]), jnp.arange(drafter.model.config.drafts)
            )
            return (cache, state), jax.tree.map(
                lambda x: x[:, :, 0].swapaxes(0, 1), (steps.logits, steps.confidence)
            )

        bounds = np.array([[0, 0], [2, 5], ANCHORS], np.int32)
        empty = loop.target.init_cache(rows, 32), drafter.init(rows, 32)
        return jax.lax.scan(read, empty, (bounds[:-1], bounds[1:]))[1]

    return jax.tree.map(lambda x: np.asarray(x)[-1], draft(decoder.params, jnp.array(tokens)))
