"""A fine-tune, however its trainer saved it, gives transformers' logits or is refused by the cause's name."""

import functools

import numpy as np
import pytest

import specjax
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.model import LanguageModel
from specjax.models.network import WeightFormat
from tests import distilling, fine_tunes, tiny

RECORDED = np.load(tiny.REFERENCE / "fine_tunes.npz")


@functools.cache
def original():
    return tiny.language_model(tiny.LLAMA)


@pytest.mark.parametrize("name", fine_tunes.LOADED)
def test_it_gives_the_logits_of_transformers(tmp_path, name):
    model, unchanged = tiny.language_model(fine_tunes.write(name, tmp_path)), tiny.expected("llama")
    wanted = RECORDED.get(name, unchanged["logits"][-1])
    if len(wanted) == 67 and np.allclose(wanted, unchanged["logits"][-1], atol=1e-4):
        assert model.config == original().config  # and so the matrix is held once
        np.testing.assert_equal(
            *({k: np.asarray(x) for k, x in m.params.items()} for m in (model, original()))
        )
    else:
        np.testing.assert_allclose(tiny.logits_of(model, [unchanged["tokens"]])[0, -1], wanted, atol=2e-4)


@pytest.mark.parametrize("name", fine_tunes.REFUSED)
def test_it_is_refused_by_name(tmp_path, name):
    with pytest.raises(specjax.SpecjaxError, match=fine_tunes.REFUSED[name][2]):
        specjax.load(fine_tunes.write(name, tmp_path), mesh={})


def test_an_adapter_beside_whole_weights_is_not_ignored(tmp_path):
    (fine_tunes.write("untied", tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(specjax.SpecjaxError, match=r"adapter_config\.json.*merge_and_unload"):
        specjax.load(tmp_path, mesh={})


def test_a_cut_down_output_layer_comes_from_the_trained_one(tmp_path):
    checkpoint = Checkpoint(fine_tunes.write("one weight of the output layer trained", tmp_path))
    model = LanguageModel(checkpoint.config, "float32", tiny.backend(), True, WeightFormat(vocabulary=66))
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    assert model.params[OUTPUT][65, 35] == -2 * model.params[EMBEDDING][65, 35]


def test_teacher_and_student_both_take_the_trained_output_layer(tmp_path):
    folder = fine_tunes.write("the last rows of the output layer trained", tmp_path)
    parts, trained = (
        distilling.Parts({"target": folder, "student": folder}),
        tiny.load_file(folder / "model.safetensors"),
    )
    taught = parts.trainer.teacher.model.module(parts.teacher.top).output_layer.matrix.weight
    for found in (taught, parts.state.weights()[OUTPUT]):
        np.testing.assert_array_equal(found, trained[OUTPUT])
    assert parts.student.raw["tie_word_embeddings"] is False
