"""A run's folder: claimed for one config, shared by every host, logged to, and extended without loss."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from specjax.distill import results
from specjax.distill.results import CHECKPOINTS, DRAFT, ELSEWHERE, EVENTS, FORMAT, HELD_OUT, METRICS, RESULTS
from specjax.engine import hosts
from specjax.runs.manifests import MANIFEST, written_whole
from specjax.runs.provenance import sole_writer
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

LENGTH_KEYS = ("train.steps", "train.epochs")
SHARING_SECONDS = 10  # for a network file system to show one host's file to another


@contextlib.contextmanager
def held(folder: Path, option: str) -> Iterator[None]:
    """The first host makes the folder and locks it, and every other must see it."""
    with sole_writer(folder, option):
        if len(names := hosts.exchange(f".shared-{uuid.uuid4().hex}")) > 1:
            _require_shared(folder / names[0], option)
        yield


def _require_shared(marker: Path, option: str) -> None:
    hosts.on_first(lambda: files.write_atomically(marker, ""))
    try:
        deadline = time.monotonic() + SHARING_SECONDS
        while not os.path.exists(marker) and time.monotonic() < deadline:
            time.sleep(0.2)
        with hosts.failing_together():
            if not os.path.exists(marker) or not os.access(marker.parent, os.W_OK):
                raise SpecjaxError(
                    f"{str(marker.parent)!r} is not one folder that every process can write to; "
                    f"put {option} on a shared file system"
                )
    finally:
        if hosts.is_first():
            marker.unlink(missing_ok=True)


def write_folder(path: Path, contents: Mapping[str, str | bytes]) -> None:
    with written_whole(path) as folder:
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            files.write_atomically(folder / name, content)


class RunFolder:
    """For the first host, which holds the folder."""

    def __init__(self, path: Path) -> None:
        self.path, self._extends = path, 0  # the step at which the run had ended, if it is to go further

    def claim(self, inputs: Json, environment: Json, checkpoints: Iterable[Any]) -> bool:
        """Is there work to do? It changes nothing in a run that has ended."""
        path, config = self.path, inputs["config"]
        self._length = {key: config[key] for key in LENGTH_KEYS}
        stored = results.read_manifest(path) if (path / MANIFEST).exists() else {}
        outcome = stored and results.read_results(path, stored)
        if outcome and not self._length.items() <= stored["config"].items():
            self._extends = outcome["steps"]
            config = {key: value for key, value in config.items() if key not in LENGTH_KEYS}
        self._manifest = FORMAT.claim(path, inputs | {"config": config}, environment, checkpoints)
        if not outcome:
            self._reopen()
        elif self._extends:
            self._require_extensible(self._length["train.steps"])
        elif not (path / DRAFT).exists() and not (path / CHECKPOINTS).exists():
            cause = f"the run in {str(path)!r} has ended, and its draft and checkpoints are gone"
            raise SpecjaxError(f"{cause}; train {ELSEWHERE}")
        return not outcome or bool(self._extends) or not (path / DRAFT).exists()

    def begin(self, steps: int) -> int:
        """Once the number of steps is known. Gives the step from which the run was last extended, or 0."""
        if self._extends:
            self._require_extensible(steps)
            self._archive(self.path / results.EARLIER / str(self._extends))
            self._manifest["config"] |= self._length
            self._manifest.setdefault("extended", []).append(self._extends)
            self._reopen()
        return max(self._manifest.get("extended", []), default=0)

    def _reopen(self) -> None:
        """The manifest comes first: from then on, `read_results` knows the old results for what they are."""
        files.write_json(self.path / MANIFEST, self._manifest | {"format_version": FORMAT.version})
        with files.explained_writing(self.path):
            (self.path / RESULTS).unlink(missing_ok=True)

    def _require_extensible(self, steps: int | None) -> None:
        where = f"the run in {str(self.path)!r} ended at step {self._extends}"
        if steps is not None and steps <= self._extends:
            raise SpecjaxError(f"{where}, and this one has {steps}; ask for more, or train {ELSEWHERE}")
        if not (self.path / CHECKPOINTS / str(self._extends)).is_dir():
            raise SpecjaxError(f"{where}, and that checkpoint is gone; train {ELSEWHERE}")

    def _archive(self, folder: Path) -> None:
        if folder.exists():  # from an extension that was killed before it began
            return
        kept = [*map(self.path.joinpath, (MANIFEST, METRICS, RESULTS)), *(self.path / DRAFT).rglob("*")]
        with files.explained_writing(folder):
            write_folder(folder, {str(x.relative_to(self.path)): x.read_bytes() for x in kept if x.is_file()})


class MetricsLog:
    """JSON Lines, and the same numbers for TensorBoard. The first host writes them.

    It starts again from `step`. Later records were of work that a kill lost, and that will be done anew.
    """

    def __init__(self, folder: Path, step: int) -> None:
        self._folder = folder
        self.scores = dict(hosts.on_first(lambda: self._rewind(step)))  # held-out tokens per round, by step

    def _rewind(self, step: int) -> list[tuple[int, float]]:
        records = [record for record in results.read_metrics(self._folder) if record["step"] <= step]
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
