"""A prediction head's architecture, from a config in the layout of `speculators`."""

from dataclasses import dataclass, replace
from typing import Self

from specjax.drafters.eagle.layouts import LAYER
from specjax.drafters.method import require_same, wrong_target
from specjax.models.config import ModelConfig, require_setting
from specjax.models.families import parse_config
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
        if target.family not in FAMILIES:
            raise wrong_target(name, f"is for a Qwen3.5 of width {self.hidden}")
        require_same(
            name, hidden_size=(self.hidden, target.hidden), vocab_size=(self.vocabulary, target.vocabulary)
        )
        return replace(self, taps=(len(target.layers),))

    @classmethod
    def read(cls, raw: Json) -> Self | None:
        if raw.get("speculators_model_type") != MTP:
            return None
        if not isinstance(raw.get(LAYER), dict):
            raise KeyError(LAYER)
        require_setting("num_nextn_predict_layers", raw.get("num_nextn_predict_layers"), (1,))
        require_setting(f"{LAYER}.model_type", raw[LAYER].get("model_type"), FAMILIES)
        target = parse_config(raw[LAYER])
        if not (layers := tuple(layer for layer in target.layers if not layer.is_recurrent)):
            raise ValueError("layer_types has no full_attention")
        return cls(**vars(replace(target, layers=layers[:1], tied=False)), taps=(len(target.layers),))
