"""Metrics as they come: JSON Lines, and the same numbers for TensorBoard. The first host writes them."""

import shutil
import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from specjax.distill.results import EVENTS, HELD_OUT, METRICS, read_metrics
from specjax.engine import hosts
from specjax.utils import files
from specjax.utils.files import Json


class MetricsLog:
    """Starts again from `step`. Later records were of work that a kill lost, and that will be done anew."""

    def __init__(self, folder: Path, step: int) -> None:
        self._folder = folder
        self.scores = dict(hosts.on_first(lambda: self._rewind(step)))  # held-out tokens per round, by step

    def _rewind(self, step: int) -> list[tuple[int, float]]:
        records = [record for record in read_metrics(self._folder) if record["step"] <= step]
        files.write_atomically(self._folder / METRICS, "".join(map(files.as_line, records)))
        with files.explained_writing(events := self._folder.resolve() / EVENTS):
            shutil.rmtree(events, ignore_errors=True)
            events.mkdir()
            # Not a SummaryWriter, whose thread dies with a traceback on a full disk.
            self._events = EventsWriter(str(events / "events"))
        for record in records:
            self._show(record)
        return [(each["step"], each["tokens_per_round"]) for each in records if each["kind"] == HELD_OUT]

    def add(self, kind: str, step: int, **values: float) -> None:
        record = {"kind": kind, "step": step, "time": round(time.time(), 1)} | values

        def write() -> None:
            files.append_record(self._folder / METRICS, record)
            self._show(record)

        hosts.on_first(write)
        if kind == HELD_OUT:
            self.scores[step] = values["tokens_per_round"]

    def _show(self, record: Json) -> None:
        when = {"step": record["step"], "wall_time": record.get("time")}
        with files.explained_writing(self._folder / EVENTS):
            for name, value in record.items():
                if name not in ("step", "time") and isinstance(value, int | float):
                    self._events.write_event(Event(summary=scalar(f"{record['kind']}/{name}", value), **when))
            self._events.flush()

    def close(self) -> None:
        if hosts.is_first():
            with files.explained_writing(self._folder / EVENTS):
                self._events.close()
