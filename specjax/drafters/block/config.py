"""A block draft's architecture, from a config that is nested, as `speculators` writes it, or flat.

z-lab's `dflash`, SpecForge and ModelOpt keep its settings in `dflash_config`, and DeepSpec at the top.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from transformers import AutoConfig

from specjax.drafters.eagle.config import FIXED, read_taps
from specjax.drafters.eagle.layouts import layer_like, speculators_section
from specjax.drafters.method import require_same, wrong_target
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.config import ModelConfig, read_flag, read_optional_size, read_size, require_setting
from specjax.models.families import parse_config, text_settings
from specjax.utils.files import Json

LONGEST_BLOCK = 64
_HEADS = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}
_DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
# By `speculators_model_type`, with that package's defaults.
_SPECULATORS: dict[str, Json] = {
    "dflash": {},
    "dspark": _HEADS | {"sample_from_anchor": True},
    "dflash2": _DFLASH2 | {"sliding_window_non_causal": True},
}
_SCALES = "input_embedding_scale", "output_multiplier", "final_logit_softcapping"
_ARCHITECTURES = "DFlashDraftModel", "DFlash2DraftModel", "DSparkDraftModel", "Qwen3DSparkModel"
_BY_NAME = re.compile("DSpark|DFlash")
_FIXED = FIXED | {
    "projector_type": ("dflash", "dflash2", "dspark"),
    "attention_mode": ("gqa", "mha"),  # num_key_value_heads says the same
    "dspark_draft_topk": (),
}
# What a flat config may have in `dflash_config`, or at its top.
_SETTINGS = {"block_size", "mask_token_id", "target_layer_ids", "num_target_layers", *_SCALES, *_DFLASH2}
_SETTINGS |= {*_FIXED, *_HEADS, "markov_head_type", "confidence_head_alpha", "use_confidence_head"}
_SETTINGS |= {"causal", "use_swa", "swa_window_size", "sample_from_anchor", "shift_label"}
_NOT_OF_THE_LAYERS = {*_SETTINGS, "dflash_config", "auto_map", "is_causal", "mlp_bias"}


@dataclass(frozen=True, kw_only=True)
class BlockConfig(ModelConfig):
    """The inherited fields describe its Qwen3 layers."""

    layout: Literal["z-lab", "speculators", "DeepSpec"]
    size: int  # slots: the anchor, and then masks
    mask_token: int
    taps: tuple[int, ...]
    draft_vocabulary: int
    causal: tuple[bool, ...]  # for each layer, within the block
    anchor_predicts: bool = False  # then each slot gives the token after its own
    target_layers: int = 0  # if the config says
    input_scale: float = 1.0
    output_scale: float = 1.0
    output_cap: float = 0.0
    markov_rank: int = 0
    has_confidence: bool = False
    confidence_with_markov: bool = False
    conv_kernel_size: int = 0
    conv_group_size: int = 1
    selector_rank: int = 0
    selector_top_k: int = 0

    @property
    def drafts(self) -> int:
        return self.size - 1 + self.anchor_predicts

    @property
    def is_sequential(self) -> bool:
        """Does a draft's distribution depend on the draft before it?"""
        return bool(self.markov_rank or self.selector_rank)

    @property
    def taps_key(self) -> str:
        return "aux_hidden_state_layer_ids" if self.layout == "speculators" else "target_layer_ids"

    @property
    def extra_axes(self) -> dict[str, int]:
        return {
            "draft_vocabulary": self.draft_vocabulary,
            "features": self.hidden * len(self.taps),
            "rank": self.markov_rank or self.selector_rank,
            "one": 1,
            "evidence": self.hidden + self.markov_rank * self.confidence_with_markov,
            "sides": 2,
            "lags": self.conv_kernel_size,
            "kernels": 2 * self.conv_kernel_size * self.hidden // self.conv_group_size,
        }

    def fitted_to(self, target: ModelConfig, name: str) -> "BlockConfig":
        layers, shift = len(target.layers), self.layout != "speculators"
        require_same(
            name,
            hidden_size=(self.hidden, target.hidden),
            vocab_size=(self.vocabulary, target.vocabulary),
            num_target_layers=(self.target_layers or layers, layers),
        )
        # Where ids are transformers', the last would mean the final norm's output, which is not tapped.
        if not 0 <= min(self.taps) <= max(self.taps) <= layers - shift:
            ids = [tap - shift for tap in self.taps]
            offered = f"{-shift} to {layers - 2 * shift}"
            raise wrong_target(name, f"has {self.taps_key}={ids}, and this target offers {offered}")
        return self

    @staticmethod
    def read(raw: Json) -> "BlockConfig | None":
        is_nested = "speculators_model_type" in raw
        if is_nested and raw["speculators_model_type"] in list(_SPECULATORS):
            config = _speculators(raw)
        elif not is_nested and ("dflash_config" in raw or _BY_NAME.search(str(raw.get("architectures")))):
            config = _flat(raw)
        else:
            return None
        if not config.taps:
            raise ValueError(f"{config.taps_key} is empty, not a list of whole numbers")
        if not config.drafts or config.size > LONGEST_BLOCK:
            raise ValueError(f"block_size is {config.size}, not from 2 to {LONGEST_BLOCK}")
        if type(config.mask_token) is not int or not 0 <= config.mask_token < config.vocabulary:
            raise ValueError(f"mask_token_id is {config.mask_token!r:.40}, which is not a token")
        if any(0 < layer.window < config.size for layer in config.layers):
            raise ValueError("sliding_window is less than block_size")
        return config


