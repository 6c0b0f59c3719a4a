"""Checks of single values. Each takes the key, for its error, and gives the value in JSON's terms."""

import math
import numbers
import os
from collections.abc import Collection
from typing import Any

import numpy as np

from specjax.utils.errors import SpecjaxError, suggestion

Limits = tuple[bool, float, float]  # whole numbers only, least, most
COUNT = (True, 1, math.inf)
MAX_VALUES = 10_000
_FAR = 1e6
_RANGES: dict[str, Limits] = {
    "max_new_tokens": (True, 0, math.inf),
    "temperature": (False, 0, 1e6),
    "top_k": (True, 0, 2**31 - 1),
    "top_p": (False, 1e-30, 1),
    "min_p": (False, 0, 1),
    "repetition_penalty": (False, 1e-6, 1e6),
    "seed": (True, 0, math.inf),
    "gamma": (True, 0, 64),
    "batch_size": (True, 1, 2**16),
}


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def checked_number(name: str, value: Any, limits: Limits | None = None) -> Any:
    whole, least, most = limits or _RANGES[name]
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        span = _span(least, most, value if is_number else math.nan)
        raise SpecjaxError(f"{name} is {value!r:.80}; give a {'whole ' * whole}number{span}")
    return int(value) if whole else float(value)


def _span(least: float, most: float, value: float) -> str:
    """A bound that only keeps arithmetic sound is named just to a value that is past it."""
    low, high = (f"{x:,.0f}" if 1 <= abs(x) < 1e12 else f"{x:g}" for x in (least, most))
    has_top = most < _FAR or value > most
    if least <= -_FAR and not (has_top or value < least):
        return ""
    if 0 < least <= 1 / _FAR and not 0 < value < least:
        return " above 0" + f" and at most {high}" * has_top
    return f" from {low} " + (f"to {high}" if has_top else "up")


def checked_gamma(value: object) -> int | str:
    if isinstance(value, str) and value == "auto":
        return value
    try:
        return checked_number("gamma", value)
    except SpecjaxError as error:
        raise SpecjaxError(f"{error}, or 'auto'") from None


def listed(key: str, value: object) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]
    if not 1 <= len(items) <= MAX_VALUES:
        raise SpecjaxError(f"{key} has {len(items):,} values; give from 1 to {MAX_VALUES:,}")
    return items


def text(key: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise SpecjaxError(f"{key} is {value!r:.80}; give a name as text")
    return os.fspath(value)


def flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SpecjaxError(f"{key} is {value!r:.80}; give True or False")
    return value


def choice(key: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SpecjaxError(f"{key} is {value!r:.80}; {suggestion(str(value), choices)}")
    return value


def is_none(value: object) -> bool:
    return str(value).lower() == "none"


def optional(key: str, value: object, limits: Limits) -> Any:
    return None if is_none(value) else checked_number(key, value, limits)
