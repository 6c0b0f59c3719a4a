"""Matplotlib figures of runs and of the theory. They show themselves in a notebook, and need no pyplot."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from specjax.runs.figures import Figure, colour, draw_rates, new_figure, short
from specjax.study import metrics, tables, theory
from specjax.study.cells import CONTROLLED, REQUEST, cell_columns, workload_columns
from specjax.study.runs import Run
from specjax.utils.errors import SpecjaxError

MOST_SERIES, MOST_ROWS = 10, 40  # more cannot be told apart; the tables have them all
_RULE: dict[str, Any] = {"color": "black", "linewidth": 0.8}
_GAINS = {"speedup": "Decode speed-up", "end_to_end_speedup": "End-to-end speed-up"}


class NothingToPlot(SpecjaxError):
    pass


def _keys(frame: pd.DataFrame) -> list[str]:
    return ["run", "split", *cell_columns(frame)]


def _cells(runs: Sequence[Run]) -> pd.DataFrame:
    """The summary, with the `label` and `colour` that each cell has in every plot. Baselines come last."""
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise SpecjaxError("there is no run to plot; give one or more from specjax.load_run")
    summary = tables.stacked(runs, Run.summary)
    if not summary.speedup.notna().any():
        raise NothingToPlot("no request has a plain twin yet; let the run go on")
    summary = pd.concat([summary[summary.speedup.notna()], summary[summary.gamma == 0]], ignore_index=True)
    return summary.assign(label=tables.labels(summary), colour=list(map(colour, summary.index)))


def _speculative(runs: Sequence[Run], frame_of: Callable[[Run], pd.DataFrame] | None = None) -> pd.DataFrame:
    """The summary of the cells that draft, or their rows of another frame."""
    cells = _cells(runs).query("gamma != 0")
    if frame_of is None:
        return cells
    rows = tables.stacked(runs, frame_of).drop(columns=["label", "colour"], errors="ignore")
    return cells[[*_keys(cells), "label", "colour"]].merge(rows)


def _by_category(runs: Sequence[Run]) -> pd.DataFrame:
    return _speculative(runs, lambda run: run.summary("category").dropna(subset="speedup"))


def _series(figure: Figure, frame: pd.DataFrame) -> list[pd.DataFrame]:
    """The rows of each label."""
    groups = [rows for _, rows in frame.groupby("label", sort=False)]
    if len(groups) > MOST_SERIES:
        figure.suptitle(f"The first {MOST_SERIES} of {len(groups)} series")
    return groups[:MOST_SERIES]


def _style(rows: pd.DataFrame) -> dict[str, Any]:
    """A series through several cells has the colour of its first."""
    return {"gid": rows.label.iloc[0], "color": rows.colour.iloc[0]}


def _draw(ax: Axes, rows: pd.DataFrame, x: str, y: str, fmt: str = "o", **options: Any) -> None:
    """One column against another. One that has an interval gets error bars."""
    for axis, name in (("xerr", x), ("yerr", y)):
        if f"{name}_low" in rows:
            below, above = rows[name] - rows[f"{name}_low"], rows[f"{name}_high"] - rows[name]
            options[axis] = np.nan_to_num([below, above]).clip(0)
    line, *_ = ax.errorbar(rows[x], rows[y], fmt=fmt, capsize=2, color=rows.colour.iloc[0], **options)
    line.set_gid(rows.label.iloc[0])


def speedups(*runs: Run) -> Figure:
    """Each cell's speed-ups, with 95% intervals."""
    summary = _speculative(runs)
    shown = summary.iloc[:MOST_ROWS]
    with new_figure(2, 1.1 + 0.26 * len(shown), sharey=True, sharex=True) as (figure, axes):
        for ax, (name, title) in zip(axes, _GAINS.items(), strict=True):
            for y in range(len(shown)):  # the axis names them, so there is no legend
                _draw(ax, shown.iloc[[y]].assign(y=y, label=None), name, "y")
            ax.axvline(1, **_RULE)
            ax.set_xlabel(title)
        axes[0].set_yticks(range(len(shown)), list(map(short, shown.label)))
        axes[0].set_ylim(len(shown) - 0.5, -0.5)
        if len(summary) > len(shown):
            figure.suptitle(f"The first {len(shown)} of {len(summary)} cells")
    return figure


