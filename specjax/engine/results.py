"""What a request gives back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from specjax.engine import display
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    import pandas as pd

FinishReason = Literal["eos", "stop", "length", "error"]


@dataclass(kw_only=True)
class Stats:
    """Counts and times of one request. Nothing after the stop is counted.

    Attributes:
        proposed, accepted: Draft tokens, on all the branches of a tree.
        prompt_tokens: With the chat template.
        prefill_seconds: Prompts that are prefilled together share the time by their lengths.
        compile_seconds: Waiting for compilation and for costs to be measured. It is in no other timer.
    """

    rounds: int = 0  # target passes after prefill
    plain_rounds: int = 0  # rounds with drafting turned off, as when it did not pay
    proposed: int = 0
    accepted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0  # rows of a batch share their rounds, and each is charged for all of them
    compile_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Result:
    """One answer. Its `text` is empty if the model has no tokenizer.

    Attributes:
        finish_reason: "eos", "stop", "length" or "error".
        stats: Its `Stats`.
        trace: With `trace=True`, a data frame with a row for each drafted token.

    Columns of the trace:
        round, node: Both count from 1. A round with no draft has no row.
        parent, depth: The node that it follows, where 0 is the root, and its distance from the root.
        token, text: Its id, and what that spells.
        p, q: Its probability under the target and the draft, before any processor or sampling setting. `q` is
            NaN if the drafter sets no `Draft.probs`, as with lookup.
        rank: Its place among the target's logits, from 1.
        accepted: Whether it is in the answer.
    """

    text: str  # the answer, without special tokens, the end token or the stop string
    reasoning: str | None = None  # the thought before it, if there was one
    tokens: list[int]  # new ids, up to the end token or the one that completed the stop string
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[float] | None = None  # for each token, as `logprobs_mode` says
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest in each token's place, best first
    seed: int = 0  # the same call with this seed gives the same result
    error: str | None = None  # why the prompt was skipped
    trace: "pd.DataFrame | None" = field(default=None, compare=False, repr=False)  # a row for each draft
    _pieces: list | None = field(default=None, compare=False, repr=False)  # of `text`, with their origins
    _own: list | None = field(default=None, compare=False, repr=False)  # the target's token in each round

    def _repr_html_(self) -> str | None:
        """In a notebook, a traced result shows its text coloured by how each token came about."""
        return None if self._pieces is None else display.coloured(self._pieces)

    def draw_round(self, number: int) -> display.Svg:
        """A traced round's drafts as a tree, with p and q, and the target's token. Rounds count from 1."""
        if self.trace is None or self._own is None or not 1 <= number <= self.stats.rounds:
            raise SpecjaxError(
                f"there is no traced round {number}; give trace=True, and 1 to {self.stats.rounds}"
            )
        drafts = self.trace[self.trace["round"] == number].to_dict("records")
        return display.tree(drafts, self._own[number - 1])
