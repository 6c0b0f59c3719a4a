"""Continuous batching: prompts queue, and take rows as they free up."""

import contextlib
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from specjax.core.loop import TRACE_ROUNDS, Loop, Round, State
from specjax.engine import memory
from specjax.engine.engine import Engine
from specjax.engine.outputs import Transcript
from specjax.utils.errors import SpecjaxError

# How long the loop may run before the host looks in: for streamed text and stop strings, and for Ctrl-C.
# Each call of a large batch faults its temporaries in again, which takes some 7 ms on a CPU.
WATCHED_SECONDS, UNWATCHED_SECONDS = 0.03, 1.0
HEADROOM = 128  # a cache starts with room for at least this many new tokens, and doubles when it fills


class Batch:
    """Rows that requests take and leave. At most `seats` of them are used."""

    def __init__(self, engine: Engine, seats: int, watched: bool) -> None:
        self.engine, self._seats, self._watched = engine, seats, watched
        self._rows = engine.rows_for(seats, seats)
        self.seated: dict[int, Transcript] = {}
        self.state: State | None = None
        self._max_rounds = 1

    @property
    def has_room(self) -> bool:
        return len(self.seated) < self._seats

    def admit(self, transcript: Transcript) -> None:
        engine, request = self.engine, transcript.request
        row = next(row for row in range(self._seats) if row not in self.seated)
        started, needed = engine.clock(), engine.capacity_for(len(request.prompt) + HEADROOM)
        with _charged(engine, [transcript]):
            engine.prepare(self._rows)
            if self._rows == 1:
                self.close()
                self.state = engine.prefilled(request, needed)
            else:
                self.state = engine.admit(self._with_capacity(needed), row, request)
        transcript.stats.prefill_seconds = engine.clock() - started
        self.seated[row], self._max_rounds = transcript, 1  # a first token is shown at once

    def _with_capacity(self, needed: int) -> State:
        if self.state is None:
            return self.engine.empty(self._rows, needed)
        return (
            self.engine.grow(self.state, needed) if needed > self.state.rows.tokens.shape[1] else self.state
        )

    def advance(self, max_rounds: int | None = None) -> list[Transcript]:
        """Runs some rounds, and gives the transcripts that finished or failed in them."""
        engine, seated = self.engine, dict(self.seated)
        with _charged(engine, list(seated.values())):
            needed = engine.capacity_for(max(len(t.request.prompt) + len(t.tokens) for t in seated.values()))
            started = engine.clock()
            self.state, trace, rounds = engine.run(
                self._with_capacity(needed), max_rounds or self._max_rounds
            )
            round_seconds = (engine.clock() - started) / rounds

        for row, transcript in seated.items():
            for done in range(rounds):
                record = jax.tree.map(operator.itemgetter((done, row)), trace)
                _transcribe(transcript, record, seconds=round_seconds, rows=len(seated))
                if transcript.finish_reason or transcript.failure:
                    del self.seated[row]
                    break
        self.state = engine.retire(
            self.state, [row for row, t in seated.items() if t.finish_reason == "stop"]
        )
        if any(transcript.failure for transcript in seated.values()):
            engine.drop_spare()
            self.state = None if self._rows == 1 else self.state
        self._max_rounds = _pace(engine.loop, round_seconds, self._watched)
        return [transcript for row, transcript in seated.items() if row not in self.seated]

    def close(self) -> None:
        if self.state is not None:
            self.engine.release(self.state)
        self.state = None


def serve(
    engine: Engine, transcripts: Sequence[Transcript], batch_size: int, streaming: bool = False
) -> Iterator[None]:
    """Fills in the transcripts, and yields whenever they have grown."""
    queue = deque(transcript for transcript in transcripts if not transcript.finish_reason)
    if not queue:
        return
    watched = streaming or any(transcript.request.stop for transcript in queue)
    batch = Batch(engine, min(batch_size, engine.rows_for(len(queue), batch_size)), watched)
    while queue or batch.seated:
        while queue and batch.has_room:
            batch.admit(queue.popleft())
        for transcript in batch.advance():
            if transcript.failure:
                raise SpecjaxError(f"prompt {transcripts.index(transcript) + 1}: {transcript.failure}")
        yield
    batch.close()


def _transcribe(transcript: Transcript, record: Round, **measured: Any) -> None:
    if record.failed:
        transcript.failure = "the target's logits are not finite; check its weights for NaN or infinity"
        return
    tokens, counts = record.tokens[: record.count].tolist(), (int(record.proposed), int(record.accepted))
    if min(tokens, default=0) < 0:
        raise SpecjaxError(f"the verifier gave the token id {min(tokens)}; mend `verify`")
    measured |= {"scored": int(record.scored), "width": int(record.width), "notes": record.notes}
    transcript.add_round(tokens, *counts, at_leaf=bool(record.at_leaf), **measured)


@contextlib.contextmanager
def _charged(engine: Engine, transcripts: list[Transcript]) -> Iterator[None]:
    """Charges any compilation inside to the requests that waited for it."""
    before = engine.compile_seconds
    with memory.explained_exhaustion():
        yield
    for transcript in transcripts:
        transcript.stats.compile_seconds += engine.compile_seconds - before


def _pace(loop: Loop, round_seconds: float, watched: bool) -> int:
    # Hosts must choose alike. And a row that is past its stop string sways the width, and so the sample.
    if jax.process_count() > 1 or (loop.policy and not loop.verifier.shares_noise):
        return 2 if watched else 16
    return max(1, min(TRACE_ROUNDS, int((WATCHED_SECONDS if watched else UNWATCHED_SECONDS) / round_seconds)))