def accuracy(*runs: Run) -> Figure:
    """What each cell gains in speed, and gains or loses in accuracy, with 95% intervals."""
    summary = _speculative(runs)
    if "accuracy" not in summary:
        raise NothingToPlot("nothing was scored; give the config a `score`")
    with new_figure(1) as (figure, (ax,)):
        for row in _series(figure, summary.dropna(subset="accuracy_change")):
            _draw(ax, row, "speedup", "accuracy_change")
        ax.axhline(0, **_RULE)
        ax.axvline(1, **_RULE)
        ax.set(xlabel="Decode speed-up", ylabel="Accuracy, less plain decoding's")
    return figure


def categories(*runs: Run) -> Figure:
    """Decode speed-up by category, worst first. Left of the line, speculation loses."""
    summary = _by_category(runs)
    order = summary.groupby("category").speedup.mean().sort_values().index[:MOST_ROWS]
    lines = min(summary.label.nunique(), MOST_SERIES)
    with new_figure(1, max(1.2 + 0.2 * lines, 1 + len(order) * (0.2 + 0.07 * lines))) as (figure, (ax,)):
        for index, rows in enumerate(_series(figure, summary[summary.category.isin(order)])):
            y = order.get_indexer(rows.category) + 0.7 * ((index + 0.5) / lines - 0.5)
            _draw(ax, rows.assign(y=y), "speedup", "y", ms=4)
        ax.axvline(1, **_RULE)
        ax.set_yticks(range(len(order)), list(map(short, order)))
        ax.set(ylim=(len(order) - 0.5, -0.5), xlabel="Decode speed-up, with 95% intervals")
    return figure


def acceptance(*runs: Run) -> Figure:
    """Acceptance at each position of the draft."""
    frame = _speculative(runs, Run.acceptance)
    panels = {"conditional": ("reached", "rounds that reached it"), "cumulative": ("rounds", "all rounds")}
    with new_figure(2, sharey=True) as (figure, axes):
        for ax, (name, (count, title)) in zip(axes, panels.items(), strict=True):
            for rows in _series(figure, frame):
                draw_rates(ax, rows.position, rows[name], rows[count], *_style(rows).values())
            ax.set(xlabel="Position in the draft", title=f"Accepted, of {title}", ylim=(-0.02, 1.02))
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def gamma(*runs: Run) -> Figure:
    """Speed-up against draft length, and tokens per round beside the formula at each cell's own alpha."""
    summary = _speculative(runs)
    summary = summary[summary.gamma != CONTROLLED]
    if summary.gamma.nunique() < 2:
        raise NothingToPlot("there are not two fixed gammas; sweep it")
    summary = summary.assign(label=tables.labels(summary, ["gamma"]))
    with new_figure(2) as (figure, (left, right)):
        for index, rows in enumerate(_series(figure, summary)):
            shade, rows = rows.colour.iloc[0], rows.sort_values("gamma")
            _draw(left, rows.assign(x=rows.gamma + 0.04 * index, colour=shade), "x", "speedup", "o-")
            right.plot(rows.gamma, rows.tokens_per_round, "o", color=shade)
            right.plot(rows.gamma, theory.tokens_per_round(rows.alpha, rows.gamma), "--", color=shade)
        left.axhline(1, **_RULE)
        for ax, title in ((left, "Decode speed-up"), (right, "Tokens per round (dashes: theory)")):
            ax.set(xlabel="gamma", title=title, xticks=summary.gamma.unique())
    return figure


