"""A model's architecture, and what a family must say to get there from a Hugging Face checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from specjax.kernels.protocols import Activation
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

View = Callable[[np.ndarray], np.ndarray]
EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class LayerConfig:
    window: int = 0  # 0 is full attention
    frequencies: tuple[float, ...] | None = None  # RoPE's, if it has any
    activation: Activation = "silu"
    gated: bool = True


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocabulary: int
    context: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    epsilon: float
    tied: bool
    learned_positions: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False  # RMS-normalised queries and keys
    layer_norm: bool = False  # instead of RMS norm

    @property
    def extra_axes(self) -> dict[str, int]:
        """Named axes that only this kind of network has, with their sizes."""
        return {}


def _as_llama_names(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"model." * (name != OUTPUT) + name: value for name, value in weights.items()}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    describe: Callable[[Json], ModelConfig]  # from config.json, with transformers' defaults filled in
    # Our weights in one stored tensor, by name and in [out, in] order. The tensor's name has no prefix.
    views: Callable[[str], Mapping[str, View]] = lambda name: {name: np.asarray}
    # The other way: our weights as transformers expects them.
    published: Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]] = _as_llama_names
    depth_key: str = "num_hidden_layers"


def require_setting(key: str, value: object, allowed: tuple[object, ...]) -> None:
    if value is not None and value not in allowed:
        remedy = f"has {' or '.join(map(repr, allowed))}" if allowed else "does without it"
        raise SpecjaxError(f"the setting {key}={value!r:.80} is not supported; use a model that {remedy}")


def read_size(given: Json, key: str, default: int | None = None) -> int:
    value = default if given.get(key) is None else given[key]
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}, not a positive integer")
    return value
