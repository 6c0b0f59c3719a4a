"""What the experiment scripts share."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from specjax.api.defaults import DEFAULT_DRAFT as DRAFT
from specjax.api.defaults import DEFAULT_TARGET as TARGET
from specjax.benchmark.measurements import REPEATS, best_seconds, random_weight
from specjax.core.loop import Loop
from specjax.core.protocols import Context, Draft, Drafter, PyTree
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.lookup import NoDrafter
from specjax.utils import files
from specjax.utils.machine import describe

__all__ = [
    "DRAFT",
    "REPEATS",
    "TARGET",
    "FreeDrafter",
    "best_seconds",
    "machine",
    "random_weight",
    "save_json",
    "without_draft",
]


class FreeDrafter(Drafter):
    """Always fills the draft, at no cost. Its tokens differ, as like tokens would choose like experts."""

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        return Draft((context.length[:, None] * width + jnp.arange(width)) % 256), state


def without_draft(loop: Loop) -> Loop:
    """The loop that `load(target)` gives, without a second copy of the weights."""
    return replace(loop, drafter=NoDrafter(), verifier=VERIFIERS["coupled"], width=0, policy=None)


def machine() -> dict[str, Any]:
    return describe() | {"jax": version("jax")}


def save_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_json(path, value)
