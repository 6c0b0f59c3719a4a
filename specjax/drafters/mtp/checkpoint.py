"""A prediction head's config, in the layout of `speculators`, and the head that a target keeps itself."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

from specjax.drafters.eagle.layouts import LAYER, speculators_section
from specjax.drafters.method import require_same, wrong_target
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.toy import Untrained
from specjax.models.config import ModelConfig, explained_config, require_setting
from specjax.models.families import parse_config, with_layers
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

MTP = "mtp"
FAMILIES = "qwen3_5_text", "qwen3_5_moe_text"
_OUTSIDE_THE_LAYER = {
    "input_proj": "fc",
    "final_layernorm": "norm",
    "token_layernorm": "pre_fc_norm_embedding",
    "hidden_layernorm": "pre_fc_norm_hidden",
}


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


def _in_target(name: str) -> str:
    part, _, rest = name.removeprefix("mtp_layers.0.").partition(".")
    return f"mtp.{_OUTSIDE_THE_LAYER.get(part, f'layers.0.{part}')}.{rest}"


def _no_head(target: Checkpoint, remedy: str) -> SpecjaxError:
    return SpecjaxError(f"{target.name!r} has no prediction head for {MTP!r} to name; {remedy}")


class NativeHead(Checkpoint):
    """Two of one target are equal, so that it is loaded once."""

    @explained_config()
    def __init__(self, target: Checkpoint) -> None:
        raw = {
            "speculators_model_type": MTP,
            "architectures": ["MTPDraftModel"],
            LAYER: with_layers(target.raw),
            "num_nextn_predict_layers": 1,
            "speculators_config": speculators_section(target, MTP, 3),
        }
        config = MtpConfig.read(raw)
        assert config is not None
        config = replace(config, quantisation=target.config.quantisation)
        vars(self).update(vars(target), name=MTP, raw=raw, config=config)
        self._target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NativeHead) and other._target is self._target

    def __hash__(self) -> int:
        return hash((MTP, self._target))

    def weights(self, expected: dict[str, tuple[int, ...]], fallback_weights: Any = None) -> Any:
        """Those of the target, which `fallback_weights` gives, under the names of `speculators`."""
        if not (stored := fallback_weights()).shapes("mtp."):
            raise _no_head(self._target, "fine-tunes often drop it, so use its base model, or another draft")
        with self._target._named_errors():
            stored.check({_in_target(name): shape for name, shape in expected.items()}, of_head=True)
        return SimpleNamespace(read=lambda name: stored.read(_in_target(name)))


def head_of(target: Checkpoint) -> Checkpoint:
    if target.config.family.startswith("gemma4"):
        raise _no_head(target, "give the hub id or folder of its assistant")
    given = target.config.family in FAMILIES and (target.raw.get("text_config") or target.raw)
    if not given or given.get("mtp_num_hidden_layers") == 0:
        raise _no_head(target, "use a Qwen3.5 that has one, or another draft such as 'lookup'")
    require_setting("mtp_num_hidden_layers", given.get("mtp_num_hidden_layers"), (1,))
    require_setting("mtp_use_dedicated_embeddings", given.get("mtp_use_dedicated_embeddings"), (False,))
    head = NativeHead(target)
    return Untrained(MTP, head) if isinstance(target, Untrained) else head
