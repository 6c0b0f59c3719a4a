"""Copies a run without its prompts and answers. Only what is named here is copied, so a new field is not."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from specjax.runs.manifests import MANIFEST, written_whole
from specjax.study import folders, metrics
from specjax.study.cells import FOLLOWS, PART_KEYS, SEPARATES, Cell, Label, cell_columns, label_of
from specjax.study.report import write_report
from specjax.study.runs import MEASURED, PER_ROUND, Run, load_run
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

_SETTINGS = {"dtype", "mesh", "shard_draft", "draft_weights", "draft_vocabulary", "target_weights", "verdict"}
_SETTINGS |= {"temperature", "batch_size", "seed", "concurrency", "rate", "per_category", "turns", "raw"}
_SETTINGS |= {"max_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty", "min_new_tokens", SEPARATES}
_SETTINGS |= {"presence_penalty", "frequency_penalty", "prefix_cache", "on_error", "hourly_price", FOLLOWS}
_SETTINGS |= {"lookup", "protocol"}
_NAMES = {*PART_KEYS, "gamma"}
_ENVIRONMENT = "date", "started", "code", "packages", "hardware", "resumed"
_FIGURES = *MEASURED, "category", "split", "finish_reason"
_NO_ANSWER: Json = {"text": "", "reasoning": "", "tokens": [], "piece_lengths": [], "piece_origins": ""}
FAILURE = "the cause is left out of this copy"


def share(folder: str | os.PathLike[str], out: str | os.PathLike[str]) -> Run:
    """As `specjax share`: a copy in the new folder `out`, with the same figures. It cannot be resumed.

    It leaves out prompts, answers, generated text and tokens, and the text of errors; paths, hashes of your
    files, and files that the run did not write; and a part's `metrics` and settings other than numbers and
    flags. Config keys that hold text or token ids become "hidden 1", "hidden 2" and so on.

    It keeps lengths, times, acceptance, scores, the verdict, hardware and versions; hub ids and the last part
    of a model's or a part's path; and the names of categories.
    """
    run, path = load_run(folder), Path(out).expanduser()
    if os.path.lexists(path):
        raise SpecjaxError(f"{str(path)!r} exists; give a new folder")
    copy = _Copy(run)
    with written_whole(path) as partial:
        files.write_json(partial / MANIFEST, copy.manifest())
        folders.write_lines(partial / folders.RESULTS, copy.results())
        for name, fields in ((folders.ROUNDS, PER_ROUND), (folders.SCORES, ["score"])):
            if (run.folder / name).exists():
                rows = folders.read_rows(run.folder / name, copy.key)
                folders.write_lines(partial / name, [copy.row(row, *fields) for row in rows])
        if run.verdict is not None:
            files.write_json(partial / folders.VERDICT, copy.verdict(run.verdict))
        (shared := load_run(partial)).name = Path(os.path.abspath(path)).name
        write_report([shared], partial / folders.REPORT)
    return load_run(path)


class _Copy:
    def __init__(self, run: Run) -> None:
        self._run, self.key = run, folders.key_fields(run.manifest)
        self._aliases: dict[str, dict[Label, str]] = defaultdict(dict)
        revisions = run.manifest.get("revisions", {})
        # A name with a space is no hub id, but a part's, which may hold a path.
        self._commits = {k: x for k, x in revisions.items() if re.fullmatch(r"\S+ [0-9a-f]{40}", f"{k} {x}")}

    def _name(self, name: str, given_as: str) -> str:
        """A hub id stays whole, and a path keeps its last part."""
        if given_as in self._commits:
            return name
        return re.sub(r"^(random:)?.*[/\\]", r"\1", name.rstrip("/\\"), flags=re.S)

    def _label(self, key: str, label: Any) -> Any:
        """Labels that differ get aliases that differ."""
        if key in _SETTINGS or not isinstance(label, str):
            return label
        known = self._aliases["gamma" if key == "policy" else key]
        if label not in known:
            alias = self._name(label, label) if key in _NAMES else f"hidden {len(known) + 1}"
            while alias in known.values():
                alias += "'"
            known[label] = alias
        return known[label]

    def _cell(self, columns: Json) -> Json:
        return {key: self._label(key, columns[key]) for key in cell_columns(columns)}

    def row(self, row: Json, *fields: str) -> Json:
        return {field: row[field] for field in (*self.key, *fields) if field in row} | self._cell(row)

    def _setting(self, key: str, value: Any, swept: Json) -> Any:
        if key in _SETTINGS or value in (None, [], {}):
            return value
        if key in _NAMES:
            return (
                [self._label(key, x) for x in value] if isinstance(value, list) else self._label(key, value)
            )
        return swept.get(key) or self._label(key, str(label_of(key, value)))

    def manifest(self) -> Json:
        """Hashes go too, as they would confirm a guess."""
        stored = self._run.manifest
        swept = {key: [self._label(key, x) for x in labels] for key, labels in self._run._swept.items()}
        parts = {
            key: {
                self._label(key, name): {
                    "kind": self._name(str(part.get("kind")), name),
                    "settings": {k: x for k, x in part["settings"].items() if isinstance(x, int | float)},
                }
                for name, part in named.items()
            }
            for key, named in stored.get("parts", {}).items()
        }
        return {
            "format": folders.FORMAT.name,
            "format_version": folders.VERSION,
            "shared": True,
            "config": {key: self._setting(key, value, swept) for key, value in stored["config"].items()},
            "swept": swept,
            "parts": parts,
            "revisions": self._commits,
        } | {key: stored[key] for key in _ENVIRONMENT if key in stored}

    def results(self) -> list[Json]:
        requests = self._run.requests
        pairs = metrics.paired(requests.assign(line=requests.index))
        same = dict(zip(pairs.line, map(bool, pairs.same_tokens), strict=True))
        return [
            self.row(row, *_FIGURES)
            | _NO_ANSWER
            | {"error": FAILURE if isinstance(row["error"], str) else None, "same_tokens": same.get(line)}
            for line, row in enumerate(requests.to_dict("records"))
        ]

    def verdict(self, stored: Json) -> Json:
        """Its reasons name the chosen cells, and an audit's quote a token."""
        chosen = [self._cell(columns) for columns in stored.get("chosen", [])]
        cells, reasons = map(Cell.of, chosen), []
        for reason in stored.get("reasons", []):
            heading = re.fullmatch(r".*(, on the \w+ split, with [\d.]+% intervals:)", reason, re.S)
            reasons.append(f"{next(cells, 'A cell')}{heading[1]}" if heading else _unquoted(reason))
        inexact = {self._label("verifier", k): _unquoted(x) for k, x in stored.get("inexact", {}).items()}
        return {"outcome": stored.get("outcome"), "reasons": reasons, "chosen": chosen, "inexact": inexact}


def _unquoted(finding: str) -> str:
    return re.sub(r"(, first at token|(?<=could not be audited):).*", "", finding, flags=re.S)
