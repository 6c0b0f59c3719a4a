"""The teacher of a quantised target is the quantised model."""

import jax
import numpy as np
import optax
import pytest

import specjax
from specjax import SpecjaxError
from specjax.distill import Trainer
from specjax.distill.batches import Example
from tests import distilling, tiny

TEXT = tiny.random_prompts(10)[0]
PACKED = tiny.REFERENCE / "qwen3_moe-packed"
slow = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("target", "form"),
    [
        (tiny.LLAMA, "int4"),
        pytest.param(tiny.REFERENCE / "qwen3_5_text-floats", "full", marks=slow),
        pytest.param(PACKED, "int8", marks=slow),
    ],
)
def test_a_runs_teacher_has_the_logits_of_the_target_that_decodes(target, form):
    parts = distilling.Parts({"target": target, "student": target, "target_weights": form})
    taught = jax.jit(lambda *x: jax.tree.leaves(parts.trainer.teacher(*x).logits))
    hidden, matrix = taught(parts.teacher, parts.part([[Example(TEXT, 1)]]))
    model = tiny.decoder(target, target_weights=form)._runner.loop.target
    np.testing.assert_allclose(hidden[0, :9] @ matrix.T, tiny.logits_of(model, [TEXT[:9]])[0], atol=2e-3)


@slow
@pytest.mark.parametrize("student", [{}, distilling.NEW_HEAD, {"student": "dspark", "block.taps": (0, 1)}])
def test_a_run_trains_against_it_and_shares_nothing_with_the_full_targets(tmp_path, student):
    changes = student | {"target_weights": "int4"}
    distilling.run(tmp_path, changes)
    decoder = specjax.load(
        "toy:target", tmp_path / "draft", 3, dtype="float32", mesh={}, target_weights="int4"
    )
    assert tiny.tokens(decoder, [TEXT], 8) == tiny.tokens(decoder.using(draft=None), [TEXT], 8)
    with pytest.raises(SpecjaxError, match="target_weights = 'int4', not 'full'"):
        distilling.run(tmp_path, student)
    full, small = (distilling.Parts(x).loaded.generator.identity for x in ({}, {"target_weights": "int4"}))
    assert full != small


@slow
@pytest.mark.parametrize(("target", "form"), [(tiny.LLAMA, "int4"), (PACKED, "full")])
def test_a_trainer_learns_from_the_decoders_own_target(target, form):
    decoder = tiny.decoder(target, target_weights=form)
    head = {"taps": (0, 1, 2), "unroll": 2}
    trainer = Trainer(decoder, optax.adam(1e-2), student="eagle3", head=head, length=32, dtype="float32")
    losses = []
    for _ in range(6):
        decoder, metrics = trainer.step(decoder, [TEXT], 1)
        losses.append(metrics["loss"])
    assert losses[-1] < losses[0]
    assert tiny.tokens(decoder, [TEXT], 8) == tiny.tokens(decoder.using(draft=None), [TEXT], 8)
