"""Runs as tables of text, for a terminal or a page. Several runs get a `run` column."""

import re
from collections.abc import Callable, Sequence

import pandas as pd

from specjax.runs.figures import distinct_names
from specjax.runs.intervals import Estimate
from specjax.runs.manifests import changes_since_start
from specjax.study.cells import (
    CHOICE,
    CONTROLLED,
    DRAFT_KEYS,
    OTHER_KEYS,
    PART_KEYS,
    PLAIN,
    cell_columns,
    gamma_name,
    in_words,
    label_of,
)
from specjax.study.folders import FORMAT
from specjax.study.metrics import PERCENTILES
from specjax.study.runs import Run
from specjax.utils.files import Json

_WORDS = {
    "run": "{}",
    "split": "{}",
    "target": "{}",
    "draft": "{}",
    "verifier": "{}",
    "gamma": "gamma {}",
    "temperature": "T {:g}",
    "batch_size": "batch {}",
    "concurrency": "{} at once",
    "rate": "{:g}/s",
}
_LOADS = "concurrency", "rate"  # of which one is 0
MOST_SETTINGS = 3  # of a part, in a label


def run_names(runs: Sequence[Run]) -> list[str]:
    return distinct_names([run.name for run in runs])


def stacked(runs: Sequence[Run], frame_of: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
    """Each run gets a column for every key that any of them sweeps. Parts are named with their settings."""
    frames = [frame_of(run).assign(run=name) for run, name in zip(runs, run_names(runs), strict=True)]
    swept = [key for key in OTHER_KEYS if any(key in frame for frame in frames)]
    for run, frame in zip(runs, frames, strict=True):
        for key in swept:
            if key not in frame:
                value = PLAIN if key == "policy" else run.manifest["config"].get(key, FORMAT.implied.get(key))
                frame[key] = [
                    label_of(key, value) if x or key not in DRAFT_KEYS else DRAFT_KEYS[key]
                    for x in frame.gamma
                ]
        for key in PART_KEYS:
            if key in frame:
                frame[key] = frame[key].replace(_titles(run._parts.get(key, {})))
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def _settings_text(settings: Json) -> str:
    return ", ".join(
        f"{name}={x:g}" if isinstance(x, float) else f"{name}={x}" for name, x in settings.items()
    )


def _titles(parts: dict[str, Json]) -> dict[str, str]:
    """A part with many settings shows those in which it differs from another."""
    titles = {}
    for name, settings in parts.items():
        differing = [k for k, x in settings.items() if any(other.get(k, x) != x for other in parts.values())]
        if shown := list(settings) if len(settings) <= MOST_SETTINGS else differing[:MOST_SETTINGS]:
            titles[name] = f"{name} ({_settings_text({key: settings[key] for key in shown})})"
    return titles


def _last_parts(names: Sequence[str]) -> dict[str, str]:
    """Of hub ids and folders, unless that would confuse two."""
    short = {
        name: "random weights"
        if name.startswith("random:")
        else re.sub(r"^[^(]*/(?=.)", "", name.rstrip("/"))
        for name in names
    }
    return short if len(set(short.values())) == len(short) else {}


def labels(frame: pd.DataFrame, without: Sequence[str] = ()) -> list[str]:
    """Names each row's cell by what differs between the cells."""
    frame = frame[[name for name in ("run", "split", *cell_columns(frame)) if name in frame]]
    drafts = frame.gamma != 0
    gammas = [
        gamma_name(*x) for x in zip(frame.gamma, frame.get("policy", [PLAIN] * len(frame)), strict=True)
    ]
    frame = frame.drop(columns="policy", errors="ignore").assign(gamma=pd.Series(gammas, frame.index, object))
    speculative = frame[drafts.to_numpy()]
    varying = [
        name for name in dict.fromkeys([*_WORDS, *frame]) if name in frame and speculative[name].nunique() > 1
    ]
    if "concurrency" in varying and (speculative.concurrency == speculative.batch_size).all():
        without = [*without, "batch_size" if "concurrency" in without else "concurrency"]
    shown = [name for name in varying if name not in without]
    short = {key: _last_parts(speculative[key].unique()) for key in ("target", "draft") if key in frame}

    def label(row: Json) -> str:
        row |= {key: names.get(row[key], row[key]) for key, names in short.items()}
        hidden = [*(() if row["gamma"] else (*CHOICE, *DRAFT_KEYS)), *(x for x in _LOADS if not row.get(x))]
        names = [name for name in shown if name not in hidden]
        words = [
            _WORDS[name].format(row[name]) if name in _WORDS else in_words(name, row[name]) for name in names
        ]
        return " ".join(", ".join(words + ["plain"] * (not row["gamma"])).split()) or "speculative"

    return list(map(label, frame.to_dict("records")))


def _text(values: pd.Series, spec: str) -> list[str]:
    return ["" if pd.isna(value) else format(value, spec) for value in values]


def _seconds(values: pd.Series) -> list[str]:
    return ["" if pd.isna(value) else format(value, ".3g" if value < 100 else ",.0f") for value in values]


def _estimates(frame: pd.DataFrame, name: str) -> list[str]:
    return [str(Estimate(*row)) for row in frame[[name, f"{name}_low", f"{name}_high"]].to_numpy()]


def _table(frame: pd.DataFrame, columns: Json, among: pd.DataFrame | None = None) -> pd.DataFrame:
    lead = {"Cell": labels(pd.concat([frame, among]))[: len(frame)]}
    if "category" in frame:
        lead["Category"] = [" ".join(name.split()) for name in frame.category]
    return pd.DataFrame(lead | {name: list(column) for name, column in columns.items() if any(column)})


def speed(summary: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "Requests": _text(summary.requests, "d"),
        "Failures": [str(count) if summary.failures.any() else "" for count in summary.failures],
        "Mean batch": _text(summary.mean_batch.where(summary.batch_size > 1), ".1f"),
        "Tokens/s": _text(summary.tokens_per_second, ",.1f"),
        "Speed-up": _estimates(summary, "speedup"),
        "End to end": _estimates(summary, "end_to_end_speedup"),
        "Spec-Bench": _text(summary.spec_bench_speedup, ".2f"),
        "Tokens/round": _text(summary.tokens_per_round, ".2f"),
        "Plain rounds": _text(summary.plain_share.where(summary.gamma == CONTROLLED), ".0%"),
        "Accepted": _text(summary.acceptance, ".0%"),
        "alpha": _text(summary.alpha, ".2f"),
        "Same tokens": _text(summary.same_tokens, ".0%"),
    }
    if "accuracy" in summary:
        columns["Accuracy"] = _text(summary.accuracy, ".3f")
        columns["Plain accuracy"] = _text(summary.plain_accuracy, ".3f")
        columns["Change"] = _estimates(summary, "accuracy_change")
    return _table(summary, columns)


def parts(runs: Sequence[Run]) -> pd.DataFrame:
    """What the names of the users' parts stand for."""
    rows = []
    for run, run_name in zip(runs, run_names(runs), strict=True):
        for key, named in run._parts.items():
            for name, settings in named.items():
                row = (
                    run_name,
                    key,
                    name,
                    run.manifest["parts"][key][name].get("kind"),
                    _settings_text(settings),
                )
                rows.append([" ".join(str(text).split()) for text in row])
    table = pd.DataFrame(rows, columns=["Run", "Part", "Name", "Kind", "Settings"])
    return table if runs[1:] else table.drop(columns="Run")


def latency(summary: pd.DataFrame) -> pd.DataFrame:
    names = {"first_token": "First token", "per_token": "Per token", "latency": "Latency"}
    return _table(
        summary,
        {f"{names[name]} p{p}": _seconds(summary[f"{name}_p{p}"]) for name in names for p in PERCENTILES},
    )


def resources(summary: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "Throughput, tokens/s": _text(summary.throughput, ",.1f"),
        "Cost per million tokens": _seconds(summary.cost_per_million),
        "Wasted target work": _text(summary.wasted_work, ".0%"),
        "Memory, GB": _text(summary.memory_bytes / 1e9, ".2f"),
        "Process peak, GB": _text(summary.process_peak_bytes / 1e9, ".2f"),
    }
    return _table(summary, columns)


def acceptance(by_position: pd.DataFrame) -> pd.DataFrame:
    columns = {name.capitalize(): _text(by_position[name], "d") for name in ("position", "rounds", "reached")}
    rates = {name.capitalize(): _text(by_position[name], ".0%") for name in ("conditional", "cumulative")}
    return _table(by_position, columns | rates)


def requests(rows: pd.DataFrame, summary: pd.DataFrame) -> pd.DataFrame:
    """Of `Run.worst`, or of failures. Their cells are named as in the summary."""
    columns = {
        name: _text(rows[key], "d")
        for name, key in (("Prompt", "prompt_id"), ("Turn", "turn"), ("Seed", "seed"))
    }
    if "speedup" not in rows:
        return _table(rows, columns | {"Error": rows.error}, summary)
    columns |= {
        "Tokens": _text(rows.new_tokens, ".0f"),
        "Tokens/round": _text(rows.new_tokens / rows.rounds, ".2f"),
        "Speed-up": _text(rows.speedup, ".2f"),
    }
    return _table(rows, columns, summary)


def break_even(crossings: pd.DataFrame) -> list[str]:
    sentences = []
    for row, label in zip(crossings.itertuples(), labels(crossings), strict=True):
        load = "a concurrency of {:.3g}" if row.load == "concurrency" else "{:.3g} arrivals a second"
        if pd.isna(row.loses_at):
            finding = f"pays at every load tried, up to {load.format(row.pays_up_to)}"
        elif pd.isna(row.pays_up_to):
            finding = f"loses already at {load.format(row.loses_at)}"
        else:
            finding = f"stops paying at about {load.format(float(f'{row.crossing:.2g}'))}"
            finding += f" (between {row.pays_up_to:g} and {row.loses_at:g})"
        finding += "" if row.settled else ", though the intervals do not settle that"
        which = "" if label == "speculative" else f" ({label})"
        sentences.append(f"By {row.measure.replace('_', '-')} speed, speculation{which} {finding}.")
    return sentences


def verdict(run: Run) -> list[str]:
    """Its headline, and then its reasons."""
    if run.verdict is None:
        return ["No verdict: the run has not ended. The same command resumes it."]
    outcome, reasons = run.verdict.get("outcome"), run.verdict.get("reasons")
    reasons = [" ".join(str(reason).split()) for reason in reasons] if isinstance(reasons, list) else []
    return [f"Verdict: {outcome}", *reasons] if outcome else ["No verdict: the config states no thresholds."]


def warnings(run: Run) -> list[str]:
    errors, greedy, found = run.requests.error.dropna(), run.worst(None).query("temperature == 0"), []
    if len(errors):
        found.append(f"{len(errors)} request(s) failed. The first: {' '.join(str(errors.iloc[0]).split())}")
    inexact = (run.verdict or {}).get("inexact")
    inexact = inexact if isinstance(inexact, dict) else {}
    for name, evidence in inexact.items():
        found.append(" ".join(f"The verifier {name!r} is inexact. It fails the audit: {evidence}.".split()))
    if differing := (~greedy.same_tokens & ~greedy.verifier.isin(inexact)).sum():
        found.append(f"{differing} greedy answer(s) differ from plain decoding's; run `specjax audit`.")
    summary = stacked([run], Run.summary)
    for label, row in zip(labels(summary), summary.itertuples(), strict=True):
        if row.gamma == CONTROLLED and row.plain_share > 0.5:
            found.append(f"{row.plain_share:.0%} of rounds fell back to plain decoding ({label}).")
    if changed := changes_since_start(run.manifest):
        found.append(f"The run was resumed with other {' and '.join(changed)}.")
    return found


def overview(runs: Sequence[Run]) -> str:
    """What the command line prints."""
    summary, sections = stacked(runs, Run.summary), []
    if len(summary):
        sections.append(speed(summary).to_string(index=False))
        by_category = stacked(runs, lambda run: run.summary("category"))
        if by_category.category.nunique() > 1 and (by_category.gamma != 0).any():
            sections.append(speed(by_category[by_category.gamma != 0]).to_string(index=False))
    if len(named := parts(runs)):
        sections.append(named.to_string(index=False))
    if len(worst := stacked(runs, lambda run: run.worst(5))):
        sections.append("Worst requests\n" + requests(worst, summary).to_string(index=False))
    if sentences := break_even(stacked(runs, Run.break_even)):
        sections.append("\n".join(sentences))
    for run, name in zip(runs, run_names(runs), strict=True):
        lead = f"{name}: " * (len(runs) > 1)
        sections += [lead + warning for warning in warnings(run)] + [lead + "\n  ".join(verdict(run))]
    return "\n\n".join(sections) + "\n"
