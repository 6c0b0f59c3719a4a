"""A run folder as pandas frames."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import overload

import numpy as np
import pandas as pd

from specjax.inputs.suites import SUITE, Suite
from specjax.runs.manifests import MANIFEST
from specjax.study import folders, metrics
from specjax.study.cells import CHOICE, CONTROLLED, OTHER_KEYS, PART_KEYS, PLAIN, cell_columns
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

_COUNTS = ["rounds", "plain_rounds", "proposed", "accepted", "scored", "reached", "overlap"]
_COUNTS += ["tau_tokens", "tau_rounds"]
_SECONDS = ["queue", "first_token", "latency", "prefill", "decode", "busy", "compile"]
MEASURED = ["new_tokens", "prompt_tokens", *_COUNTS, *(f"{name}_seconds" for name in _SECONDS)]
MEASURED += ["memory_bytes", "process_peak_bytes", "cached_tokens"]
_ALWAYS = ["category", "split", "error", "text"]
_ANSWER = ["finish_reason", "tokens", "piece_lengths", "piece_origins", "reasoning"]
_KEY_TYPES = dict.fromkeys(["gamma", "batch_size", "concurrency", "seed", "prompt_id", "turn"], "int64")
_KEY_TYPES |= {"temperature": "float64", "rate": "float64", "draft": "str", "verifier": "str"}
_TYPES = dict.fromkeys(MEASURED, "float64") | dict.fromkeys(["category", "split", "text", "reasoning"], "str")
PER_ROUND = [*folders.ROUND_COUNTS, "seconds", "overlap"]


def load_run(folder: str | os.PathLike[str]) -> "Run":
    """Reads what `specjax run` wrote, or has written so far."""
    return Run(Path(folder).expanduser())


def _migrated(row: Json) -> Json:
    """A result of any version. An older one lacks what the release that wrote it did not have."""
    plain_rounds = row["rounds"] if float(row["gamma"]) == 0 and "rounds" in row else 0
    implied = {"cached_tokens": 0} | ({} if row["error"] else {"plain_rounds": plain_rounds})
    row = implied | row | {"reasoning": row.get("reasoning") or ""}
    if {"new_tokens", "rounds", "plain_rounds"} <= row.keys() and "tau_rounds" not in row:
        tokens, rounds, plain = (float(row[name]) for name in ("new_tokens", "rounds", "plain_rounds"))
        row |= {"tau_tokens": tokens - plain, "tau_rounds": rounds - plain}
    return row


class Run:
    """An experiment's results. Made by `specjax.load_run`.

    In its frames, each swept key is a column, where 0 stands for "all" and a list or a dict is JSON. A part's
    own metric whose name is taken is called `metrics.NAME`.

    Attributes:
        requests, rounds, prompts: Data frames with a row for each.
        manifest, verdict: Dicts. The verdict is None until the run has ended.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, folders.FORMAT.read(folder)
        self.name = Path(os.path.abspath(folder)).name
        with self._explained_damage(MANIFEST):
            self._swept = {key: list(labels) for key, labels in self.manifest.get("swept", {}).items()}
            self._parts = {  # the settings of each
                key: {name: dict(part["settings"]) for name, part in named.items()}
                for key, named in self.manifest.get("parts", {}).items()
            }
            suite = self.manifest["config"].get(SUITE)  # a shared copy hides it
            self.suite = Suite.model_validate(suite if isinstance(suite, dict) else {})
            if unknown := (self._swept.keys() - set(OTHER_KEYS)) | (self._parts.keys() - set(PART_KEYS)):
                raise ValueError(f"{min(unknown)!r:.80} cannot be swept")
        self._key = folders.key_fields(self.manifest)
        has_ended = (folder / folders.VERDICT).exists()
        #: `outcome` and `reasons`. None until the run has ended.
        self.verdict: Json | None = files.read_json(folder / folders.VERDICT) if has_ended else None
        #: A row for each request.
        self.requests: pd.DataFrame = self._read_requests()

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {len(self.requests)} requests>"

    @contextlib.contextmanager
    def _explained_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            where = repr(str(self.folder / name))
            raise SpecjaxError(f"{where} has been changed ({brief(error)}); restore it") from None

    def _rows(self, name: str, *fields: str) -> list[Json]:
        return list(folders.read_rows(self.folder / name, [*self._key, *fields]))

    def _frame(self, rows: list[Json], columns: list[str]) -> pd.DataFrame:
        frame = pd.DataFrame(rows, columns=self._key + columns)
        types = _KEY_TYPES | {key: pd.Series(labels).dtype for key, labels in self._swept.items()}
        return frame.astype(types)

    def _read_requests(self) -> pd.DataFrame:
        with self._explained_damage(folders.RESULTS):
            rows = list(map(_migrated, self._rows(folders.RESULTS, *_ALWAYS)))
            frame = self._frame(rows, [*_ALWAYS, *MEASURED, *_ANSWER]).astype(_TYPES)
            if self.manifest.get("shared"):  # it has no tokens to compare
                frame["same_tokens"] = pd.Series([row.get("same_tokens") for row in rows], dtype="bool")
            if frame[frame.error.isna()][[*MEASURED, *_ANSWER]].isna().any(axis=None):
                raise ValueError("a request lacks some of its figures")
            names = [*CHOICE, "temperature", "batch_size", "seed"]
            allowed = {name: self.manifest["config"].get(name) for name in names} | self._swept
            for name, values in allowed.items():
                swept = np.array(values, object).ravel().tolist()
                swept += [CONTROLLED, "block", "coupled"] * ("auto" in swept)
                strays = frame[name][~frame[name].isin([*swept, PLAIN, 0])]
                if len(strays) and not (name == "gamma" and "policy" in self._swept):
                    raise ValueError(f"the config has no {name} {str(strays.iloc[0])!r:.80}")
            if frame.duplicated(self._key).any():
                raise ValueError("a request is there twice")
        if not (self.folder / folders.SCORES).exists():
            return frame
        with self._explained_damage(folders.SCORES):
            scores = self._frame(self._rows(folders.SCORES, "score"), ["score"]).astype({"score": float})
            return frame.merge(scores, "left", self._key, validate="one_to_one")

    @functools.cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each round of each request, with a column for each of the parts' own numbers."""
        with self._explained_damage(folders.ROUNDS):
            rows = self._rows(folders.ROUNDS)
            own = {name: self._metric_column(name) for row in rows for name in row.get("metrics", ())}
            for row in rows:
                count = len(row.get("tokens") or ())
                row.setdefault("width", [row["gamma"]] * count)  # the oldest runs have only fixed gammas
                row |= {own[name]: row.get("metrics", {}).get(name, [math.nan] * count) for name in own}
            columns = [*PER_ROUND, *own.values()]
            # A kill can leave the rounds of a request that has no result, and that then ran again.
            frame = self._frame(rows, columns).drop_duplicates(self._key, keep="last").dropna(subset="tokens")
            frame = self.requests[[*self._key, "category", "split"]].merge(frame).explode(columns)
            numbers = dict.fromkeys(["seconds", *own.values()], "float64")
            frame = frame.astype(dict.fromkeys(folders.ROUND_COUNTS, "int64") | numbers)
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
        """Every metric for each cell, and within it `by` "category", "seed" or "turn".

        Rates are ratios of sums. A request that failed counts in `failures` alone. Speed-ups, `tau` and
        `accuracy_change` have `_low` and `_high` columns, for a 95% interval.

        Columns:
            speedup: New tokens over decode seconds, over the same for plain decoding of the same requests.
            end_to_end_speedup: The same with latency, so that queueing and prefill count.
            spec_bench_speedup: Spec-Bench's formula: the mean over questions of new tokens over latency, with
                turns summed, over the same for plain decoding. We count the baseline's tokens as generated,
                where Spec-Bench encodes its text again.
            tokens_per_round: New tokens over target passes after prefill.
            tau: Acceptance length: the mean tokens of a round, leaving out plain rounds.
            plain_share: Rounds with drafting turned off, over all rounds.
            acceptance: Accepted drafts over proposed ones. It is low for a tree, which has one right path.
            alpha: The sum of min(p, q), averaged over drafts with no rejection before them in their round.
            answered_prompts: Prompts that have an answer, on which the intervals rest.
            mean_batch: Decode seconds summed over requests, over the seconds that rounds took.
            first_token_p50, per_token_p95, latency_p99: Seconds, at those percentiles of the requests and
                others. Time per token leaves out the first token.
            throughput, cost_per_million: New tokens over the decoder's busy seconds, and their price.
            wasted_work: Positions that gave no token, over all that the target scored after prefill.
            memory_bytes: The most that a device held for this cell: weights, caches and temporaries.
            process_peak_bytes: The measured peak of the process or device, with every cell's models.
            same_tokens: The share of requests with plain decoding's tokens. Samples need "coupled" for that.
            accuracy, plain_accuracy, accuracy_change: The mean score of the requests that have an answer,
                that of plain decoding, and the paired difference.
        """
        price = self.manifest["config"].get("hourly_price")
        table = metrics.summarise(self.requests, self._groups(by), price)
        for key, named in self._parts.items():  # as in `verifier.slack`
            for setting in dict.fromkeys(x for settings in named.values() for x in settings if key in table):
                table[f"{key}.{setting}"] = [named.get(name, {}).get(setting) for name in table[key]]
        return table

    @overload
    def table(self, format: None = None) -> pd.DataFrame: ...
    @overload
    def table(self, format: str) -> str: ...
    def table(self, format: str | None = None) -> pd.DataFrame | str:
        """Speed-up and τ of each method on each benchmark: a frame, or text in "markdown" or "latex"."""
        from specjax.study import papers  # which imports this module

        return papers.table([self], format)

    def acceptance(self, by: str | None = None) -> pd.DataFrame:
        """At each position of the draft, with intervals: the rounds that accepted it, over those that reached
        it (`conditional`) or over all (`cumulative`).
        """
        is_counted = self.rounds["round"] > bool(self.manifest["config"].get("protocol"))
        return metrics.acceptance(self.rounds[is_counted], self._groups(by))

    def worst(self, count: int | None = 10) -> pd.DataFrame:
        """Requests beside their plain decoding, from the lowest speed-up."""
        return metrics.paired(self.requests).sort_values("speedup").iloc[:count].reset_index(drop=True)

    def break_even(self) -> pd.DataFrame:
        """The load at which speculation stops paying, for each series of loads."""
        return metrics.break_even(self.summary())
