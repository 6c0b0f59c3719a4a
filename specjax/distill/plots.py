"""Matplotlib figures of distillations."""

from collections.abc import Sequence

from matplotlib.ticker import MaxNLocator, PercentFormatter

from specjax.distill.results import ALL, HELD_OUT, SIDES, TRAIN, Distillation
from specjax.study.plots import Figure, new_figure
from specjax.utils.errors import SpecjaxError

__all__ = ["curves", "positions"]

SMOOTHING = 0.05  # of a run's steps
FEW_ROUNDS = 30


def _named(runs: Sequence[Distillation]) -> list[tuple[str, Distillation]]:
    if not runs or not all(isinstance(run, Distillation) for run in runs):
        raise SpecjaxError("there is nothing to plot; give what specjax.distill.load or run returned")
    names = [run.folder.resolve().name for run in runs]
    return [(f"{x} ({i})" if names.count(x) > 1 else x, runs[i - 1]) for i, x in enumerate(names, 1)]


def curves(*runs: Distillation) -> Figure:
    """Training loss and agreement as running means, and tokens per round on held-out prompts."""
    with new_figure(3, height=3) as (figure, axes):
        for colour, (name, run) in enumerate(_named(runs)):
            metrics = run.metrics.reindex(columns=["kind", "step", "loss", "agreement", "tokens_per_round"])
            trained, held_out = (metrics[metrics.kind == kind] for kind in (TRAIN, HELD_OUT))
            window = max(3, round(SMOOTHING * len(trained)))
            for ax, column in zip(axes, ("loss", "agreement"), strict=False):
                smooth = trained[column].rolling(window, min_periods=1, center=True).mean()
                ax.plot(trained.step, smooth, color=f"C{colour}")
            axes[2].plot(held_out.step, held_out.tokens_per_round, "o-", color=f"C{colour}")[0].set_gid(name)
        titles = "Training loss", "First choice is the target's", "Held-out tokens per round"
        for ax, title in zip(axes, titles, strict=True):
            ax.set(title=title, xlabel="Step")
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def positions(run: Distillation, category: str = ALL) -> Figure:
    """Acceptance at each position of a round, before and after, on the test prompts."""
    frame = _named([run])[0][1].by_position(category)
    with new_figure(1, height=3) as (figure, (ax,)):
        for side in SIDES:
            is_thin = frame[f"{side}_rounds"].between(1, FEW_ROUNDS - 1)
            (line,) = ax.plot(frame.position, frame[side].mask(is_thin), "o-", clip_on=False, gid=side)
            if len(thin := frame[is_thin]):
                ax.plot(
                    thin.position, thin[side], "o", color=line.get_color(), fillstyle="none", clip_on=False
                )
                ax.set_title(f"A hollow point rests on fewer than {FEW_ROUNDS} rounds", pad=10)
        ax.set(
            xlabel="Position in the round",
            ylabel="Accepted, when reached",
            xticks=frame.position,
            ylim=(0, 1),
        )
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
