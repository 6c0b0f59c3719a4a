"""The records of one call's rounds, stacked."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.state import Round

TRACE_ROUNDS = 64  # the most rounds in one call of the loop


def empty_trace(shapes: list[Round]) -> Round:
    """Room for records of the widest shape, and for any width's metrics."""
    widest = max(shapes, key=lambda record: record.tokens.shape[1])
    widest = replace(widest, metrics={name: x for each in shapes for name, x in each.metrics.items()})
    return jax.tree.map(lambda field: jnp.zeros((TRACE_ROUNDS, *field.shape), field.dtype), widest)


def logged(trace: Round, index: Int[Array, ""], record: Round) -> Round:
    """A narrow round fills the low corner of its place. A part that was not called reports NaN."""

    def write(past: Array, new: Array) -> Array:
        missing = [(0, room - size) for room, size in zip(past.shape[1:], new.shape, strict=True)]
        return past.at[index].set(jnp.pad(new, missing))

    absent = dict.fromkeys(trace.metrics, jnp.full(record.count.shape, jnp.nan, jnp.float32))
    return jax.tree.map(write, trace, replace(record, metrics=absent | record.metrics))
