"""Exact speculative decoding in one compiled JAX loop.

The names in `__all__`, here and in `specjax.study` and `specjax.distill`, are the public interface. The
modules behind them are free to change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from specjax.engine.results import Result, Stats
from specjax.engine.sampling_params import SamplingParams
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from specjax.api.decoder import Decoder
    from specjax.api.loading import load
    from specjax.core.protocols import (
        Choice,
        Context,
        Draft,
        Drafter,
        Effort,
        Model,
        Policy,
        Processor,
        Span,
        Verdict,
        Verifier,
    )
    from specjax.core.verifiers import BlockVerifier, CoupledVerifier, TokenVerifier
    from specjax.drafters.eagle.drafter import HeadDrafter
    from specjax.drafters.lookup import LookupDrafter
    from specjax.drafters.model import ModelDrafter
    from specjax.drafters.wrapped import WrappedDrafter
    from specjax.engine.controller import Controller
    from specjax.study.runs import Run, load_run

__all__ = [
    "BlockVerifier",
    "Choice",
    "Context",
    "Controller",
    "CoupledVerifier",
    "Decoder",
    "Draft",
    "Drafter",
    "Effort",
    "HeadDrafter",
    "LookupDrafter",
    "Model",
    "ModelDrafter",
    "Policy",
    "Processor",
    "Result",
    "Run",
    "SamplingParams",
    "Span",
    "SpecjaxError",
    "Stats",
    "TokenVerifier",
    "Verdict",
    "Verifier",
    "WrappedDrafter",
    "load",
    "load_run",
]
_HOMES = {
    "api.decoder": ["Decoder"],
    "api.loading": ["load"],
    "core.verifiers": ["BlockVerifier", "CoupledVerifier", "TokenVerifier"],
    "drafters.eagle.drafter": ["HeadDrafter"],
    "drafters.lookup": ["LookupDrafter"],
    "drafters.model": ["ModelDrafter"],
    "drafters.wrapped": ["WrappedDrafter"],
    "engine.controller": ["Controller"],
    "study.runs": ["Run", "load_run"],
}

# We use transformers for tokenizers and configs, so its advice to install PyTorch would mislead.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def __getattr__(name: str) -> Any:
    """Imports JAX on first use, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "core.protocols")
    return getattr(importlib.import_module(f"specjax.{home}"), name)


def __dir__() -> list[str]:
    return __all__
