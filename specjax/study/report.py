"""One HTML page for one run or several. It holds no script, and fetches nothing."""

import base64
import contextlib
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
import pandas as pd

from specjax.runs.figures import Figure
from specjax.study import metrics, papers, plots, tables
from specjax.study.cells import prompt_set
from specjax.study.facets import NothingToPlot, TooMuchToPlot
from specjax.study.runs import Run
from specjax.utils import files
from specjax.utils.errors import harmless
from specjax.utils.files import Json

log = logging.getLogger(__name__)

MOST_ROWS = 2000  # of a table
WORST, EXAMPLES, PROMPT_CHARACTERS = 10, 30, 1200  # for each run
_ORIGINS = {"a": "accepted", "r": "resampled", "b": "bonus"}


def write_report(runs: Sequence[Run], path: Path) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    page = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html")
    summaries, positions = (
        [tables.stacked(runs, frame_of, by) for by in (None, "category")]
        for frame_of in (Run.summary, Run.acceptance)
    )
    failures = tables.stacked(runs, lambda run: run.requests[run.requests.error.notna()])
    text = page.render(
        runs=[_about(run, name) for name, run in tables.by_name(runs).items()],
        parts=tables.parts(runs),
        speed=[tables.table(each, tables.SPEED) for each in summaries],
        latency=[tables.table(each, tables.LATENCY) for each in summaries],
        resources=[tables.table(each, tables.RESOURCES) for each in summaries],
        acceptance=[tables.table(each, tables.ACCEPTANCE) for each in positions],
        worst=tables.worst(runs, WORST, summaries[0]),
        failures=tables.table(failures, tables.REQUESTS, summaries[0]),
        break_even=tables.break_even(tables.stacked(runs, Run.break_even)),
        images=dict(_images(runs)),
        definitions=metrics.DEFINITIONS,
        most_rows=MOST_ROWS,
    )
    files.write_atomically(path, harmless(text))


def overview(runs: Sequence[Run]) -> str:
    """What the command line prints. A suite's ends with its main table."""
    if any(run.suite.benchmarks for run in runs):
        with contextlib.suppress(papers.NothingToCompare):
            return f"{tables.overview(runs)}\n{papers.table(runs, 'markdown')}"
    return tables.overview(runs)


def export(runs: Sequence[Run], folder: Path) -> None:
    """For a paper: the main table, and each figure as PDF and SVG."""
    with files.explained_writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for suffix, format in (("md", "markdown"), ("tex", "latex")):
        files.write_atomically(folder / f"table.{suffix}", str(papers.table(runs, format)))
    for name, figure in _figures(runs):
        if isinstance(figure, str):
            log.warning("Leaving out %s: %s", name, figure)
            continue
        for format in ("pdf", "svg"):
            files.write_atomically(folder / f"{name}.{format}", figure.as_bytes(format))


def _figures(runs: Sequence[Run]) -> Iterator[tuple[str, Figure | str]]:
    """In place of one that is too large, what to do about it."""
    for plot in plots.IN_REPORT:
        try:
            with contextlib.suppress(NothingToPlot):
                yield plot.__name__, plot(*runs)
        except TooMuchToPlot as error:
            yield plot.__name__, str(error)


def _images(runs: Sequence[Run]) -> Iterator[tuple[str, Json]]:
    for name, x in _figures(runs):
        yield (
            name,
            {"why_not": x} if isinstance(x, str) else {"png": base64.b64encode(x.as_bytes("png")).decode()},
        )


def _about(run: Run, name: str) -> Json:
    manifest = run.manifest
    return {
        "name": name,
        "target": ", ".join(map(str, run._swept.get("target") or [manifest["config"].get("target")])),
        "drafts": sorted(run.requests[run.requests.gamma != 0].draft.unique()),
        "verdict": tables.verdict(run),
        "warnings": tables.warnings(run),
        "manifest": json.dumps(manifest, indent=1, ensure_ascii=False),
        "examples": [] if manifest.get("shared") else list(_examples(run)),
    }


def _examples(run: Run) -> Iterator[Json]:
    """The worst requests, and then the best of each category."""
    ranked = tables.stacked([run], Run.worst, None)
    ranked = ranked.assign(label=tables.labels(ranked))
    shown = pd.concat([ranked.iloc[:WORST], ranked.iloc[WORST:].groupby("category").tail(1)]).iloc[:EXAMPLES]
    turns = {(x.get("prompt_set", ""), x["prompt_id"]): x["turns"] for x in run.prompts.to_dict("records")}
    for row in shown.itertuples():
        asked = turns.get((prompt_set(row._asdict()), row.prompt_id), [])[row.turn - 1 : row.turn]
        prompt = "".join(x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in asked)
        cuts = itertools.pairwise([0, *itertools.accumulate(row.piece_lengths)])
        which = f"{row.category}, prompt {row.prompt_id}, turn {row.turn}"
        yield {
            "title": f"{row.speedup:.2f} times: {which} ({row.label})",
            "prompt": prompt[:PROMPT_CHARACTERS] + " …" * (len(prompt) > PROMPT_CHARACTERS),
            "reasoning": row.reasoning,
            "pieces": [
                (row.text[start:end], _ORIGINS.get(origin, "plain"))
                for (start, end), origin in zip(cuts, row.piece_origins, strict=False)
            ],
        }
