"""A distillation's folder, read back. It needs no JAX. docs/formats.md describes the files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from specjax.runs.intervals import Estimate, acceptance_by_position, ratio_of_rates
from specjax.runs.manifests import MANIFEST, Manifest, RunFormat
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, harmless
from specjax.utils.files import Json

METRICS, EVENTS, RESULTS, DRAFT = "metrics.jsonl", "tensorboard", "results.json", "draft"
CHECKPOINTS, DATA, EARLIER, FLAT_DRAFT = "checkpoints", "data", "earlier", "draft-flat"
SWEEP, FIGURE = "sweep.json", "sweep.png"
SWEEP_FORMAT = {"format": "specjax-distillation-sweep", "format_version": 1}
ELSEWHERE = "in another --out, where data.folder can name this run's data"
FORMAT = RunFormat(
    "specjax-distillation",
    2,
    "specjax distill",
    outputs=(CHECKPOINTS, METRICS, EVENTS, RESULTS, DRAFT, FLAT_DRAFT, EARLIER, SWEEP),
    causes={
        "parts": "another loss or student, or other settings for one",
        "revisions": "other weights, or other code for its loss or student",
        "optimiser": "another optimiser or schedule, or one from another version of optax or JAX",
        "data_hash": "other data",
        "dependencies": "another tokenizer or generation config, or other code or data behind a part",
        "fields_hash": "other categories, or other fields in its messages",
    },
    remedy=f"go on {ELSEWHERE}",
    implied={"student_is_loaded": False, "train.decay": None, "target_weights": "full"},
)
TRAIN, HELD_OUT, ALL = "train", "held_out", "all"
SIDES, _GAINS = ("before", "after"), ("gain", "gain_low", "gain_high")


def read_metrics(folder: Path) -> list[Json]:
    records = []
    for number, record in files.read_records(folder / METRICS):
        needed = "tokens_per_round" if record.get("kind") == HELD_OUT else "loss"
        if (
            type(record.get("step")) is not int
            or "kind" not in record
            or not isinstance(record.get(needed), int | float)
        ):
            raise SpecjaxError(
                f"{str(folder / METRICS)!r}: line {number} is not a record of metrics; delete it"
            )
        records.append(record)
    return records


@dataclass(frozen=True, eq=False, repr=False)
class Distillation:
    """A run of `specjax distill`.

    Attributes:
        draft: The exported draft's folder.
        metrics: A data frame, with a row for each step and each measurement.
    """

    folder: Path
    manifest: Json
    metrics: pd.DataFrame  # a row for each training step and each held-out measurement, told apart by `kind`
    results: Json | None  # None until the run ends

    @property
    def draft(self) -> Path:
        return self.folder / DRAFT

    def _prompts(self, category: str) -> list[Json]:
        if self.results is None:
            raise SpecjaxError(f"the run in {str(self.folder)!r} has not ended; the same command resumes it")
        return [each for each in self.results["prompts"] if category in (ALL, each["category"])]

    def table(self) -> pd.DataFrame:
        """For each category of the test prompts: tokens per round, their ratio, and first drafts accepted."""
        categories = sorted({each["category"] for each in self._prompts(ALL)} - {ALL})
        rows = []
        for category in [*categories, ALL] if len(categories) != 1 else categories:
            prompts = self._prompts(category)
            counts = np.array(
                [[p["tokens"], len(p["after"]), p["tokens"], len(p["before"])] for p in prompts], float
            )
            gain = dict(zip(_GAINS, ratio_of_rates(counts), strict=True))
            rows.append({"category": category} | _rates(prompts) | gain)
        return pd.DataFrame(rows)

    def by_position(self, category: str = ALL) -> pd.DataFrame:
        """How often each draft of a round was accepted, and how many rounds got as far as it."""
        if not (prompts := self._prompts(category)):
            raise SpecjaxError(f"there is no category {category!r}; choose one from table()")
        gamma = self.manifest["config"]["eval.gamma"]
        columns = {"position": np.arange(1, gamma + 1)}
        for side in SIDES:
            proposed, accepted = [], []
            for each in prompts:
                # A last round with no token of the target's own ended on an accepted draft.
                is_cut = sum(each[side]) + len(each[side]) > each["tokens"]
                proposed += [gamma] * (len(each[side]) - 1) + [each[side][-1] if is_cut else gamma]
                accepted += each[side]
            frame = acceptance_by_position(proposed, accepted, gamma)
            columns |= {side: frame.conditional.to_numpy(), f"{side}_rounds": frame.reached.to_numpy()}
        return pd.DataFrame(columns)

    def verdict(self) -> str:
        """The closing sentence: did the draft get better?"""
        table = self.table().set_index("category")
        focus = self.manifest["config"]["eval.focus"]
        row = table.loc[focus] if focus in table.index else table.iloc[-1]
        where = f" on {focus}" if focus in table.index else ""
        gain = (
            f"tokens per round{where} went from {row.before:.2f} to {row.after:.2f}, a ratio of {_gain(row)}"
        )
        if row.gain_low > 1:
            sentence = f"The draft got better: {gain}."
        elif (self.results or {}).get("best_step") == 0:
            sentence = (
                "The draft got no better: no step beat the start on held-out prompts, so it is unchanged."
            )
        else:
            outcome = "worse" if row.gain_high < 1 else "no better, as far as these prompts show"
            sentence = f"The draft got {outcome}: {gain}."
        worse = [name for name in table.index[table.gain_high < 1] if name not in (ALL, row.name)]
        return harmless(sentence + (f" It got worse on {', '.join(worse)}." if worse else ""))

    def table_as_text(self) -> pd.DataFrame:
        table = self.table()
        names = pd.DataFrame({"Category": [harmless(" ".join(name.split())) for name in table.category]})
        return names.join(_as_text(table, "Ratio [95%]"))

    def __repr__(self) -> str:
        if self.results is None:
            return f"{self.folder}: not ended"
        return f"{self.table_as_text().to_string(index=False)}\n\n{self.verdict()}"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The `runs` of a config with lists, each a `Distillation`."""

    folder: Path
    settings: pd.DataFrame  # as text, with a row for each run and a column for each key that was a list
    runs: list[Distillation]

    @property
    def focus(self) -> str:
        return self.runs[0].manifest["config"]["eval.focus"] or ALL

    def table(self, category: str | None = None) -> pd.DataFrame:
        """Tokens per round on the test prompts of a category (by default `eval.focus`, or all of them).

        `gain` is the ratio to the first run, with an interval that is paired over prompts.
        """
        category = category or self.focus
        found = [run._prompts(category) for run in self.runs]
        if not found[0]:
            raise SpecjaxError(f"there is no category {category!r}; choose one from a run's table()")
        counts = [np.array([[p["tokens"], len(p["after"])] for p in each], float) for each in found]
        rows = []
        for run, prompts, count in zip(self.runs, found, counts, strict=True):
            if run.manifest["data_hash"] != self.runs[0].manifest["data_hash"] or len(count) != len(
                counts[0]
            ):
                raise SpecjaxError(
                    f"{str(run.folder)!r} had other data than the sweep's first run; run it again"
                )
            gain = ratio_of_rates(np.hstack([count, counts[0]]))
            rows.append(_rates(prompts) | dict(zip(_GAINS, gain, strict=True)))
        return pd.concat([self.settings, pd.DataFrame(rows)], axis=1)

    def __repr__(self) -> str:
        if any(run.results is None for run in self.runs):
            return f"{self.folder}: not ended"
        text = self.settings.map(harmless).join(_as_text(self.table(), "Ratio to the first [95%]"))
        return f"{text.to_string(index=False)}\n\nTest prompts: {harmless(self.focus)}"


