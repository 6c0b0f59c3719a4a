"""An assistant's architecture: a small Gemma 4 whose layers all read the target's caches."""

from dataclasses import dataclass, replace
from typing import Self

from specjax.drafters.method import require_same, wrong_target
from specjax.models.config import LayerConfig, ModelConfig, read_size, require_setting
from specjax.models.families import parse_config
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

        require_same(
            name,
            model_type=(self.family, target.family),
            backbone_hidden_size=(self.target_hidden, target.hidden),
            vocab_size=(self.vocabulary, target.vocabulary),
        )
        owners = {kind(target, x): index for index, x in enumerate(target.layers) if x.keys_from is None}
        if any(kind(self, layer) not in owners for layer in self.layers):
            raise wrong_target(name, "reads KV caches with other windows or heads than the target's")
        layers = tuple(replace(layer, keys_from=owners[kind(self, layer)]) for layer in self.layers)
        return replace(self, layers=layers, taps=(len(target.layers),))

    @classmethod
    def read(cls, raw: Json) -> Self | None:
        if raw.get("model_type") not in list(_KINDS):
            return None
        (family, usual_width), text = _KINDS[raw["model_type"]], raw.get("text_config")
        if not isinstance(text, dict):
            raise KeyError("text_config")
        require_setting("quantization_config", raw.get("quantization_config"), ())
        require_setting("text_config.model_type", text.get("model_type"), (family,))
        for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
            require_setting(key, text.get(key), (0,))
        own = {"model_type": family, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        config, width = parse_config(text | own), read_size(raw, "backbone_hidden_size", usual_width)
        clusters = top = 0
        if raw.get("use_ordered_embeddings"):
            clusters = read_size(raw, "num_centroids", 2048)
            top = read_size(raw, "centroid_intermediate_top_k", 32)
            if config.vocabulary % clusters or top > clusters:
                raise ValueError("num_centroids must divide vocab_size and reach centroid_intermediate_top_k")
        layers = tuple(replace(layer, keys_from=0) for layer in config.layers)
        config = replace(config, layers=layers, tied=bool(raw.get("tie_word_embeddings", True)))
        return cls(**vars(config), target_hidden=width, clusters=clusters, top_clusters=top)
