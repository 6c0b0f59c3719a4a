"""All that the loop takes: `Params`, which are the weights, and `State`, which is everything else."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int, UInt32

from specjax.core import sampling
from specjax.core.protocols import ProcessorState, PyTree

USUAL_ANSWER, ANSWER_PER_PROMPT_TOKEN = 128, 1 / 8  # a guess at an answer's tokens, from its prompt's


class Params(NamedTuple):
    """Each part's weights."""

    target: PyTree
    drafter: PyTree
    policy: PyTree = None
    verifier: PyTree = None
    processors: PyTree = None
    history: PyTree = None  # the decoder's earlier `Answers`, if anything reads them


@struct.dataclass
class Rows:
    """Each row's request, and how far it has got."""

    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    limit: Int[Array, " B"]  # the length at which the row stops
    active: Bool[Array, " B"]
    seed: UInt32[Array, "B 2"]
    settings: sampling.SamplingArrays
    is_end: Bool[Array, "B V"]
    seen: Bool[Array, "B V"]  # for the repetition penalty
    prompt_length: Int[Array, " B"]

    def draft_prefill_pays(self, break_even: Float32[Array, ""]) -> Bool[Array, ""]:
        """Are the answers likely to be long enough for the drafter to prefill these prompts now?"""
        answer = jnp.minimum(self.limit - self.length, USUAL_ANSWER + self.length * ANSWER_PER_PROMPT_TOKEN)
        return jnp.where(self.active, break_even * answer - self.length, 0).sum() >= 0


@struct.dataclass
class State:
    """The rows, and each part's state. Every array leads with B, so that a request can replace a row."""

    rows: Rows
    cache: PyTree  # the target's KV cache
    drafter: PyTree
    policy: PyTree = None
    verifier: PyTree = None
    processors: ProcessorState | None = None
