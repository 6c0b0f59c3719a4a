"""The run folder's format, and its one writer. docs/experiments.md describes the files."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.runs.manifests import MANIFEST, RunFormat, changes_since_start
from specjax.study.cells import CELL, REQUEST
from specjax.utils import files
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

PROMPTS, RESULTS, ROUNDS = "prompts.jsonl", "results.jsonl", "rounds.jsonl"
VERDICT, REPORT = "verdict.json", "report.html"
KEY = CELL + REQUEST
_CAUSES = {
    "revisions": "other weights or code for a part",
    "tokenizer_hash": "another tokenizer",
    "prompts_hash": "other prompts",
}
FORMAT = RunFormat("specjax-run", 1, "specjax run", (PROMPTS, RESULTS, ROUNDS, VERDICT, REPORT), _CAUSES)


def read_rows(path: Path, fields: list[str]) -> Iterator[dict[str, Any]]:
    for number, row in files.read_records(path):
        if missing := [field for field in fields if field not in row]:
            raise SpecjaxError(
                f"{str(path)!r}: line {number} has no {missing[0]!r}; mend or delete that line"
            )
        yield row


class RunWriter:
    """Starts a run or takes it up again. It changes nothing before its first result.

    The caller holds the folder's lock.
    """

    def __init__(self, folder: Path, inputs: dict, environment: dict, prompts: list[dict]) -> None:
        self.folder, self._prompts, self._has_begun = folder, prompts, False
        self._inputs, self._environment = inputs, environment

    def claim(self) -> list[tuple[tuple, str | None]]:
        """Gives each finished request's key, and its text, which its next turn needs. A failure has None."""
        self._manifest = FORMAT.claim(self.folder, self._inputs, self._environment)
        rows = read_rows(self.folder / RESULTS, [*KEY, "error", "text"])
        return [(tuple(row[field] for field in KEY), None if row["error"] else row["text"]) for row in rows]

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

    def add(self, result: dict[str, Any], rounds: dict[str, list]) -> None:
        """A request counts as finished once its result is written, so that comes last."""
        if not self._has_begun:
            self._begin()
        files.append_record(self.folder / ROUNDS, {field: result[field] for field in KEY} | rounds)
        files.append_record(self.folder / RESULTS, result)
