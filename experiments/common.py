"""What the experiment scripts share."""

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

__all__ = ["DRAFT", "TARGET", "machine", "save_json", "without_draft"]


def without_draft(loop: Loop) -> Loop:
    """The loop that `load(target)` gives, without a second copy of the weights."""
    return replace(loop, drafter=NoDrafter(), verifier=VERIFIERS["coupled"], width=0, policy=None)


def machine() -> dict[str, Any]:
    return describe() | {"jax": version("jax")}


def save_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(path, value)
