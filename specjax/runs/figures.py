"""The style of every plot. Figures show themselves in a notebook, and need no pyplot."""

import contextlib
import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

FEW_ROUNDS = 30
LINE = 48  # characters of a label
_STYLE: Any = {
    "text.parse_math": False,  # a category may be called "$x$"
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
# Ten strong colours, their ten pale twins, and twenty more.
_PAIRS, _MORE = (matplotlib.color_sequences[name] for name in ("tab20", "tab20b"))
_COLOURS = [matplotlib.colors.to_hex(each) for each in (*_PAIRS[::2], *_PAIRS[1::2], *_MORE)]


class Figure(matplotlib.figure.Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(_STYLE):  # ticks and fonts are made only now
            super().savefig(*arguments, **options)

    def as_bytes(self, format: str) -> bytes:
        image = io.BytesIO()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # glyphs that the font lacks
            self.savefig(image, format=format, dpi=110)
        return image.getvalue()

    def _repr_png_(self) -> bytes:
        return self.as_bytes("png")


@contextlib.contextmanager
def new_figure(
    count: int, height: float = 3.4, rows: int = 1, **options: Any
) -> Iterator[tuple[Figure, Sequence[Axes]]]:
    """`rows` of `count` panels, in one list. A line that has a `gid` is in the legend under that name."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, height), layout="constrained")
        axes = figure.subplots(rows, count, squeeze=False, **options).ravel()
        yield figure, axes
        # Given by hand, as a label that starts with an underscore would be dropped.
        series = {drawn.get_gid(): drawn for ax in axes for drawn in ax.lines if drawn.get_gid()}
        if len(series) > 1 or any(label.startswith("with ") for label in series):
            legend = figure.legend(series.values(), ["x"] * len(series), loc="outside right upper")
            for text, label in zip(legend.get_texts(), series, strict=True):
                text.set_text(short(label))
            figure.set_figwidth(max(9, 7.5 + 0.07 * min(LINE, max(map(len, series)))))
            lines = sum(short(label).count("\n") + 1.5 for label in series)
            figure.set_figheight(max(height, 0.3 + 0.15 * lines))


def short(label: str) -> str:
    """On lines that end at commas. Labels often differ only at their ends, so the middle is cut."""
    label = printable(label)
    label = label if len(label) <= 3 * LINE else f"{label[:LINE]}…{label[-LINE:]}"
    return textwrap.fill(re.sub("(?<!,) ", "\0", label), LINE, break_on_hyphens=False).replace("\0", " ")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def distinct_names(names: Sequence[str]) -> list[str]:
    """Runs whose folders have one name are told apart by their places."""
    return [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def draw_rates(
    ax: Axes, x: ArrayLike, y: ArrayLike, rounds: ArrayLike, label: str, colour: str, joined: bool = True
) -> None:
    """A line through rates that rest on so many `rounds`. With few, a point is hollow and stands alone."""
    x, y, rounds = np.asarray(x), np.asarray(y, float), np.asarray(rounds)
    is_thin = (rounds > 0) & (rounds < FEW_ROUNDS)
    style: dict[str, Any] = {"color": colour, "markersize": 4.5, "clip_on": False}
    ax.plot(x, np.where(is_thin, np.nan, y), "o-" if joined else "o", gid=label, **style)
    if is_thin.any():
        ax.plot(x[is_thin], y[is_thin], "o", fillstyle="none", **style)
        ax.figure.supxlabel(f"A hollow point rests on fewer than {FEW_ROUNDS} rounds", fontsize=8)
