"""One prompt with its settings, checked and tokenized."""

from collections.abc import Mapping
from dataclasses import dataclass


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
