"""An assistant's architecture: a small Gemma 4 whose layers all read the target's caches."""

from dataclasses import dataclass, replace
from typing import Self

from specjax.models.config import LayerConfig, ModelConfig, read_size, require_setting
from specjax.models.families import parse_config
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

# By model_type: that of its text_config, and the width of its target if it states none.
_KINDS = {
    "gemma4_assistant": ("gemma4_text", 1536),
    "gemma4_unified_assistant": ("gemma4_unified_text", 3840),
}


@dataclass(frozen=True)
class AssistantConfig(ModelConfig):
    """Once it is fitted, each layer's `keys_from` is a layer of the target."""

    target_hidden: int = 0
    clusters: int = 0  # of tokens, if only the likeliest few clusters are scored
    top_clusters: int = 0
    taps: tuple[int, ...] = ()

    @property
    def extra_axes(self) -> dict[str, int]:
        widths = {"target": self.target_hidden, "pair": 2 * self.target_hidden}
        return widths | {"clusters": self.clusters, "ordering": self.vocabulary}

    def fitted_to(self, target: ModelConfig, name: str) -> Self:
        def kind(config: ModelConfig, layer: LayerConfig) -> tuple[int, ...]:
            return layer.window, config.sized_for(layer).kv_heads, config.sized_for(layer).head_dim

        lenders = {kind(target, x): index for index, x in enumerate(target.layers) if x.keys_from is None}
        if (target.family, target.hidden, target.vocabulary) != (
            self.family,
            self.target_hidden,
            self.vocabulary,
        ):
            cause = f"is for a Gemma 4 of width {self.target_hidden} with {self.vocabulary} tokens"
        elif any(kind(self, layer) not in lenders for layer in self.layers):
            cause = "reads caches with other windows or heads than the target's"
        else:
            layers = tuple(replace(layer, keys_from=lenders[kind(self, layer)]) for layer in self.layers)
            return replace(self, layers=layers, taps=(len(target.layers),))
        raise SpecjaxError(f"{name!r} {cause}; give the target that it was made for")


def is_assistant(raw: Json) -> bool:
    return raw.get("model_type") in list(_KINDS)


def parse_assistant(raw: Json) -> AssistantConfig:
    family, usual_width = _KINDS[raw["model_type"]]
    try:
        if not isinstance(text := raw.get("text_config"), dict):
            raise ValueError("text_config is missing")
        require_setting("quantization_config", raw.get("quantization_config"), ())
        require_setting("text_config.model_type", text.get("model_type"), (family,))
        for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
            require_setting(key, text.get(key), (0,))
        own = {"model_type": family, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        config, sizes = parse_config(text | own), [read_size(raw, "backbone_hidden_size", usual_width)]
        if raw.get("use_ordered_embeddings"):
            sizes += [
                read_size(raw, "num_centroids", 2048),
                read_size(raw, "centroid_intermediate_top_k", 32),
            ]
            if config.vocabulary % sizes[1] or sizes[2] > sizes[1]:
                raise ValueError(
                    "num_centroids must divide vocab_size, and reach centroid_intermediate_top_k"
                )
    except SpecjaxError:
        raise
    except ValueError as error:
        raise SpecjaxError(f"the config is not valid ({error}); mend config.json") from None
    layers = tuple(replace(layer, keys_from=0) for layer in config.layers)
    config = replace(config, layers=layers, tied=bool(raw.get("tie_word_embeddings", True)))
    width, clusters, top = (*sizes, 0, 0)[:3]
    return AssistantConfig(**vars(config), target_hidden=width, clusters=clusters, top_clusters=top)
