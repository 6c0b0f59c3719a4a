"""What the experiment scripts share."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from specjax.api.defaults import DEFAULT_DRAFT as DRAFT
from specjax.api.defaults import DEFAULT_TARGET as TARGET
from specjax.core.loop import Loop
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.none import NoDrafter
from specjax.utils import files
from specjax.utils.machine import describe

__all__ = ["DRAFT", "REPEATS", "TARGET", "best_seconds", "machine", "save_json", "without_draft"]

REPEATS = 3


def best_seconds(work: Callable[[], object]) -> float:
    """The first call compiles, and does not count."""
    return min(timeit.repeat(work, number=1, repeat=1 + REPEATS)[1:])


def without_draft(loop: Loop) -> Loop:
    """The loop that `load(target)` gives, without a second copy of the weights."""
    return replace(loop, drafter=NoDrafter(), verifier=VERIFIERS["coupled"], width=0, policy=None)


def machine() -> dict[str, Any]:
    return describe() | {"jax": version("jax")}


def save_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(path, value)
