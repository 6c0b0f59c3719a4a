"""Cells take turns at serving the same conversations, and each request becomes a row of results."""

import gc
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from specjax.engine import hosts, memory
from specjax.engine.engine import Engine
from specjax.engine.outputs import RequestOutput
from specjax.study import folders, traffic
from specjax.study.bench import Bench, reached
from specjax.study.cells import Cell
from specjax.study.prompt_sets import Conversation
from specjax.study.protocols import Protocol, tau_terms
from specjax.utils.errors import OutOfMemoryError, SpecjaxError
from specjax.utils.files import Json

log = logging.getLogger(__name__)

# Conversations for each client before the next cell takes its turn. Fewer would leave a batch half empty.
WAVE_PER_CLIENT = 4
Outcome = tuple[Json, Json]  # a request's row of results, and its rounds


@dataclass(frozen=True)
class Wave:
    """Conversations that one cell serves without a break."""

    cell: Cell
    seed: int
    conversations: list[Conversation]

    @property
    def slots(self) -> int:
        """A conversation has one request under way at a time, so more rows would stay empty."""
        return min(self.cell.slots, len(self.conversations))

    def keys(self, each: Conversation) -> list[tuple]:
        """Of its turns, in the results."""
        turns = range(1, len(each.turns) + 1)
        return [(*self.cell.columns.values(), self.seed, each.prompt_id, turn) for turn in turns]


