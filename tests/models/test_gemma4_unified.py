"""Gemma 4 12B's family, which is Gemma 4 by another name."""

import json

import pytest

from specjax import SpecjaxError
from specjax.models.checkpoints.checkpoint import read_config
from tests import tiny


def raw_of(name):
    return json.loads((tiny.REFERENCE / name / "config.json").read_text())


@pytest.mark.parametrize("key", ["enable_moe_block", "hidden_size_per_layer_input"])
def test_what_only_its_sibling_has_is_refused(key):
    raw = raw_of("gemma4_unified")
    with pytest.raises(SpecjaxError, match=key):
        read_config(raw | {"text_config": raw["text_config"] | {key: 1}})


def test_its_assistant_is_read_like_its_siblings():
    raw = raw_of("assistant-plain")
    text = raw["text_config"] | {"model_type": "gemma4_unified_text"}
    unified = read_config(raw | {"model_type": "gemma4_unified_assistant", "text_config": text})
    assert vars(unified) == vars(read_config(raw)) | {"family": "gemma4_unified_text"}
