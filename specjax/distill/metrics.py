"""Metrics as they come: JSON Lines, and the same numbers as TensorBoard events."""

import shutil
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from specjax.distill.results import HELD_OUT, METRICS, read_metrics
from specjax.utils import files


class Journal:
    """Starts again from `step`. Later records were of work that a kill lost, and that will be done anew."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path, self._events_folder = folder / METRICS, folder / "tensorboard"
        self.records = [record for record in read_metrics(folder) if record["step"] <= step]
        files.write_atomically(self._path, "".join(map(files.as_line, self.records)))
        with files.explained_writing(self._events_folder):
            shutil.rmtree(self._events_folder, ignore_errors=True)
            self._events_folder.mkdir()
            self._events = RecordWriter(
                str(self._events_folder.resolve() / f"events.out.tfevents.{time.time():.0f}")
            )
            self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for record in self.records:
            self._show(record)

    def add(self, kind: str, step: int, **values: Any) -> None:
        record = {"kind": kind, "step": step, "time": round(time.time(), 1)} | values
        files.append_record(self._path, record)
        self.records.append(record)
        self._show(record)

    def _show(self, record: dict[str, Any]) -> None:
        with files.explained_writing(self._events_folder):
            for name, value in record.items():
                if name not in ("step", "time") and isinstance(value, int | float):
                    summary = scalar(f"{record['kind']}/{name}", value)
                    event = Event(wall_time=record.get("time"), step=record["step"], summary=summary)
                    self._events.write(event.SerializeToString())
            self._events.flush()

    def scores(self) -> dict[int, float]:
        """Held-out tokens per round, by step."""
        return {each["step"]: each["tokens_per_round"] for each in self.records if each["kind"] == HELD_OUT}

    def close(self) -> None:
        with files.explained_writing(self._events_folder):
            self._events.close()
