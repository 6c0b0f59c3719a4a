"""A traced result in a notebook: its text coloured by fate, and a round's drafts as a tree."""

import html
import math
from collections.abc import Iterable
from typing import Any

COLOURS = {"accepted": "#cdeccd", "resampled": "#fbc9c4", "bonus": "#c9dcfb", "plain": "#eeeeee"}
_WIDTH, _HEIGHT, _GAP, _LONGEST = 124, 36, 24, 14  # of a node's box in pixels, and of its text in characters


class Svg(str):
    """Shows itself in a notebook. It is also the text of an SVG file."""

    def _repr_svg_(self) -> str:
        return str(self)


def coloured(pieces: Iterable[tuple[str, str]]) -> str:
    def span(text: str, origin: str) -> str:
        style = f"background:{COLOURS[origin]};color:#000"
        return f'<span style="{style}" title="{origin}">{html.escape(text)}</span>'

    legend, text = " ".join(span(x, x) for x in COLOURS), "".join(span(*piece) for piece in pieces)
    return f'<pre style="white-space:pre-wrap">{text}</pre><small>{legend}</small>'


def tree(drafts: list[dict[str, Any]], own: str | None) -> Svg:
    """From a round's rows of a trace, and the target's own token. Each leaf has a line to itself."""
    path = [0, *(each["node"] for each in drafts if each["accepted"])]
    if own is not None:
        drafts = [*drafts, {"node": len(drafts) + 1, "parent": path[-1], "depth": len(path), "text": own}]
    lines: dict[int, int] = {}

    def place(node: int, line: int) -> int:
        lines[node] = end = line
        for child in (each["node"] for each in drafts if each["parent"] == node):
            end = place(child, end)
        return max(end, line + 1)

    height = place(0, 0) * (_HEIGHT + 8)
    shapes = [_box(0, 0, "the text", "so far", "#ffffff")]
    for each in drafts:
        x = each["depth"] * (_WIDTH + _GAP)
        y, from_y = (lines[each[k]] * (_HEIGHT + 8) for k in ("node", "parent"))
        edge = f"M{x - _GAP} {from_y + _HEIGHT / 2}h{_GAP / 2}V{y + _HEIGHT / 2}H{x}"
        shapes.append(f'<path d="{edge}" fill="none" stroke="#888"/>')
        # A draft after a rejected one was never judged.
        fate = "accepted" if each["node"] in path else "resampled" if each["parent"] in path else "plain"
        if "p" in each:
            figures = f"p {each['p']:.2f}" + ("" if math.isnan(each["q"]) else f"  q {each['q']:.2f}")
        else:
            fate, figures = "bonus", "the target's"
        shapes.append(_box(x, y, repr(each["text"]), figures, COLOURS[fate]))
    width = max((each["depth"] for each in drafts), default=0) * (_WIDTH + _GAP) + _WIDTH
    frame = f'width="{width + 2}" height="{height}" viewBox="-1 -1 {width + 2} {height}"'
    return Svg(f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>{"".join(shapes)}</svg>')


def _box(x: int, y: int, title: str, figures: str, fill: str) -> str:
    shown = title if len(title) <= _LONGEST else title[: _LONGEST - 1] + "…"
    # On each text, as some converters to PDF do not inherit these.
    style = f'x="{_WIDTH / 2}" font-family="monospace" font-size="12" text-anchor="middle"'
    return (
        f'<g transform="translate({x} {y})"><title>{html.escape(title)}</title>'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="5" fill="{fill}" stroke="#888"/>'
        f'<text {style} y="15">{html.escape(shown)}</text>'
        f'<text {style} y="30" fill="#555">{figures}</text></g>'
    )
