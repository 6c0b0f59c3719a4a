import pandas as pd
import pytest

from specjax import study
from specjax.engine.outputs import RoundRecord
from specjax.runs.intervals import Estimate
from specjax.study.checking import Prediction, counts_of
from tests import tiny


@pytest.mark.exhaustive
def test_a_perfect_draft_fills_every_round_and_a_useless_one_does_not():
    drafts = ("toy:target", "random:toy:draft")
    options = {"target": "toy:target", "draft": drafts, "mesh": {}, "gamma": (2, 4), "eos_token_ids": []}
    perfect, useless = study.check(**options, seconds=0)
    assert perfect.alpha.value == 1
    assert perfect.by_gamma.tokens_per_round.tolist() == pytest.approx([128 / 43, 128 / 26])
    assert useless.alpha.value < 0.2 and useless.by_gamma.tokens_per_round.max() < 1.3
    assert "compatible: 257 ids" in str(perfect)


def test_an_easy_opening_is_not_taken_for_the_rest_of_an_answer_that_was_cut():
    easy, hard = RoundRecord(3, 2, 2, notes=[1, 1]), RoundRecord(1, 2, 0, notes=[0, 0])
    cut, whole = [easy] * 2 + [hard] * 6, [easy] * 2 + [hard] * 34
    assert counts_of(cut, [2] * 8, 40) == pytest.approx(counts_of(whole, [2] * 36, 40))
    assert counts_of(whole, [2] * 36, 40) == [2, 36, 2, 2, 4, 38, 40]


@pytest.mark.exhaustive
def test_the_default_gamma_is_measured_too():
    (found,) = study.check(target="toy:target", draft="lookup", mesh={}, seconds=0)
    assert found.auto.value > 0 and "\n auto " in str(found)


@pytest.mark.parametrize(
    ("auto", "spread", "advice"),
    [
        (1.6, 0.2, "gamma auto, for about 1.60"),
        (1.3, 0.2, "with gamma 4"),
        (1.6, float("nan"), "Unclear: gamma auto"),
    ],
)
def test_auto_is_advised_unless_a_fixed_gamma_is_clearly_faster(auto, spread, advice):
    table = pd.DataFrame({"gamma": [4], "speedup": [1.7], "low": [1.5], "high": [1.9]})
    found = Prediction(
        "", "", Estimate(0.5), 1, 1, 0.1, 0.1, table, Estimate(auto, auto - spread, auto + spread)
    )
    assert advice in found.recommendation


@pytest.mark.parametrize(
    "gains, margin, advice",
    [
        ((0.9, 0.8, 0.7), 0.1, "Do not speculate"),
        ((1.0, 0.8, 0.7), 0.3, "Unclear"),
        ((1.2, 1.1, 1.0), 0.3, "Unclear: gamma 2"),
        ((1.5, 1.8, 1.7), 0.3, "Speculate with gamma 4, for about 1.80 times"),
        ((1.5, 1.8, 1.9), 0.3, "A longer draft may be better"),
    ],
)
def test_the_recommendation(gains, margin, advice):
    table = pd.DataFrame(
        {
            "gamma": [2, 4, 6],
            "speedup": gains,
        }
    )
    table = table.assign(low=table.speedup - margin, high=table.speedup + margin)
    assert advice in Prediction("", "", Estimate(0.5), 1, 1, 0.1, 0.1, table).recommendation


@pytest.mark.exhaustive
def test_timing_plain_steps_leaves_a_recurrent_state_as_it_was(tmp_path):
    model = tiny.write_like("qwen3_5", tmp_path)
    options = {"gamma": (2, 3), "mesh": {}, "dtype": "float32", "eos_token_ids": [], "max_new_tokens": 16}
    (perfect,) = study.check(target=model, draft=model, **options, seconds=0)
    assert perfect.alpha.value == 1
