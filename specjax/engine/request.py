"""One prompt with its settings, checked and tokenized."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specjax.core.extras import Extras
from specjax.core.grammars import TABLE_SIZES, Automaton
from specjax.core.logprobs import MOST_TOP
from specjax.engine.thoughts import Marks


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    budget: int  # new tokens, already cut to the context
    settings: Mapping[str, float]  # the fields of `sampling.Settings`
    seed: tuple[int, ...]  # two 32-bit words
    end_tokens: tuple[int, ...]
    stop: tuple[str, ...]
    error: str | None = None  # why the prompt was skipped; it then has no tokens and no budget
    named_seed: int = 0  # the caller's, from which `seed` was made
    logprobs: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_new_tokens: int = 0
    regex: str | None = None  # also what a JSON schema became
    automaton: Automaton | None = field(default=None, repr=False, compare=False)  # of `regex`, on the host
    has_twins: bool = False  # other samples of the same prompt
    thought_marks: Marks | None = None  # if a thought may come before the answer

    @property
    def extras(self) -> Extras:
        """In a few sizes, so that similar requests share a program."""
        adjusts = any((self.logit_bias, self.presence_penalty, self.frequency_penalty, self.min_new_tokens))
        entries = 0 if self.automaton is None else len(self.automaton.table)
        table_size = min(size for size in (0, *TABLE_SIZES) if size >= entries)
        return Extras(-1 if self.logprobs is None else self.logprobs and MOST_TOP, adjusts, table_size)
