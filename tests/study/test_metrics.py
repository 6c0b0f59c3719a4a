import numpy as np
import pandas as pd
import pytest

from specjax.runs import intervals
from specjax.study import cells, metrics, tables
from tests.frames import CELL, request, results

GROUPS = ["split", *cells.CELL]


def test_each_figure_has_its_stated_denominator_and_failures_are_in_none():
    rows = [request(CELL.baseline, 1, 10.0), request(CELL.baseline, 2, 30.0, tokens=30)]
    rows += [request(CELL, 1, 10.0), request(CELL, 2, 10.0, tokens=30, rounds=6, scored=30, accepted=10)]
    rows += [request(CELL.baseline, 3, 1000.0), request(CELL, 3, np.nan, error="too long")]
    summary = metrics.summarise(pd.DataFrame(rows), GROUPS, hourly_price=3.6)
    expected = {
        "requests": 3,
        "failures": 1,
        "speedup": 2,
        "end_to_end_speedup": 42 / 22,
        "tokens_per_round": 4,
        "acceptance": 0.5,
        "alpha": 0.7,
        "wasted_work": 0.2,
        "throughput": 40 / 22,
        "cost_per_million": 550,
        "latency_p95": 11,
        "per_token_p50": (10 / 9 + 10 / 29) / 2,
        "same_tokens": 1,
    }
    assert summary.gamma.tolist() == [0, 4]
    assert summary.iloc[1][list(expected)].to_dict() == pytest.approx(expected)


def test_a_position_that_was_not_proposed_is_not_a_rejection():
    rounds = pd.DataFrame({"gamma": 2, "proposed": [2, 2, 2, 1, 0], "accepted": [2, 1, 0, 1, 0]})
    table = metrics.acceptance(rounds.assign(prompt_id=1), ["gamma"])
    assert table.conditional.tolist() == [3 / 4, 1 / 2]
    assert table.cumulative.tolist() == [3 / 5, 1 / 5]


def coverage(interval_of):
    random, held = np.random.default_rng(0), 0
    for _ in range(300):
        tokens, drift = random.integers(20, 128, 12), random.lognormal(0, 0.3, 12)
        seconds = tokens * drift * random.uniform(0.3, 0.7, 12)
        _, low, high = interval_of(np.stack([tokens, seconds, tokens, tokens * drift], 1))
        held += low < 2 < high
    return held / 300


def test_intervals_keep_their_level_and_would_not_if_repeats_of_a_prompt_counted_as_prompts():
    assert 0.91 < coverage(intervals.ratio_of_rates) < 0.99
    assert coverage(lambda prompts: intervals.ratio_of_rates(prompts.repeat(4, 0))) < 0.8


def test_intervals_are_paired_and_more_seeds_are_not_more_prompts():
    frame = results({CELL: [2.0] * 6})
    frame["decode_seconds"] *= frame.prompt_id  # a drift that falls on both sides
    assert metrics.speedup(metrics.paired(frame), "decode") == pytest.approx((2, 2, 2))
    once = results({CELL: [1, 2, 3, 1.5, 2.5]})
    twice = pd.concat([once, once.assign(seed=1)])
    assert metrics.speedup(metrics.paired(twice), "decode") == metrics.speedup(metrics.paired(once), "decode")


@pytest.mark.parametrize(
    "gains, finding",
    [
        ((2, 1.5, 0.5), "stops paying at about a concurrency of 3 (between 2 and 4)"),
        ((2, 1.5, 1.1), "pays at every load tried, up to a concurrency of 4"),
        ((0.9, 0.8, 0.7), "loses already at a concurrency of 1"),
    ],
)
def test_the_load_at_which_speculation_stops_paying(gains, finding):
    loads = {
        CELL._replace(batch_size=4, concurrency=n): [g, g] for n, g in zip((1, 2, 4), gains, strict=True)
    }
    crossings = metrics.break_even(metrics.summarise(results(loads), GROUPS, None))
    assert tables.break_even(crossings)[0] == f"By decode speed, speculation {finding}."


def test_a_crossing_that_the_intervals_leave_open_is_said_to_be():
    loads = {CELL: [0.9, 1.6], CELL._replace(concurrency=2): [0.5, 0.6]}
    crossings = metrics.break_even(metrics.summarise(results(loads), GROUPS, None))
    assert "do not settle" in tables.break_even(crossings)[0]


def test_spec_bench_averages_the_rates_of_questions_and_not_of_turns_or_tokens():
    rows = [
        request(CELL.baseline, 1, 9.0),
        request(CELL.baseline, 1, 9.0, turn=2),
        request(CELL.baseline, 2, 99.0, 100),
    ]
    rows += [request(CELL, 1, 0.0), request(CELL, 1, 3.0, turn=2), request(CELL, 2, 49.0, 100)]
    assert metrics.spec_bench_speedup(metrics.paired(pd.DataFrame(rows))).value == (20 / 5 + 100 / 50) / 2
