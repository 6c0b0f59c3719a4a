"""Runs as tables of text, for a terminal or a page. Several runs get a `run` column."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from specjax.runs.figures import distinct_names
from specjax.runs.intervals import Estimate
from specjax.runs.manifests import changes_since_start
from specjax.study import cells
from specjax.study.cells import CHOICE, CONTROLLED, DRAFT_KEYS, PLAIN
from specjax.study.folders import FORMAT
from specjax.study.metrics import PERCENTILES
from specjax.study.runs import Run
from specjax.utils.files import Json

_NAMED = "run", "split", "target", "draft", "verifier"  # in a label, by their values alone
_WORDS = dict.fromkeys(_NAMED, "{}") | {"gamma": "gamma {}", "temperature": "T {:g}"}
_WORDS |= {"batch_size": "batch {}", "concurrency": "{} at once", "rate": "{:g}/s", "lookup": "with {}"}
_IF_SET = "concurrency", "rate", "lookup"  # of the loads, one is 0
_PATHS = "target", "draft", "prompts"
MOST_SETTINGS = 3  # of a part, in a label

# A table is the columns that it shows, each with its heading and its format.
Columns = dict[str, tuple[str, str]]
INTERVAL, THREE_DIGITS = "interval", "three digits"  # formats beside Python's own
SPEED: Columns = {
    "requests": ("Requests", "d"),
    "failures": ("Failures", "d"),
    "mean_batch": ("Mean batch", ".1f"),
    "tokens_per_second": ("Tokens/s", ",.1f"),
    "speedup": ("Speed-up", INTERVAL),
    "end_to_end_speedup": ("End to end", INTERVAL),
    "spec_bench_speedup": ("Spec-Bench", ".2f"),
    "tokens_per_round": ("Tokens/round", ".2f"),
    "tau": ("tau", INTERVAL),
    "plain_share": ("Plain rounds", ".0%"),
    "acceptance": ("Accepted", ".0%"),
    "alpha": ("alpha", ".2f"),
    "same_tokens": ("Same tokens", ".0%"),
    "accuracy": ("Accuracy", ".3f"),
    "plain_accuracy": ("Plain accuracy", ".3f"),
    "accuracy_change": ("Change", INTERVAL),
}
LATENCY: Columns = {
    f"{name}_p{percent}": (f"{name.replace('_', ' ').capitalize()} p{percent}", THREE_DIGITS)
    for name in ("first_token", "per_token", "latency")
    for percent in PERCENTILES
}
RESOURCES: Columns = {
    "throughput": ("Throughput, tokens/s", ",.1f"),
    "cost_per_million": ("Cost per million tokens", THREE_DIGITS),
    "wasted_work": ("Wasted target work", ".0%"),
    "memory_bytes": ("Memory, GB", ".2f"),
    "process_peak_bytes": ("Process peak, GB", ".2f"),
}
ACCEPTANCE: Columns = {name: (name.capitalize(), "d") for name in ("position", "rounds", "reached")}
ACCEPTANCE |= {name: (name.capitalize(), INTERVAL) for name in ("conditional", "cumulative")}
REQUESTS: Columns = {"prompt_id": ("Prompt", "d"), "turn": ("Turn", "d"), "seed": ("Seed", "d")}
REQUESTS |= {"new_tokens": ("Tokens", ".0f"), "tokens_per_round": SPEED["tokens_per_round"]}
REQUESTS |= {"speedup": ("Speed-up", ".2f"), "error": ("Error", "")}


def by_name(runs: Sequence[Run]) -> dict[str, Run]:
    return dict(zip(distinct_names([run.name for run in runs]), runs, strict=True))


def stacked(runs: Sequence[Run], frame_of: Callable[..., pd.DataFrame], *arguments: Any) -> pd.DataFrame:
    """Each run gets a column for every key that any of them sweeps. Parts are named with their settings."""
    frames = [frame_of(run, *arguments).assign(run=name) for name, run in by_name(runs).items()]
    swept = [key for key in cells.OTHER_KEYS if key == "lookup" or any(key in x for x in frames)]
    for run, frame in zip(runs, frames, strict=True):
        for key in swept:
            if key not in frame:
                value = PLAIN if key == "policy" else run.manifest["config"].get(key, FORMAT.implied.get(key))
                label = cells.label_of(key, value)
                frame[key] = [label if gamma else DRAFT_KEYS.get(key, label) for gamma in frame.gamma]
        frame["lookup"] = [x["lookup"] if cells.may_branch(x) else PLAIN for x in frame.to_dict("records")]
        if "policy" in frame and "lookup" not in run.manifest["config"]:  # only auto had trees then
            frame["lookup"] = frame.lookup.where(frame.policy.isin([PLAIN, cells.AUTO]), PLAIN)
        for key in cells.PART_KEYS:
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
        if name.startswith(cells.TREE):  # which has them all
            continue
        differing = [k for k, x in settings.items() if any(other.get(k, x) != x for other in parts.values())]
        if shown := list(settings) if len(settings) <= MOST_SETTINGS else differing[:MOST_SETTINGS]:
            titles[name] = f"{name} ({_settings_text({key: settings[key] for key in shown})})"
    return titles


def _last_parts(names: Sequence[str]) -> dict[str, str]:
    """Of hub ids and folders, unless that would confuse two."""
    short = {name: re.sub(r"^[^(]*/(?=.)", "", name.rstrip("/")) for name in names}
    short |= {name: "random weights" for name in names if name.startswith("random:")}
    bare = {name: re.sub(r"(?i)[-_](instruct|chat|it)$|\.jsonl$", "", last) for name, last in short.items()}
    short = bare if len(set(bare.values())) == len(bare) else short
    return short if len(set(short.values())) == len(short) else {}


def labels(frame: pd.DataFrame, without: Sequence[str] = (), also: Sequence[str] = ()) -> list[str]:
    """Names each row's cell by what differs between the cells, by lookup, and `also` by these keys."""
    frame = frame[[name for name in ("run", "split", *cells.cell_columns(frame)) if name in frame]]
    gammas = list(map(cells.gamma_name, frame.gamma, frame.get("policy", [PLAIN] * len(frame))))
    frame = frame.drop(columns="policy", errors="ignore").assign(gamma=pd.Series(gammas, frame.index, object))
    speculative = frame[(frame.gamma != 0).to_numpy()]
    keys = [key for key in dict.fromkeys([*_WORDS, *frame]) if key in frame]
    varying = [key for key in keys if key in (*also, "lookup") or speculative[key].nunique() > 1]
    is_open = "concurrency" in varying and not {"concurrency", "batch_size"} & {*also}
    if is_open and (speculative.concurrency == speculative.batch_size).all():
        without = [*without, "batch_size" if "concurrency" in without else "concurrency"]
    shown = [name for name in varying if name not in without]
    short = {key: _last_parts(speculative[key].unique()) for key in _PATHS if key in frame}

    def label(row: Json) -> str:
        row |= {key: names.get(row[key], row[key]) for key, names in short.items()}
        hidden = [
            *(() if row["gamma"] else (*CHOICE, *DRAFT_KEYS)),
            *(x for x in _IF_SET if row.get(x) in (0, PLAIN)),
        ]
        names = [name for name in shown if name not in hidden]
        words = [_WORDS[x].format(row[x]) if x in _WORDS else cells.in_words(x, row[x]) for x in names]
        words = [word.replace(f"gamma {cells.TREE}", cells.TREE) for word in words]
        return _one_line(", ".join(words + ["plain"] * (not row["gamma"]))) or "speculative"

    return list(map(label, frame.to_dict("records")))


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _texts(frame: pd.DataFrame, name: str, spec: str) -> list[str]:
    if spec == INTERVAL:
        return [str(Estimate(*row)) for row in frame[[name, f"{name}_low", f"{name}_high"]].to_numpy()]
    values = frame[name] / 1e9 if name.endswith("_bytes") else frame[name]
    specs = [(".3g" if x < 100 else ",.0f") if spec == THREE_DIGITS else spec for x in values]
    return ["" if pd.isna(x) else format(x, each) for x, each in zip(values, specs, strict=True)]


