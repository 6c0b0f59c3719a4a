"""The rows of a batch: which request has which, and how many rows and cache slots there are."""

import contextlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import jax

from specjax.core.loop import Loop
from specjax.core.protocols.rounds import TRACE_ROUNDS
from specjax.core.state import State
from specjax.engine import memory, prefill
from specjax.engine.outputs import RequestOutput, record_rounds, tokens_of
from specjax.engine.request import Request, Shape, shape_of
from specjax.engine.runner import ModelRunner
from specjax.engine.transfer import Report

# How long the loop may run before the host looks in: for streamed text and stop strings, and for Ctrl-C.
# Each call of a large batch faults its temporaries in again, which takes some 7 ms on a CPU.
LOW_LATENCY_SECONDS, THROUGHPUT_SECONDS = 0.03, 1.0
HEADROOM = 128  # a cache starts with room for so many of the new tokens, and doubles when it fills
LONG_TAIL = 128  # tokens that answers must have left to be worth a program with fewer rows


class Call(NamedTuple):
    outputs: dict[int, RequestOutput]  # by their rows at its launch
    report: Future[Report]


class Batch:
    """Rows that requests take and leave. At most `max_num_seqs` of them are used.

    A call of the loop goes through `launch`, `collect` and `record`. Only `admit` and `compact` move a
    request to another row. A finished row stays in `state` until one of those two, or the next launch.
    """

    def __init__(self, runner: ModelRunner, max_num_seqs: int, low_latency: bool) -> None:
        self.runner, self._max_num_seqs, self._low_latency = runner, max_num_seqs, low_latency
        self._rows = runner.rows_for(max_num_seqs, max_num_seqs)
        self.running: dict[int, RequestOutput] = {}
        self.state: State | None = None
        self.calls: deque[Call] = deque()  # launched, and not yet collected
        self._lengths: dict[RequestOutput, int] = {}  # as collected, which may be ahead of what is recorded
        self._max_rounds = 1
        self._short_admissions = 0  # in a row, while half the cache would have done
        self._is_spoiled = False  # by values that are not finite
        self._kept_at_close: tuple[list[int], int] | None = None  # a lone row is handed over, not copied

    @property
    def free_slots(self) -> int:
        return self._max_num_seqs - len(self.running)

    @property
    def _shape(self) -> Shape:
        assert self.state is not None
        return shape_of(self.state)

    def enable_features_for(self, requests: Sequence[Request]) -> None:
        """Takes programs that have the features which these requests need."""
        fitted = self.runner.for_requests(requests)
        if fitted.loop.features != self.runner.loop.features:
            assert not self.running, "a batch's first requests must have all the features of its later ones"
            self.close()
        self.runner = fitted

    def admit(self, *outputs: RequestOutput) -> None:
        """Prefills them together. They share the time by the tokens that each had to prefill."""
        assert 0 < len(outputs) <= self.free_slots and not self.calls
        runner, lengths = self.runner, {output: len(output.request.prompt) for output in outputs}
        runner.runtime.receiver.wait()
        longest = max(length + min(HEADROOM, output.request.budget) for output, length in lengths.items())
        started, needed = runner.clock(), runner.capacity_for(longest)
        with self._charged(outputs):
            runner.prepare(self._rows)
            if self._rows == 1:
                self.close()
                state, found = prefill.prefilled(runner, outputs[0].request, 0, needed)
                self.state, rows, hits = jax.block_until_ready(state), [0], {0: found}
            else:
                state = self._reshaped(self._rows, self._capacity_on_admission(needed, len(outputs)))
                rows = self._free_rows(len(outputs))
                requests = {row: output.request for row, output in zip(rows, outputs, strict=True)}
                state, hits = prefill.admit(runner, state, requests)
                self.state = jax.block_until_ready(state)
        for row, output in zip(rows, outputs, strict=True):
            self.running[row], output.row = output, row
            output.stats.cached_tokens, output.max_written = hits.get(row, (0, 0))
        read = {output: lengths[output] - output.stats.cached_tokens for output in outputs}
        seconds_per_token = (runner.clock() - started) / sum(read.values())
        for output in outputs:
            output.stats.prefill_seconds = read[output] * seconds_per_token
        self._lengths |= lengths
        # A first token is shown at once. And a batch that has doubled may have far slower rounds.
        if self._low_latency or 2 * len(outputs) > len(self.running):
            self._max_rounds = 1

    def _free_rows(self, count: int) -> list[int]:
        """Each on the replica that has the fewest requests."""
        each, replicas = self._rows // self.runner.replicas, range(self.runner.replicas)
        free = [[row for row in range(n * each, (n + 1) * each) if row not in self.running] for n in replicas]
        return [max(free, key=len).pop(0) for _ in range(count)]

    def _capacity_on_admission(self, needed: int, newcomers: int) -> int:
        """Shrinking copies every row, as a batchful of admissions does, and so waits for that many."""
        if self.state is None:
            return needed
        runner, capacity = self.runner, self._shape.capacity
        enough = max(needed, runner.capacity_for(max(self._lengths.values(), default=0) + HEADROOM))
        self._short_admissions = self._short_admissions + newcomers if 2 * enough <= capacity else 0
        if self._short_admissions >= self._max_num_seqs:
            self._short_admissions = 0
            if not self.running or runner.can_shrink(self.state, self._rows, enough):
                return enough
        return max(needed, capacity)

    def _reshaped(self, rows: int, capacity: int) -> State:
        """Requests stay on their replicas, and in their rows if there are as many as before."""
        runner = self.runner
        if self.state is not None and self._shape == (rows, capacity):
            return self.state
        if self.state is None or not self.running:
            self.state = None  # before its successor is allocated
            return runner.empty(rows, capacity)
        moves, taken = {row: row for row in self.running}, Counter[int]()
        if rows != self._shape.rows:
            for row in sorted(self.running):
                replica = self._replica(row)
                moves[row] = replica * rows // runner.replicas + taken[replica]
                taken[replica] += 1
        self.state = runner.insert(runner.empty(rows, capacity, beside=self.state), self.state, moves)
        self.running = {moves[row]: output for row, output in self.running.items()}
        for row, output in self.running.items():
            output.row = row
        return self.state

    def _replica(self, row: int) -> int:
        return row * self.runner.replicas // self._shape.rows

    def compact(self) -> None:
        """For when no request waits: moves the last ones to fewer rows, if those get other widths."""
        if self.calls or not self.running or self.state is None:
            return
        runner, now, rows = self.runner, self._shape, self._rows_holding(self.running)
        if rows >= now.rows or runner.loop.widths(rows) == runner.loop.widths(now.rows):
            return
        lasting = [row for row, output in self.running.items() if self._tokens_left(output) >= LONG_TAIL]
        is_worth_it = lasting and self._rows_holding(lasting) == rows
        if is_worth_it and runner.can_shrink(self.state, rows, now.capacity):
            with self._charged(list(self.running.values())):
                jax.block_until_ready(self._reshaped(rows, now.capacity))
                runner.prepare(rows)

    def _rows_holding(self, rows: Iterable[int]) -> int:
        fullest = max(Counter(map(self._replica, rows)).values())
        return self.runner.replicas << (fullest - 1).bit_length()

    def _tokens_left(self, output: RequestOutput) -> int:
        return len(output.request.prompt) + output.request.budget - self._lengths[output]

    def launch(self, max_rounds: int | None = None) -> None:
        """A call that is launched behind another runs no round if a row ends in that one."""
        runner, outputs = self.runner, dict(self.running)
        with self._charged(outputs.values()):
            capacity = max(self._shape.capacity, runner.capacity_for(max(self._lengths.values())))
            state, live = self._reshaped(self._shape.rows, capacity), len(outputs) if self.calls else 0
            self.state, report = runner.launch(state, max_rounds or self._max_rounds, live)
        self.calls.append(Call(outputs, report))

    def collect(self) -> Call:
        """Waits for the oldest call, and frees the rows that ended in it."""
        call = self.calls.popleft()
        with memory.explained_exhaustion():
            report = call.report.result()
        for row, output in call.outputs.items():
            if output in self._lengths:
                self._lengths[output] = int(report.length[row])
                if not report.active[row]:
                    del self.running[row], self._lengths[output]
                    self.calls.clear()
                    if self.runner.prefixes.budget and not report.trace.failed.any():
                        self._keep(row, output, tokens_of(report, row), int(report.length[row]))
        if report.trace.failed.any():
            self.runner.drop_caches()
            self._is_spoiled = True
        if report.rounds:
            self._max_rounds = pace(self.runner.loop, report.seconds / report.rounds, self._low_latency)
        return call

    def record(self, call: Call) -> list[RequestOutput]:
        """Adds a collected call's rounds to its outputs, and gives those that finished or failed in it."""
        outputs = {row: output for row, output in call.outputs.items() if not output.has_ended}
        for row, output in outputs.items():
            record_rounds(output, call.report.result(), row, len(call.outputs))
        if stopped := [row for row, output in self.running.items() if output.has_ended]:
            assert self.state is not None
            self.state = self.runner.retire(self.state, stopped)
            for row in stopped:
                output = self.running.pop(row)
                unseen = len(self.calls) * TRACE_ROUNDS * (self.runner.loop.widest + 1)
                self._keep(row, output, [], self._lengths.pop(output) + unseen)
        ended = [output for output in outputs.values() if output.has_ended]
        for output in ended if self.runner.params.history is not None else ():
            self.runner.history.add(output.request.prompt, output.tokens)
        return ended

    def _keep(self, row: int, output: RequestOutput, unrecorded: list[int], length: int) -> None:
        """Offers a finished row to later prompts. On the device its text had at most `length` tokens."""
        runner, text = self.runner, (output.request.prompt + output.tokens + unrecorded)[:-1]
        max_written = max(output.max_written, length - 1)
        if self._is_spoiled or not runner.prefixes.wants(
            text, max_written, self._replica(row), output.request.params.n > 1
        ):
            return
        assert self.state is not None
        if self._rows == 1:
            self._kept_at_close = text, max_written
        else:
            with self._charged([output]):
                prefill.keep_row(runner, self.state, row, text, max_written)

    def close(self) -> None:
        # A call that ran on past a stop string is waited for only if its row is wanted.
        may_be_spoiled = self._is_spoiled or any(
            not self._kept_at_close or call.report.result().trace.failed.any() for call in self.calls
        )
        if self.state is not None and self._shape.rows == 1 and not may_be_spoiled:
            if self._kept_at_close:
                prefill.keep(self.runner, self.state, 0, *self._kept_at_close)
            else:
                self.runner.release(self.state)
        self.state, self._is_spoiled, self._kept_at_close = None, False, None
        self.calls.clear()

    @contextlib.contextmanager
    def _charged(self, outputs: Collection[RequestOutput]) -> Iterator[None]:
        """Charges any compilation inside to the requests that waited for it."""
        before = self.runner.clock.compile_seconds
        with memory.explained_exhaustion():
            yield
        for output in outputs:
            output.stats.compile_seconds += self.runner.clock.compile_seconds - before


def pace(loop: Loop, round_seconds: float, low_latency: bool) -> int:
    """The most rounds in the next call."""
    # Hosts must choose alike. And a row that is past its stop string sways the width, and so the sample.
    if jax.process_count() > 1 or (loop.policy is not None and not loop.verifier.shares_noise):
        return 2 if low_latency else 16
    return max(
        1,
        min(TRACE_ROUNDS, int((LOW_LATENCY_SECONDS if low_latency else THROUGHPUT_SECONDS) / round_seconds)),
    )
