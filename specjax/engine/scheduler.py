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
from specjax.engine.outputs import RequestOutput
from specjax.utils.errors import SpecjaxError

# How long the loop may run before the host looks in: for streamed text and stop strings, and for Ctrl-C.
# Each call of a large batch faults its temporaries in again, which takes some 7 ms on a CPU.
WATCHED_SECONDS, UNWATCHED_SECONDS = 0.03, 1.0
HEADROOM = 128  # a cache starts with room for at least this many new tokens, and doubles when it fills


class Batch:
    """Rows that requests take and leave. At most `slots` of them are used."""

    def __init__(self, engine: Engine, slots: int, watched: bool) -> None:
        self.engine, self._slots, self._watched = engine, slots, watched
        self._rows = engine.rows_for(slots, slots)
        self.running: dict[int, RequestOutput] = {}
        self.state: State | None = None
        self._max_rounds = 1

    @property
    def has_room(self) -> bool:
        return len(self.running) < self._slots

    def admit(self, output: RequestOutput) -> None:
        engine, request = self.engine, output.request
        row = next(row for row in range(self._slots) if row not in self.running)
        started, needed = engine.clock(), engine.capacity_for(len(request.prompt) + HEADROOM)
        with _charged(engine, [output]):
            engine.prepare(self._rows)
            if self._rows == 1:
                self.close()
                self.state = engine.prefilled(request, needed)
            else:
                self.state = engine.admit(self._with_capacity(needed), row, request)
        output.stats.prefill_seconds = engine.clock() - started
        self.running[row], self._max_rounds = output, 1  # a first token is shown at once

    def _with_capacity(self, needed: int) -> State:
        if self.state is None:
            return self.engine.empty(self._rows, needed)
        return (
            self.engine.grow(self.state, needed) if needed > self.state.rows.tokens.shape[1] else self.state
        )

    def advance(self, max_rounds: int | None = None) -> list[RequestOutput]:
        """Runs some rounds, and gives the outputs that finished or failed in them."""
        engine, running = self.engine, dict(self.running)
        with _charged(engine, list(running.values())):
            needed = engine.capacity_for(max(len(t.request.prompt) + len(t.tokens) for t in running.values()))
            started = engine.clock()
            self.state, trace, rounds = engine.run(
                self._with_capacity(needed), max_rounds or self._max_rounds
            )
            round_seconds = (engine.clock() - started) / rounds

        for row, output in running.items():
            for done in range(rounds):
                record = jax.tree.map(operator.itemgetter((done, row)), trace)
                _record_round(output, record, seconds=round_seconds, rows=len(running))
                if output.finish_reason or output.failure:
                    del self.running[row]
                    break
        self.state = engine.retire(
            self.state, [row for row, t in running.items() if t.finish_reason == "stop"]
        )
        if any(output.failure for output in running.values()):
            engine.drop_spare()
            self.state = None if self._rows == 1 else self.state
        self._max_rounds = _pace(engine.loop, round_seconds, self._watched)
        return [output for row, output in running.items() if row not in self.running]

    def close(self) -> None:
        if self.state is not None:
            self.engine.release(self.state)
        self.state = None


def serve(
    engine: Engine, outputs: Sequence[RequestOutput], batch_size: int, streaming: bool = False
) -> Iterator[None]:
    """Fills in the outputs, and yields whenever they have grown."""
    queue = deque(output for output in outputs if not output.finish_reason)
    if not queue:
        return
    watched = streaming or any(output.request.stop for output in queue)
    batch = Batch(engine, min(batch_size, engine.rows_for(len(queue), batch_size)), watched)
    while queue or batch.running:
        while queue and batch.has_room:
            batch.admit(queue.popleft())
        for output in batch.advance():
            if output.failure:
                raise SpecjaxError(f"prompt {outputs.index(output) + 1}: {output.failure}")
        yield
    batch.close()


def _record_round(output: RequestOutput, record: Round, **measured: Any) -> None:
    if record.failed:
        output.failure = "the target's logits are not finite; check its weights for NaN or infinity"
        return
    tokens, counts = record.tokens[: record.count].tolist(), (int(record.proposed), int(record.accepted))
    if min(tokens, default=0) < 0:
        raise SpecjaxError(f"the verifier gave the token id {min(tokens)}; mend `verify`")
    measured |= {"scored": int(record.scored), "width": int(record.width), "notes": record.notes}
    measured["metrics"] = {name: float(value) for name, value in record.metrics.items()}
    output.add_round(tokens, *counts, at_leaf=bool(record.at_leaf), **measured)


@contextlib.contextmanager
def _charged(engine: Engine, outputs: list[RequestOutput]) -> Iterator[None]:
    """Charges any compilation inside to the requests that waited for it."""
    before = engine.compile_seconds
    with memory.explained_exhaustion():
        yield
    for output in outputs:
        output.stats.compile_seconds += engine.compile_seconds - before


def _pace(loop: Loop, round_seconds: float, watched: bool) -> int:
    # Hosts must choose alike. And a row that is past its stop string sways the width, and so the sample.
    if jax.process_count() > 1 or (loop.policy and not loop.verifier.shares_noise):
        return 2 if watched else 16
    return max(1, min(TRACE_ROUNDS, int((WATCHED_SECONDS if watched else UNWATCHED_SECONDS) / round_seconds)))
