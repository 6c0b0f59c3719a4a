"""Continuous batching. A request is added to a queue, takes a row of the batch, and leaves when it ends.

`Engine.step` has the `Batch` prefill newcomers and launch the loop, which the `ModelRunner` runs on the
devices. The rounds that come back are added to each request's `RequestOutput`.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from specjax.engine.batch import Batch
from specjax.engine.outputs import RequestOutput
from specjax.engine.runner import ModelRunner
from specjax.utils.errors import SpecjaxError


class Engine:
    """The one serving loop, under `generate`, experiments and distillation."""

    def __init__(
        self, runner: ModelRunner, max_num_seqs: int, low_latency: bool = False, offline: bool = False
    ) -> None:
        """At most `max_num_seqs` requests run at once. With `low_latency`, steps are short.

        If `offline`, all requests are added before the first step. The engine then works ahead between steps,
        and moves the last answers to fewer rows.
        """
        self.batch, self.waiting = Batch(runner, max_num_seqs, low_latency), deque[RequestOutput]()
        self._offline, self._has_stops = offline, False

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.batch.running)

    def add(self, *outputs: RequestOutput) -> None:
        self.batch.enable_features_for([output.request for output in outputs])
        self.waiting += (output for output in outputs if not output.has_ended)
        self._has_stops |= any(output.request.params.stop for output in outputs)

    def admit(self) -> list[RequestOutput]:
        """Prefills as many waiting requests as there are free slots. `step` begins with this."""
        count = 0 if self.batch.calls else min(len(self.waiting), self.batch.free_slots)
        if admitted := [self.waiting.popleft() for _ in range(count)]:
            self.batch.admit(*admitted)
        return admitted

    def step(self, max_rounds: int | None = None) -> list[RequestOutput]:
        """Runs some rounds, and gives the outputs that finished or failed in them."""
        works_ahead = self._offline and self.batch.runner.runtime.overlaps
        # With a second call waiting behind the one that runs, the device never waits for the host. But the
        # device cannot see a stop string, and would run both calls past it.
        calls_in_flight = 2 if works_ahead and not self._has_stops else 1

        def keep_busy() -> None:
            self.admit()
            if self._offline and not self.waiting:
                self.batch.compact()
            while self.batch.running and len(self.batch.calls) < calls_in_flight:
                self.batch.launch(max_rounds)

        keep_busy()
        call = self.batch.collect()
        if works_ahead:
            keep_busy()
        return self.batch.record(call)

    def close(self) -> None:
        """Leaves the batch's memory, and a lone row's text, to later requests."""
        self.batch.close()


def serve(
    runner: ModelRunner, outputs: Sequence[RequestOutput], batch_size: int, streaming: bool = False
) -> Iterator[None]:
    """Fills in the outputs, and yields whenever they may have grown. Other calls may run between yields."""
    if not (pending := [output for output in outputs if not output.has_ended]):
        return
    low_latency = streaming or any(output.request.params.stop for output in pending)
    engine = Engine(
        runner, min(batch_size, runner.rows_for(len(pending), batch_size)), low_latency, offline=True
    )
    engine.add(*pending)
    while engine.has_work:
        with runner.runtime.lock:
            try:
                for output in engine.step():
                    if output.failure:
                        raise SpecjaxError(f"prompt {outputs.index(output) + 1}: {output.failure}")
                if not engine.has_work:
                    engine.close()
            except BaseException:  # as after Ctrl-C, when nobody will look whether the logits were finite
                runner.drop_caches()
                raise
        yield
