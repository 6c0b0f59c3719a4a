"""A distillation's config, checked and frozen. docs/distillation.md explains each key."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from specjax.api.defaults import DEFAULT_TARGET
from specjax.distill.losses import LOSSES
from specjax.inputs import config_files
from specjax.utils import values as check
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import COUNT, POSITIVE, checked_number

NEW_HEAD = "eagle3"
_FROM_ZERO, _SHARE = (True, 0, 2**31), (False, 0, 1)
Check = Callable[[str, Any], Any]


def _key(default: Any, checked: Check, affects_result: bool = True) -> Any:
    return field(default=default, metadata={"check": checked, "affects_result": affects_result})


def _number(limits: check.Limits) -> Check:
    return partial(checked_number, limits=limits)


def _or_none(checked: Check) -> Check:
    return lambda key, value: None if check.is_none(value) else checked(key, value)


def _one_of(*choices: str) -> Check:
    return partial(check.choice, choices=choices)


def _layers(key: str, value: Any) -> tuple[int, ...]:
    layers = tuple(checked_number(key, item, _FROM_ZERO) for item in check.listed(key, value))
    if list(layers) != sorted(set(layers)):
        raise SpecjaxError(f"{key} is {value!r:.80}; give layer numbers in rising order, each once")
    return layers


@dataclass(frozen=True)
class HeadOptions:
    taps: tuple[int, ...] | None = _key(None, _or_none(_layers))
    vocabulary: int = _key(32_000, _number((True, 2, math.inf)))
    kv_heads: int | None = _key(None, _or_none(_number(COUNT)))
    unroll: int = _key(3, _number((True, 1, 16)))


@dataclass(frozen=True)
class DataOptions:
    prompts: str | None = _key(None, _or_none(check.text))
    given: str | None = _key(None, _or_none(check.text))
    count: int | None = _key(None, _or_none(_number(COUNT)))
    student_share: float = _key(0.0, _number(_SHARE))
    refresh: int = _key(256, _number(COUNT))
    max_new_tokens: int = _key(128, _number(COUNT))
    temperature: float = _key(0.0, _number((False, 0, 100)))
    cache_features: bool = _key(False, check.flag)
    batch_size: int = _key(24, _number((True, 1, 2**16)), affects_result=False)
    folder: str | None = _key(None, _or_none(check.text), affects_result=False)


@dataclass(frozen=True)
class TrainOptions:
    loss: str = _key("forward_kl", _one_of(*LOSSES))
    temperature: float = _key(1.0, _number((False, 0.01, 100)))
    epochs: float = _key(2.0, _number(POSITIVE))
    steps: int | None = _key(None, _or_none(_number(COUNT)))
    rows: int = _key(2, _number((True, 1, 2**16)))
    length: int = _key(512, _number((True, 8, 2**17)))
    accumulation: int = _key(1, _number((True, 1, 2**16)))
    optimiser: str = _key("adamw", _one_of("adamw", "muon"))
    learning_rate: float = _key(3e-4, _number((False, 0, 1e38)))
    warmup: float = _key(0.05, _number(_SHARE))
    weight_decay: float = _key(0.0, _number((False, 0, 100)))
    clip: float = _key(1.0, _number(POSITIVE))
    embeddings: bool = _key(False, check.flag)
    dtype: str = _key("auto", _one_of("auto", "bfloat16", "float32"))
    remat: bool = _key(True, check.flag, affects_result=False)
    save_minutes: float = _key(10.0, _number((False, 0, 1e9)), affects_result=False)


@dataclass(frozen=True)
class EvalOptions:
    held_out: int = _key(32, _number((True, 2, math.inf)))
    times: int = _key(6, _number(COUNT))
    gamma: int = _key(4, _number((True, 1, 64)))
    temperature: float = _key(0.0, _number((False, 0, 100)))
    max_new_tokens: int = _key(128, _number(COUNT))
    prompts: str | None = _key(None, _or_none(check.text))
    rename: dict[str, str] = _key(None, check.renaming)
    per_category: int | None = _key(None, check.count_or_all)
    focus: str | None = _key(None, _or_none(check.text))


@dataclass(frozen=True)
class Recipe:
    head: HeadOptions
    data: DataOptions
    train: TrainOptions
    eval: EvalOptions
    folder: Path  # the config's
    target: str = _key(DEFAULT_TARGET, check.text)
    student: str = _key(NEW_HEAD, check.text)
    layers: tuple[int, ...] | None = _key(None, _or_none(_layers))
    dtype: str = _key("bfloat16", _one_of("bfloat16", "float32"))
    mesh: Any = _key(None, check.mesh_sizes, affects_result=False)
    seed: int = _key(0, _number(_FROM_ZERO))

    def settings(self) -> dict[str, Any]:
        """What a run folder is known by, under dotted keys."""
        parts = {"": self} | {f"{name}.": getattr(self, name) for name in _SECTIONS}
        return {
            prefix + key.name: getattr(part, key.name)
            for prefix, part in parts.items()
            for key in fields(part)
            if key.metadata.get("affects_result")
        }


_SECTIONS = {"head": HeadOptions, "data": DataOptions, "train": TrainOptions, "eval": EvalOptions}


def _defaults(kind: Any) -> dict[str, Any]:
    return {key.name: key.default for key in fields(kind) if key.metadata}


def _checked(kind: Any, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    keys = [key for key in fields(kind) if key.metadata]
    return {key.name: key.metadata["check"](prefix + key.name, values[key.name]) for key in keys}


DEFAULTS = _defaults(Recipe) | {name: _defaults(kind) for name, kind in _SECTIONS.items()}


def default_config() -> ConfigDict:
    """Every key with its default. A config's `get_config` changes some, and returns it."""
    sections = {name: ConfigDict(DEFAULTS[name], type_safe=False) for name in _SECTIONS}
    return ConfigDict(DEFAULTS | sections, type_safe=False)


def read_recipe(config: Any, changes: Mapping[str, Any]) -> Recipe:
    folder, given = config_files.folder_and_values(config)
    if "draft" in given:
        raise SpecjaxError(
            "the config has the key 'draft', as those of `specjax run` do; here it is 'student'"
        )
    values = config_files.resolve(DEFAULTS, given, changes)
    sections = {name: kind(**_checked(kind, values[name], f"{name}.")) for name, kind in _SECTIONS.items()}
    recipe = Recipe(**sections, folder=folder, **_checked(Recipe, values))
    if recipe.eval.prompts is None and (recipe.eval.focus or recipe.eval.per_category or recipe.eval.rename):
        raise SpecjaxError("eval.focus, per_category and rename choose from a file; name it in eval.prompts")
    return recipe
