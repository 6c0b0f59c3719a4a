"""PEFT's LoRA folders, against what tests/record_adapters.py recorded from PEFT."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.shapes import Shape
from specjax.models.checkpoints.toy import write_tokenizer
from tests import tiny

ADAPTERS, slow = tiny.REFERENCE / "adapters", pytest.mark.exhaustive
QUERY = "base_model.model.model.layers.0.self_attn.q_proj."


def adapter(folder, name="patterns", change=dict, **settings):
    shutil.copytree(ADAPTERS / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(tiny.REFERENCE.parents[1] / config["base_model_name_or_path"])
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(change(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "patterns",
        "embedding",
        *[pytest.param(x, marks=slow) for x in ("tied", "saved", "transposed", "fused", "multimodal")],
    ],
)
def test_an_adapter_gives_what_peft_computes(name, tmp_path):
    expected = json.loads((ADAPTERS / name / "expected.json").read_text())
    decoder, tokens = tiny.decoder(adapter(tmp_path, name)), expected["tokens"]
    found = decoder.score([x[:1] for x in tokens], [x[1:] for x in tokens])
    np.testing.assert_allclose(found, expected["logprobs"], atol=2e-4)
    again = decoder.using(weights=decoder.weights).params.target
    for key, weight in decoder.params.target.items():
        np.testing.assert_array_equal(again[key], weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"of_a_later_release": {"on": 1}}, "of_a_later_release"),
        ({"r": 4}, "not of rank 4"),
        ({"lora_alpha": "3"}, "lora_alpha is '3'"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is not valid"),
        ({"alpha_pattern": [1]}, "alpha_pattern is not valid"),
        ({"base_model_name_or_path": str(ADAPTERS / "tied")}, "its base model .*not a whole model"),
        ({"base_model_name_or_path": str(tiny.REFERENCE / "gpt2")}, "no place"),
        ({"change": lambda x: {}}, "holds no weights"),
        ({"change": lambda x: x | {QUERY + "lora_magnitude_vector": np.ones(3)}}, "lora_magnitude_vector"),
        ({"change": lambda x: {k: v for k, v in x.items() if "lora_B" not in k}}, "lacks a matrix"),
        ({"change": lambda x: x | {"model.embed_tokens.weight": np.ones((99, 8))}}, "tokens were added"),
    ],
)
def test_what_is_not_read_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(specjax.SpecjaxError, match=message):
        specjax.load(adapter(tmp_path, **changes), mesh={})


def test_the_revision_covers_the_adapter_and_its_base(tmp_path):
    def revision(**changes):
        return Checkpoint(adapter(tmp_path / "lora", base_model_name_or_path=str(base), **changes)).revision()

    base = shutil.copytree(tiny.LLAMA, tmp_path / "base")
    seen = [revision(), revision(lora_alpha=5), revision(change=lambda x: {k: 2 * v for k, v in x.items()})]
    assert revision() == seen[0]
    tiny.change_weights(base, lambda x: x["model.norm.weight"].fill(2))
    assert len({*seen, revision(), Checkpoint(base).revision()}) == 5


def test_its_own_tokenizer_and_settings_come_before_the_bases(talker, tmp_path):
    folder = adapter(tmp_path, base_model_name_or_path=str(talker))
    assert Checkpoint(folder).companion_files() == Checkpoint(talker).companion_files()
    assert Checkpoint(folder).tokenizer.encode("a") == [97] and Shape(folder).config == Shape(talker).config
    write_tokenizer(folder, reversed(range(256)))
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert Checkpoint(folder).tokenizer.encode("a") == [255 - 97] and Checkpoint(folder).end_tokens == (7,)
