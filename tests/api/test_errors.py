"""Bad input gets one line that names the cause, before any weights are read."""

import json
import shutil

import numpy as np
import pytest

import specjax
from specjax import distill
from specjax.api.loading import Setup
from specjax.api.requests import requests_for
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.families import parse_config
from specjax.utils import machine
from tests import tiny


def refused(pattern, function, *arguments, **options):
    with pytest.raises(specjax.SpecjaxError, match=pattern) as caught:
        function(*arguments, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"prompts": ""}, "prompt 1: it is empty"),
        ({"prompts": ["a", " \n"]}, "prompt 2: it is empty"),
        ({"prompts": [[]]}, "empty"),
        ({"prompts": [[{"role": "user", "content": ""}]]}, "empty"),
        ({"prompts": [[{"role": "user"}]]}, "not a chat message"),
        ({"prompts": [1, 2]}, "not a prompt"),
        ({"prompts": None}, "list of prompts"),
        ({"prompts": [[1, 257]]}, "257 is not a token id"),
        ({"prompts": [[-1]]}, "not a token id"),
        ({"prompts": [[1.0]]}, "not a token id"),
        ({"prompts": "\ud800"}, "Unicode"),
        ({"prompts": [[1] * 128]}, "128 tokens leave no room"),
        ({"prompts": "a" * 10**7}, "beyond the context"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 1.5}, "whole number"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": [0, 1]}, "2 values for 1 prompt"),
        ({"top_k": -1}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.1}, "top_p"),
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": "1"}, "seed"),
        ({"max_tokens": 3}, "no option 'max_tokens'; did you mean 'max_new_tokens'"),
        ({"stop": [""]}, "stop"),
        ({"eos_token_ids": [999]}, "999 is not a token id"),
    ],
    ids=lambda value: str(value)[:40].encode("ascii", "replace").decode(),
)
def test_bad_requests(parrot, options, pattern):
    options = dict(options)
    refused(pattern, requests_for, Checkpoint(parrot), options.pop("prompts", "a"), **options)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"gamma": -1}, "gamma"),
        ({"gamma": 65}, "gamma"),
        ({"batch_size": 0}, "batch_size"),
        ({"verifier": "tokens"}, "token, block, coupled"),
        ({"dtype": "float16"}, "bfloat16 or float32"),
        ({"draft": 3}, "draft is 3"),
        ({"mesh": {"tensor": 1}}, "'data' and 'model'"),
        ({"mesh": {"model": 0}}, "from 1 up"),
        ({"mesh": {"data": 99, "model": 99}}, "needs 9801 devices.*would work"),
    ],
    ids=str,
)
def test_bad_arguments_of_load(options, pattern):
    refused(pattern, specjax.load, tiny.LLAMA, **options)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_size": "big"}, "not valid"),
    ],
    ids=str,
)
def test_unsupported_settings_are_refused_by_name(change, pattern):
    refused(pattern, parse_config, tiny.CONFIG | change)


def test_a_student_with_another_tokenizer_is_found_before_weights_are_needed(parrot, tmp_path):
    other = shutil.copytree(parrot, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.write_tokenizer(other, order=range(255, -1, -1))
    refused("different tokenizers", lambda: distill.run(None, tmp_path / "out", target=parrot, student=other))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncated_weights(tmp_path, kept):
    weights = tiny.write_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    refused("model.safetensors is truncated", specjax.load, tmp_path, mesh={})


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda weights: weights.pop("norm.weight"), "norm.weight is missing"),
        (lambda weights: weights.update({"norm.weight": np.ones(3, "f")}), r"shape \(3,\)"),
        (
            lambda weights: weights.update({"norm.bias": np.ones(48, "f")}),
            "no place for the weight 'norm.bias'",
        ),
        (lambda weights: weights.update({"norm.weight": np.ones(48, "b")}), "unquantised"),
    ],
)
def test_weights_that_do_not_fit_the_config(tmp_path, change, pattern):
    refused(pattern, specjax.load, tiny.change_weights(tiny.write_model(tmp_path), change), mesh={})


def test_missing_and_misplaced_files(tmp_path):
    refused("config.json is missing", specjax.load, tmp_path)
    refused("it is a file; give the folder", specjax.load, tiny.LLAMA / "config.json")
    refused("no such folder", specjax.load, "/" + "a" * 300)
    folder = shutil.copytree(tiny.REFERENCE / "llama3", tmp_path / "sharded")
    sorted(folder.glob("*.safetensors"))[-1].rename(folder / "pytorch_model.bin")
    refused("is missing; give a model whose weights are saved as safetensors", specjax.load, folder, mesh={})
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere"}}')
    refused("files beside it", specjax.load, folder, mesh={})


@pytest.mark.parametrize("text", ["", "{", "[]", "[" * 100_000], ids=len)
def test_a_malformed_config(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    refused("config.json cannot be read", specjax.load, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_saved_on_windows_reads_like_a_clean_one(parrot, tmp_path, encoding):
    folder = shutil.copytree(parrot, tmp_path / "windows")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    clean, found = Checkpoint(parrot), Checkpoint(folder)
    assert found.config == clean.config and requests_for(found, "é") == requests_for(clean, "é")


def test_config_keys_may_be_in_any_case(tmp_path):
    config = tiny.CONFIG | {"rope_theta": 77.0}
    (tmp_path / "config.json").write_text(json.dumps({key.title(): value for key, value in config.items()}))
    assert Checkpoint(tmp_path).config == parse_config(config)


def test_a_model_without_a_tokenizer_takes_ids_alone():
    target = Setup(target=tiny.LLAMA).target
    refused("has no tokenizer; give token ids", requests_for, target, "a")
    refused("has no tokenizer to find stop strings", requests_for, target, [[1]], stop="a")


class WrongShape(specjax.Drafter):
    def propose(self, params, state, context, width):
        return specjax.Draft(context.last(width + 1)), state


class ForgetsItsState(specjax.Drafter):
    def propose(self, params, state, context, width):
        return specjax.Draft(context.last(width))


def test_a_batch_whose_caches_cannot_fit(monkeypatch):
    decoder = tiny.decoder.__wrapped__()
    monkeypatch.setattr(machine, "memory_bytes", lambda: 200_000)
    refused(r"8 cache\(s\) of 160 tokens need.*smaller batch", decoder.generate, [[1]] * 8)


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    unlimited = machine.cores(), machine.memory_bytes()
    for cpu, memory, expected in (("max 100000", "max", unlimited), ("50000 100000", "1000", (1, 1000))):
        (tmp_path / "cpu.max").write_text(cpu + "\n")
        (tmp_path / "memory.max").write_text(memory + "\n")
        assert (machine.cores(), machine.memory_bytes()) == expected


def test_a_draft_of_the_wrong_shape():
    refused(r"return \(Draft, state\)", tiny.decoder, draft=ForgetsItsState())
    refused(r"tokens has shape \(1, 5\), not \(1, 4\)", tiny.decoder, draft=WrongShape())
