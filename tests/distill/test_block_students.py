"""Training DFlash and DSpark: its agreement with their packages and with decoding, and its anchors."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax import SpecjaxError
from specjax.distill import losses
from specjax.distill.batches import Example, lay_out
from specjax.distill.students import block
from specjax.distill.students.registry import choose_student
from specjax.distill.teacher import TeacherParams
from tests import distilling, tiny
from tests.blocks import ANCHORS, RECORDED, drafted
from tests.distill.test_trainer import EXAMPLES, ROWS, export
from tests.distilling import Parts, recipe, trainer_for

NEW = {"target": tiny.LLAMA, "block.layers": 1, "block.size": 4, "block.anchors": 6}
BEFORE = Example(list(range(9)), 3)  # another text, in the row's first 8 places
PLACES = jax.jit(lambda batch: block.drafted_places(batch, 4))


def batch_at(parts, tokens, places):
    batch = parts.part([[BEFORE, Example(list(tokens), 1)]])
    batch.anchors[0] = -1
    batch.anchors[0, : len(places)] = 8 + np.array(places)
    return batch


def trained_logits(parts, tokens):
    @jax.jit
    def predict(state, teacher, batch):
        target = parts.trainer.teacher(teacher, batch)
        output, _ = parts.student.predict(state.trained | state.frozen, batch, target)
        bias = 0 if output.markov is None else output.before @ output.markov.T
        return (output.finish(output.hidden @ output.matrix.T) + bias)[0, : len(ANCHORS)]

    return predict(parts.state, parts.teacher, batch_at(parts, tokens, ANCHORS))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("dflash", {}),
        pytest.param("zlab", {}, marks=pytest.mark.exhaustive),
        pytest.param("dspark", {"data": 2, "model": 4}, marks=pytest.mark.exhaustive),
    ],
)
def test_packed_blocks_have_the_logits_of_their_own_package(name, mesh):
    expected = np.load(RECORDED[name] / "expected.npz")
    parts = Parts({"target": tiny.LLAMA, "student": RECORDED[name], "block.anchors": 3, "mesh": mesh})
    logits = trained_logits(parts, expected["tokens"])
    np.testing.assert_allclose(logits.ravel(), expected["logits"][expected["logits"] > -np.inf], atol=3e-4)


def test_the_loss_is_that_of_deepspec_in_chunks_of_any_size(monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 2 * 2 * 4 * 67)
    monkeypatch.setattr(block, "CHUNK_SCORES", 1)
    expected = np.load(RECORDED["deepspec"] / "expected.npz")
    changes = {"student": RECORDED["deepspec"], "train.loss": "dspark", "block.anchors": 5}
    parts = Parts({"target": tiny.LLAMA} | changes)
    batch, weights = batch_at(parts, expected["tokens"], [*ANCHORS, 21]), parts.student.depth_weights
    gradient = jax.jit(parts.trainer.gradient)
    sums, slope = gradient(parts.state, parts.teacher, batch)
    assert sums.positions.tolist() == [3, 3, 2, 2]
    assert sums.loss @ weights / (sums.positions @ weights) == pytest.approx(expected["loss"], rel=1e-4)

    # Only the confidence's own weights have its label, which takes no gradient, stand still.
    name = "confidence_head.proj.weight"
    moved = [
        parts.state.trained | {name: parts.state.trained[name] + by * slope[name]} for by in (1e-4, -1e-4)
    ]
    up, down = (
        gradient(parts.state._replace(trained=x), parts.teacher, batch)[0].loss @ weights for x in moved
    )
    assert (up - down) / 2e-4 == pytest.approx(float((slope[name] ** 2).sum()), rel=0.02)
    assert all(np.abs(each).max() > 0 for each in slope.values())


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9)), max_size=4),
    st.integers(1, 20),
    st.integers(0, 99),
)
def test_every_counted_draft_lies_in_the_answer_of_its_anchor(sizes, count, seed):
    row = [Example([100 * i + t for t in range(p + a)], p) for i, (p, a) in enumerate(sizes)]
    batch = block.anchored(lay_out([row], 1, 52), count, [(seed,)])
    chosen = batch.anchors[batch.anchors >= 0]
    assert len(set(chosen)) == len(chosen) == min(count, sum(answer for _, answer in sizes))
    padded = replace(batch, anchors=np.pad(batch.anchors, ((0, 0), (0, 20 - count)), constant_values=-1))
    places, counted = map(np.asarray, PLACES(padded))
    assert not counted[0, len(chosen) :].any()
    for anchor, at, counts in zip(chosen, places[0], counted[0], strict=False):
        text, position = divmod(batch.tokens[0, anchor], 100)
        assert position + 1 >= row[text].prompt_length
        assert batch.labels[0, at[counts]].tolist() == row[text].tokens[position + 1 :][:4]


def test_anchors_change_with_the_step_and_not_with_the_split_into_parts():
    def drawn(step, **train):
        batch = trainer_for(NEW | {"student": "dflash", "train": train}).batch(ROWS, None, (0, 2, step))
        return batch.anchors.reshape(3, -1).tolist()

    assert drawn(1, rows=3) == drawn(1, rows=1, accumulation=3) != drawn(2, rows=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "changes", [{"student": "dflash"}, {"student": "dspark", "block.vocabulary": 40}], ids=str
)
def test_an_export_decodes_with_the_logits_of_training(changes, tmp_path):
    parts = Parts(NEW | changes, EXAMPLES)
    parts.step(ROWS[:2])
    trained, tokens = trained_logits(parts, EXAMPLES[0].tokens), EXAMPLES[0].tokens
    decoded, _ = drafted(tiny.decoder(tiny.LLAMA, export(parts, tmp_path)), tokens)
    np.testing.assert_allclose(decoded[decoded > -np.inf], trained.ravel(), atol=3e-4)
    assert ("dflash_config" in json.loads((tmp_path / "config.json").read_text())) == (len(changes) == 1)


@pytest.mark.exhaustive
def test_a_run_learns_and_resumes_to_the_same_bits(tmp_path, monkeypatch):
    changes = NEW | {
        "target": "toy:target",
        "student": "dspark",
        "block.markov_rank": 16,
        "block.anchors": 16,
    }
    changes |= {"train.steps": 60, "train.optimiser": "muon", "train.learning_rate": 2e-2, "eval.times": 2}
    changes |= {"data.count": 300, "train.rows": 8, "eval.held_out": 8}
    whole = distilling.run(tmp_path / "whole", changes)
    distilling.after_step(monkeypatch, 33, distilling.kill)
    with pytest.raises(distilling.Killed):
        distilling.run(tmp_path / "cut", changes)
    cut = distilling.run(tmp_path / "cut", changes)
    assert distilling.untimed(tmp_path / "whole").equals(distilling.untimed(tmp_path / "cut"))
    assert whole.results["best_step"] == 60
    assert len({(each.draft / "model.safetensors").read_bytes() for each in (whole, cut)}) == 1
    loss, prompts = whole.metrics.loss.dropna().to_numpy(), whole.results["prompts"]
    assert loss[-5:].mean() < 0.7 * loss[:5].mean() and whole.manifest["config"]["train.loss"] == "dspark"
    assert sum(len(each["after"]) for each in prompts) < sum(len(each["before"]) for each in prompts)
    assert specjax.load("toy:target", whole.draft, mesh={}).drafter.model.config.markov_rank == 16


@pytest.mark.exhaustive
def test_memory_holds_neither_all_logits_nor_the_square_of_the_anchors(tmp_path, monkeypatch):
    monkeypatch.setattr(block, "CHUNK_SCORES", 2**20)
    target = tiny.write_model(tmp_path, vocab_size=32_000, max_position_embeddings=2048)

    def temporaries(count):
        changes = {"target": target, "student": "dspark", "block.anchors": count, "block.size": 8}
        changes |= {"block.markov_rank": 4, "train.length": 2048, "train.rows": 1}
        trainer = trainer_for(NEW | changes)
        params = TeacherParams(trainer.teacher.top_layout("f"), trainer.teacher.model.params)
        return trainer.compile(params, trainer.batch([])).memory_analysis().temp_size_in_bytes

    more_slots = 8 * (2048 - 256)
    assert (temporaries(2048) - temporaries(256)) / more_slots < 4 * 2048  # less than a score for each place


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"student": "dflash", "block.taps": (1, 3)}, "set block.taps to some from 0 to 2"),
        ({"student": "dflash", "block.mask_token": 67}, "give an id below 67"),
        ({"student": "dflash", "block.kv_heads": 3}, "give a divisor of 4"),
        ({"student": "dflash", "block.markov_rank": 4}, "DFlash has no Markov head"),
        ({"student": "dspark", "head.unroll": 2}, "head.unroll is set, but the student is a block draft"),
        ({"student": "dspark", "train.embeddings": True}, "the student is a block draft; unset it"),
        ({"student": tiny.LLAMA, "block.size": 4}, "set student to dflash or dspark"),
        ({"student": RECORDED["dspark"], "block.size": 4}, "has its shape already"),
        ({"student": RECORDED["dflash2"]}, "DFlash 2, which cannot be trained"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(changes, message):
    with pytest.raises(SpecjaxError, match=message):
        choose_student(recipe({"target": tiny.LLAMA} | changes))
