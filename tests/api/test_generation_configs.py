"""Each key of a generation config is followed, changes no token, or is refused by name."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from transformers import GenerationConfig

from specjax import SpecjaxError
from specjax.api.generation_configs import REFUSED, REFUSED_IN_SAMPLING
from specjax.api.requests import requests_for
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests import tiny

PROMPT, PLAIN = [1, 2, 3], [21, 21, 25, 19, 40, 58, 25, 25]
# What transformers gives greedily. With PyTorch installed, a test asks it again.
RECORDED = [
    ({"suppress_tokens": [21, 25, 999]}, [43, 19, 19, 19, 40, 24, 28, 24]),
    ({"bad_words_ids": [[21], [19]], "eos_token_id": 19}, [43, 19]),
    ({"sequence_bias": [[[21], -2.0], [[7], 4.0]], "repetition_penalty": 1.5}, [7, 58, 25, 19, 5, 14, 4, 46]),
    ({"repetition_penalty": 3.0}, [21, 25, 19, 40, 66, 26, 38, 0]),
    ({"min_new_tokens": 4, "eos_token_id": 21}, [43, 19, 19, 19, 40, 24, 28, 24]),
    ({"num_beams": 1, "length_penalty": 2.0, "typical_p": 0.5, "no_repeat_ngram_size": 0}, PLAIN),
]
FOLLOWED = """bad_words_ids eos_token_id min_new_tokens repetition_penalty sequence_bias stop_strings
suppress_tokens"""
THE_CALLS_OWN = "do_sample max_length max_new_tokens min_p num_return_sequences temperature top_k top_p"
# They are for beam search, assisted generation, caches, compilation or the form of the output.
WITHOUT_EFFECT = """diversity_penalty early_stopping length_penalty low_memory num_beam_groups
assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind
is_assistant max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
prompt_lookup_num_tokens speculation_type target_lookbehind use_mtp
cache_config cache_implementation max_cache_len use_cache
compile_config continuous_batching_config disable_compile prefill_chunk_size
output_attentions output_hidden_states output_logits output_scores return_dict_in_generate
remove_invalid_values renormalize_logits
bos_token_id decoder_start_token_id pad_token_id transformers_version"""


def with_config(folder, tmp_path, config):
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    return Checkpoint(folder)


def test_every_key_that_transformers_has_is_decided():
    decided = {*f"{FOLLOWED} {THE_CALLS_OWN} {WITHOUT_EFFECT}".split(), *REFUSED, *REFUSED_IN_SAMPLING}
    assert {key for key in vars(GenerationConfig()) if not key.startswith("_")} <= decided


@pytest.mark.parametrize(("config", "tokens"), RECORDED)
def test_the_tokens_are_those_of_transformers(tmp_path, config, tokens):
    decoder = tiny.decoder(tiny.LLAMA, tiny.LLAMA, gamma=4, batch_size=1)
    with mock.patch.object(decoder, "_target", with_config(tiny.LLAMA, tmp_path, config)):
        assert tiny.tokens(decoder, [PROMPT], 8) == [tokens]
        assert tiny.tokens(decoder, [PROMPT], 8, eos_token_ids=[], use_generation_config=False) == [PLAIN]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("config", "tokens"), RECORDED)
def test_the_record_is_true(tmp_path, config, tokens):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        with_config(tiny.LLAMA, tmp_path, config).name, dtype="float32"
    )
    assert model.generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, len(PROMPT) :].tolist() == tokens


def test_a_calls_own_options_come_first_but_a_suppressed_token_stays_so(parrot, tmp_path):
    config = {"repetition_penalty": 2.0, "stop_strings": ["x"], "suppress_tokens": [5]}
    model = with_config(parrot, tmp_path, config)
    assert requests_for(model, "a")[0].params.stop == ("x",)
    (request,) = requests_for(model, "a", repetition_penalty=1, stop=[], logit_bias={5: 9, 6: 1})
    assert (request.params.repetition_penalty, request.params.stop) == (1, ())
    assert request.params.logit_bias == {5: -np.inf, 6: 1}


@pytest.mark.parametrize(
    "config",
    [
        *({key: 3} for key in REFUSED | REFUSED_IN_SAMPLING),
        {"bad_words_ids": [[1, 2]]},
        {"sequence_bias": [[[1, 2], 1.0]]},
        {"suppress_tokens": 5},
    ],
    ids=str,
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, config):
    model = with_config(tiny.LLAMA, tmp_path, config)
    with pytest.raises(SpecjaxError, match=f"{next(iter(config))}.*use_generation_config=False"):
        requests_for(model, [PROMPT], temperature=1)
    assert requests_for(model, [PROMPT], temperature=1, use_generation_config=False)