def table(frame: pd.DataFrame, columns: Columns, among: pd.DataFrame | None = None) -> pd.DataFrame:
    """Without the columns that are empty. Cells are named as they would be with those of `among`."""
    if "mean_batch" in frame:  # these say nothing in the other rows
        frame = frame.assign(
            failures=frame.failures if frame.failures.any() else None,
            mean_batch=frame.mean_batch.where(frame.batch_size > 1),
            plain_share=frame.plain_share.where(frame.gamma == CONTROLLED),
        )
    lead = {"Cell": labels(pd.concat([frame, among]))[: len(frame)]}
    if "category" in frame:
        lead["Category"] = list(map(_one_line, frame.category))
    texts = {heading: _texts(frame, name, spec) for name, (heading, spec) in columns.items() if name in frame}
    return pd.DataFrame(lead | {heading: column for heading, column in texts.items() if any(column)})


def worst(runs: Sequence[Run], count: int, summary: pd.DataFrame) -> pd.DataFrame:
    rows = stacked(runs, Run.worst, count)
    return table(rows.assign(tokens_per_round=rows.new_tokens / rows.rounds), REQUESTS, summary)


def parts(runs: Sequence[Run]) -> pd.DataFrame:
    """What the names of the users' parts stand for."""
    rows = [
        (run_name, key, name, part.get("kind"), _settings_text(run._parts[key][name]))
        for run_name, run in by_name(runs).items()
        for key, named in run.manifest.get("parts", {}).items()
        for name, part in named.items()
    ]
    found = pd.DataFrame(rows, columns=["Run", "Part", "Name", "Kind", "Settings"]).map(_one_line)
    return found if runs[1:] else found.drop(columns="Run")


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
    reasons = list(map(_one_line, reasons)) if isinstance(reasons, list) else []
    return [f"Verdict: {outcome}", *reasons] if outcome else ["No verdict: the config states no thresholds."]