def spread_taps(target_layers: int, count: int) -> tuple[int, ...]:
    """DFlash's choice: evenly from the second layer's output to that of the last but two."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (count - 1)) + 1 for i in range(count))


def _qwen3(layer: Json) -> Json:
    """Whatever model a config names, each package builds Qwen3 layers from it."""
    kept = {key: value for key, value in layer.items() if key not in _NOT_OF_THE_LAYERS}
    return kept | {"model_type": "qwen3", "architectures": None, "tie_word_embeddings": False}


def _backbone(layer: Json, given: Json, **fields: Any) -> BlockConfig:
    for key, allowed in _FIXED.items():
        require_setting(key, (layer | given).get(key), allowed)
    plain = parse_config(_qwen3(layer))
    require_setting("target_hidden_size", given.get("target_hidden_size"), (plain.hidden,))
    found: Json = {
        "size": read_size(given, "block_size"),
        "mask_token": given.get("mask_token_id"),
        "draft_vocabulary": read_size(given, "draft_vocab_size", plain.vocabulary),
        "causal": (False,) * len(plain.layers),
        "target_layers": read_optional_size(given, "num_target_layers"),
    }
    return BlockConfig(**vars(plain), **found | fields)


def _with_heads(config: BlockConfig, given: Json) -> BlockConfig:
    rank = read_optional_size(given, "markov_rank")
    require_setting("markov_head_type", given.get("markov_head_type") if rank else None, ("vanilla",))
    has_confidence = read_flag(given, "enable_confidence_head")
    with_markov = has_confidence and read_flag(given, "confidence_head_with_markov")
    if with_markov and not rank:
        raise ValueError("confidence_head_with_markov needs a markov_rank")
    return replace(
        config, markov_rank=rank, has_confidence=has_confidence, confidence_with_markov=with_markov
    )


def _as_dflash2(config: BlockConfig, given: Json) -> BlockConfig:
    sizes: Json = {key: read_size(given, key) for key in _DFLASH2}
    if config.hidden % sizes["conv_group_size"] or sizes["selector_top_k"] > config.vocabulary:
        raise ValueError("conv_group_size must divide hidden_size, and selector_top_k be at most vocab_size")
    require_setting("draft_vocab_size", config.draft_vocabulary, (config.vocabulary,))
    return replace(config, **sizes)


def _flat_kind(given: Json) -> str:
    """SpecForge says it by the architecture, and ModelOpt by `projector_type`."""
    name = (given.get("architectures") or ["Qwen3ForCausalLM"])[0].removeprefix("FSDP")
    require_setting("architectures", None if name == "Qwen3ForCausalLM" else name, _ARCHITECTURES)
    by_name = "dspark" if "DSpark" in name else "dflash2" if "DFlash2" in name else None
    return by_name or given.get("projector_type") or "dflash"


def _with_windows(raw: Json, given: Json) -> Json:
    """`use_swa` gives every layer a window, unless `layer_types` gives some of them one."""
    if not read_flag(given, "use_swa") and not given.get("swa_window_size"):
        return raw
    kinds = raw.get("layer_types") or ["full_attention"] * read_size(raw, "num_hidden_layers")
    if given.get("use_swa") and "sliding_attention" not in kinds:
        kinds = ["sliding_attention"] * len(kinds)
    window = read_size(given, "swa_window_size", raw.get("sliding_window"))
    return raw | {"layer_types": kinds, "use_sliding_window": True, "sliding_window": window}


def _causal(raw: Json, given: Json, layers: int) -> tuple[bool, ...]:
    """As in vLLM. With neither key, the layers whose type is sliding are, even if their window is off."""
    for key in ("is_causal", "causal"):
        if given.get(key) is not None:
            return (read_flag(given, key),) * layers
    if raw.get("layer_types") is None and given.get("use_swa"):
        return (False,) * layers
    return tuple(kind == "sliding_attention" for kind in text_settings(_qwen3(raw))["layer_types"])


def _flat(raw: Json) -> BlockConfig:
    own = raw.get("dflash_config") or {}
    given = {"block_size": 16} | raw | own
    kind = _flat_kind(given)
    is_deepspec = kind == "dspark" and "dflash_config" not in raw
    for layer_type in (raw.get("layer_types") or ()) if is_deepspec else ():
        require_setting("layer_types", layer_type, ("full_attention",))
    layout = "DeepSpec" if is_deepspec else "z-lab"
    config = _backbone(_with_windows(raw, given), given, layout=layout, taps=())
    for key in sorted(own.keys() - _SETTINGS):
        require_setting(f"dflash_config.{key}", own[key] or None, ())
    if given.get("target_layer_ids") is None:
        taps = spread_taps(read_size(given, "num_target_layers"), len(config.layers))
    else:
        taps = read_taps(given, "target_layer_ids", 1)
    anchor_predicts = read_flag(given, "sample_from_anchor", kind == "dspark")
    require_setting("shift_label", given.get("shift_label"), (anchor_predicts,))
    require_setting("dspark_bonus_anchor", given.get("dspark_bonus_anchor"), (not anchor_predicts,))
    scale, multiplier, cap = (float(given.get(key) or 0) for key in _SCALES)
    causal = _causal(raw, given, len(config.layers))
    config = replace(config, taps=taps, causal=causal, anchor_predicts=anchor_predicts)
    config = replace(config, input_scale=scale or 1, output_scale=multiplier or 1, output_cap=max(cap, 0))
    if kind != "dspark":
        return _as_dflash2(config, given) if kind == "dflash2" else config
    # SpecForge has a confidence head if it is trained, and ModelOpt's always reads the Markov head.
    is_modelopt = given.get("use_confidence_head")
    has_confidence = bool(given.get("confidence_head_alpha") or is_modelopt)
    implied = {"enable_confidence_head": has_confidence, "confidence_head_with_markov": is_modelopt}
    return _with_heads(config, implied | given)


def _speculators(raw: Json) -> BlockConfig:
    kind = raw["speculators_model_type"]
    given = {"block_size": 8} | _SPECULATORS[kind] | raw
    layer = {"model_type": "qwen3"} | raw["transformer_layer_config"]
    require_setting("model_type", layer["model_type"], ("qwen3", "llama"))
    if layer["model_type"] == "llama":  # its defaults differ, and it has no switch for windows
        layer = AutoConfig.for_model(**layer).to_dict() | {"use_sliding_window": True}
        layer["layer_types"] = layer.get("layer_types") or ["full_attention"] * layer["num_hidden_layers"]
    config = _backbone(
        layer,
        given,
        layout="speculators",
        taps=read_taps(given, "aux_hidden_state_layer_ids"),
        draft_vocabulary=read_size(given, "draft_vocab_size", 32_000),
        anchor_predicts=read_flag(given, "sample_from_anchor"),
    )
    both_ways = read_flag(given, "sliding_window_non_causal")
    config = replace(config, causal=tuple(bool(each.window) and not both_ways for each in config.layers))
    if kind == "dflash":
        return config
    return _with_heads(config, given) if kind == "dspark" else _as_dflash2(config, given)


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
    """A new draft's, in the layout of `speculators`. If z-lab's can hold it, its keys are there too."""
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
