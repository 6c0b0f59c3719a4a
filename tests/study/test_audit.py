import re

import jax
import numpy as np
import pytest
from scipy import special, stats

from specjax import study
from specjax.api.loading import Setup
from specjax.cli.main import main
from specjax.core.verifiers import VERIFIERS
from specjax.study import evidence
from specjax.study.auditing import VerifierTest
from tests import wrong
from tests.toy import CAUGHT, FALSE_ALARM

pytestmark = pytest.mark.usefixtures("small_tables")
TOYS = {"target": "toy:target", "draft": "toy:draft", "mesh": {}}


def audit_command(*arguments):
    return main(["audit", "--target", "toy:target", "--mesh", "model=1", *arguments])


def test_the_command_passes_an_exact_verifier(capsys):
    assert audit_command("--draft", "toy:draft") == 0
    assert capsys.readouterr().out.count("pass:") == 3


# Under gamma auto, which would leave so bad a draft if the audit let it.
@pytest.mark.exhaustive
def test_a_wrong_verifier_is_seen_in_the_output_and_its_first_divergence_is_shown(capsys):
    assert audit_command("--draft", "random:toy:draft", "--verifier", "tests.wrong:KeepsFirstDraft") == 3
    printed = capsys.readouterr().out
    margin = re.search(r"FAIL: greedy .* first at token 1: .* logit margin of (\S+)", printed)
    assert float(margin[1]) > 0 and re.search(r"FAIL: \S+ sampled tokens", printed)


@pytest.mark.exhaustive
def test_a_drafter_that_scores_before_filtering_fails():
    (model,) = Setup(target="toy:draft", mesh={}).load_models({})
    found = study.audit(**TOYS | {"draft": wrong.ScoredBeforeFiltering(model), "gamma": 4})
    assert not found.passed and re.search(r"FAIL: \S+ drafts", str(found))


@pytest.mark.parametrize(
    "verifier",
    [wrong.NoResidual(), pytest.param(wrong.Lenient(), marks=pytest.mark.exhaustive)],
    ids=["no residual", "lenient"],
)
def test_a_wrong_verifier_fails_on_the_tables(verifier, monkeypatch):
    monkeypatch.setattr(VerifierTest, "ROWS", 1536)
    assert VerifierTest(verifier, 4).p_value(0) < CAUGHT


@pytest.mark.exhaustive
@pytest.mark.parametrize("verifier", VERIFIERS.values(), ids=VERIFIERS)
def test_an_exact_verifiers_p_values_on_the_tables_are_uniform(verifier):
    test = VerifierTest(verifier, 4)
    assert stats.kstest([test.p_value(seed) for seed in range(100)], "uniform").pvalue > FALSE_ALARM


def alarm_rate(drawn_from):
    """At level 0.05, over 2,000 answers. As in real text, some tokens are nearly certain and some open."""
    random = np.random.default_rng(0)
    logp = -np.log(np.arange(1, 25)) * random.lognormal(1, 0.7, (384, 1))
    logq = logp + random.normal(0, 1, logp.shape)
    cumulative = drawn_from(special.softmax(logp, 1), special.softmax(logq, 1)).cumsum(1)[:, :-1]
    tokens = (random.random((2000, 384, 1)) > cumulative).sum(-1)
    weighed = jax.vmap(evidence.weigh, (None, 0, None, None))(logp, tokens, np.ones(384, bool), logq)
    return np.mean(
        [evidence.Evidence(*each).p_value() < 0.05 for each in zip(*map(np.asarray, weighed), strict=True)]
    )


def test_the_test_of_sampled_output_keeps_its_level_and_sees_a_lean_to_the_draft_or_the_mode():
    assert 0.03 < alarm_rate(lambda p, q: p) < 0.07
    assert alarm_rate(lambda p, q: q) > 0.9
    assert alarm_rate(lambda p, q: p**1.5 / (p**1.5).sum(1, keepdims=True)) > 0.9


@pytest.mark.exhaustive
def test_an_audit_on_a_mesh_passes():
    assert study.audit(**TOYS | {"mesh": {"data": 2, "model": 2}}, dtype="float32", tokens=64).passed
