"""Continuous batching: prompts queue, and take rows as they free up."""

from collections import deque
from collections.abc import Iterator, Sequence

from specjax.engine.batch import Batch
from specjax.engine.engine import Engine
from specjax.engine.outputs import RequestOutput
from specjax.utils.errors import SpecjaxError


def serve(
    engine: Engine, outputs: Sequence[RequestOutput], batch_size: int, streaming: bool = False
) -> Iterator[None]:
    """Fills in the outputs, and yields whenever they may have grown. Other calls may run between yields."""
    steps, has_more = _steps(engine, outputs, batch_size, streaming), True
    while has_more:
        with engine.turn:
            try:
                has_more = next(steps, False)
            except BaseException:  # as after Ctrl-C, when nobody will look whether the logits were finite
                engine.drop_spares()
                raise
        if has_more:
            yield


def _steps(
    engine: Engine, outputs: Sequence[RequestOutput], batch_size: int, streaming: bool
) -> Iterator[bool]:
    queue = deque(output for output in outputs if not output.finish_reason)
    if not queue:
        return
    has_stops = any(output.request.stop for output in queue)
    engine = engine.for_call([output.request for output in queue])
    batch = Batch(engine, min(batch_size, engine.rows_for(len(queue), batch_size)), streaming or has_stops)
    # With a second call waiting behind the one that runs, the device never waits for the host. But the
    # device cannot see a stop string, and would run both calls past it.
    calls_in_flight = 2 if engine.overlaps and not has_stops else 1

    def keep_busy() -> None:
        if queue and batch.has_room and not batch.calls:
            batch.admit(*(queue.popleft() for _ in range(min(len(queue), batch.room))))
        if not queue:
            batch.compact()
        while batch.running and len(batch.calls) < calls_in_flight:
            batch.launch()

    while queue or batch.running:
        keep_busy()
        call = batch.collect()
        if engine.overlaps:
            keep_busy()
        for output in batch.record(call):
            if output.failure:
                raise SpecjaxError(f"prompt {outputs.index(output) + 1}: {output.failure}")
        yield True
    batch.close()
