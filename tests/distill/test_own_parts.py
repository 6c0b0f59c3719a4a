"""A loss and a student of one's own, from the files that docs/guides/distillation.md shows."""

import functools
import json
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import specjax
from specjax import SpecjaxError, distill
from specjax.cli.main import main
from specjax.distill.batches import Example
from specjax.distill.corpus import Sources
from specjax.distill.store import Store
from specjax.distill.students.registry import setup_for
from specjax.distill.teacher import LoadedTeacher
from specjax.models.checkpoints.names import open_model
from specjax.utils.user_code import import_object
from tests import tiny
from tests.distilling import Parts, recipe, run

LOSS, STUDENT, IN_MEMORY = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/guides/distillation.md").read_text(), re.S
)
LONGER = {"data.count": 48, "data.max_new_tokens": 32, "data.cache_features": True, "eval.max_new_tokens": 32}
LONGER |= {
    "train.steps": 60,
    "train.rows": 4,
    "train.learning_rate": 0.02,
    "eval.held_out": 16,
    "eval.times": 1,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "losses.py").write_text(LOSS)
    (folder / "medusa.py").write_text(STUDENT)
    return folder


@pytest.fixture(scope="module")
def medusa(home):
    return import_object("medusa.py:Medusa", home)


@pytest.fixture(scope="module")
def named(home):
    return LONGER | {"student": f"{home}/medusa.py:Medusa", "train.loss": f"{home}/losses.py:mixed_kl"}


@pytest.fixture(scope="module")
def finished(home, named):
    return run(home / "runs/medusa", named)


def test_medusa_heads_learn_and_load_again_as_a_drafter(finished, named, medusa):
    row = finished.table().iloc[0]
    assert row.gain_low > 1.1 and row.first_after > row.first_before + 0.1
    assert {path.name for path in finished.draft.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
    }

    # The live loop counts what the replay did, so that had the target's real norm and output layer.
    decoder = specjax.load(
        open_model("toy:target"), medusa().load(finished.draft), 4, "coupled", "float32", {}
    )
    stored = LoadedTeacher(setup_for(recipe(named)), (), Store(finished.folder / "data"), 1).generator
    corpus = Sources(recipe(named), open_model("toy:target")).split(
        lambda each: stored.answer(each, "prompts")
    )
    live = decoder.generate([each.prompt for each in corpus.test], 32)
    assert [each.stats.rounds for each in live] == [
        len(each["after"]) for each in finished.results["prompts"]
    ]


def test_a_loaded_student_goes_on_from_its_weights(finished, named, medusa, tmp_path):
    changes = {"student": medusa().load(finished.draft), "data.folder": finished.folder / "data"}
    further = run(tmp_path, named | changes | {"train.steps": 1})
    for earlier, later in zip(finished.results["prompts"], further.results["prompts"], strict=True):
        assert later["before"] == earlier["after"]
    assert further.metrics.loss.dropna().iloc[0] < 0.8 * finished.metrics.loss.dropna().iloc[0]

    # The first release trained such a student from fresh weights.
    del further.manifest["config"]["student_is_loaded"]
    (tmp_path / "manifest.json").write_text(json.dumps(further.manifest))
    with pytest.raises(SpecjaxError, match="student_is_loaded = False, not True"):
        run(tmp_path, named | changes | {"train.steps": 2})


def test_weights_for_another_target_are_refused(finished, medusa, tmp_path):
    target = tiny.write_model(tmp_path / "target", hidden_size=32)
    with pytest.raises(SpecjaxError, match=r"has \(48, 48\) for the weight 'head0', and this student needs"):
        run(tmp_path / "run", {"target": target, "student": medusa().load(finished.draft)})


def test_a_key_that_is_not_used_is_named(caplog):
    recipe({"data.refresh": 8})
    assert "data.refresh is not used, as data.student_share is 0" in caplog.text


def test_their_names_and_settings_are_recorded(finished):
    assert finished.manifest["parts"] == {
        "student": {"kind": "Medusa", "settings": {"heads": 3}},
        "loss": {"kind": "mixed_kl", "settings": {"reverse": 0.25}},
    }
    card = (finished.draft / "README.md").read_text()
    assert "from Medusa(heads=3)" in card and r"the mixed\_kl(reverse=0.25) loss" in card


