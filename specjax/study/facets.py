"""Filters the cells of a plot, and spreads them over panels so that each series can be told from the rest."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from specjax.runs.figures import Figure, colour, new_figure, short
from specjax.study import tables
from specjax.study.cells import (
    AUTO,
    CONTROLLED,
    DRAFT_KEYS,
    PART_KEYS,
    cell_columns,
    label_of,
    workload_columns,
)
from specjax.study.runs import Run
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import choice, listed

MOST_SERIES, MOST_FACETS, MOST_INCHES = 10, 40, 200
By = str | Sequence[str] | None


class NothingToPlot(SpecjaxError):
    pass


class TooMuchToPlot(SpecjaxError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the figure would have {what}; choose some, as in plots.tau(run, temperature=0)")


def keys_of(frame: pd.DataFrame) -> list[str]:
    return ["run", "split", *cell_columns(frame)]


def _chosen(frame: pd.DataFrame, where: Mapping[str, Any]) -> pd.DataFrame:
    """Plain decoding stays with the workloads that stay."""
    for key, wanted in where.items():
        column = frame[choice("a key to filter by", key, [*keys_of(frame), "category"])]
        if key in PART_KEYS:  # by its name, without the settings that follow that
            column = column.where(
                column.isin(listed(key, wanted)), column.str.replace(r" \(.*", "", regex=True)
            )
        values = [
            CONTROLLED if (key, x) == ("gamma", AUTO) else label_of(key, x) for x in listed(key, wanted)
        ]
        for value in values:
            if value not in set(column):
                known = ", ".join(map(repr, column[frame.gamma != 0].unique().tolist()))
                raise SpecjaxError(f"no cell has {key} {value!r:.80}; give one of {known:.400}")
        is_of_draft = key not in ("run", "split", "category", *workload_columns(frame))
        frame = frame[column.isin(values) | ((frame.gamma == 0) & is_of_draft)]
    return frame


class Facets:
    """`cells` is the runs' summary, with each cell's `facet`, and its `label` and `colour` there.

    A series is the cells that differ only `along` some keys. Baselines come last.
    """

    def __init__(
        self, runs: Sequence[Run], by: By, where: Mapping[str, Any], along: Sequence[str] = ()
    ) -> None:
        if not runs or not all(isinstance(run, Run) for run in runs):
            raise SpecjaxError("there is no run to plot; give one or more from specjax.load_run")
        self._runs, self._categories = runs, {k: x for k, x in where.items() if k == "category"}
        cells = _chosen(
            tables.stacked(runs, Run.summary), {k: x for k, x in where.items() if k != "category"}
        )
        drafting = cells[cells.speedup.notna()]
        if drafting.empty:
            raise NothingToPlot("no request has a plain twin yet; let the run go on")
        cells = pd.concat([drafting, cells[cells.gamma == 0]], ignore_index=True)

        keys = [choice("by", key, keys_of(cells)) for key in ([] if by is None else listed("by", by))]
        spare = ["run", "split", *workload_columns(cells), "draft", "verifier", *DRAFT_KEYS, "gamma"]
        for key in (
            key for key in spare if key in cells and key not in along and drafting[key].nunique() > 1
        ):
            if len(set(tables.labels(drafting, [*along, *keys]))) > MOST_SERIES:
                keys.append(key)
        keys += ["gamma", "policy"] * bool({"gamma", "policy"} & {*keys})  # which share one word
        others = [key for key in keys_of(cells) if key not in keys]
        cells["facet"] = tables.labels(cells, others, keys) if keys else ""
        cells["label"] = tables.labels(cells, [*along, *keys])
        self.cells = cells.assign(colour=list(map(colour, cells.label.factorize()[0])))
        self.speculative = self.cells[self.cells.gamma != 0]

    def rows(self, frame_of: Callable[[Run], pd.DataFrame], with_plain: bool = False) -> pd.DataFrame:
        """The cells' rows of another frame."""
        drawn = ["facet", "label", "colour"]
        rows = tables.stacked(self._runs, frame_of).drop(columns=drawn, errors="ignore")
        cells = self.cells if with_plain else self.speculative
        if self._categories and "category" in rows:
            rows, self._categories = _chosen(rows, self._categories), {}
        return cells[[*keys_of(cells), *drawn]].merge(rows)

    @contextlib.contextmanager
    def figure(
        self,
        frame: pd.DataFrame,
        count: int,
        height: Callable[[pd.DataFrame], float] | None = None,
        **options: Any,
    ) -> Iterator[tuple[Figure, list[tuple[pd.DataFrame, Sequence[Axes]]]]]:
        """Each facet's rows, with its `count` panels."""
        if self._categories:
            raise SpecjaxError("this plot is of all categories together; leave out `category`")
        if len(facets := list(frame.groupby("facet", sort=False))) > MOST_FACETS:
            raise TooMuchToPlot(f"{len(facets)} facets")
        heights = [height(rows) if height else 2.6 for _, rows in facets]
        if sum(heights) > MOST_INCHES:
            raise TooMuchToPlot(f"a height of {math.ceil(sum(heights))} inches")
        options["height_ratios"] = heights
        with new_figure(count, 0.5 + sum(x + 0.4 for x in heights), len(facets), **options) as (figure, axes):
            yield figure, [(rows, axes[i * count : (i + 1) * count]) for i, (_, rows) in enumerate(facets)]
            for ax, (title, _) in zip(axes[::count], facets, strict=True):
                ax.set_title(short(str(title)), loc="left", fontweight="bold")
