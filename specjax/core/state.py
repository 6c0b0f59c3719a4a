"""What a round takes, and what it leaves behind."""

from typing import NamedTuple

from flax import struct
from jaxtyping import Array, Bool, Float32, Int, Key, UInt32

from specjax.core import sampling
from specjax.core.logprobs import Logprobs
from specjax.core.protocols import Context, Effort, PyTree, Steering


class Params(NamedTuple):
    target: PyTree
    drafter: PyTree
    policy: PyTree = None
    verifier: PyTree = None
    processors: PyTree = None


@struct.dataclass
class Rows:
    """Each row's request, and how far it has got."""

    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    limit: Int[Array, " B"]  # the length at which the row stops
    active: Bool[Array, " B"]
    seed: UInt32[Array, "B 2"]
    settings: sampling.Settings
    is_end: Bool[Array, "B V"]
    seen: Bool[Array, "B V"]  # for the repetition penalty

    def context(
        self, keys: Key[Array, "B N"] | None, vocabulary: int, effort: Effort | None = None
    ) -> Context:
        return Context(
            self.tokens, self.length, self.active, self.settings, self.seen, keys, vocabulary, effort
        )


@struct.dataclass
class State:
    """Every array leads with B, so that a new request can replace a finished row.

    Only `experience` does not: what the policy has learnt from all requests, lent for a call of the loop.
    """

    rows: Rows
    cache: PyTree
    drafter: PyTree
    policy: PyTree = None
    verifier: PyTree = None
    steering: Steering | None = None
    experience: PyTree = None


@struct.dataclass
class Round:
    """What a round did. Nothing past a row's end is counted, except in `scored`."""

    tokens: Int[Array, "B N"]
    count: Int[Array, " B"]
    proposed: Int[Array, " B"]
    accepted: Int[Array, " B"]
    scored: Int[Array, " B"]  # nodes that the target read
    failed: Bool[Array, " B"]  # the target's logits were not finite, or the processors left no token
    steps: Int[Array, " B"]  # the drafter's passes
    width: Int[Array, " B"]  # as the policy chose
    at_leaf: Bool[Array, " B"]  # in a tree, nothing was drafted after the last accepted node
    notes: PyTree = None
    metrics: dict[str, Float32[Array, " B"]] = struct.field(default_factory=dict)  # the parts' own, or NaN
    logprobs: Logprobs | None = None