def choices(*runs: Run) -> Figure:
    """What "auto" or a policy chose along the answers: how often it drafted, and how much was verified."""
    if CONTROLLED not in _speculative(runs).gamma.to_numpy():
        raise NothingToPlot("no cell has gamma 'auto' or a policy; run one")
    rounds = _speculative(runs, lambda run: run.rounds[run.rounds.gamma == CONTROLLED])
    written = rounds.groupby(_keys(rounds) + REQUEST).tokens.cumsum() - rounds.tokens
    size = int(written.max()) // 32 + 1
    rounds = rounds.assign(written=written // size * size, drafted=rounds.width > 0)
    panels = {"drafted": "Share of rounds that draft", "proposed": "Drafts in a round"}
    with new_figure(2) as (figure, axes):
        for ax, (name, title) in zip(axes, panels.items(), strict=True):
            for rows in _series(figure, rounds):
                bins = rows.groupby("written")[name].agg(["mean", "size"])
                draw_rates(ax, bins.index, bins["mean"], bins["size"], *_style(rows).values())
            ax.set(xlabel="Tokens written", title=title, ylim=(0, 1 if name == "drafted" else None))
    return figure


def load(*runs: Run) -> Figure:
    """Speed-up against load. Where a curve falls below the line, speculation has stopped paying."""
    summary = _speculative(runs)
    summary = summary.assign(label=tables.labels(summary, ["concurrency", "rate"]))
    summary["colour"] = summary.groupby("label").colour.transform("first")
    series = [each for _, rows in summary.groupby("run") for each in metrics.load_series(rows)]
    kinds = list(dict.fromkeys(kind for kind, _ in series))
    if not kinds:
        raise NothingToPlot("there is only one load; sweep concurrency, rate or batch_size")
    panels = [(kind, name) for kind in kinds for name in _GAINS]
    with new_figure(len(panels), sharey=True) as (figure, axes):
        for ax, (kind, name) in zip(axes, panels, strict=True):
            own = [rows for each, rows in series if each == kind][:MOST_SERIES]
            for rows in own:
                _draw(ax, rows, kind, name, "o-")
            loads = pd.concat(own)[kind].unique()
            ax.axhline(1, **_RULE)
            unit = "Arrivals a second" if kind == "rate" else "Concurrency"
            ax.set(xscale="log", title=_GAINS[name], xlabel=unit)
            ax.set_xticks(loads, [f"{each:g}" for each in loads])
            ax.xaxis.set_minor_locator(NullLocator())
    return figure


def latency(*runs: Run) -> Figure:
    """The share of requests that were answered within each time, queueing included. Plain is dashed."""
    cells = _cells(runs)
    cells = cells.sort_values([*workload_columns(cells), "gamma"])[[*_keys(cells), "label", "colour"]]
    frame = cells.merge(tables.stacked(runs, lambda run: run.requests[run.requests.error.isna()]))
    with new_figure(2, sharey=True) as (figure, axes):
        for ax, name, title in zip(axes, ("first_token", "latency"), ("first", "last"), strict=True):
            for rows in _series(figure, frame):
                ax.ecdf(rows[f"{name}_seconds"], linestyle="-" if rows.gamma.any() else "--", **_style(rows))
            ax.set(xlabel=f"Seconds to the {title} token", xlim=(0, None))
        axes[0].set_ylabel("Share of requests")
    return figure


def theory_against(*runs: Run) -> Figure:
    """Tokens per round in each category and cell, against the formula at the alpha measured there."""
    summary = _by_category(runs).query("gamma > 0")
    if summary.empty:
        raise NothingToPlot("the formula is for a fixed gamma; run one")
    summary = summary.assign(expected=theory.tokens_per_round(summary.alpha, summary.gamma))
    with new_figure(1, 4.2) as (figure, (ax,)):
        for rows in _series(figure, summary):
            _draw(ax, rows, "expected", "tokens_per_round")
        centre = summary.tokens_per_round.mean()
        ax.axline((centre, centre), slope=1, **_RULE)
        ax.set(xlabel="Tokens per round, by the formula", ylabel="Tokens per round, measured")
    return figure


IN_REPORT = speedups, accuracy, categories, gamma, choices, load, acceptance, latency
__all__ = [plot.__name__ for plot in (*IN_REPORT, theory_against)]
