"""Trains a draft for a target, and measures the gain in the decoding loop."""

import importlib
from typing import Any

_HOMES = {"Distillation": "results", "default_config": "config", "load": "results", "run": "runner"}
_HOMES |= {"Student": "students.protocol"}
_HOMES |= dict.fromkeys(("forward_kl", "reverse_kl", "jensen_shannon", "total_variation", "lk"), "losses")
__all__ = [*_HOMES, "plots"]


def __getattr__(name: str) -> Any:
    """Reading a run needs no JAX, so nothing is imported before it is used."""
    if name not in __all__:
        raise AttributeError(f"module 'specjax.distill' has no attribute {name!r}")
    module = importlib.import_module(f"specjax.distill.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
