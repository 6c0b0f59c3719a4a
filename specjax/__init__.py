"""Exact speculative decoding in one compiled JAX loop.

The names in `__all__`, here and in `specjax.study` and `specjax.distill`, are the public interface. The
modules behind them are free to change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from specjax.engine.results import Result, Stats
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from specjax.api.decoder import Decoder
    from specjax.api.loading import load
    from specjax.core.protocols import Context, Draft, Drafter, Span, Verdict, Verifier
    from specjax.study.runs import Run, load_run

__all__ = [
    "Context",
    "Decoder",
    "Draft",
    "Drafter",
    "Result",
    "Run",
    "Span",
    "SpecjaxError",
    "Stats",
    "Verdict",
    "Verifier",
    "load",
    "load_run",
]

# We use transformers for tokenizers and configs, so its advice to install PyTorch would mislead.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def __getattr__(name: str) -> Any:
    """Imports JAX on first use, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    homes = {"load": "api.loading", "Decoder": "api.decoder", "load_run": "study.runs", "Run": "study.runs"}
    return getattr(importlib.import_module(f"specjax.{homes.get(name, 'core.protocols')}"), name)


def __dir__() -> list[str]:
    return __all__
