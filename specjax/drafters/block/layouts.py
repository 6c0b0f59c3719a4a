"""Writes the config of a new block draft, for other engines to read as well."""

from specjax.drafters.eagle.layouts import layer_like, speculators_section
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.files import Json


def new_config(
    target: Checkpoint,
    *,
    taps: list[int],
    layers: int,
    mlp: int,
    kv_heads: int | None,
    size: int,
    mask_token: int,
    vocabulary: int,
    markov_rank: int,
) -> Json:
    """In the layout of `speculators`. If z-lab's can hold the draft, its keys stand beside those."""
    layer = {key: value for key, value in layer_like(target, kv_heads).items() if key != "mlp_bias"}
    layer |= {"model_type": "qwen3", "num_hidden_layers": layers, "intermediate_size": mlp}
    layer |= {"layer_types": ["full_attention"] * layers, "attention_bias": True}  # to start attending nearby
    kind, is_dspark = "dspark" if markov_rank else "dflash", bool(markov_rank)
    block = {"block_size": size, "mask_token_id": mask_token}
    config = block | {
        "speculators_model_type": kind,
        "architectures": ["DSparkDraftModel" if is_dspark else "DFlashDraftModel"],
        "transformer_layer_config": layer,
        "draft_vocab_size": vocabulary,
        "aux_hidden_state_layer_ids": taps,
        "sample_from_anchor": is_dspark,
        "speculators_config": speculators_section(target, kind, size - 1 + is_dspark),
    }
    if is_dspark:
        heads = {"markov_rank": markov_rank, "markov_head_type": "vanilla"}
        return config | heads | {"enable_confidence_head": True, "confidence_head_with_markov": True}
    depth = len(target.config.layers)
    if vocabulary < target.config.vocabulary or taps[-1] == depth:
        return config
    own = block | {"target_layer_ids": [tap - 1 for tap in taps]}
    return layer | config | {"num_target_layers": depth, "dflash_config": own}
