"""Matplotlib figures of runs. They show themselves in a notebook, and need no pyplot.

Each takes runs, `by` for the keys whose values get panels of their own, and filters such as `temperature=0`.
Over ten series are split into panels, of which there may be 40 rows. A point from under 30 rounds is hollow.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from specjax.runs.figures import FEW_ROUNDS, Figure, draw_rates, short
from specjax.runs.intervals import LEAST_PROMPTS
from specjax.study import metrics, theory
from specjax.study.cells import CONTROLLED, REQUEST, TREE
from specjax.study.facets import By, Facets, NothingToPlot, keys_of
from specjax.study.runs import Run

_RULE: dict[str, Any] = {"color": "black", "linewidth": 0.8}
_GAINS = {"speedup": "Decode speed-up", "end_to_end_speedup": "End-to-end speed-up"}


def _series(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (rows for _, rows in frame.groupby("label", sort=False))


def _style(rows: pd.DataFrame) -> dict[str, Any]:
    return {"gid": rows.label.iloc[0], "color": rows.colour.iloc[0]}


def _draw(ax: Axes, rows: pd.DataFrame, x: str, y: str, fmt: str = "o", **options: Any) -> None:
    """One column against another. One that has an interval gets error bars."""
    for axis, name in (("xerr", x), ("yerr", y)):
        if f"{name}_low" in rows:
            below, above = rows[name] - rows[f"{name}_low"], rows[f"{name}_high"] - rows[name]
            options[axis] = np.nan_to_num([below, above]).clip(0)
    line, *_ = ax.errorbar(rows[x], rows[y], fmt=fmt, capsize=2, color=rows.colour.iloc[0], **options)
    line.set_gid(rows.label.iloc[0])


def _name_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), list(map(short, names)))
    ax.set_ylim(len(names) - 0.5, -0.5)


def _by_category(facets: Facets) -> pd.DataFrame:
    return facets.rows(lambda run: run.summary("category").dropna(subset="speedup"))


def _across_categories(facets: Facets, name: str, title: str) -> Figure:
    def height(frame: pd.DataFrame) -> float:
        return 0.3 + frame.category.nunique() * (0.2 + 0.07 * frame.label.nunique())

    summary = _by_category(facets)
    ranked = summary.groupby("category")[name].mean().sort_values().index
    with facets.figure(summary, 1, height, sharex=True) as (figure, panels):
        for frame, (ax,) in panels:
            order, lines = ranked[ranked.isin(frame.category)], frame.label.nunique()
            for index, rows in enumerate(_series(frame)):
                y = order.get_indexer(rows.category) + 0.7 * ((index + 0.5) / lines - 0.5)
                _draw(ax, rows.assign(y=y), name, "y", ms=4)
            ax.axvline(1, **_RULE)
            ax.tick_params(labelbottom=True)
            _name_rows(ax, order)
        is_firm = summary.answered_prompts.min() >= LEAST_PROMPTS
        rough = f"rough intervals (fewer than {LEAST_PROMPTS} prompts)"
        ax.set_xlabel(f"{title}, with {'95% intervals' if is_firm else rough}")
    return figure


def speedups(*runs: Run, by: By = None, **where: Any) -> Figure:
    """Each cell's speed-ups, with 95% intervals."""
    facets = Facets(runs, by, where)

    def height(frame: pd.DataFrame) -> float:
        return 0.2 + len(frame) * (0.24 + 0.14 * max(short(x).count("\n") for x in frame.label))

    with facets.figure(facets.speculative, 2, height, sharey="row", sharex=True) as (figure, panels):
        for frame, axes in panels:
            for ax, (name, title) in zip(axes, _GAINS.items(), strict=True):
                for y in range(len(frame)):  # the axis names them, so there is no legend
                    _draw(ax, frame.iloc[[y]].assign(y=y, label=None), name, "y")
                ax.axvline(1, **_RULE)
                ax.set_xlabel(title)
                ax.label_outer()
            _name_rows(axes[0], frame.label)
    return figure


