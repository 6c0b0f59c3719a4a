"""What a request gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["eos", "stop", "length", "error"]


@dataclass(kw_only=True)
class Stats:
    """Nothing after the stop is counted, and compilation is in no other timer."""

    rounds: int = 0  # target passes after prefill
    plain_rounds: int = 0  # those of them in which nothing drafted, as when drafts did not pay
    proposed: int = 0
    accepted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of them that were not read again
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0  # rows of a batch share their rounds, and each is charged for all of them
    compile_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str  # the answer, without special tokens, the end token or the stop string
    reasoning: str | None = None  # the thought before it, if there was one
    tokens: list[int]  # new ids, up to the end token or the one that completed the stop string
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[float] | None = None  # the target's own for each token, before any processor or filter
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest in each token's place, best first
    seed: int = 0  # the same call with this seed gives the same result
    error: str | None = None  # why the prompt was skipped
