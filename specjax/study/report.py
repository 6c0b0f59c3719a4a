"""One HTML page for one run or several. It holds no script, and fetches nothing."""

import base64
import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
import pandas as pd

from specjax.study import metrics, plots, tables
from specjax.study.cells import prompt_set
from specjax.study.runs import Run
from specjax.utils import files
from specjax.utils.errors import harmless
from specjax.utils.files import Json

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


def _images(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    for plot in plots.IN_REPORT:
        with contextlib.suppress(plots.NothingToPlot):
            yield plot.__name__, base64.b64encode(plot(*runs)._repr_png_()).decode()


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
