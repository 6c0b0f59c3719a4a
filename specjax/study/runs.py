"""A run folder as pandas frames."""

import functools
import math
import os
from pathlib import Path

import numpy as np
import pandas as pd

from specjax.runs.manifests import MANIFEST
from specjax.study import folders, metrics
from specjax.study.cells import CONTROLLED, OTHER_KEYS, PART_KEYS, PLAIN, cell_columns
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

_COUNTS = [
    "new_tokens",
    "prompt_tokens",
    "rounds",
    "plain_rounds",
    "proposed",
    "accepted",
    "scored",
    "reached",
]
_SECONDS = ["queue", "first_token", "latency", "prefill", "decode", "busy", "compile"]
MEASURED = [
    *_COUNTS,
    "overlap",
    *(f"{name}_seconds" for name in _SECONDS),
    "memory_bytes",
    "process_peak_bytes",
]
_ALWAYS = ["category", "split", "error", "text"]
_ANSWER = ["finish_reason", "tokens", "piece_lengths", "piece_origins"]
_TYPES = dict.fromkeys(["gamma", "batch_size", "concurrency", "seed", "prompt_id", "turn"], "int64")
_TYPES |= dict.fromkeys(["temperature", "rate", *MEASURED], "float64")
_TYPES |= dict.fromkeys(["draft", "verifier", "category", "split", "text"], "str")
PER_ROUND = ["tokens", "proposed", "accepted", "scored", "width", "rows", "seconds", "overlap"]


def load_run(folder: str | os.PathLike[str]) -> "Run":
    """Reads what `specjax run` wrote, or has written so far."""
    return Run(Path(folder).expanduser())


