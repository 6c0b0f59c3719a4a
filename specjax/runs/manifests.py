"""A run's folder is known by its manifest, and a run resumes only as itself. It needs no JAX."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specjax.models.checkpoints.fingerprints import last_change
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json
from specjax.utils.values import is_none

if TYPE_CHECKING:
    from specjax.models.checkpoints.checkpoint import Checkpoint

MANIFEST = "manifest.json"
_SAMPLES, _SAMPLE_BYTES = 1024, 4096
Manifest = Json


@dataclass(frozen=True)
class RunFormat:
    name: str
    version: int  # the newest that this release reads
    command: str  # that writes such folders
    outputs: tuple[str, ...]  # what a run would replace in a folder that is not its own
    causes: Mapping[str, str]  # for each input beside the config, what it means that it differs
    remedy: str = "choose another --out"
    implied: Mapping[str, Any] = field(default_factory=dict)  # keys of the config that older runs lack

    def read(self, folder: Path) -> Manifest:
        where = repr(str(folder))
        if not (folder / MANIFEST).is_file():
            raise SpecjaxError(f"{where} has no {MANIFEST}; give a folder that `{self.command}` wrote")
        manifest = files.read_json(folder / MANIFEST)
        if manifest.get("format") != self.name or type(version := manifest.get("format_version")) is not int:
            raise SpecjaxError(
                f"{where} holds something other than a run of `{self.command}`; choose another folder"
            )
        if version > self.version:
            raise SpecjaxError(
                f"{where} is in format {version}, and this release reads up to {self.version}; "
                "upgrade specjax"
            )
        if not isinstance(manifest.get("config"), dict):
            raise SpecjaxError(f"{str(folder / MANIFEST)!r} has lost its config; restore it")
        return manifest

    def claim(
        self, folder: Path, inputs: Json, environment: Json, checkpoints: Iterable["Checkpoint"] = ()
    ) -> Manifest:
        """The manifest to write, for a new run or a resumed one. The caller holds the folder's lock.

        `inputs` has the `config`. What the stored run did not record, being older, is recorded from here on.
        """
        inputs, environment = json.loads(json.dumps([inputs, environment], default=int))
        if not (folder / MANIFEST).exists():
            if any((folder / name).exists() for name in self.outputs):
                raise SpecjaxError(
                    f"{str(folder)!r} holds files that this run would replace; choose another --out"
                )
            header = {"format": self.name, "format_version": self.version}
            return header | inputs | environment | {"resumed": []}
        stored = _with_whole_hashes(self.read(folder), checkpoints)
        old, new = {**self.implied, **stored["config"]}, inputs["config"]
        causes = [f"{key} = {old[key]!r:.80}, not {new[key]!r:.80}" for key in _differing(old, new)]
        causes += [self.causes[key] for key in _differing(stored, inputs) if key in self.causes]
        if causes:
            raise SpecjaxError(f"{str(folder)!r} holds a run with {causes[0]}; {self.remedy}")
        stored |= {key: inputs[key] for key in self.causes if key in inputs and key not in stored}
        return stored | {"resumed": [*stored.get("resumed", []), environment]}


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The first release stored None as it was typed, such as "none"."""
    changed = [key for key, value in new.items() if old.get(key, value) != value]
    return [key for key in changed if not (new[key] is None and is_none(old[key]))]


def changes_since_start(manifest: Manifest) -> list[str]:
    later = [each for each in manifest.get("resumed") or () if isinstance(each, dict)]
    keys = "code", "packages", "hardware"
    return [key for key in keys if any(each.get(key) != manifest.get(key) for each in later)]


def _with_whole_hashes(manifest: Json, checkpoints: Iterable["Checkpoint"]) -> Json:
    """The first release hashed samples of the weights. They stand for the whole if no file is newer."""
    if "dependencies" in manifest:  # which came with whole hashes
        return manifest
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # a damaged one is refused
        started = datetime.fromisoformat(manifest["started"]).timestamp()
        whole = {
            sampled_revision(each): each.revision()
            for each in checkpoints
            if each.revision().startswith("sha256:") and last_change(each._files.weight_files()) < started
        }
        return manifest | {"revisions": {name: whole.get(x, x) for name, x in manifest["revisions"].items()}}
    return manifest


def sampled_revision(checkpoint: "Checkpoint") -> str:
    hashed = hashlib.sha256(repr(checkpoint._files.read_json("config.json")).encode())
    for path in checkpoint._files.weight_files():
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                hashed.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{hashed.hexdigest()}"


@contextlib.contextmanager
def written_whole(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, which takes the place of `folder` once it is filled."""
    partial, old = (folder.with_name(f".{folder.name}.{ending}") for ending in ("partial", "old"))
    with files.explained_writing(folder):
        for path in (partial, old):
            shutil.rmtree(path, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            yield partial
            if folder.exists():
                folder.rename(old)
            partial.rename(folder)
        finally:
            for path in (partial, old):
                shutil.rmtree(path, ignore_errors=True)
