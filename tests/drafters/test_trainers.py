"""What SpecForge, DeepSpec and ModelOpt write, against what they compute. See tests/record_trainers.py."""

import json

import numpy as np
import pytest
from scipy import special

from specjax import SpecjaxError
from specjax.models.checkpoints.checkpoint import read_config
from specjax.models.families import parse_config
from tests import tiny
from tests.blocks import RECORDED, drafted
from tests.drafters.test_heads import drafted_logits


def folder_of(name):
    return RECORDED.get(name) or tiny.REFERENCE / f"trainer-{name}"


def config_of(name, own=None, **top):
    raw = json.loads((folder_of(name) / "config.json").read_text()) | top
    return read_config(raw | ({"dflash_config": raw["dflash_config"] | own} if own else {}))


@pytest.mark.parametrize(
    "name", ["specforge-dspark", "modelopt-causal", "modelopt-window", "modelopt-dspark"]
)
def test_a_block_has_the_logits_of_its_trainer(name):
    expected = np.load(folder_of(name) / "expected.npz")
    logits, confidence = drafted(tiny.decoder(tiny.LLAMA, folder_of(name)), expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=3e-4)
    assert (confidence is not None) == ("confidence" in expected)
    if confidence is not None:
        np.testing.assert_allclose(confidence, special.expit(expected["confidence"]), atol=1e-4)


@pytest.mark.parametrize("name", ["deepspec-head", "modelopt-head"])
def test_a_head_has_the_logits_of_its_trainer(name):
    expected = np.load(folder_of(name) / "expected.npz")
    logits = drafted_logits(tiny.decoder(tiny.LLAMA, folder_of(name)), expected["tokens"], 18)
    np.testing.assert_allclose(logits, expected["logits"], atol=3e-4)


@pytest.mark.parametrize(
    ("own", "top", "causal", "windows"),
    [
        ({}, {}, (True, False), [6, 0]),
        ({"causal": False}, {}, (False, False), [6, 0]),
        ({"causal": True}, {}, (True, True), [6, 0]),
        ({"causal": True}, {"is_causal": False}, (False, False), [6, 0]),
        ({}, {"use_sliding_window": False}, (True, False), [0, 0]),
        ({"use_swa": True, "swa_window_size": 9}, {}, (True, False), [9, 0]),
        ({"use_swa": True}, {"layer_types": None}, (False, False), [6, 6]),
        ({"use_swa": True}, {"layer_types": ["full_attention"] * 2}, (False, False), [6, 6]),
    ],
)
def test_what_a_slot_sees_is_as_in_vllm(own, top, causal, windows):
    config = config_of("zlab", own, **top)
    assert (config.causal, [layer.window for layer in config.layers]) == (causal, windows)


@pytest.mark.parametrize(("name", "usual"), [("zlab", False), ("specforge-dspark", True), ("deepspec", True)])
def test_sample_from_anchor_overrules_the_method(name, usual):
    assert (
        config_of(name).anchor_predicts
        == usual
        != config_of(name, sample_from_anchor=not usual).anchor_predicts
    )


@pytest.mark.parametrize(
    ("name", "own", "top", "named"),
    [
        ("zlab", {"projector_type": "domino"}, {}, "projector_type='domino'"),
        ("zlab", {}, {"architectures": ["LiLiCorrDraftModel"]}, "LiLiCorrDraftModel"),
        ("zlab", {"attention_sink_bias": True}, {}, "attention_sink_bias"),
        ("zlab", {"attention_value_scale": 0.7}, {}, "attention_value_scale"),
        ("zlab", {"use_aux_hidden_state": False}, {}, "use_aux_hidden_state"),
        ("zlab", {}, {"is_neox_style": False}, "is_neox_style"),
        ("zlab", {}, {"rope_is_neox_style": False}, "rope_is_neox_style"),
        ("zlab", {}, {"target_hidden_size": 40}, "target_hidden_size"),
        ("specforge-dspark", {"attention_mode": "mla"}, {}, "attention_mode"),
        ("specforge-dspark", {"markov_head_type": "gated"}, {}, "markov_head_type"),
        ("specforge-dspark", {"shift_label": False}, {}, "shift_label"),
        ("deepspec", {}, {"dspark_bonus_anchor": True}, "dspark_bonus_anchor"),
        ("dspark", {}, {"use_aux_hidden_state": False}, "use_aux_hidden_state"),
        ("deepspec-head", {}, {"architectures": ["Gemma4Eagle3Model"]}, "Gemma4Eagle3Model"),
    ],
)
def test_a_key_that_changes_a_draft_and_is_not_read_is_refused_by_name(name, own, top, named):
    with pytest.raises(SpecjaxError, match=f"the setting .*{named}"):
        config_of(name, own, **top)


def test_a_head_is_refused_for_a_target_of_another_depth():
    deeper = parse_config(tiny.Checkpoint(tiny.LLAMA).raw | {"num_hidden_layers": 3})
    with pytest.raises(SpecjaxError, match="num_target_layers=2, and the target has 3"):
        config_of("deepspec-head").fitted_to(deeper, "head")
