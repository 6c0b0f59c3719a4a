"""Checks what a part gave, as the loop is traced. They cost nothing when it runs."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float32

from specjax.core.protocols import Draft, Metrics, PyTree, Verdict
from specjax.utils.errors import SpecjaxError


def require_shape(what: str, value: ArrayLike | None, wanted: tuple[int, ...], culprit: str) -> None:
    if value is not None and jnp.shape(value) != wanted:
        raise SpecjaxError(f"{what} has shape {jnp.shape(value)}, not {wanted}; mend {culprit}")


def _require_pair(given: object, kind: type, method: str) -> None:
    if not isinstance(given, tuple) or len(given) != 2 or not isinstance(given[0], kind):
        found = given[0] if isinstance(given, tuple) and len(given) == 2 else given
        wanted = f"a {kind.__name__}" if found is not given else f"({kind.__name__}, state)"
        raise SpecjaxError(f"`{method}` gave a {type(found).__name__}; make it return {wanted}")


def checked_draft(given: tuple[Draft, PyTree], shape: tuple[int, int, int]) -> tuple[Draft, PyTree]:
    _require_pair(given, Draft, "propose")
    for name in ("tokens", "valid", "parents", "logq"):
        wanted = shape if name == "logq" else shape[:2]
        require_shape(f"the draft's {name}", getattr(given[0], name), wanted, "`propose`")
    if jnp.ndim(given[0].steps):
        raise SpecjaxError("the draft's steps is an array; give one number for all the rows")
    return given


def checked_verdict(given: tuple[Verdict, PyTree], rows: int) -> tuple[Verdict, PyTree]:
    _require_pair(given, Verdict, "verify")
    for name in ("accepted", "token", "last"):
        require_shape(f"the verdict's {name}", getattr(given[0], name), (rows,), "`verify`")
    return given


def merged_metrics(rows: int, *of_parts: Metrics) -> dict[str, Float32[Array, " B"]]:
    merged = {}
    for metrics in of_parts:
        if not isinstance(metrics, dict) or not all(isinstance(name, str) for name in metrics):
            raise SpecjaxError("a part's metrics are not named; give a dict from names to arrays")
        for name, value in metrics.items():
            if name in merged:
                raise SpecjaxError(f"two parts report the metric {name!r}; rename one")
            if jnp.ndim(value):
                require_shape(f"the metric {name!r}", value, (rows,), "the part that reports it")
            merged[name] = jnp.full(rows, value, jnp.float32)
    return merged