def categories(*runs: Run, by: By = None, **where: Any) -> Figure:
    """Decode speed-up by category, worst first. Left of the line, speculation loses."""
    return _across_categories(Facets(runs, by, where), "speedup", _GAINS["speedup"])


def tau(*runs: Run, by: By = None, **where: Any) -> Figure:
    """τ of each draft, by category. At the line, no draft is ever accepted."""
    return _across_categories(Facets(runs, by, where), "tau", "τ, tokens in a round that drafts")


def accuracy(*runs: Run, by: By = None, **where: Any) -> Figure:
    """What each cell gains in speed, and gains or loses in accuracy, with 95% intervals."""
    facets = Facets(runs, by, where)
    if "accuracy" not in facets.cells or facets.cells.accuracy_change.isna().all():
        raise NothingToPlot("nothing was scored; give the config a `score`")
    with facets.figure(facets.speculative.dropna(subset="accuracy_change"), 1) as (figure, panels):
        for frame, (ax,) in panels:
            for row in _series(frame):
                _draw(ax, row, "speedup", "accuracy_change")
            ax.axhline(0, **_RULE)
            ax.axvline(1, **_RULE)
            ax.set(xlabel="Decode speed-up", ylabel="Accuracy, less plain decoding's")
    return figure


def acceptance(*runs: Run, by: By = None, **where: Any) -> Figure:
    """Acceptance at each position of the draft, with 95% intervals."""
    facets = Facets(runs, by, where)
    rates = {"conditional": ("reached", "rounds that reached it"), "cumulative": ("rounds", "all rounds")}
    if (positions := facets.rows(Run.acceptance)).empty:
        raise NothingToPlot("no answer has a round that counts; raise max_new_tokens")
    with facets.figure(positions, 2, sharey=True) as (figure, panels):
        for frame, axes in panels:
            for ax, (name, (count, title)) in zip(axes, rates.items(), strict=True):
                for rows in _series(frame):
                    draw_rates(ax, rows.position, rows[name], rows[count], *_style(rows).values())
                    band = rows[rows[count] >= FEW_ROUNDS][["position", f"{name}_low", f"{name}_high"]]
                    ax.fill_between(*band.to_numpy(float).T, color=rows.colour.iloc[0], alpha=0.12, lw=0)
                ax.set(xlabel="Position in the draft", ylabel=f"Accepted, of {title}", ylim=(-0.02, 1.02))
                ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def gamma(*runs: Run, by: By = None, **where: Any) -> Figure:
    """Speed-up against draft length, and tokens per round beside the formula at each cell's own alpha."""
    facets = Facets(runs, by, where, ["gamma"])
    summary = facets.speculative.query("gamma > 0").sort_values("gamma", kind="stable")
    if summary.gamma.nunique() < 2:
        raise NothingToPlot("there are not two fixed gammas; sweep it")
    with facets.figure(summary, 2, sharey="col") as (figure, panels):
        for frame, (left, right) in panels:
            for index, rows in enumerate(_series(frame)):
                shade = rows.colour.iloc[0]
                _draw(left, rows.assign(x=rows.gamma + 0.04 * index), "x", "speedup", "o-")
                right.plot(rows.gamma, rows.tokens_per_round, "o", color=shade)
                right.plot(rows.gamma, theory.tokens_per_round(rows.alpha, rows.gamma), "--", color=shade)
            left.axhline(1, **_RULE)
            for ax, title in ((left, "Decode speed-up"), (right, "Tokens per round (dashes: theory)")):
                ax.set(xlabel="gamma", ylabel=title, xticks=summary.gamma.unique())
    return figure


