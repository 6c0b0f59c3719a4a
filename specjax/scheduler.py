"""Continuous batching: prompts queue, and take rows as they free up."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

import jax

from specjax import memory
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.loop import TRACE_ROUNDS, State
from specjax.transcript import Transcript

# How long the loop may run before the host looks in: for streamed text and stop strings, and for Ctrl-C.
WATCHED_SECONDS, UNWATCHED_SECONDS = 0.03, 0.5
HEADROOM = 128  # a cache starts with room for at least this many new tokens, and doubles when it fills


def serve(
    engine: Engine, transcripts: Sequence[Transcript], batch_size: int, streaming: bool = False
) -> Iterator[None]:
    """Fills in the transcripts, and yields whenever they have grown."""
    queue = deque(transcript for transcript in transcripts if not transcript.finish_reason)
    if not queue:
        return
    watched = streaming or any(transcript.request.stop for transcript in queue)
    seats: list[Transcript | None] = [None] * engine.rows_for(len(queue), batch_size)
    state: State | None = None
    capacity, max_rounds = 0, 1

    while queue or any(seats):
        for row in range(min(len(seats), batch_size)):
            if seats[row] is None and queue:
                seats[row] = newcomer = queue.popleft()
                with _charged(engine, [newcomer]):
                    state, capacity = _seat(engine, state, capacity, len(seats), row, newcomer)
        seated = {row: transcript for row, transcript in enumerate(seats) if transcript}
        assert state is not None

        with _charged(engine, list(seated.values())):
            needed = engine.capacity_for(max(len(t.request.prompt) + len(t.tokens) for t in seated.values()))
            started = engine.clock()
            if needed > capacity:
                state, capacity = engine.grow(state, needed), needed
            state, trace, rounds = engine.run(state, max_rounds)
            round_seconds = (engine.clock() - started) / rounds

        for row, transcript in seated.items():
            for done in range(rounds):
                if trace.failed[done, row]:
                    engine.drop_spare()
                    raise SpecjaxError(
                        f"prompt {transcripts.index(transcript) + 1}: the target's logits are not finite; "
                        "check its weights for NaN or infinity"
                    )
                tokens = trace.tokens[done, row, : trace.count[done, row]].tolist()
                transcript.add_round(tokens, int(trace.proposed[done, row]), int(trace.accepted[done, row]))
                transcript.stats.decode_seconds += round_seconds
                if transcript.finish_reason:
                    seats[row] = None
                    break
        state = engine.retire(state, [row for row, t in seated.items() if t.finish_reason == "stop"])
        max_rounds = _pace(round_seconds, watched)
        yield
    assert state is not None
    engine.release(state)


def _seat(
    engine: Engine, state: State | None, capacity: int, rows: int, row: int, transcript: Transcript
) -> tuple[State, int]:
    started = engine.clock()
    needed = engine.capacity_for(len(transcript.request.prompt) + HEADROOM)
    if rows == 1:
        if state is not None:
            engine.release(state)
        state, capacity = engine.prefilled(transcript.request, needed), needed
    else:
        if state is None:
            state, capacity = engine.empty(rows, needed), needed
        elif needed > capacity:
            state, capacity = engine.grow(state, needed), needed
        state = engine.admit(state, row, transcript.request)
    transcript.stats.prefill_seconds = engine.clock() - started
    return state, capacity


@contextlib.contextmanager
def _charged(engine: Engine, transcripts: list[Transcript]) -> Iterator[None]:
    """Charges any compilation inside to the requests that waited for it."""
    before = engine.compile_seconds
    with memory.explained_exhaustion():
        yield
    for transcript in transcripts:
        transcript.stats.compile_seconds += engine.compile_seconds - before


def _pace(round_seconds: float, watched: bool) -> int:
    if jax.process_count() > 1:  # hosts must choose alike, and their clocks do not
        return 2 if watched else 16
    return max(1, min(TRACE_ROUNDS, int((WATCHED_SECONDS if watched else UNWATCHED_SECONDS) / round_seconds)))
