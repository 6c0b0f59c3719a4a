"""Writes the configs that other engines read: that of `speculators` for vLLM, and a flat one for SGLang."""

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.hub import public_name
from specjax.models.families import FAMILIES, text_settings
from specjax.utils.files import Json

FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
TAPS, TAP_COUNT = "eagle_aux_hidden_state_layer_ids", "num_aux_hidden_states"
LAYER, TARGET_LAYERS = "transformer_layer_config", "num_target_layers"
FLAT_ARCHITECTURE = "LlamaForCausalLMEagle3"
_LAYER_KEYS = (
    "model_type",
    "num_hidden_layers",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
)


def for_text(rope: Json) -> Json:
    """A multimodal RoPE has a position for each axis of an image. In text they are all one."""
    kept = {key: value for key, value in rope.items() if not key.startswith("mrope")}
    return kept | {key: "default" for key in ("type", "rope_type") if kept.get(key) == "mrope"}


def complete_layer(layer: Json, window: int = 0) -> Json:
    """With transformers' defaults written out, as vLLM supplies none in the `speculators` layout."""
    given = text_settings(layer)
    rope = given["rope_parameters"]
    stated = {key: given[key] for key in _LAYER_KEYS if key in given} | {"tie_word_embeddings": False}
    # RoPE in both forms, for transformers before and since version 5.
    stated |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"]}
    stated |= {} if rope["rope_type"] == "default" else {"rope_scaling": rope}
    sliding = {"layer_types": ["sliding_attention"], "sliding_window": window, "use_sliding_window": True}
    return stated | sliding if window else stated


def layer_like(target: Checkpoint, kv_heads: int | None = None) -> Json:
    """One Llama layer in the sizes of the target's."""
    config, given = target.config, text_settings(target.raw)
    rope = given.get("rope_parameters") or {"rope_type": "default", "rope_theta": 10_000.0}
    rope = rope.get("sliding_attention") or rope.get("full_attention") or rope  # Gemma has one for each
    if rope["rope_type"] == "proportional":  # which no engine has for a Llama layer
        rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    kv_heads = kv_heads or config.kv_heads
    # transformers takes no Llama layer whose width its heads do not divide.
    heads = next((n for n in range(config.heads, 0, -kv_heads) if config.hidden % n == 0), config.heads)
    return complete_layer(
        {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "vocab_size": config.vocabulary,
            "hidden_size": config.hidden,
            "intermediate_size": config.mlp,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": config.head_dim,
            "max_position_embeddings": config.context,
            "rms_norm_eps": config.epsilon,
            "rope_parameters": {k: x for k, x in for_text(rope).items() if k != "partial_rotary_factor"},
        }
    )


def speculators_section(target: Checkpoint, algorithm: str, tokens: int) -> Json:
    """What goes under `speculators_config`. Its readers load the target by this name."""
    multimodal = target.raw.get("architectures") if "text_config" in target.raw else None
    return {
        "algorithm": algorithm,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": tokens}],
        "verifier": {
            "name_or_path": public_name(target.name).partition("@")[0],
            "architectures": multimodal or [FAMILIES[target.config.family].architecture],
        },
    }


def nested_config(
    target: Checkpoint, layer: Json, taps: tuple[int, ...], vocabulary: int, flags: dict[str, bool]
) -> Json:
    return {
        "speculators_model_type": "eagle3",
        "architectures": ["Eagle3DraftModel"],
        LAYER: layer | {TAP_COUNT: len(taps)},  # or vLLM takes it to be 3
        "draft_vocab_size": vocabulary,
        TAPS: list(taps),
        TARGET_LAYERS: len(target.config.layers),
        **flags,  # all of them, as readers disagree on their defaults
        "speculators_config": speculators_section(target, "eagle3", 3),
    }


def beyond_sglang(nested: Json) -> str | None:
    """Something in the head that SGLang would pass over in silence, or cannot give it."""
    layer, taps = nested[LAYER], nested[TAPS]
    found = {
        "norm_before_residual": nested["norm_before_residual"],
        "a qwen3 layer": layer["model_type"] == "qwen3",
        "a tap on the last layer's output": nested[TARGET_LAYERS] in taps,
        "taps that are not in rising order": taps != sorted(set(taps)),
    }
    found |= {key: layer.get(key) for key in ("attention_bias", "mlp_bias")}
    return next((name for name, is_set in found.items() if is_set), None)


def flat_config(nested: Json) -> Json:
    return nested[LAYER] | {
        "architectures": [FLAT_ARCHITECTURE],
        "draft_vocab_size": nested["draft_vocab_size"],
        "dtype": nested["dtype"],
        # vLLM names a tap by the layer that it enters, and SGLang by the one that it leaves.
        TAPS: nested[TAPS],
        "eagle_config": {TAPS: [tap - 1 for tap in nested[TAPS]], "use_aux_hidden_state": True},
        # To SpecForge, `norm_output: false` means something else than leaving it out.
        **{flag: True for flag in FLAGS if nested[flag]},
    }
