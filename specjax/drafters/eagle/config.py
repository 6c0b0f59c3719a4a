"""An EAGLE-3 head's architecture (Li et al., 2025), from a config that is nested or flat.

`speculators` writes the first; SpecForge, DeepSpec and ModelOpt write the second.
A key means what it does to vLLM and SGLang.
"""

import logging
import re
from dataclasses import dataclass, field, replace

from specjax.drafters.eagle import layouts
from specjax.drafters.eagle.layouts import FLAGS, LAYER, TAP_COUNT, TAPS, TARGET_LAYERS
from specjax.drafters.method import require_same, wrong_target
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.config import ModelConfig, read_flag, read_optional_size, read_size, require_setting
from specjax.models.families import parse_config
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

log = logging.getLogger(__name__)

_QWEN3 = ["Eagle3Qwen3ForCausalLM"], ["Qwen3Eagle3Model"]
_ROPE_KEYS = "rope_parameters", "rope_scaling"
_FLAT_ARCHITECTURES = re.compile("ForCausalLM|Eagle3DraftModel|Qwen3Eagle3Model")
# Settings that the engines honour in a draft, and the only values of them that we do.
FIXED: dict[str, tuple[object, ...]] = {
    "logit_scale": (1,),
    "rope_is_neox_style": (True,),
    "is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "parallel_drafting": (False,),
}
# The same for `eagle_config`, with None where any value will do. Most of its keys are ModelOpt's.
_IN_SECTION: dict[str, tuple[object, ...] | None] = {
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "parallel_draft_step": (1,),
    **dict.fromkeys((TAPS, "layer_ids", "norm_before_fc")),
    **dict.fromkeys(("next_layer_regular", "parallel_draft_heads_num_layers")),
}
# These are about the head, or are read here, and not by the layer's family.
_OF_THE_TAPS = TAPS, TAP_COUNT, TARGET_LAYERS, "target_layer_ids", "eagle_config"
_OF_THE_WINDOW = "layer_types", "sliding_window", "use_sliding_window", "max_window_layers"
_OF_THE_MODEL = "architectures", "auto_map", "draft_num_hidden_layers"
_OWN_KEYS = {*FLAGS, *FIXED, *_OF_THE_TAPS, *_OF_THE_WINDOW, *_OF_THE_MODEL}


@dataclass(frozen=True, kw_only=True)
class HeadConfig(ModelConfig):
    """The inherited fields describe its one layer."""

    draft_vocabulary: int
    target_hidden: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads; if empty, `fitted_to` gives the usual
    target_layers: int = field(default=0, compare=False)  # if the config says
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # one for each tap
    norm_output: bool = False  # the next step gets the state as the output layer does, normed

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
        require_same(
            name,
            target_hidden_size=(self.target_hidden, target.hidden),
            vocab_size=(self.vocabulary, target.vocabulary),
            num_target_layers=(self.target_layers or layers, layers),
        )
        if not 0 <= min(taps) <= max(taps) <= layers:
            raise wrong_target(name, f"taps layers {list(taps)}, and the target has {layers}")
        return replace(self, taps=taps)

    @staticmethod
    def read(raw: Json) -> "HeadConfig | None":
        if "speculators_model_type" in raw:
            return _from_nested(raw) if raw["speculators_model_type"] == "eagle3" else None
        is_head = "draft_vocab_size" in raw or "Eagle3" in str(raw.get("architectures"))
        return _from_flat(raw) if is_head else None


def usual_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


def taps_of_new_head(layers: int) -> tuple[int, ...]:
    """In a target of six layers or fewer, the usual three are not in order."""
    return usual_taps(layers) if layers > 6 else (0, layers)


def _from_nested(raw: Json) -> HeadConfig:
    for key in sorted(raw.keys() - set(FLAGS)):
        if "norm" in key and raw[key]:
            require_setting(key, raw[key], ())
    return _head({"draft_vocab_size": 32_000} | raw, raw[LAYER], read_taps(raw, TAPS))


