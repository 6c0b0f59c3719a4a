"""A run's folder: claimed for one recipe, shared by every host, and extended without loss."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from specjax.distill import results
from specjax.distill.results import CHECKPOINTS, DRAFT, EARLIER, ELSEWHERE, FORMAT, METRICS, RESULTS
from specjax.engine import hosts
from specjax.runs import processes
from specjax.runs.folders import written_whole
from specjax.runs.manifests import MANIFEST
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

LENGTH_KEYS = ("train.steps", "train.epochs")
SHARING_SECONDS = 10  # for a network file system to show one host's file to another


@contextlib.contextmanager
def held(folder: Path, option: str) -> Iterator[None]:
    """The first host makes the folder and locks it, and every other must see it."""
    with processes.sole_writer(folder, option):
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


class RunFolder:
    """The caller holds the folder. The first host looks and writes, and tells the others."""

    def __init__(
        self, path: Path, inputs: Json, environment: Json, checkpoints: Iterable[object] = ()
    ) -> None:
        self._checkpoints = checkpoints
        self.path, self._inputs, self._environment = path, inputs, environment
        self._length = {key: inputs["config"][key] for key in LENGTH_KEYS}

    def claim(self) -> bool:
        """Is there work to do? It changes nothing in a run that has ended."""
        return hosts.on_first(self._claim)

    def _claim(self) -> bool:
        ended, is_longer = self._ended()
        manifest = self._manifest(is_longer)
        if ended is None:
            self._reopen(manifest)
        elif is_longer:
            self._require_extensible(ended, self._length["train.steps"])
        elif not (self.path / DRAFT).exists() and not (self.path / CHECKPOINTS).exists():
            raise SpecjaxError(
                f"the run in {str(self.path)!r} has ended, and its draft and checkpoints are gone; "
                f"train {ELSEWHERE}"
            )
        return ended is None or is_longer or not (self.path / DRAFT).exists()

    def begin(self, steps: int) -> int:
        """Once the number of steps is known. Gives the step from which the run was last extended, or 0."""
        return hosts.on_first(lambda: self._begin(steps))

    def _begin(self, steps: int) -> int:
        ended, is_longer = self._ended()
        if ended is not None and is_longer:
            self._require_extensible(ended, steps)
            self._archive(self.path / EARLIER / str(ended))
            manifest = self._manifest(is_longer)
            config, extended = manifest["config"] | self._length, [*manifest.get("extended", []), ended]
            self._reopen(manifest | {"config": config, "extended": extended})
        return max(results.read_manifest(self.path).get("extended", []), default=0)

    def _ended(self) -> tuple[int | None, bool]:
        """The step at which the stored run ended, if it has, and whether another length is asked for."""
        if not (self.path / MANIFEST).exists():
            return None, False
        manifest = results.read_manifest(self.path)
        if (outcome := results.read_results(self.path, manifest)) is None:
            return None, False
        return outcome["steps"], not self._length.items() <= manifest["config"].items()

    def _manifest(self, is_longer: bool) -> Json:
        config = {k: v for k, v in self._inputs["config"].items() if not (is_longer and k in LENGTH_KEYS)}
        return FORMAT.claim(
            self.path, self._inputs | {"config": config}, self._environment, self._checkpoints
        )

    def _reopen(self, manifest: Json) -> None:
        """The manifest comes first: from then on, `read_results` knows the old results for what they are."""
        files.write_json(self.path / MANIFEST, manifest | {"format_version": FORMAT.version})
        with files.explained_writing(self.path):
            (self.path / RESULTS).unlink(missing_ok=True)

    def _require_extensible(self, ended: int, steps: int | None) -> None:
        where = f"the run in {str(self.path)!r} ended at step {ended}"
        if steps is not None and steps <= ended:
            raise SpecjaxError(f"{where}, and this one has {steps}; ask for more, or train {ELSEWHERE}")
        if not (self.path / CHECKPOINTS / str(ended)).is_dir():
            raise SpecjaxError(f"{where}, and that checkpoint is gone; train {ELSEWHERE}")

    def _archive(self, folder: Path) -> None:
        if folder.exists():  # from an extension that was killed before it began
            return
        with written_whole(folder) as partial:
            for path in [
                *map(self.path.joinpath, (MANIFEST, METRICS, RESULTS)),
                *(self.path / DRAFT).rglob("*"),
            ]:
                if path.is_file():
                    copy = partial / path.relative_to(self.path)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    files.write_atomically(copy, path.read_bytes())