def test_a_run_goes_on_only_with_the_same_parts_however_they_are_given(finished, named, medusa, home):
    loss = import_object("losses.py:mixed_kl", home)
    assert run(finished.folder, named | {"student": medusa(), "train.loss": loss}).results == finished.results
    (home / "edited.py").write_text(LOSS.replace("reverse_kl", "total_variation"))
    for changes, message in [
        ({"student": medusa(2)}, "other settings"),
        ({"train.loss": functools.partial(loss, reverse=0.5)}, "other settings"),
        ({"train.loss": f"{home}/edited.py:mixed_kl"}, "other code"),
        ({"train.loss": distill.lk}, "train.loss = 'mixed_kl', not 'lk'"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            run(finished.folder, named | changes | {"train.steps": 99})


def test_a_student_may_have_a_scalar_weight(medusa):
    class Scaled(medusa):
        def init_params(self, key, hidden, vocabulary):
            return super().init_params(key, hidden, vocabulary) | {"scale": np.ones((), "f")}

        def guess(self, params, x):
            return params["scale"] * super().guess(params, x)

    decoder = specjax.load("toy:target", mesh={})
    trainer = distill.Trainer(decoder, optax.adam(0.01), student=Scaled(), length=16)
    trained, _ = trainer.step(decoder, [list(range(90, 106))])
    assert abs(trained.drafter.params["scale"] - 1) == pytest.approx(0.01, rel=0.01)


def test_format_1_of_a_student_loads(medusa):
    stored = tiny.REFERENCE / "student-v1"
    student, weights = medusa().load(stored), tiny.load_file(stored / "model.safetensors")
    assert student.taps == (2,) and student.params.keys() == weights.keys()
    assert all(np.array_equal(student.params[name], weight) for name, weight in weights.items())


def test_loading_finds_mistakes(finished, medusa, tmp_path):
    with pytest.raises(
        SpecjaxError, match=r"weight 'head2', and this student needs nothing; .* Medusa\(heads=3\)"
    ):
        medusa(2).load(finished.draft)
    with pytest.raises(SpecjaxError, match="give the `draft` folder"):
        medusa().load(finished.folder)
    with pytest.raises(SpecjaxError, match="does not describe a specjax-student"):
        medusa().load(tiny.LLAMA)
    copy = shutil.copytree(finished.draft, tmp_path / "draft")
    (copy / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(SpecjaxError, match="cannot be read"):
        medusa().load(copy)


@pytest.mark.exhaustive
def test_the_command_line_drafts_with_it(finished, home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    arguments = ["generate", "a", "--target", "toy:target", "--draft", "medusa.py:trained", "--gamma", "3"]
    assert main([*arguments, "--mesh", "data=2,model=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["stats"]["accepted"] > 0


@pytest.mark.exhaustive
def test_it_trains_and_is_measured_alike_on_a_mesh(finished, named, tmp_path):
    changes = {"mesh": {"data": 2, "model": 3}, "data.folder": finished.folder / "data"}
    split = run(tmp_path, named | changes)
    np.testing.assert_allclose(split.metrics.loss, finished.metrics.loss, rtol=1e-2)
    assert split.table().after.item() == pytest.approx(finished.table().after.item(), rel=0.03)


def test_draft_k_is_scored_k_places_on_and_never_across_texts(medusa):
    class Echo(medusa):
        """Its logits are one-hot at the token that it last read."""

        taps = ()

        def predict(self, params, batch):
            return jnp.stack([jnp.eye(64)[batch.tokens]] * 2, 2)

        def output_layer(self, params):
            return jnp.eye(64)

        def propose(self, params, state, context, width):
            return specjax.Draft(context.last(width)), state

    row = [Example([1, 2, 3, 4, 5], 2), Example([6, 7, 8, 9], 1)]
    logits, counted = Parts({"target": tiny.LLAMA, "student": Echo()}).logits([row])
    assert [np.flatnonzero(each[0]).tolist() for each in counted] == [[1, 2, 3, 4, 5, 6], [2, 3, 5, 6]]
    assert [logits[k][counted[k]].argmax(-1).tolist() for k in (0, 1)] == [[2, 3, 4, 6, 7, 8], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"taps": (99,)}, "99"),
        ({"init_params": lambda *_: jnp.zeros(3)}, "no dict of floating-point arrays"),
        ({"init_params": lambda *_: 1 / 0}, r"test_own_parts.py, line \d+\) failed with ZeroDivisionError"),
        ({"predict": lambda self, params, batch: batch.features}, r"make it \[2, 64, drafts, \d+\]"),
        ({"output_layer": lambda *_: jnp.zeros(3)}, r"`output_layer` gave the shape \(3,\)"),
        ({"propose": lambda *_: None}, "`propose` gave a NoneType"),
    ],
)
def test_a_faulty_student_is_found_before_anything_is_written(medusa, tmp_path, members, message):
    with pytest.raises(SpecjaxError, match=message):
        run(tmp_path / "out", {"student": type("Faulty", (medusa,), members | {"__module__": __name__})()})
    assert not (tmp_path / "out").exists()
