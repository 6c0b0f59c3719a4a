import numpy as np
import pandas as pd
import pytest

from specjax.study import verdicts
from specjax.study.verdicts import Finding, Thresholds
from tests.frames import CELL, results

STEADY = np.linspace(1.9, 2.1, 72)


def verdict(frame, audits=None, **limits):
    thresholds = Thresholds(**limits)
    return verdicts.judge(frame, thresholds, verdicts.select(frame, thresholds), audits or {})


@pytest.mark.parametrize(
    "limits, outcome",
    [
        ({}, None),
        ({"least_speedup": 1.5}, "adopt"),
        ({"least_speedup": 2.0}, "inconclusive"),
        ({"least_speedup": 2.5}, "reject"),
        ({"least_speedup": 1.9, "measure": "end_to_end"}, "reject"),
        ({"most_p95_ratio": 0.7}, "adopt"),
        ({"most_p95_ratio": 0.5}, "reject"),
        ({"most_p95_seconds": 7}, "adopt"),
        ({"least_speedup": 2.0, "most_p95_seconds": 5}, "reject"),
    ],
)
def test_a_threshold_is_held_to_the_whole_interval(limits, outcome):
    assert verdict(results({CELL: STEADY}), **limits)["outcome"] == outcome


def test_too_few_prompts_settle_nothing():
    found = verdict(results({CELL: [2, 2, 2]}), least_speedup=1.1)
    assert found["outcome"] == "inconclusive" and "too few" in found["reasons"][1]


def test_a_few_prompts_can_show_that_p95_is_too_high_but_not_that_it_is_low_enough():
    frame = results({CELL: STEADY[:20]})
    assert [verdict(frame, most_p95_seconds=s)["outcome"] for s in (2, 20)] == ["reject", "inconclusive"]


def test_a_faster_cell_that_is_not_exact_is_not_chosen():
    frame = results({CELL: STEADY, CELL._replace(verifier="wrong"): STEADY + 1})
    frame["tokens"] = [[verifier == "wrong"] for verifier in frame.verifier]
    assert verdict(frame, exact=True)["chosen"] == [CELL.columns]


def test_a_losing_category_rejects_a_good_average():
    frame = pd.concat([results({CELL: STEADY}), results({CELL: [0.8] * 5}, 100, category="verse")])
    found = verdict(frame, least_speedup=1.1, least_category_speedup=1)
    (failure,) = [reason for reason in found["reasons"] if reason.startswith("FAIL")]
    assert found["outcome"] == "reject" and "'verse'" in failure


def test_a_failed_audit_or_request_rejects():
    frame = results({CELL: STEADY})
    assert verdict(frame, {CELL: [Finding(False, "differs")]}, exact=True)["outcome"] == "reject"
    frame["error"] = np.where((frame.gamma > 0) & (frame.prompt_id == 1), "not finite", None)
    assert verdict(frame, least_speedup=1.1)["outcome"] == "reject"


def test_a_category_that_fails_on_both_sides_leaves_the_verdict_open():
    frame = pd.concat([results({CELL: STEADY}), results({CELL: [2]}, 100, category="long", error="too long")])
    found = verdict(frame, least_speedup=1.1)
    assert found["outcome"] == "inconclusive" and "1 of 73 requests failed" in found["reasons"][-1]


def test_selection_never_sees_the_confirmation_split_and_the_verdict_sees_nothing_else():
    rival = CELL._replace(gamma=2)
    seen = results({CELL: STEADY, rival: STEADY - 0.3})
    unseen = results({CELL: STEADY - 1, rival: STEADY + 5}, 100, split="confirmation")
    found = verdict(pd.concat([seen, unseen]), least_speedup=1.5, confirmation=0.5)
    assert (found["chosen"], found["outcome"]) == ([CELL.columns], "reject")


def test_without_a_confirmation_split_the_best_of_several_gets_a_wider_interval():
    gains = [1.6, 1.8, 2, 2.2, 2.4]
    assert verdict(results({CELL: gains}), least_speedup=1.55)["outcome"] == "adopt"
    found = verdict(results({CELL._replace(gamma=g): gains for g in range(1, 6)}), least_speedup=1.55)
    assert found["outcome"] == "inconclusive" and "99.0% intervals" in found["reasons"][0]
