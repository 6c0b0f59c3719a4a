"""The run folder's format, and its one writer. docs/formats.md describes the files."""

import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from specjax.runs.manifests import MANIFEST, Manifest, RunFormat, changes_since_start
from specjax.study.cells import (
    AUTO,
    FOLLOWS,
    REQUEST,
    REQUEST_KEYS,
    SAMPLING_DEFAULTS,
    SEPARATES,
    cell_columns,
)
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

log = logging.getLogger(__name__)

PROMPTS, RESULTS, ROUNDS = "prompts.jsonl", "results.jsonl", "rounds.jsonl"
SCORES, VERDICT, REPORT = "scores.jsonl", "verdict.json", "report.html"
ROUND_COUNTS = ["tokens", "proposed", "accepted", "scored", "width", "rows"]
# 2 added the swept keys to each row, 3 the copies that `specjax share` makes, and 4 `lookup` and τ's terms.
VERSION = 4
_CAUSES = {
    "revisions": "other weights or code for a part",
    "parts": "other settings for a part",
    "tokenizer_hash": "another tokenizer",
    "prompts_hash": "other prompts",
    "dependencies": "another tokenizer or generation config, or other code or data behind a part",
    "fields_hash": "other fields in its prompts' messages",
}
_IMPLIED: Json = {key: SAMPLING_DEFAULTS[key] for key in REQUEST_KEYS} | {FOLLOWS: False, SEPARATES: False}
_IMPLIED |= {"processors": [], "prefix_cache": 0, "draft_vocabulary": None}
_IMPLIED |= {"draft_weights": AUTO, "target_weights": "full", "lookup": True, "protocol": None}
_OUTPUTS = PROMPTS, RESULTS, ROUNDS, SCORES, VERDICT, REPORT
FORMAT = RunFormat("specjax-run", VERSION, "specjax run", _OUTPUTS, _CAUSES, implied=_IMPLIED)


def key_fields(manifest: Manifest) -> list[str]:
    """What names a request."""
    return cell_columns(manifest.get("swept") or ()) + REQUEST


def read_rows(path: Path, fields: list[str]) -> Iterator[Json]:
    for number, row in files.read_records(path):
        if missing := [field for field in fields if field not in row]:
            raise SpecjaxError(
                f"{str(path)!r}: line {number} has no {missing[0]!r}; mend or delete that line"
            )
        yield row


def as_message(text: str, reasoning: str | None) -> Json:
    """For the next turn. It is for the chat template to say whether the model sees its earlier thought."""
    return {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})


def answer_of(result: Json) -> Json | None:
    return None if result["error"] else as_message(result["text"], result.get("reasoning"))


def write_lines(path: Path, rows: list[Json]) -> None:
    files.write_atomically(path, "".join(map(files.as_line, rows)))


class RunWriter:
    """Starts or resumes a run, whose lock the caller holds. It changes nothing before its first result."""

    def __init__(
        self, folder: Path, inputs: Json, environment: Json, prompts: list[Json], checkpoints: Iterable[Any]
    ) -> None:
        self.folder, self.key, self._prompts, self._has_begun = folder, key_fields(inputs), prompts, False
        self._claim = functools.partial(FORMAT.claim, folder, inputs, environment, checkpoints)

    def claim(self) -> list[tuple[tuple, Json | None]]:
        """Each finished request's key, and its answer, which its next turn needs. A failure has None."""
        if (self.folder / MANIFEST).exists() and FORMAT.read(self.folder).get("shared"):
            raise SpecjaxError(
                f"{str(self.folder)!r} is a copy for sharing; resume the run that it was made from"
            )
        self._manifest = self._claim()
        rows = read_rows(self.folder / RESULTS, [*self.key, "error", "text"])
        return [(tuple(row[field] for field in self.key), answer_of(row)) for row in rows]

    def _begin(self) -> None:
        if changed := changes_since_start(self._manifest):
            log.warning("This run began with other %s", " and ".join(changed))
        with files.explained_writing(self.folder):
            for name in (SCORES, VERDICT):  # someone deleted results that they rested on
                (self.folder / name).unlink(missing_ok=True)
        files.write_json(self.folder / MANIFEST, {k: x for k, x in self._manifest.items() if k != "score"})
        write_lines(self.folder / PROMPTS, self._prompts)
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
        write_lines(self.folder / PROMPTS, self._prompts)
        write_lines(self.folder / SCORES, scores)
        files.write_json(self.folder / MANIFEST, FORMAT.read(self.folder) | {"score": function})