def _rates(prompts: list[Json]) -> Json:
    row: Json = {"prompts": len(prompts)}
    for side in SIDES:
        accepted = np.concatenate([each[side] for each in prompts])
        tokens = sum(each["tokens"] for each in prompts)
        row |= {side: tokens / len(accepted), f"first_{side}": np.mean(accepted > 0)}
    return row


def _as_text(table: pd.DataFrame, ratio: str) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Prompts": table.prompts.map(str),
            "Tokens/round before": table.before.map("{:.2f}".format),
            "After": table.after.map("{:.2f}".format),
            ratio: [_gain(row) for row in table.itertuples()],
            "First draft before": table.first_before.map("{:.1%}".format),
            "And after": table.first_after.map("{:.1%}".format),
        }
    )


def _gain(row: Any) -> str:
    gain = Estimate(row.gain, row.gain_low, row.gain_high)
    return f"{gain.value:.3f}" + ("" if np.isnan(gain.low) else f" [{gain.low:.3f}, {gain.high:.3f}]")


def read_manifest(folder: Path) -> Manifest:
    manifest = FORMAT.read(folder)
    extended = manifest.get("extended", [])
    if not {"eval.gamma", "eval.focus"} <= manifest["config"].keys():
        raise SpecjaxError(f"{str(folder / MANIFEST)!r} has lost its config; restore it")
    if not isinstance(extended, list) or any(type(step) is not int for step in extended):
        raise SpecjaxError(f"{str(folder / MANIFEST)!r} has no list of steps under 'extended'; restore it")
    return manifest


def read_results(folder: Path, manifest: Manifest) -> Json | None:
    """None if the run has not ended. That goes for results that an extension has overtaken, too."""
    if not (path := folder / RESULTS).exists():
        return None
    results = files.read_json(path)
    try:
        whole = (
            results["steps"] > 0
            and results["prompts"]
            and all(
                isinstance(each["category"], str)
                and each["tokens"] > 0
                and min(each["before"]) + min(each["after"]) >= 0
                for each in results["prompts"]
            )
        )
    except (KeyError, TypeError, ValueError):
        whole = False
    if not whole:
        raise SpecjaxError(f"{str(path)!r} is damaged; delete it, and run the same command again")
    return None if results["steps"] in manifest.get("extended", []) else results


def load(folder: str | os.PathLike[str]) -> Distillation | Sweep:
    """Opens what `specjax distill` wrote, whether or not it has ended."""
    if not ((path := Path(folder).expanduser()) / SWEEP).exists():
        return load_run(path)
    listed = files.require_format(path / SWEEP, SWEEP_FORMAT).get("runs")
    if not isinstance(listed, dict) or not listed or not all(isinstance(x, dict) for x in listed.values()):
        raise SpecjaxError(f"{str(path / SWEEP)!r} is damaged; delete it, and run the same command again")
    return Sweep(path, pd.DataFrame(listed.values()), [load_run(path / Path(name).name) for name in listed])


def load_run(path: Path) -> Distillation:
    manifest = read_manifest(path)
    results = read_results(path, manifest)
    return Distillation(path, manifest, pd.DataFrame(read_metrics(path) or {"kind": [], "step": []}), results)
