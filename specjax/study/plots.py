"""Matplotlib figures of runs and of the theory. They show themselves in a notebook, and need no pyplot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, NullLocator

from specjax.runs.figures import Figure, new_figure, short
from specjax.study import metrics, tables, theory
from specjax.study.cells import CELL, CONTROLLED, REQUEST
from specjax.study.runs import Run
from specjax.utils.errors import SpecjaxError

__all__ = ["acceptance", "categories", "choices", "gamma", "latency", "load", "speedups", "theory_against"]

MOST_SERIES, MOST_ROWS = 10, 40  # more cannot be told apart; the tables have them all
_GAINS = {"speedup": "Decode speed-up", "end_to_end_speedup": "End-to-end speed-up"}


class NothingToPlot(SpecjaxError):
    pass


def _speculative(runs: Sequence[Run], by: str | None = None) -> pd.DataFrame:
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise SpecjaxError("there is no run to plot; give one or more from specjax.load_run")
    summary = tables.stacked(runs, lambda run: run.summary(by))
    if not summary.speedup.notna().any():
        raise NothingToPlot("no request has a plain twin yet; let the run go on")
    return summary[summary.speedup.notna()]


def _series(
    figure: Figure, frame: pd.DataFrame, without: Sequence[str] = ()
) -> list[tuple[str, pd.DataFrame]]:
    groups = list(frame.groupby(np.array(tables.labels(frame, without)), sort=False))
    if len(groups) > MOST_SERIES:
        figure.suptitle(f"The first {MOST_SERIES} of {len(groups)} series")
    return groups[:MOST_SERIES]


def _errors(frame: pd.DataFrame, name: str) -> np.ndarray:
    below, above = frame[name] - frame[f"{name}_low"], frame[f"{name}_high"] - frame[name]
    return np.nan_to_num([below, above]).clip(0)


def _gain_curve(ax: Any, x: Any, frame: pd.DataFrame, name: str, label: str, colour: int) -> None:
    ax.errorbar(x, frame[name], _errors(frame, name), fmt="o-", capsize=2, color=f"C{colour}")[0].set_gid(
        label
    )


def speedups(*runs: Run) -> Figure:
    """Each cell's speed-ups, with 95% intervals."""
    summary = _speculative(runs)
    shown = summary.assign(label=tables.labels(summary)).iloc[:MOST_ROWS]
    with new_figure(2, 1.1 + 0.26 * len(shown), sharey=True, sharex=True) as (figure, axes):
        for ax, (name, title) in zip(axes, _GAINS.items(), strict=True):
            ax.errorbar(shown[name], range(len(shown)), xerr=_errors(shown, name), fmt="o", capsize=2)
            ax.axvline(1, color="black", linewidth=0.8)
            ax.set_xlabel(title)
        axes[0].set_yticks(range(len(shown)), list(map(short, shown.label)))
        axes[0].set_ylim(len(shown) - 0.5, -0.5)
        if len(summary) > len(shown):
            figure.suptitle(f"The first {len(shown)} of {len(summary)} cells")
    return figure


def categories(*runs: Run) -> Figure:
    """Decode speed-up by category, worst first. Left of the line, speculation loses."""
    summary = _speculative(runs, "category")
    order = summary.groupby("category").speedup.mean().sort_values().index[:MOST_ROWS]
    lines = min(len(set(tables.labels(summary))), MOST_SERIES)
    with new_figure(1, max(1.2 + 0.2 * lines, 1 + len(order) * (0.2 + 0.07 * lines))) as (figure, (ax,)):
        for index, (label, rows) in enumerate(_series(figure, summary[summary.category.isin(order)])):
            y = order.get_indexer(rows.category) + 0.7 * ((index + 0.5) / lines - 0.5)
            ax.errorbar(rows.speedup, y, xerr=_errors(rows, "speedup"), fmt="o", markersize=4)[0].set_gid(
                label
            )
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set_yticks(range(len(order)), list(map(short, order)))
        ax.set(ylim=(len(order) - 0.5, -0.5), xlabel="Decode speed-up, with 95% intervals")
    return figure


def acceptance(*runs: Run) -> Figure:
    """Acceptance at each position of the draft."""
    cells = _speculative(runs)[["run", "split", *CELL]]  # in this order, colours match the other plots'
    frame = cells.merge(tables.stacked(runs, Run.acceptance))
    with new_figure(2, sharey=True) as (figure, axes):
        for ax, name, title in zip(
            axes, ("conditional", "cumulative"), ("rounds that reached it", "all rounds"), strict=True
        ):
            for label, rows in _series(figure, frame):
                ax.plot(rows.position, rows[name], "o-", markersize=4, gid=label)
            ax.set(xlabel="Position in the draft", title=f"Accepted, of {title}", ylim=(-0.02, 1.02))
            ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def gamma(*runs: Run) -> Figure:
    """Speed-up against draft length, and tokens per round beside the formula at each cell's own alpha."""
    summary = _speculative(runs)
    summary = summary[summary.gamma != CONTROLLED]
    if summary.gamma.nunique() < 2:
        raise NothingToPlot("there are not two fixed gammas; sweep it")
    with new_figure(2) as (figure, (left, right)):
        for index, (label, rows) in enumerate(_series(figure, summary, ["gamma"])):
            rows = rows.sort_values("gamma")
            _gain_curve(left, rows.gamma + 0.04 * index, rows, "speedup", label, index)
            right.plot(rows.gamma, rows.tokens_per_round, "o", color=f"C{index}")
            right.plot(rows.gamma, theory.tokens_per_round(rows.alpha, rows.gamma), "--", color=f"C{index}")
        left.axhline(1, color="black", linewidth=0.8)
        for ax, title in ((left, "Decode speed-up"), (right, "Tokens per round (dashes: theory)")):
            ax.set(xlabel="gamma", title=title, xticks=summary.gamma.unique())
    return figure