def warnings(run: Run) -> list[str]:
    errors, greedy, found = run.requests.error.dropna(), run.worst(None).query("temperature == 0"), []
    if len(errors):
        found.append(f"{len(errors)} request(s) failed. The first: {_one_line(errors.iloc[0])}")
    inexact = (run.verdict or {}).get("inexact")
    inexact = inexact if isinstance(inexact, dict) else {}
    for name, evidence in inexact.items():
        found.append(_one_line(f"The verifier {name!r} is inexact. It fails the audit: {evidence}."))
    if differing := (~greedy.same_tokens & ~greedy.verifier.isin(inexact)).sum():
        found.append(f"{differing} greedy answer(s) differ from plain decoding's; run `specjax audit`.")
    summary = stacked([run], Run.summary)
    for label, row in zip(labels(summary), summary.itertuples(), strict=True):
        if row.gamma == CONTROLLED and row.plain_share > 0.5:
            found.append(f"{row.plain_share:.0%} of rounds fell back to plain decoding ({label}).")
    for name in sorted({*summary.lookup} - {PLAIN}):
        found.append(f"In the cells 'with {name}', any guess of its that joined a tree counts for the draft.")
    if changed := changes_since_start(run.manifest):
        found.append(f"The run was resumed with other {' and '.join(changed)}.")
    return found


def overview(runs: Sequence[Run]) -> str:
    summary, by_category = stacked(runs, Run.summary), stacked(runs, Run.summary, "category")
    by_category = by_category[(by_category.gamma != 0) & (by_category.category.nunique() > 1)]
    shown = [("", table(summary, SPEED)), ("", table(by_category, SPEED)), ("", parts(runs))]
    shown += [("Worst requests\n", worst(runs, 5, summary))]
    sections = [heading + frame.to_string(index=False) for heading, frame in shown if len(frame)]
    if sentences := break_even(stacked(runs, Run.break_even)):
        sections.append("\n".join(sentences))
    for name, run in by_name(runs).items():
        lead = f"{name}: " * (len(runs) > 1)
        sections += [lead + warning for warning in warnings(run)] + [lead + "\n  ".join(verdict(run))]
    return "\n\n".join(sections) + "\n"
