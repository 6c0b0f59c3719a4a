"""What a trainer needs of `generate`: the sampled distribution's log-probabilities, and keys as seeds."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import specjax
from tests import tiny
from tests.api.test_errors import refused
from tests.api.test_sampler import KEY, Table, padded

TABLE = Table(0).params


@functools.cache
def decoder():
    return specjax.load(Table(0), specjax.ModelDrafter(Table(1)), gamma=2, mesh={}, batch_size=1)


def by_hand(before, temperature, top_k):
    logits = TABLE[before] / temperature
    return special.log_softmax(np.where(logits >= np.sort(logits)[-top_k], logits, -np.inf))


@settings(max_examples=15)
@given(st.floats(0.2, 3), st.integers(1, 3), st.integers(0, 99))
def test_processed_logprobs_are_of_the_distribution_that_was_sampled(temperature, top_k, seed):
    options = {"top_k": top_k, "seed": seed, "logprobs": 3, "logprobs_mode": "processed"}
    (result,) = decoder().generate([[0]], 7, temperature, **options)
    steps = zip([0, *result.tokens], result.tokens, result.logprobs, result.top_logprobs, strict=False)
    for before, token, chosen, top in steps:
        exact = by_hand(before, temperature, top_k)
        assert chosen == pytest.approx(exact[token], abs=1e-5)
        assert top == pytest.approx({i: x for i, x in enumerate(exact) if x > -np.inf}, abs=1e-5)


@pytest.mark.exhaustive
def test_the_sampler_gives_them_too_and_raw_ones_ignore_the_temperature():
    for mode, temperature in ("processed", 0.5), ("raw", 1):
        sample = jax.jit(decoder().sampler(max_new_tokens=5, temperature=0.5, logprobs_mode=mode))
        out = jax.device_get(sample(decoder().params, KEY, *padded([[0]])))
        exact = [
            by_hand(x, temperature, 3)[y] for x, y in zip([0, *out.tokens[0]], out.tokens[0], strict=False)
        ]
        np.testing.assert_allclose(out.logprobs[0], exact, atol=1e-5)


def test_a_key_is_a_seed():
    def sampled(seed):
        return decoder().generate([[0]] * 2, 7, 3.0, seed=seed, logprobs=3, logprobs_mode="processed")

    def tokens(seed):
        return [result.tokens for result in sampled(seed)]

    keys = jax.random.split(jax.random.key(5))
    assert tokens(jax.random.key(5)) == tokens(jax.random.PRNGKey(5)) == tokens(5) != tokens(keys[0])
    assert tokens(keys[0]) == tokens(sampled(keys[0])[0].seed) != tokens(keys[1])
    assert tokens(keys) == tokens(list(keys)) == tokens([result.seed for result in sampled(keys)])


def test_mistakes():
    refused("add logprobs=0", tiny.tokens, decoder(), [[0]], logprobs_mode="processed")
    refused("did you mean 'processed'", tiny.tokens, decoder(), [[0]], logprobs=0, logprobs_mode="procesed")
    refused("use `decoder.sampler`", jax.jit(lambda key: tiny.tokens(decoder(), [[0]], seed=key)), KEY)
