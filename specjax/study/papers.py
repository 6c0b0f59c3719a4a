"""A paper's main table: methods by benchmarks, as a frame, Markdown or LaTeX."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

import numpy as np
import pandas as pd

from specjax.runs.figures import printable
from specjax.runs.intervals import LEAST_PROMPTS, Estimate
from specjax.study import tables
from specjax.study.cells import cell_columns, workload_columns
from specjax.study.protocols import SPEEDUPS
from specjax.study.runs import Run
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import choice

ESTIMATES = {"speedup": "Speed-up", "tau": "τ"}
FIGURES = [name + end for name in ESTIMATES for end in ("", "_low", "_high")] + ["plain_share", "published"]
_IN_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"{{{x}}}" for x in "[]*"} | {"τ": r"$\tau$"}
_IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
_LATEX_NOTE = f"Needs booktabs and graphicx. Intervals are 95%, and need {LEAST_PROMPTS} prompts."
_FIT_TO_LINE = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\tabcolsep=4pt" + "\n"
Rows = list[list[str]]


class NothingToCompare(SpecjaxError):
    pass


def table(runs: Sequence[Run], format: str | None = None) -> pd.DataFrame | str:
    if format is None:
        return _frame(runs)
    write = {"markdown": _markdown, "latex": _latex}[choice("format", format, ["markdown", "latex"])]
    frame = _frame(runs)
    sources = filter(None, (run.suite.citation for run in runs))
    notes = [f"Published: {x}" for x in dict.fromkeys(sources) if frame.xs("published", 1, 1).count().any()]
    if any(run.manifest["config"].get("protocol") in SPEEDUPS for run in runs):
        notes.append("In EAGLE's suite a speed-up is by its formula, which counts the prefill.")
    return write(frame, notes)


def _by_benchmark(run: Run) -> pd.DataFrame:
    rows = run.summary("category").query("gamma != 0")
    config = run.manifest["config"]
    speedup = SPEEDUPS.get(config.get("protocol"), "speedup")
    rows = rows.assign(**{f"speedup{end}": rows[speedup + end] for end in ("", "_low", "_high")})
    ends = [name + end for name in ESTIMATES for end in ("_low", "_high")]
    rows.loc[rows.answered_prompts < LEAST_PROMPTS, ends] = np.nan

    def model(key: str, name: str) -> str:
        """A copy in a folder of the same name is taken for the published one."""
        return PurePath(str(run.manifest.get("parts", {}).get(key, {}).get(name, {}).get("kind", name))).name

    known = {(PurePath(x.target).name, PurePath(x.draft).name, x.temperature): x for x in run.suite.published}
    targets = rows.get("target", [str(config.get("target"))] * len(rows))
    found = [
        known.get((model("target", target), model("draft", row.draft), row.temperature))
        for target, row in zip(targets, rows.itertuples(), strict=True)
    ]
    published = [
        x.tau.get(name, np.nan) if x else np.nan for x, name in zip(found, rows.category, strict=True)
    ]
    return rows.assign(published=published)


def _frame(runs: Sequence[Run]) -> pd.DataFrame:
    rows = tables.stacked(runs, _by_benchmark)
    if not rows.tau.notna().any() and not rows.speedup.notna().any():
        raise NothingToCompare("no request with a draft has been answered; let the run go on")
    rows["Method"] = tables.labels(rows, also=["draft"])
    in_order = [*(x.name for run in runs for x in run.suite.benchmarks), *rows.category]
    mean = "Mean"
    while mean in in_order:
        mean += " of all"
    keys = ["run", "split", *cell_columns(rows)]
    means = [_mean(own).assign(category=mean) for _, own in rows.groupby(keys, sort=False, dropna=False)]
    whole = pd.concat([rows, *means], ignore_index=True)
    wide = whole.pivot(index="Method", columns="category", values=FIGURES).swaplevel(axis=1)
    benchmarks = [name for name in dict.fromkeys(in_order) if name in set(rows.category)]
    columns = pd.MultiIndex.from_product([[*benchmarks, mean], FIGURES], names=["benchmark", "figure"])
    methods = rows.sort_values(workload_columns(rows), kind="stable").Method.unique()
    return wide.reindex(pd.Index(methods, name="Method"), columns=columns).astype(float)


def _mean(rows: pd.DataFrame) -> pd.DataFrame:
    """Benchmarks weigh alike. They are independent, so their intervals' arms add in quadrature."""
    mean = rows[FIGURES].mean(skipna=False)
    for name in ESTIMATES:
        for end, sign in (("_low", -1), ("_high", 1)):
            mean[name + end] = mean[name] + sign * np.linalg.norm(rows[name + end] - rows[name]) / len(rows)
    return pd.DataFrame([mean]).assign(Method=rows.Method.iloc[0])


def _blocks(
    frame: pd.DataFrame, text: Callable[[str], str], number: Callable[[Estimate], str]
) -> Iterator[Rows]:
    """The heading, and then each method's lines."""
    benchmarks = frame.columns.unique("benchmark")
    yield [["Method", "", *map(text, benchmarks)]]
    for method, row in frame.iterrows():
        own = row.unstack().loc[benchmarks]
        lines = {
            title: [number(Estimate(*x)) for x in own[[name, f"{name}_low", f"{name}_high"]].to_numpy()]
            for name, title in ESTIMATES.items()
        }
        if own.published.notna().any():
            lines["τ, published"] = [number(Estimate(x)) for x in own.published]
        if own.plain_share.any():
            lines["Plain rounds"] = ["" if np.isnan(x) else text(f"{x:.0%}") for x in own.plain_share]
        yield [[text("" if i else str(method)), text(x), *lines[x]] for i, x in enumerate(lines)]


def _markdown(frame: pd.DataFrame, notes: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(text))

    rows = [row for block in _blocks(frame, escaped, str) for row in block]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows]
    return "".join(lines) + "".join(f"\n{escaped(note)}\n" for note in notes)


def _latex(frame: pd.DataFrame, notes: list[str]) -> str:
    def escaped(text: str) -> str:
        return "".join(_IN_LATEX.get(c, c) for c in printable(text))

    def number(x: Estimate) -> str:
        arms = "" if np.isnan(x.low) else f"_{{-{abs(x.value - x.low):.2f}}}^{{+{abs(x.high - x.value):.2f}}}"
        return "" if np.isnan(x.value) else f"${x.value:.2f}{arms}$"

    heading, *methods = (
        "".join(" & ".join(row) + " \\\\[2pt]\n" for row in x) for x in _blocks(frame, escaped, number)
    )
    return (
        "".join(f"% {printable(x)}\n" for x in [_LATEX_NOTE, *notes])
        + _FIT_TO_LINE
        + f"\\begin{{tabular}}{{ll{'r' * len(frame.columns.unique('benchmark'))}}}\n"
        + f"\\toprule\n{heading}\\midrule\n"
        + "\\addlinespace\n".join(methods)
        + "\\bottomrule\n\\end{tabular}}\n"
    )