def _from_flat(raw: Json) -> HeadConfig:
    section = raw.get("eagle_config") or {}
    if not _FLAT_ARCHITECTURES.search(str(raw.get("architectures") or "ForCausalLM")):
        require_setting("architectures", raw["architectures"], ([layouts.FLAT_ARCHITECTURE], *_QWEN3))
    for key, value in sorted(section.items()):
        if (allowed := _IN_SECTION.get(key, ())) is not None and (value or allowed):
            require_setting(f"eagle_config.{key}", value, allowed)
    # A list names each tap by the layer that it enters, or (adding 1) by the one that it leaves.
    lists = {
        TAPS: read_taps(raw, TAPS),
        f"eagle_config.{TAPS}": read_taps(section, TAPS, 1),
        "target_layer_ids": read_taps(raw, "target_layer_ids", 1),
        "eagle_config.layer_ids": read_taps(section, "layer_ids"),
    }
    stated = {key: tuple(sorted(taps)) for key, taps in lists.items() if taps}  # engines gather them in order
    if len(set(stated.values())) > 1:
        log.warning("The head's %s name different layers; using the first", " and ".join(stated))
    inner = {key: section[key] for key in ("norm_before_fc",) if key in section}
    return _head(raw | inner, raw, next(iter(stated.values()), ()))


def read_taps(given: Json, key: str, shift: int = 0) -> tuple[int, ...]:
    if not isinstance(ids := given.get(key) or [], list) or any(type(each) is not int for each in ids):
        raise ValueError(f"{key} is {ids!r:.40}, not a list of whole numbers")
    return tuple(each + shift for each in ids)


def _plain_layer(raw: Json) -> Json:
    """As a language model of one layer with no window. In a flat config, the architecture says of which."""
    if "speculators_model_type" in raw:
        layer = {"model_type": "qwen3"} | raw[LAYER]
    else:
        layer = raw | {"model_type": "qwen3" if raw.get("architectures") in _QWEN3 else "llama"}
    require_setting("model_type", layer["model_type"], ("llama", "qwen3"))
    ropes = {key: layouts.for_text(layer[key]) for key in _ROPE_KEYS if layer.get(key)}
    kept = {key: value for key, value in layer.items() if key not in _OWN_KEYS}
    return kept | ropes | {"tie_word_embeddings": False}


def _head(raw: Json, layer: Json, taps: tuple[int, ...]) -> HeadConfig:
    config = parse_config(_plain_layer(raw))
    require_setting("num_hidden_layers", len(config.layers), (1,))
    for key, allowed in (FIXED | {TAP_COUNT: (len(taps) or 3,)}).items():
        require_setting(key, (raw | layer).get(key), allowed)
    kind = (layer.get("layer_types") or ["full_attention"])[0]  # `sliding_window` alone has no effect
    require_setting("layer_types", kind, ("full_attention", "sliding_attention"))
    slides = kind == "sliding_attention" and layer.get("sliding_window") is not None
    window = read_size(layer, "sliding_window") if slides else 0
    flags: Json = {flag: read_flag(raw, flag) for flag in FLAGS}
    return HeadConfig(
        **vars(replace(config, layers=(replace(config.layers[0], window=window),))),
        draft_vocabulary=read_size(raw, "draft_vocab_size", config.vocabulary),
        target_hidden=read_size(raw, "target_hidden_size", config.hidden),
        taps=taps,
        target_layers=read_optional_size(raw, TARGET_LAYERS),
        **flags,
    )


def new_head(target: Checkpoint, taps: tuple[int, ...], vocabulary: int, kv_heads: int | None) -> Json:
    """The `speculators` config of a head whose layer is shaped like those of `target`."""
    layer, size = layouts.layer_like(target, kv_heads), min(vocabulary, target.config.vocabulary)
    return layouts.nested_config(target, layer, taps, size, dict.fromkeys(FLAGS, False))


def speculators_config(raw: Json, head: HeadConfig, target: Checkpoint) -> Json:
    """The config of a head in either layout, in that of `speculators`."""
    if head.target_hidden != head.hidden:
        raise SpecjaxError("the speculators layout cannot hold this head; train a new one")
    layer = layouts.complete_layer(_plain_layer(raw), head.layers[0].window)
    flags = {flag: getattr(head, flag) for flag in FLAGS}
    return layouts.nested_config(target, layer, head.taps, head.draft_vocabulary, flags)
