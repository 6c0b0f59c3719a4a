"""Holds a run to the thresholds that its config stated beforehand."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from specjax.inputs.schema import Config, Flag, Maybe, Positive, Share
from specjax.runs.intervals import LEAST_PROMPTS, LEVEL, Estimate, bootstrap
from specjax.study import metrics
from specjax.study.cells import CONFIRMATION, SELECTION, Cell, cell_columns
from specjax.utils.files import Json

ADOPT, REJECT, INCONCLUSIVE = "adopt", "reject", "inconclusive"
LEAST_FOR_P95 = 72  # with fewer, even the slowest prompt is below the true p95 more than 2.5% of the time


class Thresholds(Config):
    """What a cell must meet for the verdict "adopt". With none, there is no verdict.

    Attributes:
        least_speedup, least_category_speedup: The least speed-up, overall and in every category.
        most_p95_ratio, most_p95_seconds: The most p95 latency, over plain decoding's and in seconds.
        exact: Greedy outputs equal plain decoding's, and sampled cells pass the audit.
        measure: The speed-up that counts: "decode" or "end_to_end".
        confirmation: The share of each category's prompts that is set aside. Duplicates stay together.
    """

    least_speedup: Maybe[Positive] = None
    least_category_speedup: Maybe[Positive] = None
    most_p95_ratio: Maybe[Positive] = None
    most_p95_seconds: Maybe[Positive] = None
    exact: Flag = False
    measure: Literal["decode", "end_to_end"] = "decode"
    confirmation: Share = 0.0

    @property
    def are_stated(self) -> bool:
        limits = self.least_speedup, self.least_category_speedup, self.most_p95_ratio, self.most_p95_seconds
        return self.exact or any(limits)

    @property
    def deciding_split(self) -> str:
        return CONFIRMATION if self.confirmation else SELECTION

    def can_be_met(self, prompts_by_category: list[int]) -> bool:
        needs = (
            (self.least_speedup, sum(prompts_by_category), LEAST_PROMPTS),
            (self.least_category_speedup, min(prompts_by_category), LEAST_PROMPTS),
            (self.most_p95_ratio or self.most_p95_seconds, sum(prompts_by_category), LEAST_FOR_P95),
        )
        return all(prompts >= needed for is_stated, prompts, needed in needs if is_stated)


class Finding(NamedTuple):
    passed: bool | None  # None: the evidence does not settle it
    text: str

    def __str__(self) -> str:
        return f"{ {True: 'pass', False: 'FAIL', None: 'open'}[self.passed] }: {self.text}"


class _Criterion(NamedTuple):
    name: str
    estimate: Estimate
    limit: float
    sign: int  # 1 for a least value, -1 for a most
    prompts: int
    needed: int  # to pass

    def finding(self) -> Finding:
        value, low, high = self.estimate
        text = f"{self.name} is {str(self.estimate) or 'unknown'}"
        text += f", and must be at {'least' if self.sign > 0 else 'most'} {self.limit:g}"
        worst, best = sorted(self.sign * (bound - self.limit) for bound in (low, high))
        if self.prompts < (LEAST_PROMPTS if best < 0 else self.needed) or math.isnan(value):
            return Finding(None, f"{text}; {self.prompts} prompt(s) are too few, as it takes {self.needed}")
        if worst < 0 <= best:
            return Finding(None, f"{text}; the interval holds the threshold")
        return Finding(worst >= 0, text)


def rows_of(frame: pd.DataFrame, cell: Cell) -> pd.DataFrame:
    return frame[(frame[list(cell.columns)] == list(cell.columns.values())).all(axis=1)]


def _p95(pairs: pd.DataFrame, relative: bool, level: float) -> Estimate:
    columns = ["latency_seconds", "plain_latency_seconds"]
    slots = pairs.assign(slot=pairs.groupby("prompt_id").cumcount())
    sides = [slots.pivot(index="prompt_id", columns="slot", values=column).to_numpy() for column in columns]

    def statistic(samples: np.ndarray) -> np.ndarray:
        ours, plain = np.nanquantile(samples, 0.95, axis=(1, 2)).T
        return ours / plain if relative else ours

    return bootstrap(np.stack(sides, -1), statistic, level)


def _criteria(pairs: pd.DataFrame, categories: Any, limits: Thresholds, level: float) -> Iterator[_Criterion]:
    name, prompts = f"the {limits.measure.replace('_', '-')} speed-up", pairs.prompt_id.nunique()
    if limits.least_speedup:
        gain = metrics.speedup(pairs, limits.measure, level)
        yield _Criterion(name, gain, limits.least_speedup, 1, prompts, LEAST_PROMPTS)
    for category in categories if limits.least_category_speedup else ():
        own = pairs[pairs.category == category]
        gain, least = metrics.speedup(own, limits.measure, level), limits.least_category_speedup or 0
        yield _Criterion(f"{name} on {category!r}", gain, least, 1, own.prompt_id.nunique(), LEAST_PROMPTS)
    for relative, most in ((True, limits.most_p95_ratio), (False, limits.most_p95_seconds)):
        if most:
            name = "p95 latency " + ("over plain decoding's" if relative else "in seconds")
            yield _Criterion(name, _p95(pairs, relative, level), most, -1, prompts, LEAST_FOR_P95)


def _cells(requests: pd.DataFrame) -> list[Cell]:
    distinct = requests[requests.gamma != 0][cell_columns(requests)].drop_duplicates()
    return sorted(map(Cell.of, distinct.to_dict("records")))


def _failures(requests: pd.DataFrame, cell: Cell) -> tuple[int, int]:
    """The cell's, and its baseline's."""
    return rows_of(requests, cell).error.count(), rows_of(requests, cell.baseline).error.count()


def _on_failures(judged: pd.DataFrame, cell: Cell) -> Iterator[Finding]:
    """Those that plain decoding shares are not the cell's fault, but they leave less to judge it by."""
    own, (failed, plain_failed) = rows_of(judged, cell), _failures(judged, cell)
    text = f"{failed} of {len(own)} requests failed, and {plain_failed} with plain decoding"
    if failed > plain_failed:
        yield Finding(False, text)
    elif lost := set(own.category) - set(own[own.error.isna()].category):
        yield Finding(None, f"{text}; none is left of {min(lost)!r}")
    elif failed:
        yield Finding(True if 2 * failed < len(own) else None, text)


