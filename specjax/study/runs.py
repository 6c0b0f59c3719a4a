"""A run folder as pandas frames."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from specjax.study import folders, metrics
from specjax.study.cells import CELL, CONTROLLED, PLAIN
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief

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
_MEASURED = [
    *_COUNTS,
    "overlap",
    *(f"{name}_seconds" for name in _SECONDS),
    "memory_bytes",
    "process_peak_bytes",
]
_ALWAYS = [*folders.KEY, "category", "split", "error", "text"]
_ANSWER = ["finish_reason", "tokens", "piece_lengths", "piece_origins"]
_TYPES = dict.fromkeys(["gamma", "batch_size", "concurrency", "seed", "prompt_id", "turn"], "int64")
_TYPES |= dict.fromkeys(["temperature", "rate", *_MEASURED], "float64")
_TYPES |= dict.fromkeys(["draft", "verifier", "category", "split", "text"], "str")
_PER_ROUND = ["tokens", "proposed", "accepted", "scored", "width", "rows", "seconds", "overlap"]


def load_run(folder: str | os.PathLike[str]) -> "Run":
    """Reads what `specjax run` wrote, or has written so far."""
    return Run(Path(folder).expanduser())


class Run:
    """Made by `specjax.load_run`. docs/experiments.md explains the columns."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, folders.FORMAT.read(folder)
        self.name = Path(os.path.abspath(folder)).name
        has_ended = (folder / folders.VERDICT).exists()
        #: `outcome` and `reasons`. None until the run has ended.
        self.verdict: dict[str, Any] | None = files.read_json(folder / folders.VERDICT) if has_ended else None
        #: A row for each request.
        self.requests: pd.DataFrame = self._read_requests()

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {len(self.requests)} requests>"

    def _damaged(self, name: str, cause: str) -> SpecjaxError:
        return SpecjaxError(f"{str(self.folder / name)!r} has been changed ({cause}); restore it")

    def _read_requests(self) -> pd.DataFrame:
        rows = list(folders.read_rows(self.folder / folders.RESULTS, _ALWAYS))
        try:
            frame = pd.DataFrame(rows, columns=[*_ALWAYS, *_MEASURED, *_ANSWER]).astype(_TYPES)
        except (ValueError, TypeError, OverflowError) as error:
            raise self._damaged(folders.RESULTS, brief(error)) from None
        # A run with fixed gammas may lack this, and the rounds' widths.
        frame["plain_rounds"] = frame.plain_rounds.fillna(frame.rounds * (frame.gamma == 0))
        if frame[frame.error.isna()][[*_MEASURED, *_ANSWER]].isna().any(axis=None):
            raise self._damaged(folders.RESULTS, "a request lacks some of its figures")
        for name in ("draft", "verifier", "gamma", "temperature", "batch_size", "seed"):
            swept = np.array(self.manifest["config"].get(name), object).ravel().tolist()
            swept += [CONTROLLED, "block", "coupled"] * ("auto" in swept)
            if len(strays := frame[name][~frame[name].isin([*swept, PLAIN, 0])]):
                raise self._damaged(folders.RESULTS, f"the config has no {name} {str(strays.iloc[0])!r:.80}")
        if frame.duplicated(folders.KEY).any():
            raise self._damaged(folders.RESULTS, "a request is there twice")
        return frame

    @functools.cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each round of each request."""
        rows = list(folders.read_rows(self.folder / folders.ROUNDS, folders.KEY))
        try:
            rows = [{"width": [row["gamma"]] * len(row.get("tokens") or ())} | row for row in rows]
            frame = pd.DataFrame(rows, columns=[*folders.KEY, *_PER_ROUND])
            frame = frame.astype({name: _TYPES[name] for name in folders.KEY})
            # A kill can leave the rounds of a request that has no result, and that then ran again.
            frame = frame.drop_duplicates(folders.KEY, keep="last").dropna(subset="tokens")
            frame = self.requests[[*folders.KEY, "category", "split"]].merge(frame).explode(_PER_ROUND)
            frame = frame.astype(dict.fromkeys(_PER_ROUND[:6], "int64") | {"seconds": "float64"})
        except (ValueError, TypeError, OverflowError) as error:
            raise self._damaged(folders.ROUNDS, brief(error)) from None
        frame.insert(len(folders.KEY), "round", frame.groupby(level=0).cumcount() + 1)
        return frame.reset_index(drop=True)

    @functools.cached_property
    def prompts(self) -> pd.DataFrame:
        """Empty if prompts.jsonl was left out when the run was shared."""
        fields = ["prompt_id", "category", "split", "turns"]
        return pd.DataFrame(list(folders.read_rows(self.folder / folders.PROMPTS, fields)), columns=fields)

    def _groups(self, by: str | None) -> list[str]:
        if by not in (None, "category", "seed", "turn"):
            raise SpecjaxError(f"by is {by!r:.80}; give 'category', 'seed', 'turn' or None")
        return ["split", *CELL, *([by] if by else [])]

    def summary(self, by: str | None = None) -> pd.DataFrame:
        """Every metric for each cell, and within it `by` "category", "seed" or "turn"."""
        return metrics.summarise(self.requests, self._groups(by), self.manifest["config"].get("hourly_price"))

    def acceptance(self, by: str | None = None) -> pd.DataFrame:
        """Conditional and cumulative acceptance at each position of the draft."""
        return metrics.acceptance(self.rounds, self._groups(by))

    def worst(self, count: int | None = 10) -> pd.DataFrame:
        """Requests beside their plain twins, from the lowest speed-up."""
        return metrics.paired(self.requests).sort_values("speedup").iloc[:count].reset_index(drop=True)

    def break_even(self) -> pd.DataFrame:
        """The load at which speculation stops paying, for each series of loads."""
        return metrics.break_even(self.summary())
