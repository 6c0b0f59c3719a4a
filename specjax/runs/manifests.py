"""A run's folder is known by its manifest, and a run resumes only as itself."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specjax.runs.migration import with_whole_hashes
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json
from specjax.utils.values import is_none

MANIFEST = "manifest.json"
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
        self,
        folder: Path,
        inputs: Mapping[str, Any],
        environment: Mapping[str, Any],
        checkpoints: Iterable[Any] = (),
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
            return {
                "format": self.name,
                "format_version": self.version,
                **inputs,
                **environment,
                "resumed": [],
            }
        stored = with_whole_hashes(self.read(folder), checkpoints)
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
