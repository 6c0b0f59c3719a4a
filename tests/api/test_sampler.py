"""The loop as a pure function, inside the caller's own programs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from tests import tiny, toy, wrong
from tests.tiny import LLAMA, QWEN

slow = pytest.mark.exhaustive
KEY = jax.random.key(0)


def padded(prompts, width=None, filler=-7):
    width = width or max(map(len, prompts))
    return np.array([each + [filler] * (width - len(each)) for each in prompts]), np.array(
        list(map(len, prompts))
    )


def answers(out):
    return [row[:length] for row, length in zip(out.tokens.tolist(), out.lengths.tolist(), strict=True)]


@pytest.mark.parametrize(
    ("target", "draft", "options"),
    [
        (LLAMA, LLAMA, {}),
        pytest.param(LLAMA, None, {}, marks=slow),
        pytest.param(QWEN, "lookup", {"gamma": "auto"}, marks=slow),
        pytest.param(QWEN, LLAMA, {"data": 2, "model": 2}, marks=[slow, tiny.on_cpu_only]),
        pytest.param(tiny.REFERENCE / "qwen3_5", "self", {"gamma": 2}, marks=slow),
        pytest.param(LLAMA, "lookup", {"kernels": "tpu"}, marks=slow),
        pytest.param(LLAMA, "lookup", {"kernels": "gpu"}, marks=slow),
        pytest.param(LLAMA, tiny.REFERENCE / "head-plain", {"gamma": "auto"}, marks=slow),
        pytest.param(LLAMA, tiny.REFERENCE / "block-dflash", {}, marks=slow),
        pytest.param(tiny.REFERENCE / "gemma4_text", tiny.REFERENCE / "assistant-plain", {}, marks=slow),
    ],
    ids=["model", "plain", "auto", "mesh", "recurrent", "tpu", "gpu", "head", "block", "assistant"],
)
def test_under_jit_and_map_it_gives_the_greedy_tokens_of_generate(target, draft, options):
    decoder, prompts = tiny.decoder(target, draft, **options), tiny.random_prompts(9, 1, 30, 17)
    settings = {"max_new_tokens": 20, "repetition_penalty": 1.3, "eos_token_ids": [3, 11]}
    expected, sample = decoder.generate(prompts, logprobs=0, **settings), decoder.sampler(**settings)

    @jax.jit
    def in_two_batches(params, *prompts):
        halves = [each.reshape(2, 2, *each.shape[1:]) for each in prompts]
        out = jax.lax.map(lambda batch: sample(params, KEY, *batch), halves)
        return jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), out)

    out = in_two_batches(decoder.params, *padded(prompts, 33))
    assert answers(out) == [each.tokens for each in expected] and not out.failed.any()
    for row, result in enumerate(expected):
        np.testing.assert_allclose(
            out.logprobs[row], np.pad(result.logprobs, (0, 20 - len(result.tokens))), atol=1e-4
        )
    if "gamma" not in options:
        assert out.rounds.tolist() == [each.stats.rounds for each in expected]


@slow
def test_long_prompts_long_answers_grammars_and_settings_for_each_row(talker):
    decoder, prompts = tiny.decoder(talker, "lookup"), tiny.random_prompts(300, 5)
    settings = {"max_new_tokens": [150, 9], "regex": [None, "[ab]{3}!"], "min_new_tokens": [150, 0]}
    out = jax.jit(decoder.sampler(**settings))(decoder.params, KEY, *padded(prompts))
    assert answers(out) == tiny.tokens(decoder, prompts, **settings) and out.rounds[0] > 64
    assert re.fullmatch(b"[ab]{3}!", bytes(answers(out)[1][:-1]))


class Table(specjax.Model):
    """Its logits follow from the last token."""

    vocabulary, context = 3, 8

    def __init__(self, seed):
        self.params = np.random.default_rng(seed).normal(size=(3, 3)).astype("f")

    def logits(self, params, tokens):
        return params[tokens]


@functools.cache
def of_tables(verifier="block"):
    decoder = specjax.load(Table(0), specjax.ModelDrafter(Table(1)), gamma=2, verifier=verifier, mesh={})
    return decoder, jax.jit(decoder.sampler(max_new_tokens=4, temperature=0.8, eos_token_ids=2))


def p_value(decoder, sample, table):
    out = sample(decoder.params._replace(target=table), KEY, *padded([[0, 1]] * 20_000))
    exact = toy.enumerate_exactly(lambda text: table[text[-1]], [0, 1], 4, 2, temperature=0.8)
    return toy.p_value(list(map(tuple, answers(out))), exact)


def test_whole_answers_follow_the_weights_that_it_is_given():
    for seed in (0, 5):
        assert p_value(*of_tables(), Table(seed).params) > toy.FALSE_ALARM
    assert p_value(*of_tables(wrong.NoResidual()), Table(0).params) < toy.CAUGHT


def test_a_key_decides_the_samples_and_bad_rows_fail_alone():
    (decoder, sample), good = of_tables(), [[0, 1]] * 40
    prompts = padded([[], [0, 3], [1] * 8, [1] * 7, *good])
    out, again, other = (sample(decoder.params, jax.random.key(seed), *prompts) for seed in (1, 1, 2))
    assert answers(out) == answers(again) != answers(other)
    assert out.failed.tolist() == [True] * 3 + [False] * 41 and out.lengths[:4].tolist() == [0, 0, 0, 1]
    assert np.isnan(out.logprobs[:3]).all() and np.isfinite(out.logprobs[3:]).all()
    assert sample(decoder.params._replace(target=jnp.full((3, 3), jnp.nan)), KEY, *prompts).failed.all()


@pytest.mark.parametrize(
    ("options", "prompts", "message"),
    [
        ({"seed": 1}, None, "give the function a key"),
        ({"stop": "\n"}, None, "cannot see stop strings"),
        ({"temprature": 1}, None, "did you mean 'temperature'"),
        ({"temperature": [0, 1]}, padded([[1]] * 3), "lists for 2 prompts"),
        ({}, (np.ones(3, int), np.ones(3, int)), "padded on the right"),
    ],
)
def test_mistakes_are_refused(talker, options, prompts, message):
    decoder = tiny.decoder(talker, "lookup")
    with pytest.raises(SpecjaxError, match=message):
        decoder.sampler(**options)(decoder.params, KEY, *prompts)