def choices(*runs: Run) -> Figure:
    """What gamma "auto" chose along the answers: how often it drafted, and how much of that was verified."""
    cells = _speculative(runs).query(f"gamma == {CONTROLLED}")[["run", "split", *CELL]]
    if cells.empty:
        raise NothingToPlot("no cell has gamma 'auto'; run one")
    rounds = cells.merge(tables.stacked(runs, lambda run: run.rounds))
    written = rounds.groupby(["run", *CELL, *REQUEST]).tokens.cumsum() - rounds.tokens
    size = int(written.max()) // 32 + 1
    rounds = rounds.assign(written=written // size * size, drafted=rounds.width > 0)
    with new_figure(2) as (figure, axes):
        for ax, name, title in zip(
            axes, ("drafted", "proposed"), ("Share of rounds that draft", "Drafts in a round"), strict=True
        ):
            for label, rows in _series(figure, rounds):
                ax.plot(rows.groupby("written")[name].mean(), "o-", markersize=3, clip_on=False, gid=label)
            ax.set(xlabel="Tokens written", title=title, ylim=(0, 1 if name == "drafted" else None))
    return figure


def load(*runs: Run) -> Figure:
    """Speed-up against load. Where a curve falls below the line, speculation has stopped paying."""
    summary = _speculative(runs)
    summary = summary.assign(label=tables.labels(summary, ["concurrency", "rate"]))
    series = [each for _, rows in summary.groupby("run") for each in metrics.load_series(rows)]
    kinds = list(dict.fromkeys(kind for kind, _ in series))
    if not kinds:
        raise NothingToPlot("there is only one load; sweep concurrency, rate or batch_size")
    names = list(dict.fromkeys(rows.label.iloc[0] for _, rows in series))
    panels = [(kind, name) for kind in kinds for name in _GAINS]
    with new_figure(len(panels), sharey=True) as (figure, axes):
        for ax, (kind, name) in zip(axes, panels, strict=True):
            own = [rows for each, rows in series if each == kind][:MOST_SERIES]
            for rows in own:
                _gain_curve(ax, rows[kind], rows, name, rows.label.iloc[0], names.index(rows.label.iloc[0]))
            loads = pd.concat(own)[kind].unique()
            ax.axhline(1, color="black", linewidth=0.8)
            ax.set(
                xscale="log",
                title=_GAINS[name],
                xlabel="Arrivals a second" if kind == "rate" else "Concurrency",
            )
            ax.set_xticks(loads, [f"{each:g}" for each in loads])
            ax.xaxis.set_minor_locator(NullLocator())
    return figure


def latency(*runs: Run) -> Figure:
    """The share of requests that were answered within each time, queueing included. Plain is dashed."""
    _speculative(runs)
    frame = tables.stacked(runs, lambda run: run.requests[run.requests.error.isna()]).sort_values(CELL[::-1])
    with new_figure(2, sharey=True) as (figure, axes):
        for ax, name, title in zip(axes, ("first_token", "latency"), ("first", "last"), strict=True):
            for label, rows in _series(figure, frame):
                ax.ecdf(rows[f"{name}_seconds"], gid=label, linestyle="-" if rows.gamma.any() else "--")
            ax.set(xlabel=f"Seconds to the {title} token", xlim=(0, None))
        axes[0].set_ylabel("Share of requests")
    return figure


def theory_against(*runs: Run) -> Figure:
    """Tokens per round in each category and cell, against the formula at the alpha measured there."""
    summary = _speculative(runs, "category").query("gamma > 0")
    if summary.empty:
        raise NothingToPlot("the formula is for a fixed gamma; run one")
    with new_figure(1, 4.2) as (figure, (ax,)):
        for label, rows in _series(figure, summary):
            ax.plot(theory.tokens_per_round(rows.alpha, rows.gamma), rows.tokens_per_round, "o", gid=label)
        centre = summary.tokens_per_round.mean()
        ax.axline((centre, centre), slope=1, color="black", linewidth=0.8)
        ax.set(xlabel="Tokens per round, by the formula", ylabel="Tokens per round, measured")
    return figure
