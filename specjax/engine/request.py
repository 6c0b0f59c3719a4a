"""One prompt with its options, checked and tokenized."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

from specjax.core.grammars import TABLE_SIZES, Automaton
from specjax.core.loop import LoopFeatures
from specjax.engine.sampling_params import MOST_TOP_LOGPROBS, SamplingParams
from specjax.engine.thoughts import Marks


@dataclass(frozen=True)
class Request:
    """In its `params` the model's defaults are filled in, and a JSON schema has become a `regex`."""

    prompt: list[int]
    params: SamplingParams
    key: tuple[int, ...] = (0, 0)  # two 32-bit words, from the seed and the request's place in its call
    error: str | None = None  # why the prompt was skipped; it then has no tokens and no budget
    thought_marks: Marks | None = None  # if a thought may come before the answer
    automaton: Automaton | None = field(default=None, repr=False, compare=False)  # of `regex`, on the host

    @property
    def budget(self) -> int:
        """New tokens, already cut to the context."""
        return self.params.max_new_tokens

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return tuple(cast(Sequence[int], self.params.eos_token_ids or ()))

    @property
    def features(self) -> LoopFeatures:
        """In a few sizes, so that similar requests share a program."""
        top, entries = self.params.logprobs, 0 if self.automaton is None else len(self.automaton.table)
        size = min(size for size in (0, *TABLE_SIZES) if size >= entries)
        return LoopFeatures(-1 if top is None else top and MOST_TOP_LOGPROBS, self.params.has_penalties, size)

    def with_params(self, **changes: Any) -> Self:
        return replace(self, params=replace(self.params, **changes))
