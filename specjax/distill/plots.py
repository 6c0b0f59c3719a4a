"""Matplotlib figures of distillations."""

from collections.abc import Sequence

from matplotlib.ticker import MaxNLocator, PercentFormatter

from specjax.distill.results import ALL, HELD_OUT, SIDES, TRAIN, Distillation, Sweep
from specjax.runs.figures import Figure, colour, distinct_names, draw_rates, new_figure, short
from specjax.utils.errors import SpecjaxError

__all__ = ["curves", "positions", "sweep"]

SMOOTHING = 0.05  # of a run's steps


def _named(runs: Sequence[Distillation]) -> list[tuple[str, Distillation]]:
    if not runs or not all(isinstance(run, Distillation) for run in runs):
        raise SpecjaxError("there is nothing to plot; give what specjax.distill.load or run returned")
    return list(zip(distinct_names([run.folder.resolve().name for run in runs]), runs, strict=True))


def curves(*runs: Distillation) -> Figure:
    """Training loss and agreement as running means, and tokens per round on held-out prompts."""
    with new_figure(3, height=3) as (figure, axes):
        for index, (name, run) in enumerate(_named(runs)):
            metrics = run.metrics.reindex(columns=["kind", "step", "loss", "agreement", "tokens_per_round"])
            trained, held_out = (metrics[metrics.kind == kind] for kind in (TRAIN, HELD_OUT))
            window = max(3, round(SMOOTHING * len(trained)))
            for ax, column in zip(axes, ("loss", "agreement"), strict=False):
                smooth = trained[column].rolling(window, min_periods=1, center=True).mean()
                ax.plot(trained.step, smooth, color=colour(index))
            axes[2].plot(held_out.step, held_out.tokens_per_round, "o-", color=colour(index), gid=name)
        titles = "Training loss", "First choice is the target's", "Held-out tokens per round"
        for ax, title in zip(axes, titles, strict=True):
            ax.set(title=title, xlabel="Step")
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def sweep(found: Sweep, category: str | None = None) -> Figure:
    """Each run's held-out curve, and its tokens per round on the test prompts against the first run's."""
    if not isinstance(found, Sweep):
        raise SpecjaxError("there is no sweep to plot; give what specjax.distill.load returned for one")
    table, names = found.table(category), [short(", ".join(row)) for row in found.settings.to_numpy()]
    with new_figure(2, height=max(3, 1 + 0.25 * len(names))) as (figure, (left, right)):
        right.axvline(1, color="grey", linewidth=0.8)
        for index, (run, (_, row)) in enumerate(zip(found.runs, table.iterrows(), strict=True)):
            held_out = run.metrics[run.metrics.kind == HELD_OUT]
            left.plot(held_out.step, held_out.tokens_per_round, "o-", color=colour(index), markersize=4)
            right.plot([row.gain_low, row.gain_high], [index, index], color=colour(index))
            right.plot(row.gain, index, "o", color=colour(index))
        left.set(title="Held-out tokens per round", xlabel="Step")
        left.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        right.set(title=short(f"Test prompts: {category or found.focus}"), ylim=(len(names) - 0.5, -0.5))
        right.set(xlabel="Tokens per round, as a ratio to the first [95%]", ylabel="\n".join(found.settings))
        right.set_yticks(range(len(names)), names)
    return figure


def positions(run: Distillation, category: str = ALL) -> Figure:
    """Acceptance at each position of a round, before and after, on the test prompts."""
    frame = _named([run])[0][1].by_position(category)
    with new_figure(1, height=3) as (figure, (ax,)):
        for index, side in enumerate(SIDES):
            draw_rates(ax, frame.position, frame[side], frame[f"{side}_rounds"], side, colour(index))
        ax.set(
            xlabel="Position in the round",
            ylabel="Accepted, when reached",
            xticks=frame.position,
            ylim=(0, 1),
        )
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
