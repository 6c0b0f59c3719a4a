"""What counts as time: compilation does not, and a call of the loop lasts as long as the device took."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from specjax.core.protocols import Round
from specjax.engine.transfer import Packed


class Clock:
    """Seconds on a clock that stands still during compilation."""

    def __init__(self) -> None:
        self.compile_seconds = 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self.compile_seconds

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        started = self()
        yield
        self.compile_seconds += self() - started


class Report(NamedTuple):
    """Of one call of the loop."""

    trace: Round  # stacked, of which the first `rounds` happened
    rounds: int
    active: Bool[np.ndarray, " B"]
    length: Int[np.ndarray, " B"]
    seconds: float


class Receiver:
    """Fetches and times the calls' reports, in the order of the calls."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "specjax-reports")
        self._latest: list[Future[Report]] = []
        self._idle_since = 0.0

    def receive(self, packed: Packed, launched: float, in_background: bool) -> Future[Report]:
        """A thread sees when the call ends, however long the caller is busy with other things."""
        if in_background:
            self._latest = [self._thread.submit(self._fetch, packed, launched)]
            return self._latest[0]
        self.wait()
        future = Future[Report]()
        future.set_result(self._fetch(packed, launched))
        return future

    def wait(self) -> None:
        """Until every call has ended, those that nobody will read included."""
        if self._latest:
            wait(self._latest)
            self._latest = []

    def _fetch(self, packed: Packed, launched: float) -> Report:
        trace, rounds, active, length = packed.fetched()
        started, self._idle_since = max(launched, self._idle_since), time.perf_counter()
        return Report(trace, int(rounds), active, length, self._idle_since - started)
