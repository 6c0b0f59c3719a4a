"""Checks of single config values. Each takes the key, for its error, and gives the value in JSON's terms."""

import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from specjax.api.requests import checked_number
from specjax.utils.errors import SpecjaxError, suggestion

Limits = tuple[bool, float, float]  # whole numbers only, least, most
COUNT, POSITIVE = (True, 1, math.inf), (False, 1e-9, 1e9)
MAX_VALUES = 10_000


def listed(key: str, value: Any) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]
    if not 1 <= len(items) <= MAX_VALUES:
        raise SpecjaxError(f"{key} has {len(items):,} values; give from 1 to {MAX_VALUES:,}")
    return items


def text(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise SpecjaxError(f"{key} is {value!r:.80}; give a name as text")
    return os.fspath(value)


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SpecjaxError(f"{key} is {value!r:.80}; give True or False")
    return value


def choice(key: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SpecjaxError(f"{key} is {value!r:.80}; {suggestion(str(value), choices)}")
    return value


def is_none(value: Any) -> bool:
    return str(value).lower() == "none"


def optional(key: str, value: Any, limits: Limits) -> Any:
    return None if is_none(value) else checked_number(key, value, limits)


def count_or_all(key: str, value: Any) -> int | None:
    return None if str(value).lower() == "all" else optional(key, value, COUNT)


def _mapping(key: str, value: Any, example: str) -> Any:
    if not isinstance(value, Mapping | None):
        raise SpecjaxError(f"{key} is {value!r:.80}; give a dict like {example}")
    return value


def renaming(key: str, value: Any) -> dict[str, str]:
    names = _mapping(key, value, "{'writing': 'conversation'}") or {}
    return {text(key, old): text(key, new) for old, new in names.items()}


def mesh_sizes(key: str, value: Any) -> Any:
    return _mapping(key, value, "{'data': 1, 'model': 4}")
