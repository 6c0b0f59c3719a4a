"""The record of a round, and those of one call of the loop, stacked."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.logprobs import Logprobs, Nodes
from specjax.core.protocols.spans import PyTree

TRACE_ROUNDS = 64  # the most rounds in one call of the loop


@struct.dataclass
class Round:
    """What a round did. Nothing past a row's end is counted, except in `scored` and `path`."""

    tokens: Int[Array, "B N"]
    count: Int[Array, " B"]  # of the tokens that were committed
    proposed: Int[Array, " B"]
    accepted: Int[Array, " B"]
    path: Int[Array, "B N"]  # the root and the accepted nodes, followed by zeros
    scored: Int[Array, " B"]  # nodes in the target's forward pass
    failed: Bool[Array, " B"]  # the target's logits were not finite, or the processors left no token
    steps: Int[Array, " B"]  # the drafter's forward passes
    width: Int[Array, " B"]  # the most drafts that the round could hold
    at_leaf: Bool[Array, " B"]  # in a tree, nothing was drafted after the last accepted node
    notes: PyTree = None  # from the loop's `trace_hook`
    metrics: dict[str, Float32[Array, " B"]] = struct.field(default_factory=dict)  # the parts' own, or NaN
    logprobs: Logprobs | None = None
    nodes: Nodes | None = None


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
