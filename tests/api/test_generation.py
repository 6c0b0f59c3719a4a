"""Log-probabilities, scores, samples, penalties and grammars, as a user asks for them."""

import json
import re

import numpy as np
import pytest
from scipy import special

from specjax import SpecjaxError
from specjax.api.requests import requests_for
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests import tiny
from tests.tiny import END, PARROT_SAYS


def test_scores_are_those_of_transformers():
    reference = tiny.expected("llama")
    text, exact = reference["tokens"].tolist(), special.log_softmax(reference["logits"], -1)
    cuts = [5, 9, 1, len(text)]
    found = tiny.decoder().score([text[:cut] for cut in cuts], [text[cut:] for cut in cuts])
    for cut, scores in zip(cuts, found, strict=True):
        assert scores == pytest.approx(exact[np.arange(cut, len(text)) - 1, text[cut:]], abs=1e-3)


@pytest.mark.exhaustive
def test_logprobs_are_the_scores_of_the_answer_whatever_the_settings(talker):
    decoder, prompt = tiny.decoder(talker, talker), "a long prompt " * 12
    options = {"temperature": 0.7, "top_k": 5, "frequency_penalty": 1.0, "eos_token_ids": [], "seed": 0}
    results = decoder.generate(prompt, 150, n=2, logprobs=5, **options)
    assert results[0].tokens != results[1].tokens
    for result, scores in zip(results, decoder.score(prompt, [x.tokens for x in results]), strict=True):
        assert result.logprobs == pytest.approx(scores, abs=1e-4)
        assert all(
            len(top) == 5 and max(top.values()) >= x
            for top, x in zip(result.top_logprobs, result.logprobs, strict=True)
        )


def test_every_option_at_once(parrot):
    decoder = tiny.decoder(parrot, parrot, gamma=4)
    assert decoder.generate("a")[0].logprobs is None
    options = {"logprobs": 2, "logit_bias": {"120": 1000}, "stop": ["🙂"]}
    (result,) = decoder.generate("a", regex="Hi [xy]{2}🙂!", **options)
    assert (result.text, result.finish_reason) == ("Hi xx", "stop")
    assert len(result.logprobs) == len(result.top_logprobs) == len(result.tokens) == 9
    assert result.top_logprobs[0][ord("H")] == result.logprobs[0] > result.logprobs[3]
    compiled = decoder._runner.clock.compile_seconds
    (result,) = decoder.generate("a", json_schema={"enum": [[1, 2]]}, **options)
    assert (result.text, result.finish_reason, decoder._runner.clock.compile_seconds) == (
        "[1, 2]",
        "eos",
        compiled,
    )
    assert decoder.generate("a")[0].text == PARROT_SAYS


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"gamma": 0}, {"draft": "lookup", "gamma": "auto"}])
def test_each_row_has_its_own_grammar_and_forced_tokens_take_no_rounds(parrot, options):
    decoder, schema = (
        tiny.decoder(parrot, batch_size=2, **options),
        {"properties": {"a long key": {"type": "boolean"}}, "required": ["a long key"]},
    )
    results = decoder.generate(["a"] * 3, json_schema=[schema, None, None], regex=[None, None, r"\d{3}"])
    assert json.loads(results[0].text).keys() == {"a long key"}
    assert results[1].text == PARROT_SAYS and re.fullmatch(r"\d{3}", results[2].text)
    assert results[0].stats.rounds <= len(results[0].tokens) / 2


def test_samples_lie_side_by_side_and_the_first_is_the_lone_one(parrot):
    target = Checkpoint(parrot)
    requests = requests_for(target, ["a", "b"], n=3, max_new_tokens=[4, 5])
    assert [request.budget for request in requests] == [4, 4, 4, 5, 5, 5]
    assert len({request.key for request in requests}) == 6
    assert [request.key for request in requests[::3]] == [x.key for x in requests_for(target, ["a", "b"])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n is 0"),
        ({"labels": ["a"]}, "there is no option 'labels'"),
        ({"logprobs": True}, "logprobs is True; give a whole number from 0 to 20"),
        ({"logit_bias": [1]}, "give a dict from token ids"),
        ({"logit_bias": {END + 999: 1}}, "is not a token id"),
        ({"logit_bias": {1: float("nan")}}, "a logit_bias is nan"),
        ({"min_new_tokens": -1}, "min_new_tokens is -1"),
        ({"regex": "a", "json_schema": {}}, "give one of them"),
        ({"regex": ["a", "b"]}, "regex has 2 values for 1 prompt"),
        ({"regex": "a", "eos_token_ids": []}, "needs a tokenizer and an end token"),
    ],
)
def test_bad_options_are_refused(parrot, options, message):
    with pytest.raises(SpecjaxError, match=message):
        requests_for(Checkpoint(parrot), "a", **options)


@pytest.mark.parametrize(
    ("continuations", "message"),
    [
        (["x"] * 3, "one for each prompt"),
        (["x", 3], "pair 2: its continuation is 3"),
        (["x" * 9999] * 2, "beyond the context"),
    ],
)
def test_bad_continuations_are_refused(parrot, continuations, message):
    with pytest.raises(SpecjaxError, match=message):
        tiny.decoder(parrot, parrot, gamma=4).score(["a", "b"], continuations)


@pytest.mark.exhaustive
def test_a_mesh_with_a_padded_vocabulary_changes_nothing(parrot):
    decoder = tiny.decoder(parrot, "lookup", data=2, model=2, gamma=2, batch_size=2)
    options = {"n": 2, "logprobs": 1, "logit_bias": {ord("y"): 1000}, "regex": ["Hi [xy]", None]}
    results = decoder.generate(["a", "b"], 5, **options)
    assert [result.text for result in results] == ["Hi y", "Hi y", "yyyyy", "yyyyy"]
    assert results[0].logprobs[:4] == pytest.approx(decoder.score("a", "Hi y")[0], abs=1e-4)
