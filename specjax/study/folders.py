"""The run folder's format, and its one writer. docs/experiments.md describes the files."""

import logging
from collections.abc import Iterator
from pathlib import Path

from specjax.runs.manifests import MANIFEST, Manifest, RunFormat, changes_since_start
from specjax.study.cells import REQUEST, REQUEST_KEYS, cell_columns
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

log = logging.getLogger(__name__)

PROMPTS, RESULTS, ROUNDS = "prompts.jsonl", "results.jsonl", "rounds.jsonl"
SCORES, VERDICT, REPORT = "scores.jsonl", "verdict.json", "report.html"
_CAUSES = {
    "revisions": "other weights or code for a part",
    "parts": "other settings for a part",
    "tokenizer_hash": "another tokenizer",
    "prompts_hash": "other prompts",
}
FORMAT = RunFormat(
    "specjax-run",
    2,
    "specjax run",
    (PROMPTS, RESULTS, ROUNDS, SCORES, VERDICT, REPORT),
    _CAUSES,
    implied=REQUEST_KEYS | {"processors": [], "prefix_cache": 0},
)


def key_fields(manifest: Manifest) -> list[str]:
    """What names a request. Version 2 added the swept keys, of which version 1 has none."""
    return cell_columns(manifest.get("swept") or ()) + REQUEST


def read_rows(path: Path, fields: list[str]) -> Iterator[Json]:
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
        version = {"format_version": 2 if inputs["swept"] else 1}  # the oldest that can hold it
        self._inputs, self._environment, self.key = inputs | version, environment, key_fields(inputs)

    def claim(self) -> list[tuple[tuple, str | None]]:
        """Gives each finished request's key, and its text, which its next turn needs. A failure has None."""
        self._manifest = FORMAT.claim(self.folder, self._inputs, self._environment)
        rows = read_rows(self.folder / RESULTS, [*self.key, "error", "text"])
        return [
            (tuple(row[field] for field in self.key), None if row["error"] else row["text"]) for row in rows
        ]

    def _begin(self) -> None:
        if changed := changes_since_start(self._manifest):
            log.warning("This run began with other %s", " and ".join(changed))
        with files.explained_writing(self.folder):
            for name in (SCORES, VERDICT):  # someone deleted results that they rested on
                (self.folder / name).unlink(missing_ok=True)
        files.write_json(self.folder / MANIFEST, {k: x for k, x in self._manifest.items() if k != "score"})
        self._write_lines(PROMPTS, self._prompts)
        for name in (RESULTS, ROUNDS):
            files.mend_ending(self.folder / name)
        self._has_begun = True

    def add(self, result: Json, rounds: Json) -> None:
        """A request counts as finished once its result is written, so that comes last."""
        if not self._has_begun:
            self._begin()
        files.append_record(self.folder / ROUNDS, {field: result[field] for field in self.key} | rounds)
        files.append_record(self.folder / RESULTS, result)

    def set_scores(self, function: Json, scores: list[Json]) -> None:
        """In place of any that an earlier function gave."""
        self._write_lines(PROMPTS, self._prompts)
        self._write_lines(SCORES, scores)
        files.write_json(self.folder / MANIFEST, FORMAT.read(self.folder) | {"score": function})

    def _write_lines(self, name: str, rows: list[Json]) -> None:
        files.write_atomically(self.folder / name, "".join(map(files.as_line, rows)))