class Run:
    """Made by `specjax.load_run`. docs/experiments.md explains the columns."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, folders.FORMAT.read(folder)
        self.name = Path(os.path.abspath(folder)).name
        self._swept, self._parts = self._read_sweep()
        self._key = folders.key_fields(self.manifest)
        self._types = _TYPES | {key: pd.Series(labels).dtype for key, labels in self._swept.items()}
        has_ended = (folder / folders.VERDICT).exists()
        #: `outcome` and `reasons`. None until the run has ended.
        self.verdict: Json | None = files.read_json(folder / folders.VERDICT) if has_ended else None
        #: A row for each request.
        self.requests: pd.DataFrame = self._read_requests()

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {len(self.requests)} requests>"

    def _damaged(self, name: str, cause: str) -> SpecjaxError:
        return SpecjaxError(f"{str(self.folder / name)!r} has been changed ({cause}); restore it")

    def _read_sweep(self) -> tuple[dict[str, list], dict[str, dict[str, dict]]]:
        """The labels of each swept key, and the settings of each part."""
        try:
            swept = {key: list(labels) for key, labels in self.manifest.get("swept", {}).items()}
            described = self.manifest.get("parts", {}).items()
            parts = {
                key: {name: dict(x["settings"]) for name, x in named.items()} for key, named in described
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._damaged(MANIFEST, brief(error)) from None
        if unknown := (swept.keys() - set(OTHER_KEYS)) | (parts.keys() - set(PART_KEYS)):
            raise self._damaged(MANIFEST, f"{min(unknown)!r:.80} cannot be swept")
        return swept, parts

    def _read_requests(self) -> pd.DataFrame:
        rows = list(folders.read_rows(self.folder / folders.RESULTS, self._key + _ALWAYS))
        try:
            frame = pd.DataFrame(rows, columns=[*self._key, *_ALWAYS, *MEASURED, *_ANSWER]).astype(
                self._types
            )
            frame["cached_tokens"] = pd.Series([row.get("cached_tokens", 0) for row in rows], dtype="float64")
            frame["reasoning"] = pd.Series([row.get("reasoning") or "" for row in rows], dtype="str")
            if self.manifest.get("shared"):  # it has no tokens to compare
                frame["same_tokens"] = pd.Series([row.get("same_tokens") for row in rows], dtype="bool")
        except (ValueError, TypeError, OverflowError) as error:
            raise self._damaged(folders.RESULTS, brief(error)) from None
        # A run with fixed gammas may lack this, and the rounds' widths.
        frame["plain_rounds"] = frame.plain_rounds.fillna(frame.rounds * (frame.gamma == 0))
        if frame[frame.error.isna()][[*MEASURED, *_ANSWER]].isna().any(axis=None):
            raise self._damaged(folders.RESULTS, "a request lacks some of its figures")
        names = [
            "draft",
            "verifier",
            "temperature",
            "batch_size",
            "seed",
            *["gamma"] * ("policy" not in self._swept),
        ]
        for name, values in (
            {name: self.manifest["config"].get(name) for name in names} | self._swept
        ).items():
            swept = np.array(values, object).ravel().tolist()
            swept += [CONTROLLED, "block", "coupled"] * ("auto" in swept)
            if len(strays := frame[name][~frame[name].isin([*swept, PLAIN, 0])]):
                raise self._damaged(folders.RESULTS, f"the config has no {name} {str(strays.iloc[0])!r:.80}")
        if frame.duplicated(self._key).any():
            raise self._damaged(folders.RESULTS, "a request is there twice")
        return self._with_scores(frame) if (self.folder / folders.SCORES).exists() else frame

    def _with_scores(self, requests: pd.DataFrame) -> pd.DataFrame:
        types = {name: self._types[name] for name in self._key} | {"score": "float64"}
        rows = list(folders.read_rows(self.folder / folders.SCORES, list(types)))
        try:
            scores = pd.DataFrame(rows, columns=list(types)).astype(types)
            return requests.merge(scores, "left", self._key, validate="one_to_one")
        except (ValueError, TypeError, OverflowError) as error:
            raise self._damaged(folders.SCORES, brief(error)) from None

    @functools.cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each round of each request, with a column for each of the parts' own numbers."""
        rows = list(folders.read_rows(self.folder / folders.ROUNDS, self._key))
        try:
            own = {name: self._metric_column(name) for row in rows for name in row.get("metrics", ())}
            for row in rows:
                count = len(row.get("tokens") or ())
                row.setdefault("width", [row["gamma"]] * count)
                row |= {own[name]: row.get("metrics", {}).get(name, [math.nan] * count) for name in own}
            columns = [*PER_ROUND, *own.values()]
            frame = pd.DataFrame(rows, columns=[*self._key, *columns])
            frame = frame.astype({name: self._types[name] for name in self._key})
            # A kill can leave the rounds of a request that has no result, and that then ran again.
            frame = frame.drop_duplicates(self._key, keep="last").dropna(subset="tokens")
            frame = self.requests[[*self._key, "category", "split"]].merge(frame).explode(columns)
            numbers = dict.fromkeys(["seconds", *own.values()], "float64")
            frame = frame.astype(dict.fromkeys(PER_ROUND[:6], "int64") | numbers)
        except (ValueError, TypeError, OverflowError) as error:
            raise self._damaged(folders.ROUNDS, brief(error)) from None
        frame.insert(len(self._key), "round", frame.groupby(level=0).cumcount() + 1)
        return frame.reset_index(drop=True)

    def _metric_column(self, name: str) -> str:
        taken = *self._key, *OTHER_KEYS, *PER_ROUND, "category", "split", "round", "run", "metrics"
        return f"metrics.{name}" if name in taken else name

    @functools.cached_property
    def prompts(self) -> pd.DataFrame:
        """Empty in a copy that `specjax share` made."""
        fields = ["prompt_id", "category", "split", "turns"]
        rows = list(folders.read_rows(self.folder / folders.PROMPTS, fields))
        frame = pd.DataFrame(rows, columns=fields)
        for name in ("answer", "prompt_set"):
            if any(name in row for row in rows):
                frame[name] = pd.Series([row.get(name) for row in rows], dtype=object)
        return frame

    def _groups(self, by: str | None) -> list[str]:
        if by not in (None, "category", "seed", "turn"):
            raise SpecjaxError(f"by is {by!r:.80}; give 'category', 'seed', 'turn' or None")
        return ["split", *cell_columns(self._swept), *([by] if by else [])]

    def summary(self, by: str | None = None) -> pd.DataFrame:
        """Every metric for each cell, and within it `by` "category", "seed" or "turn"."""
        table = metrics.summarise(
            self.requests, self._groups(by), self.manifest["config"].get("hourly_price")
        )
        for key, named in self._parts.items():  # as in `verifier.slack`
            for setting in dict.fromkeys(
                setting for each in named.values() for setting in each if key in table
            ):
                table[f"{key}.{setting}"] = [named.get(name, {}).get(setting) for name in table[key]]
        return table

    def acceptance(self, by: str | None = None) -> pd.DataFrame:
        """Conditional and cumulative acceptance at each position of the draft."""
        return metrics.acceptance(self.rounds, self._groups(by))

    def worst(self, count: int | None = 10) -> pd.DataFrame:
        """Requests beside their plain twins, from the lowest speed-up."""
        return metrics.paired(self.requests).sort_values("speedup").iloc[:count].reset_index(drop=True)

    def break_even(self) -> pd.DataFrame:
        """The load at which speculation stops paying, for each series of loads."""
        return metrics.break_even(self.summary())
