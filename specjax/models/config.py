"""A model's architecture, and helpers to read it from a config.json."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from specjax.kernels.operands import Activation
from specjax.kernels.quantised import Scheme
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"


class Frequencies(NamedTuple):
    """RoPE's, for each pair of channels that it turns."""

    values: tuple[float, ...]
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class LayerConfig:
    window: int = 0  # 0 is full attention
    frequencies: Frequencies | None = None
    activation: Activation = "silu"
    gated: bool = True
    is_recurrent: bool = False  # a gated delta rule, in place of attention
    is_sparse: bool = False  # it has experts
    keys_from: int | None = None  # the layer whose cache it reads, if it has none of its own
    values_from_keys: bool = False
    # Sizes that differ from the model's, or 0.
    kv_heads: int = 0
    head_dim: int = 0
    mlp: int = 0

    def axis(self, name: str) -> str:
        """A layer with sizes of its own has axes of its own."""
        sizes = self.kv_heads, self.head_dim, self.mlp
        return f"{name}:{sizes}" if any(sizes) else name


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top: int  # that each token chooses
    width: int
    renormalise: bool = True
    activation: Activation = "silu"
    bias: bool = False
    shared: int = 0  # the width of one more expert, which every token passes through

    def __post_init__(self) -> None:
        if self.top > self.count:
            raise ValueError(f"each token is to choose {self.top} of {self.count} experts")

    def expected(self, tokens: float) -> float:
        """How many of a layer's experts so many tokens activate, if they choose evenly and independently."""
        return self.count * (1 - (1 - self.top / self.count) ** tokens)


@dataclass(frozen=True)
class RecurrenceConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution


class Storage(NamedTuple):
    """How a checkpoint's files are quantised."""

    layout: str
    scheme: Scheme
    tiles: tuple[tuple[int, int], ...]  # the outputs and inputs that may share a scale
    left_out: tuple[str, ...] = ()  # patterns of modules

    def scheme_of(self, name: str) -> Scheme | None:
        """What to plan for. Once the files are read, they decide."""
        module = "model." * (name != OUTPUT) + name.removesuffix(".weight")
        return None if re.match("|".join(self.left_out), module) or self.scheme.group % 8 else self.scheme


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
    value_norm: bool = False  # RMS-normalised values, with no weight
    attention_gate: bool = False
    sinks: bool = False
    score_scale: float | None = None  # in place of 1 / sqrt(head_dim)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each sublayer adds
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    sandwich: bool = False  # a norm after each sublayer, as well as before
    layer_scalar: bool = False  # a weight that scales each layer's whole output
    per_layer_input: int = 0  # the width of an embedding that each layer has for itself
    experts: ExpertsConfig | None = None
    recurrence: RecurrenceConfig | None = None
    quantisation: Storage | None = None

    def sized_for(self, layer: LayerConfig) -> Self:
        kv_heads, head_dim = layer.kv_heads or self.kv_heads, layer.head_dim or self.head_dim
        return replace(self, kv_heads=kv_heads, head_dim=head_dim, mlp=layer.mlp or self.mlp)

    @property
    def extra_axes(self) -> dict[str, int]:
        """Named axes that only this kind of network has, with their sizes."""
        return {}


@contextlib.contextmanager
def explained_config() -> Iterator[None]:
    """For a reader of config.json, which may then take every key and type for granted."""
    try:
        yield
    except SpecjaxError:
        raise
    except Exception as error:  # transformers' validation raises many kinds
        cause = f"{error} is missing" if isinstance(error, KeyError) else brief(error)
        raise SpecjaxError(f"the config is not valid ({cause}); mend config.json") from None


def require_setting(key: str, value: object, allowed: tuple[object, ...]) -> None:
    if value is not None and value not in allowed:
        remedy = f"has {' or '.join(map(repr, allowed))}" if allowed else "does without it"
        raise SpecjaxError(f"the setting {key}={value!r:.80} is not supported; use a model that {remedy}")


def read_size(given: Json, key: str, default: int | None = None) -> int:
    value = default if given.get(key) is None else given[key]
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {value!r}, not a positive integer")
    return value


def read_optional_size(given: Json, key: str) -> int:
    return read_size(given, key) if given.get(key) else 0


def read_flag(given: Json, key: str, default: bool = False) -> bool:
    if (value := given.get(key)) and type(value) is not bool:
        raise ValueError(f"{key} is {value!r:.40}, not true or false")
    return default if value is None else bool(value)
