"""A prediction head's architecture, from a config in the layout of `speculators`."""

from dataclasses import dataclass, replace
from typing import Self

from specjax.drafters.eagle.layouts import LAYER
from specjax.models.config import ModelConfig, require_setting
from specjax.models.families import parse_config
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

MTP = "mtp"
FAMILIES = "qwen3_5_text", "qwen3_5_moe_text"


@dataclass(frozen=True)
class MtpConfig(ModelConfig):
    """The target's, with one of its attention layers alone."""

    taps: tuple[int, ...] = ()  # the output of the target's last layer

    @property
    def extra_axes(self) -> dict[str, int]:
        return {"pair": 2 * self.hidden}

    def fitted_to(self, target: ModelConfig, name: str) -> Self:
        if (target.hidden, target.vocabulary) != (
            self.hidden,
            self.vocabulary,
        ) or target.family not in FAMILIES:
            raise SpecjaxError(
                f"{name!r} is for a Qwen3.5 of width {self.hidden} with {self.vocabulary} tokens; "
                "give the target that it came from"
            )
        return replace(self, taps=(len(target.layers),))


def is_mtp(raw: Json) -> bool:
    return raw.get("speculators_model_type") == MTP


def parse_mtp(raw: Json) -> MtpConfig:
    if not isinstance(raw.get(LAYER), dict):
        raise SpecjaxError(f"the config is not valid ({LAYER} is missing); mend config.json")
    require_setting("num_nextn_predict_layers", raw.get("num_nextn_predict_layers"), (1,))
    require_setting(f"{LAYER}.model_type", raw[LAYER].get("model_type"), FAMILIES)
    target = parse_config(raw[LAYER])
    layers = tuple(layer for layer in target.layers if not layer.is_recurrent)[:1]
    if not layers:
        raise SpecjaxError("the config is not valid (layer_types has no full_attention); mend config.json")
    return MtpConfig(**vars(replace(target, layers=layers, tied=False)), taps=(len(target.layers),))