def choices(*runs: Run, by: By = None, **where: Any) -> Figure:
    """What "auto" or a policy chose along the answers: how often it drafted, and how much was verified."""
    facets = Facets(runs, by, where)
    policies = (
        facets.speculative[facets.speculative.gamma == CONTROLLED]
        .reindex(columns=["policy"], fill_value="")
        .policy
    )
    if all(name.startswith(TREE) for name in policies):
        raise NothingToPlot("no cell has gamma 'auto' or a policy; run one")
    rounds = facets.rows(lambda run: run.rounds[run.rounds.gamma == CONTROLLED])
    written = rounds.groupby(keys_of(rounds) + REQUEST).tokens.cumsum() - rounds.tokens
    size = int(written.max()) // 32 + 1
    rounds = rounds.assign(written=written // size * size, drafted=rounds.width > 0)
    means = {"drafted": "Share of rounds that draft", "proposed": "Drafts in a round"}
    with facets.figure(rounds, 2) as (figure, panels):
        for frame, axes in panels:
            for ax, (name, title) in zip(axes, means.items(), strict=True):
                for rows in _series(frame):
                    bins = rows.groupby("written")[name].agg(["mean", "size"])
                    draw_rates(ax, bins.index, bins["mean"], bins["size"], *_style(rows).values())
                ax.set(xlabel="Tokens written", ylabel=title, ylim=(0, 1 if name == "drafted" else None))
    return figure


def load(*runs: Run, by: By = None, **where: Any) -> Figure:
    """Speed-up against load. Where a curve falls below the line, speculation has stopped paying."""
    facets = Facets(runs, by, where, ["concurrency", "rate"])
    series = [each for _, rows in facets.speculative.groupby("run") for each in metrics.load_series(rows)]
    if not series:
        raise NothingToPlot("there is only one load; sweep concurrency, rate or batch_size")
    summary = pd.concat([rows.assign(kind=kind, line=index) for index, (kind, rows) in enumerate(series)])
    shown = [(kind, name) for kind in summary.kind.unique() for name in _GAINS]
    with facets.figure(summary, len(shown), sharey=True) as (figure, panels):
        for frame, axes in panels:
            for ax, (kind, name) in zip(axes, shown, strict=True):
                for _, rows in frame[frame.kind == kind].groupby("line"):
                    _draw(ax, rows, kind, name, "o-")
                loads = summary[summary.kind == kind][kind].unique()
                ax.axhline(1, **_RULE)
                unit = "Arrivals a second" if kind == "rate" else "Concurrency"
                ax.set(xscale="log", ylabel=_GAINS[name], xlabel=unit)
                ax.set_xticks(loads, [f"{each:g}" for each in loads])
                ax.xaxis.set_minor_locator(NullLocator())
    return figure


def latency(*runs: Run, by: By = None, **where: Any) -> Figure:
    """The share of requests that were answered within each time, queueing included. Plain is dashed."""
    facets = Facets(runs, by, where)
    requests = facets.rows(lambda run: run.requests[run.requests.error.isna()], with_plain=True)
    with facets.figure(requests, 2, sharey=True, sharex="col") as (figure, panels):
        for frame, axes in panels:
            for ax, name, title in zip(axes, ("first_token", "latency"), ("first", "last"), strict=True):
                for rows in _series(frame):
                    ax.ecdf(rows[f"{name}_seconds"], ls="-" if rows.gamma.any() else "--", **_style(rows))
                ax.set(
                    xlabel=f"Seconds to the {title} token", xlim=(0, 1.05 * requests[f"{name}_seconds"].max())
                )
                ax.tick_params(labelbottom=True)
            axes[0].set_ylabel("Share of requests")
    return figure


def theory_against(*runs: Run, by: By = None, **where: Any) -> Figure:
    """Tokens per round in each category and cell, against the formula at the alpha measured there."""
    facets = Facets(runs, by, where)
    if (summary := _by_category(facets).query("gamma > 0")).empty:
        raise NothingToPlot("the formula is for a fixed gamma; run one")
    summary = summary.assign(expected=theory.tokens_per_round(summary.alpha, summary.gamma))
    with facets.figure(summary, 1, lambda frame: 3.3) as (figure, panels):
        for frame, (ax,) in panels:
            for rows in _series(frame):
                _draw(ax, rows, "expected", "tokens_per_round")
            centre = frame.tokens_per_round.mean()
            ax.axline((centre, centre), slope=1, **_RULE)
            ax.set(xlabel="Tokens per round, by the formula", ylabel="Tokens per round, measured")
    return figure


IN_REPORT = speedups, accuracy, categories, tau, gamma, choices, load, acceptance, latency
__all__ = [plot.__name__ for plot in (*IN_REPORT, theory_against)]
