"""How other codebases count τ, so that a run's figure can stand beside a published one.

Both take an answer's first token from the prefill, and count no round for it. They differ in the last round.
"""

from dataclasses import replace
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Key

from specjax.core import stages
from specjax.core.protocols import Context, Draft, PyTree, Scores, Verdict, Verifier
from specjax.engine.outputs import RequestOutput

Protocol = Literal["eagle", "deepspec"]
UNCUT = "uncut_tokens"  # what a round would have given, had the answer not ended in it
SPEEDUPS = {"eagle": "spec_bench_speedup"}  # the column that has its formula, where that is not `speedup`


class FirstTokenAlone(Verifier):
    """Leaves an answer's first token to the target, so that later rounds begin where theirs do."""

    def __init__(self, inner: Verifier) -> None:
        self.inner, self.params = inner, inner.params
        self.shares_noise, self.takes_trees = inner.shares_noise, inner.takes_trees

    def init(self, rows: int, capacity: int) -> PyTree:
        return self.inner.init(rows, capacity)

    def verify_in_context(
        self,
        params: PyTree,
        state: PyTree,
        context: Context,
        draft: Draft,
        scores: Scores,
        keys: Key[Array, "B N"],
    ) -> tuple[Verdict, PyTree]:
        given = self.inner.verify_in_context(params, state, context, draft, scores, keys)
        verdict, state = stages.checked_verdict(given, len(keys))
        is_later = context.length != context.prompt_length
        return replace(
            verdict,
            accepted=verdict.accepted * is_later,
            token=jnp.where(is_later, verdict.token, stages.drawn(scores.logp[:, :1], keys[:, :1]).token),
            last=None if verdict.last is None else verdict.last * is_later,
            metrics=verdict.metrics | {UNCUT: verdict.accepted * is_later + 1},
        ), state


def tau_terms(output: RequestOutput, protocol: Protocol | None) -> tuple[int, int]:
    """A request's tokens and rounds. τ is the sum of the first over the sum of the second."""
    drafting = [each for each in output.rounds[bool(protocol) :] if each.width]
    # DeepSpec cuts a round at an end token but not at the limit. EAGLE never cuts one.
    is_uncut = protocol == "eagle" or (protocol == "deepspec" and output.finish_reason == "length")
    return sum(int(x.metrics.get(UNCUT, x.tokens)) if is_uncut else x.tokens for x in drafting), len(drafting)