def _wave_count(cell: Cell, conversations: int) -> int:
    if cell.rate:  # a break would empty the queue, and hide an overload
        return 1
    if cell.concurrency == 1:
        return conversations
    return max(1, conversations // (WAVE_PER_CLIENT * cell.concurrency))


def plan(bench: Bench, cells: list[Cell], split: str) -> list[Wave]:
    """A workload's cells serve the same conversations one after another, and take turns at going first."""
    rivals = defaultdict(list)
    for cell in cells:
        rivals[cell.baseline].append(cell)
    waves = []
    for baseline, others in rivals.items():
        if not (conversations := [each for each in bench.conversations(baseline) if each.split == split]):
            continue
        size, count = len(conversations), _wave_count(baseline, len(conversations))
        order = [baseline, *others]
        for seed in bench.experiment["seed"]:
            for index in range(count):
                part = conversations[size * index // count : size * (index + 1) // count]
                waves += [((index + 0.5) / count, Wave(cell, seed, part)) for cell in order]
                order = order[1:] + order[:1]
    return [wave for _, wave in sorted(waves, key=lambda pair: pair[0])]


class Player:
    def __init__(self, bench: Bench, writer: folders.RunWriter) -> None:
        self.bench, self.writer = bench, writer
        self._answers = {tuple(key): answer for key, answer in hosts.on_first(writer.claim)}
        self._served, self._left, self._seconds, self._tick = 0, 0, 0.0, 0.0
        self._replayed: set[Cell] = (
            set()
        )  # they draft from their earlier answers, which a kill made them forget
        self._too_large: dict[Cell, str] = {}  # with the error

    def _missing(self, wave: Wave) -> int:
        return sum(key not in self._answers for each in wave.conversations for key in wave.keys(each))

    def play(self, waves: list[Wave], later: list[Wave]) -> None:
        self._left = sum(map(self._missing, waves + later))
        examples = {wave.cell: wave for wave in filter(self._missing, waves)}
        for wave in examples.values():
            self._attempt(self._warm_up, wave)
        waves = [wave for wave in waves if self._missing(wave) or wave.cell in self._replayed & {*examples}]
        if waves and not self._answers and all(wave.cell in self._too_large for wave in waves + later):
            raise OutOfMemoryError(self._too_large[waves[0].cell])  # there is no run to record
        for wave in waves:
            self._attempt(self._serve, wave)
            if cause := self._too_large.get(wave.cell):
                for each in wave.conversations:
                    for key in wave.keys(each):
                        self._record(key, each, _failure(cause))

    def _attempt(self, work: Callable[[Wave], None], wave: Wave) -> None:
        """A cell that runs out of memory is not tried again, and the others go on."""
        if wave.cell in self._too_large:
            return
        try:
            with memory.explained_exhaustion():
                return work(wave)
        except OutOfMemoryError as error:
            if jax.process_count() > 1:  # the others may be waiting for this one
                raise
            self._too_large[wave.cell] = str(error)
        gc.collect()  # its batch and its clients refer to each other

    def _serve(self, wave: Wave) -> None:
        cell, conversations = wave.cell, wave.conversations
        engine = self.bench.new_engine(cell, wave.slots, self.bench.experiment["prefix_cache"])
        arrivals = [0.0] * min(cell.concurrency, len(conversations))
        if cell.rate:
            seed = wave.seed, conversations[0].prompt_id
            arrivals = traffic.poisson_arrivals(cell.rate, len(conversations), *seed)
        self._tick = engine.batch.runner.clock()
        traffic.play(engine, [self._client(wave, each, engine) for each in conversations], arrivals)

    def _warm_up(self, wave: Wave) -> None:
        """A program's first calls are slow. And a cell that cannot run fails here, before any result."""
        cell, engine = wave.cell, self.bench.new_engine(wave.cell, wave.slots)
        engine.add(self.bench.new_output(cell, self.bench.warm_up_request(cell, 3)))
        while engine.has_work:
            engine.step()
        engine.close()
        if engine.batch.runner.params.history is not None:
            engine.batch.runner.history.clear()
            self._replayed.add(cell)

    def _client(self, wave: Wave, each: Conversation, engine: Engine) -> traffic.Client:
        answers: list[Any] = []
        for key in wave.keys(each):
            is_new = key not in self._answers
            # After a kill, a finished request runs again as load on the others, and keeps its first result.
            if is_new or wave.cell.concurrency != 1 or wave.cell in self._replayed:
                try:
                    if None in answers:
                        raise SpecjaxError("an earlier turn failed")
                    request = self.bench.request(wave.cell, wave.seed, each, answers)
                    output = self.bench.new_output(wave.cell, request)
                except SpecjaxError as error:
                    outcome = _failure(str(error))
                else:
                    times = yield output
                    outcome = _outcome(output, times, engine, self.bench.experiment["protocol"])
            if is_new:
                self._record(key, each, outcome)
                self._show_progress(engine)
            answers.append(self._answers[key])

    def _record(self, key: tuple, each: Conversation, outcome: Outcome) -> None:
        if key not in self._answers:
            about = dict(zip(self.writer.key, key, strict=True), category=each.category, split=each.split)
            hosts.on_first(lambda: self.writer.add(about | outcome[0], outcome[1]))
            self._answers[key], self._left = folders.answer_of(outcome[0]), max(self._left - 1, 0)

    def _show_progress(self, engine: Engine) -> None:
        now = engine.batch.runner.clock()
        self._served += 1
        self._seconds, self._tick = self._seconds + now - self._tick, now
        seconds, done = self._seconds / self._served * self._left, len(self._answers)
        left = f"{int(seconds // 3600)}:{time.strftime('%M:%S', time.gmtime(seconds))}"
        log.info("Request %d of %d, about %s left", done, done + self._left, left, extra={"lasting": True})


def _failure(cause: str) -> Outcome:
    return {"error": cause, "text": ""}, {}


def _outcome(
    output: RequestOutput, times: traffic.Times, engine: Engine, protocol: Protocol | None
) -> Outcome:
    if output.failure:
        return _failure(output.failure)
    result, records, pieces = output.result(), output.rounds, output.take_pieces()
    overlaps = [
        [] if r.notes is None else [round(float(x), 4) for x in r.notes[: reached(r)]] for r in records
    ]
    assert engine.batch.state is not None
    seconds = {
        "queue": times.admitted - times.arrived,
        "first_token": times.first_token - times.arrived,
        "latency": times.finished - times.arrived,
        "prefill": result.stats.prefill_seconds,
        "decode": result.stats.decode_seconds,
        "busy": result.stats.prefill_seconds + sum(record.seconds / record.rows for record in records),
        "compile": result.stats.compile_seconds,
    }
    row: Json = {"error": None, "finish_reason": result.finish_reason, "new_tokens": len(result.tokens)}
    row |= vars(result.stats) | {f"{name}_seconds": round(value, 7) for name, value in seconds.items()}
    row["tau_tokens"], row["tau_rounds"] = tau_terms(output, protocol)
    row |= {
        "scored": sum(record.scored for record in records),
        "reached": sum(map(len, overlaps)),
        "overlap": round(sum(map(sum, overlaps)), 4),
        "memory_bytes": engine.batch.runner.bytes_in_use(engine.batch.state),
        "process_peak_bytes": memory.peak_bytes(engine.batch.runner.mesh),
        "text": result.text,
        "tokens": result.tokens,
        "piece_lengths": [len(piece.text) for piece in pieces],
        "piece_origins": "".join(piece.origin[0] for piece in pieces),
    }
    if result.reasoning is not None:
        row["reasoning"] = result.reasoning
    rounds: Json = {name: [getattr(r, name) for r in records] for name in folders.ROUND_COUNTS}
    if names := sorted({name for record in records for name in record.metrics}):
        rounds["metrics"] = {name: [r.metrics.get(name, math.nan) for r in records] for name in names}
    return row, rounds | {"seconds": [round(record.seconds, 6) for record in records], "overlap": overlaps}
