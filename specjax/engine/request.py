"""A prompt with its options, checked and tokenized, and the arrays that the loop reads for such requests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, cast

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from specjax.core.loop import LoopFeatures
from specjax.core.processors import TABLE_SIZES, Automaton, PenaltyParams
from specjax.core.protocols import PyTree, Span
from specjax.core.sampling import SamplingArrays
from specjax.core.state import Rows, State
from specjax.engine import hosts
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
        top, is_processed = (
            -1 if top is None else top and MOST_TOP_LOGPROBS,
            self.params.logprobs_mode != "raw",
        )
        return LoopFeatures(top, self.params.has_penalties, size, is_processed, self.params.trace)

    def with_params(self, **changes: Any) -> Self:
        return replace(self, params=replace(self.params, **changes))


class Shape(NamedTuple):
    rows: int
    capacity: int


def shape_of(state: State | Rows) -> Shape:
    return Shape(*(state.rows if isinstance(state, State) else state).tokens.shape)


def idle_rows(rows: int, capacity: int, logit_width: int) -> Rows:
    """Idle rows, as NumPy arrays that the host can fill in."""

    def full(value: float, dtype: DTypeLike, *shape: int) -> Array:
        return cast(Array, np.full((rows, *shape), value, dtype))

    return Rows(
        tokens=full(0, np.int32, capacity),
        length=full(1, np.int32),
        limit=full(1, np.int32),
        active=full(False, bool),
        seed=full(0, np.uint32, 2),
        settings=SamplingArrays(full(0, "f"), full(0, np.int32), full(1, "f"), full(0, "f"), full(1, "f")),
        is_end=full(False, bool, logit_width),
        seen=full(False, bool, logit_width),
        prompt_length=full(1, np.int32),
    )


def rows_of(requests: Sequence[Request | None], capacity: int, logit_width: int) -> Rows:
    """None is an idle row."""
    rows = idle_rows(len(requests), capacity, logit_width)
    host = SimpleNamespace(**vars(rows))  # the same arrays, without the types of a device's
    for row, request in enumerate(requests):
        if request is None:
            continue
        host.tokens[row, : len(request.prompt)] = request.prompt
        host.length[row], host.limit[row] = len(request.prompt), len(request.prompt) + request.budget
        host.active[row], host.seed[row], host.prompt_length[row] = True, request.key, len(request.prompt)
        host.is_end[row, list(request.end_tokens)] = host.seen[row, request.prompt] = True
        for name, value in request.params.filters.items():
            getattr(host.settings, name)[row] = value
    return rows


def request_params(requests: Sequence[Request | None], shapes: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
    """`ProcessorState.request_params`, in the given shapes."""
    every = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    for arrays, (row, request) in product(every, enumerate(requests)):
        if request is not None and isinstance(arrays, PenaltyParams):
            host, params = SimpleNamespace(**arrays._asdict()), request.params
            for token, bias in (params.logit_bias or {}).items():
                host.bias[row, token] = bias
            host.presence[row], host.frequency[row] = params.presence_penalty, params.frequency_penalty
            host.min_new_tokens[row] = params.min_new_tokens or 0
            host.is_end[row, list(request.end_tokens)] = True
        elif request is not None and request.automaton and isinstance(arrays, Automaton):
            for table, own in zip(arrays, request.automaton, strict=True):
                table[row, *map(slice, own.shape)] = own
    return every


def with_request_params(state: State, requests: Sequence[Request | None]) -> State:
    """Those of a new state are blank."""
    if state.processors is None:
        return state
    blank = state.processors.request_params
    own = jax.tree.map(
        lambda x, like: hosts.to_devices(x, like.sharding), request_params(requests, blank), blank
    )
    return replace(state, processors=replace(state.processors, request_params=own))


def prefill_tokens(request: Request | None) -> list[int]:
    """The first round reads the prompt's last token."""
    return request.prompt[:-1] if request else []


def chunk_of(texts: Sequence[list[int]], start: int, size: int) -> Span:
    """A text that has ended gets an empty span at its end."""
    tokens, parts = np.zeros((len(texts), size), np.int32), [text[start : start + size] for text in texts]
    for row, part in enumerate(parts):
        tokens[row, : len(part)] = part
    starts, counts = [min(start, len(text)) for text in texts], [len(part) for part in parts]
    return Span(*(cast(Array, np.asarray(field, np.int32)) for field in (tokens, starts, counts)))


def chunks_of(texts: Sequence[list[int]], size: int, first: int = 0) -> Iterator[Span]:
    return (chunk_of(texts, start, size) for start in range(first, max(map(len, texts)), size))
