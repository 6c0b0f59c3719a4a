"""Any optimiser or schedule, losses that see whole rounds, and sweeps."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import SpecjaxError, distill
from specjax.cli.main import main
from specjax.distill import sweeps
from specjax.distill.answers import Generator
from specjax.distill.optimisers import fingerprint
from specjax.distill.students.registry import choose_student
from tests import tiny
from tests.distill.test_trainer import EXAMPLES, ROWS
from tests.distilling import (
    NEW_HEAD,
    PLAIN_HEAD,
    Killed,
    Parts,
    after_step,
    flags,
    kill,
    recipe,
    run,
    untimed,
)

OPTIMISERS = """
import optax
schedule = optax.linear_schedule(2e-3, 1e-3, 5)
lion = optax.lion(schedule)
"""
exhaustive = pytest.mark.exhaustive


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([0.5, 0.2]))
def test_dpace_weighs_each_draft_by_a_constant_expected_length(seed, smoothing):
    random = np.random.default_rng(seed)
    q, label, counted = random.dirichlet([1] * 3, 4), random.integers(3, size=4), random.random(4) < 0.8
    hit = q[range(4), label]
    reach = [
        np.prod([smoothing + (1 - smoothing) * hit[i] for i in range(j + 1) if counted[i]]) for j in range(4)
    ]
    weights = np.array([sum(reach[j] for j in range(k, 4) if counted[j]) for k in range(4)])
    loss = functools.partial(distill.dpace, None, counted=counted, label=label, smoothing=smoothing)
    np.testing.assert_allclose(loss(jnp.log(q)), -weights * np.log(hit), rtol=1e-4, atol=1e-6)
    slope = jax.grad(lambda logq: loss(logq).sum())(jnp.log(q))
    np.testing.assert_allclose(slope, -weights[:, None] * np.eye(3)[label], rtol=1e-4, atol=1e-6)


def test_a_loss_that_asks_for_counted_sees_the_drafts_of_one_round():
    def hanging_on_the_first(logp, logq, counted):
        each = distill.forward_kl(logp, logq)
        return each * each[..., :1] * counted[..., :1]

    changes = {"target": tiny.LLAMA, "student": PLAIN_HEAD, "train.loss": hanging_on_the_first}
    parts, text = Parts(changes), EXAMPLES[0]
    logits, counted = parts.logits([[text]])
    ids = parts.student.token_ids(parts.state.frozen)
    wanted = tiny.logits_of(tiny.language_model(tiny.LLAMA), [text.tokens[:-1]])[0]
    wanted = wanted if ids is None else wanted[:, np.asarray(ids)]
    kl = np.array([distill.forward_kl(wanted, jax.nn.log_softmax(x[0, : text.size])) for x in logits])
    expected = [sum(kl[k, t] * kl[0, t - k] for t in np.flatnonzero(counted[k, 0])) for k in range(3)]
    metrics = parts.step([[text]])
    np.testing.assert_allclose(metrics.sums.loss, expected, rtol=1e-3)
    assert metrics.loss == pytest.approx(sum(expected) / counted.sum(), rel=1e-3)  # with no decay


@exhaustive
@pytest.mark.parametrize("student", [{"student": PLAIN_HEAD}, {"student": "dflash", "block.size": 4}])
def test_the_decay_is_a_setting_and_the_same_as_a_loss_that_applies_it(student):
    def decayed(logp, logq, counted):
        return distill.forward_kl(logp, logq) * 0.5 ** jnp.arange(counted.shape[-1])

    found = []
    for changes in {"train.loss": decayed}, {"train.loss": "forward_kl", "train.decay": 0.5}:
        parts = Parts({"target": tiny.LLAMA} | student | changes, EXAMPLES)
        found.append(jax.jit(parts.trainer.gradient)(parts.state, parts.teacher, parts.part(ROWS[:2])))
    np.testing.assert_allclose(found[0][0].loss, found[1][0].loss * 0.5 ** np.arange(3), rtol=1e-4)
    for name, slope in found[0][1].items():
        np.testing.assert_allclose(slope, found[1][1][name], atol=1e-3, rtol=1e-3)


def test_a_run_knows_an_optimiser_by_all_of_its_settings(tmp_path):
    (tmp_path / "rules.py").write_text(OPTIMISERS)

    def known_as(optimiser, rate=3e-4):
        return fingerprint(
            choose_student(recipe({"train.optimiser": optimiser, "train.learning_rate": rate}))
        )

    lion = known_as(optax.lion(optax.linear_schedule(2e-3, 1e-3, 5)))
    assert (
        lion
        == known_as(f"{tmp_path}/rules.py:lion")
        == known_as("optax:lion", f"{tmp_path}/rules.py:schedule")
    )
    others = [known_as(optax.lion(optax.linear_schedule(2e-3, 1e-3, 6))), known_as(optax.lion)]
    others += [known_as(optax.lion(1e-3, b1=0.8)), known_as(optax.lion(1e-3))]
    assert len({lion, *others}) == 5


@exhaustive
@pytest.mark.parametrize(
    "make",
    [
        lambda rate: optax.lion(optax.linear_schedule(rate, 0, 9)),
        lambda rate: optax.chain(
            optax.add_noise(1e-4, 0.5, 0), optax.adafactor(rate), optax.contrib.reduce_on_plateau(patience=1)
        ),
        lambda rate: optax.MultiSteps(optax.adam(rate), 2),
    ],
)
def test_any_optimiser_resumes_as_if_unbroken_and_only_as_itself(make, tmp_path, monkeypatch):
    shared = {"data.folder": tmp_path / "data"}
    whole = run(tmp_path / "whole", shared | {"train.optimiser": make(1e-3)})
    after_step(monkeypatch, 5, kill)
    with pytest.raises(Killed):
        run(tmp_path / "broken", shared | {"train.optimiser": make(1e-3)})
    with pytest.raises(SpecjaxError, match="another optimiser or schedule"):
        run(tmp_path / "broken", shared | {"train.optimiser": make(2e-3)})
    resumed = run(tmp_path / "broken", shared | {"train.optimiser": make(1e-3)})
    assert untimed(resumed.folder).equals(untimed(whole.folder))
    assert len({(each.draft / "model.safetensors").read_bytes() for each in (whole, resumed)}) == 1


@exhaustive
def test_a_sweep_shares_its_data_and_gives_one_table_and_one_figure(tmp_path, monkeypatch, capsys):
    (tmp_path / "rules.py").write_text(OPTIMISERS)
    changes = NEW_HEAD | {
        "data.cache_features": True,
        "train.steps": 40,
        "eval.held_out": 12,
        "data.count": 40,
    }
    changes |= {"train.learning_rate": f"{tmp_path}/rules.py:schedule"}
    first = run(out := tmp_path / "sweep", changes | {"train.loss": ["cross_entropy"]})
    features = sorted((out / "data/features").iterdir())
    monkeypatch.setattr(Generator, "_generate", None)
    assert main(["distill", "--out", str(out), *flags(changes | {"train.loss": "cross_entropy,dpace"})]) == 0
    sweep = distill.load(out)
    assert repr(sweep) in capsys.readouterr().out and sorted((out / "data/features").iterdir()) == features
    assert sweep.runs[0].metrics.equals(first.runs[0].metrics)  # it was not trained again
    table = sweep.table()
    assert table["train.loss"].tolist() == ["cross_entropy", "dpace"]
    assert table.after.tolist() == [each.table().after.item() for each in sweep.runs]
    assert table.gain.tolist() == pytest.approx([1, table.after[1] / table.after[0]])
    assert (out / "sweep.png").read_bytes() == distill.plots.sweep(sweep)._repr_png_()
    steps = sweep.runs[1].metrics.query("kind == 'train'")
    assert steps.learning_rate.tolist()[:2] == [2e-3, 1.8e-3]
    assert steps.agreement_1.equals(steps.agreement) and steps.agreement_2.between(0, 1).all()
    with pytest.raises(SpecjaxError, match="choose another --out"):
        run(out, changes)
    with pytest.raises(SpecjaxError, match="holds a single run"):
        run(sweep.runs[0].folder, changes | {"train.loss": ["lk"]})


def test_lists_make_a_run_for_each_combination():
    changes = {"layers": [[0], [0, 1]], "train": {"optimiser": [optax.sgd(1), "muon", optax.sgd(2)]}}
    cells = sweeps.cells(None, changes, Path("out"))
    assert [list(cell.values.values()) for cell in cells[2:4]] == [
        ["[0]", "optimiser 3"],
        ["[0, 1]", "optimiser 1"],
    ]
    assert len({sweeps._folder_of(cell) for cell in cells}) == 6 and cells[4].config.layers == (0, 1)
    (single,) = sweeps.cells(None, {"layers": [0, 1], "train.optimiser": optax.sgd(1)}, Path("out"))
    assert not single.values and single.config.data.folder is None
    fixed, dpace = sweeps.cells(tiny.REFERENCE.parents[1] / "configs/distill_dpace.py", {}, Path("out"))
    assert fixed.config.settings() | {"train.loss": "dpace"} == dpace.config.settings()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": [0, 1]}, "a sweep's runs share their data"),
        ({"train.length": [64, 128]}, "a sweep's runs share their data"),
        ({"train.loss": ["lk", "kl"]}, "train.loss is 'kl'"),
        ({"train.loss": []}, "has 0 values"),
        ({"student": ["toy:draft", "lookup"]}, "has no weights"),
        ({"train.rows": range(1, 10), "train.steps": range(1, 10)}, "81 runs"),
        ({"train.optimiser": "lion"}, "train.optimiser is 'lion'"),
        ({"train.optimiser": lambda: 3}, "the optimiser is 3"),
        ({"train.learning_rate": lambda step: 1 if step else 2}, "a JAX function from the step"),
        ({"student": "dflash", "block.decay": 3, "train.decay": 0.5}, "unset one"),
    ],
)
def test_mistakes_are_found_before_any_work(changes, message, tmp_path):
    with pytest.raises(SpecjaxError, match=message):
        run(tmp_path / "out", changes)
    assert not (tmp_path / "out").exists()