def select(requests: pd.DataFrame, limits: Thresholds) -> list[Cell]:
    """For each workload, the fastest cell that meets every threshold on the selection split."""
    seen = requests[requests.split == SELECTION]
    all_pairs = metrics.paired(seen)
    best: dict[Cell, tuple[tuple[bool, float], Cell]] = {}
    for cell in _cells(seen):
        pairs = rows_of(all_pairs, cell)
        criteria = _criteria(pairs, pairs.category.unique(), limits, LEVEL)
        meets = all(each.sign * (each.estimate.value - each.limit) >= 0 for each in criteria)
        failed, plain_failed = _failures(seen, cell)
        meets &= failed <= plain_failed
        if limits.exact and not cell.temperature:
            meets &= pairs.same_tokens.all()
        merit = meets, np.nan_to_num(metrics.speedup(pairs, limits.measure).value)
        best[cell.baseline] = max(best.get(cell.baseline, (merit, cell)), (merit, cell))
    return [cell for _, cell in best.values()]


def judge(
    requests: pd.DataFrame, limits: Thresholds, chosen: list[Cell], audits: dict[Cell, list[Finding]]
) -> Json:
    """What verdict.json holds. Every workload must pass."""
    split = limits.deciding_split
    judged = requests[requests.split == split]
    all_pairs, reasons, results = metrics.paired(judged), [], []
    for cell in chosen if limits.are_stated else ():
        # Judged on the prompts that chose it, the best of several looks better than it is (Bonferroni).
        rivals = sum(other.baseline == cell.baseline for other in _cells(judged))
        level, pairs = 1 - (1 - LEVEL) / rivals, rows_of(all_pairs, cell)
        categories = rows_of(requests, cell).category.unique()
        findings = [each.finding() for each in _criteria(pairs, categories, limits, level)]
        findings += _on_failures(judged, cell)
        findings += audits.get(cell, [])
        results += [finding.passed for finding in findings]
        reasons += [f"{cell}, on the {split} split, with {level:.1%} intervals:", *map(str, findings)]
    outcome = REJECT if False in results else INCONCLUSIVE if None in results else ADOPT
    return {
        "outcome": outcome if results else None,
        "reasons": reasons or ["The config states no thresholds."],
        "chosen": [cell.columns for cell in chosen],
    }
