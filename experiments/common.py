"""What the experiment scripts share."""

import math
import timeit
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax.api.defaults import DEFAULT_DRAFT as DRAFT
from specjax.api.defaults import DEFAULT_TARGET as TARGET
from specjax.core.loop import Loop
from specjax.core.protocols import Context, Draft, Drafter, PyTree
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.none import NoDrafter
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

REPEATS = 3


class FreeDrafter(Drafter):
    """Always fills the draft, at no cost. Its tokens differ, as like tokens would choose like experts."""

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        return Draft((context.length[:, None] * width + jnp.arange(width)) % 256), state


def random_weight(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Each row is the one before it, shifted. Drawing 8 billion numbers would take minutes."""
    if len(shape) == 1:
        return np.full(shape, name != "d2t", np.float32)
    rows, random = math.prod(shape[:-1]), np.random.default_rng(list(name.encode()))
    noise = random.uniform(-0.03, 0.03, rows + shape[-1]).astype(jnp.dtype(dtype))
    return np.lib.stride_tricks.sliding_window_view(noise, shape[-1])[:rows].reshape(shape)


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
