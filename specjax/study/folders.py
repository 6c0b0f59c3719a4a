"""The run folder's format, and its one writer. docs/experiments.md describes the files."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.study.cells import CELL, REQUEST
from specjax.utils import files
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

FORMAT, VERSION = "specjax-run", 1
MANIFEST, PROMPTS, RESULTS, ROUNDS = "manifest.json", "prompts.jsonl", "results.jsonl", "rounds.jsonl"
VERDICT, REPORT = "verdict.json", "report.html"
KEY = CELL + REQUEST
_INPUTS = {"revisions": "other weights or code for a part", "tokenizer_hash": "another tokenizer"}
_INPUTS |= {"prompts_hash": "other prompts"}


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise SpecjaxError(f"{str(folder)!r} has no {MANIFEST}; give a folder that `specjax run` wrote")
    manifest = files.read_json(folder / MANIFEST)
    config, version = manifest.get("config"), manifest.get("format_version")
    if manifest.get("format") != FORMAT or not isinstance(config, dict) or not isinstance(version, int):
        raise SpecjaxError(f"{str(folder)!r} holds something other than a run; give another folder")
    if version > VERSION:
        raise SpecjaxError(
            f"{str(folder)!r} is in run format {version}, and this release reads up to {VERSION}; "
            "upgrade specjax"
        )
    return manifest


def changes_since_start(manifest: dict[str, Any]) -> list[str]:
    later = [each for each in manifest.get("resumed") or () if isinstance(each, dict)]
    keys = "code", "packages", "hardware"
    return [key for key in keys if any(each.get(key) != manifest.get(key) for each in later)]


def read_rows(path: Path, fields: list[str]) -> Iterator[dict[str, Any]]:
    for number, row in files.read_records(path):
        if missing := [field for field in fields if field not in row]:
            raise SpecjaxError(
                f"{str(path)!r}: line {number} has no {missing[0]!r}; mend or delete that line"
            )
        yield row


def key_of(row: dict[str, Any]) -> tuple:
    return tuple(row[field] for field in KEY)


class RunWriter:
    """Starts a run or takes it up again. It changes nothing before its first result.

    The caller holds the folder's lock.
    """

    def __init__(self, folder: Path, inputs: dict, environment: dict, prompts: list[dict]) -> None:
        self.folder, self._prompts, self._has_begun = folder, prompts, False
        inputs, environment = json.loads(json.dumps([inputs, environment], default=int))
        self._manifest = {"format": FORMAT, "format_version": VERSION} | inputs | environment
        self._manifest["resumed"] = []
        stored = read_manifest(folder) if (folder / MANIFEST).exists() else None
        others = PROMPTS, RESULTS, ROUNDS, VERDICT, REPORT
        if stored is None and any((folder / name).exists() for name in others):
            raise SpecjaxError(f"{str(folder)!r} holds files that a run would replace; choose another --out")
        # What each finished request answered, which its next turn needs. None stands for a failure.
        self.answers: dict[tuple, str | None] = {
            key_of(row): None if row["error"] else row["text"]
            for row in read_rows(folder / RESULTS, [*KEY, "error", "text"])
        }
        if stored is not None:
            self._require_same(stored, inputs)
            self._manifest = stored | {"resumed": [*stored.get("resumed", []), environment]}

    def _begin(self) -> None:
        if changed := changes_since_start(self._manifest):
            log.warning("This run began with other %s", " and ".join(changed))
        with files.explained_writing(self.folder):
            (self.folder / VERDICT).unlink(missing_ok=True)  # someone deleted results that it rested on
        files.write_json(self.folder / MANIFEST, self._manifest)
        files.write_atomically(self.folder / PROMPTS, "".join(map(files.as_line, self._prompts)))
        for name in (RESULTS, ROUNDS):
            files.mend_ending(self.folder / name)
        self._has_begun = True

    def _require_same(self, stored: dict[str, Any], inputs: dict[str, Any]) -> None:
        old, new = stored["config"], inputs["config"]
        causes = [
            f"{key} = {old[key]!r:.80}, not {new[key]!r:.80}"
            for key in new
            if old.get(key, new[key]) != new[key]
        ]
        causes += [cause for key, cause in _INPUTS.items() if stored.get(key) != inputs[key]]
        if causes:
            raise SpecjaxError(f"{str(self.folder)!r} holds a run with {causes[0]}; choose another --out")

    def add(self, result: dict[str, Any], rounds: dict[str, list]) -> None:
        """A request counts as finished once its result is written, so that comes last."""
        if not self._has_begun:
            self._begin()
        files.append_record(self.folder / ROUNDS, {field: result[field] for field in KEY} | rounds)
        files.append_record(self.folder / RESULTS, result)
        self.answers[key_of(result)] = None if result["error"] else result["text"]
