"""An EAGLE-3 head's architecture (Li et al., 2025), in the configs of `speculators` and of SpecForge."""

import os
from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.config import ModelConfig, read_size, require_setting
from specjax.models.families import FAMILIES, parse_config
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

_SPECULATORS_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_TAPS = "eagle_aux_hidden_state_layer_ids"
# SpecForge's configs are flat. These keys are not about the layer; the last is left over from Qwen's configs.
_SPECFORGE_KEYS = {"architectures", "eagle_config", "fc_norm", "norm_output", "max_window_layers"}


@dataclass(frozen=True, kw_only=True)
class HeadConfig(ModelConfig):
    """The inherited fields describe its one layer."""

    draft_vocabulary: int
    target_hidden: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads; if empty, `fitted_to` gives the usual
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # one for each tap
    norm_before_logits: bool = True
    norm_between_steps: bool = False

    @property
    def extra_axes(self) -> dict[str, int]:
        return {
            "draft_vocabulary": self.draft_vocabulary,
            "pair": 2 * self.hidden,
            "feature": self.target_hidden,
            "features": self.target_hidden * len(self.taps),
        }

    def fitted_to(self, target: ModelConfig, name: str) -> "HeadConfig":
        layers = len(target.layers)
        taps = self.taps or usual_taps(layers)
        if self.target_hidden != target.hidden:
            cause = f"reads features {self.target_hidden} wide, and the target's are {target.hidden}"
        elif self.vocabulary != target.vocabulary:
            cause = f"is for a vocabulary of {self.vocabulary:,}, and the target's is {target.vocabulary:,}"
        elif not 0 <= min(taps) <= max(taps) <= layers:
            cause = f"taps layers {list(taps)}, and the target has {layers}"
        else:
            return replace(self, taps=taps)
        raise SpecjaxError(f"the head {name!r} {cause}; use it with the target that it was trained for")


def usual_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def is_head(raw: Json) -> bool:
    if "speculators_model_type" in raw:
        return raw["speculators_model_type"] == "eagle3"
    return "draft_vocab_size" in raw


def parse_head(raw: Json) -> HeadConfig:
    try:
        return _from_speculators(raw) if "speculators_model_type" in raw else _from_specforge(raw)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise SpecjaxError(f"the head's config is not valid ({error!r:.120}); mend config.json") from None


def _head(raw: Json, layer: Json, taps: list[int], **flags: Any) -> HeadConfig:
    require_setting("model_type", layer.get("model_type"), ("llama", "qwen3"))
    config = parse_config(layer | {"architectures": None, "tie_word_embeddings": False})
    require_setting("num_hidden_layers", len(config.layers), (1,))
    if not all(type(tap) is int for tap in taps) or not all(type(flag) is bool for flag in flags.values()):
        raise ValueError(f"{_TAPS} must be whole numbers, and each norm flag true or false")
    return HeadConfig(
        **vars(config),
        draft_vocabulary=read_size(raw, "draft_vocab_size", 32_000),
        target_hidden=read_size(raw, "target_hidden_size", config.hidden),
        taps=tuple(taps),
        **flags,
    )


def _from_speculators(raw: Json) -> HeadConfig:
    for key in sorted(raw.keys() - set(_SPECULATORS_FLAGS)):
        if "norm" in key and raw[key]:
            require_setting(key, raw[key], ())
    flags = {flag: raw.get(flag, False) for flag in _SPECULATORS_FLAGS}
    flags["norm_between_steps"] = flags.pop("norm_output")
    layer = {"model_type": "qwen3"} | raw["transformer_layer_config"]
    return _head(raw, layer, raw.get(_TAPS) or [], **flags)


def _from_specforge(raw: Json) -> HeadConfig:
    layer = {key: value for key, value in raw.items() if key not in _SPECFORGE_KEYS}
    # It names each tap by the layer that it leaves.
    taps = [tap + 1 for tap in (raw.get("eagle_config") or {}).get(_TAPS) or []]
    flags = {"fc_norm": raw.get("fc_norm", False), "norm_before_logits": raw.get("norm_output", True)}
    return _head(raw, layer | {"model_type": "llama"}, taps, **flags)


def new_head(target: Checkpoint, taps: tuple[int, ...], vocabulary: int, kv_heads: int | None) -> Json:
    """The `speculators` config of a head whose layer is shaped like those of `target`."""
    config, given = target.config, AutoConfig.for_model(**target.raw).to_dict()
    rope = dict(given.get("rope_parameters") or {"rope_type": "default", "rope_theta": 10_000.0})
    layer = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": config.vocabulary,
        "hidden_size": config.hidden,
        "intermediate_size": config.mlp,
        "num_attention_heads": config.heads,
        "num_key_value_heads": kv_heads or config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context,
        "rms_norm_eps": config.epsilon,
        # The older spelling, which every version of transformers reads.
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }
    flags = dict.fromkeys(_SPECULATORS_FLAGS, False)
    return _speculators(target, layer, taps, min(vocabulary, config.vocabulary), flags)


def speculators_config(raw: Json, head: HeadConfig, target: Checkpoint) -> Json:
    """The config of a head in either layout, in that of `speculators`."""
    if not head.norm_before_logits or head.target_hidden != head.hidden:
        raise SpecjaxError("the speculators layout cannot hold this head; train a new one")
    others = _SPECFORGE_KEYS | {"draft_vocab_size", "target_hidden_size"}
    flat = {key: value for key, value in raw.items() if key not in others} | {"model_type": "llama"}
    values = head.norm_before_residual, head.norm_before_fc, head.fc_norm, head.norm_between_steps
    flags = dict(zip(_SPECULATORS_FLAGS, values, strict=True))
    return _speculators(
        target, raw.get("transformer_layer_config", flat), head.taps, head.draft_vocabulary, flags
    )


def _speculators(
    target: Checkpoint, layer: Json, taps: tuple[int, ...], vocabulary: int, flags: dict[str, bool]
) -> Json:
    name = os.path.abspath(target.name) if os.path.isdir(target.name) else target.name  # its reader loads it
    return {
        "speculators_model_type": "eagle3",
        "architectures": ["Eagle3DraftModel"],
        "transformer_layer_config": layer,
        "draft_vocab_size": vocabulary,
        _TAPS: list(taps),
        **flags,  # all of them, as readers disagree on their defaults
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {
                "name_or_path": name,
                "architectures": [FAMILIES[target.config.family].architecture],
            },
        },
    }
