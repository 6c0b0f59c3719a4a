"""From requests and rounds to figures. Each but Spec-Bench's is a ratio of sums."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from specjax.runs.intervals import LEVEL, Estimate, acceptance_by_position, rate, ratio_of_rates
from specjax.study.cells import CHOICE, LOAD, REQUEST, WORKLOAD, cell_columns, workload_columns

MEASURES = {"decode": "decode_seconds", "end_to_end": "latency_seconds"}
PERCENTILES = (50, 95, 99)
DEFINITIONS = {
    "speedup": "new tokens over decode seconds, over the same for plain decoding of the same requests",
    "end_to_end_speedup": "the same with latency for decode seconds, so that queueing and prefill count",
    "spec_bench_speedup": "each question's tokens over its latency, averaged, over plain decoding's",
    "tokens_per_second": "new tokens over decode seconds, as one request sees them",
    "mean_batch": "decode seconds summed over requests, over the seconds that rounds took",
    "tokens_per_round": "new tokens over target passes after prefill",
    "tau": "τ: the mean tokens of a round, leaving out plain rounds; or as the `protocol` counts",
    "plain_share": "rounds with drafting turned off, over all rounds: how far gamma auto fell back",
    "acceptance": "accepted drafts over proposed drafts",
    "alpha": "Σ min(p, q), averaged over drafts with no rejection before them in their round",
    "conditional": "rounds that accepted draft i, over rounds that proposed it and accepted all before it",
    "cumulative": "rounds that accepted draft i, over all rounds",
    "wasted_work": "positions that gave no token, over all that the target scored after prefill",
    "first_token": "seconds from a request's arrival to its first token; percentiles are over requests",
    "per_token": "seconds from its first token to its last, over its tokens after the first",
    "latency": "seconds from its arrival to its last token",
    "throughput": "new tokens over the seconds that the decoder was busy; requests share a round equally",
    "cost_per_million": "the hourly price of those busy seconds, over millions of new tokens",
    "memory_bytes": "the most that a device held for this cell: weights, caches and the loop's temporaries",
    "process_peak_bytes": "the measured peak so far of the process (or a device), with every cell's models",
    "failures": "requests that gave an error, out of `requests`; they are in no other figure",
    "same_tokens": "requests with the tokens of their plain twin, over all that have a twin",
    "accuracy": "the mean score of the requests that have an answer; `plain_accuracy` is that of their twins",
}


def paired(requests: pd.DataFrame) -> pd.DataFrame:
    """Speculative requests with their plain twins, whose columns start with `plain_`. Both succeeded."""
    answered, keys = requests[requests.error.isna()], workload_columns(requests) + REQUEST
    fields = ["new_tokens", "tokens", *MEASURES.values(), *["score"] * ("score" in requests)]
    twins = answered[answered.gamma == 0][keys + fields].rename(columns={f: f"plain_{f}" for f in fields})
    pairs = answered[answered.gamma != 0].merge(twins, on=keys)
    plain_speed = pairs.plain_new_tokens / pairs.plain_decode_seconds
    return pairs.assign(
        speedup=pairs.new_tokens / pairs.decode_seconds / plain_speed,
        same_tokens=pairs.get("same_tokens", pairs.tokens == pairs.plain_tokens),
    )


def speedup(pairs: pd.DataFrame, measure: str, level: float = LEVEL) -> Estimate:
    columns = [f"{side}{name}" for side in ("", "plain_") for name in ("new_tokens", MEASURES[measure])]
    return ratio_of_rates(pairs.groupby("prompt_id")[columns].sum().to_numpy(), level)


def spec_bench_speedup(pairs: pd.DataFrame) -> Estimate:
    """By Spec-Bench's formula (Xia et al., 2024): a question's turns make one rate, which is averaged."""
    columns = ["new_tokens", "latency_seconds", "plain_new_tokens", "plain_latency_seconds"]
    totals = pairs.groupby(["prompt_id", "seed"])[columns].sum()
    rates = [totals[f"{side}new_tokens"] / totals[f"{side}latency_seconds"] for side in ("", "plain_")]
    return rate(pd.concat(rates, axis=1).groupby("prompt_id").mean().to_numpy())


def accuracy_change(pairs: pd.DataFrame) -> Estimate:
    changes = (pairs.score - pairs.plain_score).dropna().groupby(pairs.prompt_id).agg(["sum", "size"])
    return rate(changes.to_numpy())


def tau(requests: pd.DataFrame) -> Estimate:
    terms = requests.groupby("prompt_id")[["tau_tokens", "tau_rounds"]].sum()
    return rate(terms[terms.tau_rounds > 0].to_numpy())


def summarise(requests: pd.DataFrame, groups: list[str], hourly_price: float | None) -> pd.DataFrame:
    answered = requests[requests.error.isna()]
    later_tokens = (answered.new_tokens - 1).where(answered.new_tokens > 1)
    answered = answered.assign(
        per_token_seconds=(answered.latency_seconds - answered.first_token_seconds) / later_tokens
    )
    by_group = answered.groupby(groups)
    total = by_group.sum(numeric_only=True)
    throughput = total.new_tokens / total.busy_seconds
    price = math.nan if hourly_price is None else hourly_price
    taus = pd.DataFrame([tau(own) for _, own in by_group], total.index, ["value", "low", "high"], float)
    figures = {
        "new_tokens": total.new_tokens,
        "tokens_per_second": total.new_tokens / total.decode_seconds,
        "mean_batch": total.decode_seconds / (total.busy_seconds - total.prefill_seconds),
        "tokens_per_round": total.new_tokens / total.rounds,
        "tau": taus.value,
        "tau_low": taus.low,
        "tau_high": taus.high,
        "plain_share": total.plain_rounds / total.rounds,
        "acceptance": total.accepted / total.proposed,
        "alpha": total.overlap / total.reached,
        "wasted_work": 1 - total.new_tokens / total.scored,
        **{
            f"{name}_p{percent}": by_group[f"{name}_seconds"].quantile(percent / 100)
            for name in ("first_token", "per_token", "latency")
            for percent in PERCENTILES
        },
        "throughput": throughput,
        "cost_per_million": price / 3600 / throughput * 1e6,
        "memory_bytes": by_group.memory_bytes.max(),
        "process_peak_bytes": by_group.process_peak_bytes.max(),
    }
    if "score" in requests:
        figures["accuracy"] = by_group.score.mean()
    counts = requests.groupby(groups).error.agg(requests="size", failures="count")
    counts["answered_prompts"] = by_group.prompt_id.nunique().reindex(counts.index, fill_value=0)
    table = counts.join(_gains(paired(requests), groups)).join(pd.DataFrame(figures)).reset_index()
    order = table.assign(later=table.split != "selection", drafts=table.gamma != 0)
    others = [key for key in workload_columns(requests) if key not in WORKLOAD]
    first = ["later", *others, "rate", *WORKLOAD[:-1], "drafts", *CHOICE]
    ranked = order.sort_values(first + [key for key in groups if key not in first]).index
    return table.loc[ranked].reset_index(drop=True)


def _gains(pairs: pd.DataFrame, groups: list[str]) -> pd.DataFrame:
    by_group = pairs.groupby(groups)
    estimators: dict[str, Callable[[pd.DataFrame], Estimate]] = {
        "speedup": functools.partial(speedup, measure="decode"),
        "end_to_end_speedup": functools.partial(speedup, measure="end_to_end"),
        "spec_bench_speedup": spec_bench_speedup,
    }
    means = {"same_tokens": by_group.same_tokens.mean()}
    if "score" in pairs:
        estimators["accuracy_change"], means["plain_accuracy"] = accuracy_change, by_group.plain_score.mean()
    names = [f"{name}{end}" for name in estimators for end in ("", "_low", "_high")]
    rows = [np.ravel([estimate(group) for estimate in estimators.values()]) for _, group in by_group]
    return pd.DataFrame(rows, means["same_tokens"].index, names, float).assign(**means)


def acceptance(rounds: pd.DataFrame, groups: list[str]) -> pd.DataFrame:
    rows = []
    for key, group in rounds[rounds.gamma != 0].groupby(groups):
        positions = max(group.gamma.iloc[0], group.accepted.max(), 1)
        table = acceptance_by_position(group.proposed, group.accepted, positions)
        for row in table.itertuples(index=False):
            is_reached = (group.proposed >= row.position) & (group.accepted >= row.position - 1)
            terms = pd.DataFrame({"passed": group.accepted >= row.position, "reached": is_reached, "all": 1})
            terms = terms.groupby(group.prompt_id).sum().to_numpy()
            rows.append([*key, *row, *rate(terms[terms[:, 1] > 0, :2])[1:], *rate(terms[:, ::2])[1:]])
    counts, rates = ["position", "rounds", "reached", "accepted"], ["conditional", "cumulative"]
    ends = [name + end for name in rates for end in ("_low", "_high")]
    return pd.DataFrame(rows, columns=groups + counts + rates + ends)


def _series_columns(summary: pd.DataFrame) -> list[str]:
    return ["split", *(key for key in cell_columns(summary) if key not in LOAD)]


def load_series(summary: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Rows that differ only in `concurrency`, or only in `rate`. A batch may grow with its concurrency."""
    series, speculative = [], summary[(summary.gamma != 0) & summary.speedup.notna()]
    for load in ("concurrency", "rate"):
        rows, keys = speculative[speculative[load] > 0], _series_columns(summary)
        keys += ["batch_size"] * bool(rows.duplicated([*keys, load]).any())
        series += [(load, group.sort_values(load)) for _, group in rows.groupby(keys) if len(group) > 1]
    return series


def break_even(summary: pd.DataFrame) -> pd.DataFrame:
    """`pays_up_to` is the last load before the speed-up first falls to 1, and `loses_at` is the next."""
    rows = []
    for load, series in load_series(summary):
        for measure, column in zip(MEASURES, ("speedup", "end_to_end_speedup"), strict=True):
            loads, gains = series[load].to_numpy(float), series[column].to_numpy()
            first = int(np.argmax(gains <= 1)) if (gains <= 1).any() else len(gains)
            before, after = np.concatenate([[math.nan], loads, [math.nan]])[first : first + 2]
            crossing: Any = math.nan
            if 0 < first < len(gains):
                crossing = np.interp(1, gains[[first, first - 1]], [after, before])
            low, high = (series[f"{column}_{end}"].to_numpy() for end in ("low", "high"))
            settled = (low[:first][-1:] > 1).all() and (high[first:][:1] < 1).all()
            about = series.iloc[0][_series_columns(summary)].tolist()
            rows.append([*about, series.batch_size.max(), load, measure, before, after, crossing, settled])
    names = ["batch_size", "load", "measure", "pays_up_to", "loses_at", "crossing", "settled"]
    return pd.DataFrame(rows, columns=_series_columns(summary) + names)
