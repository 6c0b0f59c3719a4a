import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.core import sampling
from specjax.drafters import expansion
from specjax.models.sharding import make_mesh, sharding
from tests import tiny, toy

NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@jax.jit
def probabilities(logits, history, columns):
    seen = sampling.one_hot(history, logits.shape[-1]).any(1)
    logp = sampling.distribution(
        logits[:, None], sampling.SamplingArrays(*columns), seen, history[:, None, :0]
    )
    return jax.nn.softmax(logp[:, 0])


def test_filters_match_transformers_with_every_row_set_differently():
    recorded = np.load(tiny.REFERENCE / "filters.npz")
    found = probabilities(recorded["logits"], recorded["history"], [recorded[name] for name in NAMES])
    np.testing.assert_allclose(found, recorded["probabilities"], atol=1e-6)
    np.testing.assert_array_equal(found > 0, recorded["probabilities"] > 0)


@given(
    seed=st.integers(0, 2**32),
    values=st.tuples(
        st.just(0.0) | st.floats(0.05, 20),
        st.integers(0, 60),
        st.floats(1e-6, 0.999) | st.just(1.0),
        st.floats(0, 0.999) | st.just(1.0),
        st.floats(0.2, 5),
    ),
)
def test_filters_match_sorting(seed, values):
    random = np.random.default_rng(seed)
    logits, history = random.normal(0, 3, (1, 50)).astype("f"), random.integers(50, size=(1, 6))
    found = probabilities(logits, history, [np.array([value]) for value in values])[0]
    np.testing.assert_allclose(found, toy.filtered(logits[0], history[0], *values), atol=1e-4)


def kept_by_sorting(scores, weights, needed):
    order = np.argsort(-scores, kind="stable")
    last = min(np.searchsorted(np.cumsum(weights[order]), needed), len(order) - 1)
    return scores >= scores[order[last]]


@functools.partial(jax.jit, static_argnums=3)
def kept(scores, weights, needed, digit_bits):
    with mock.patch.dict(sampling.DIGIT_BITS, cpu=digit_bits):
        return sampling._keep_best(scores[None, None], weights[None, None], count=needed)[0, 0] > -np.inf


@given(
    seed=st.integers(0, 2**32),
    scale=st.sampled_from([1e-30, 1e-6, 1, 30, 1000]),
    distinct=st.sampled_from([2, 7, 300]),
    neighbours=st.booleans(),
    heaviest=st.sampled_from([1, 2**22]),
    share=st.floats(0, 1.1),
)
def test_the_cut_is_that_of_sorting_with_ties_and_to_the_last_bit(
    seed, scale, distinct, neighbours, heaviest, share
):
    random = np.random.default_rng(seed)
    values = (scale * random.uniform(1e-3, 1, distinct)).astype("f")
    if neighbours:
        values = (values[:1].view("i") + np.arange(distinct, dtype="i")).view("f")
    scores = -random.choice(values, 200)
    scores[random.integers(200, size=8)] = -np.inf
    scores[random.integers(200)] = 0
    weights = random.integers(1, heaviest + 1, 200, "i") * (scores > -np.inf)
    # Right on a running total and one past it, as well as anywhere.
    on_a_cut = random.choice(np.cumsum(weights[np.argsort(-scores)]))
    for needed in (on_a_cut, on_a_cut + 1, max(int(share * weights.sum()), 1)):
        expected = kept_by_sorting(scores, weights, needed) & (scores > -np.inf)
        for digit_bits in sampling.DIGIT_BITS.values():
            np.testing.assert_array_equal(kept(scores, weights, np.int32(needed), digit_bits), expected)


@pytest.mark.parametrize("temperature", [1e-6, 1e-3, 1e6])
def test_filters_match_sorting_at_extreme_temperatures(temperature):
    logits, values = (
        np.random.default_rng(0).normal(0, 3, (1, 50)).astype("f"),
        (temperature, 7, 0.8, 0.0, 1.0),
    )
    found = probabilities(logits, np.zeros((1, 6), int), [np.array([value]) for value in values])[0]
    np.testing.assert_allclose(found, toy.filtered(logits[0], [0], *values), atol=1e-4)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs a mesh")
@pytest.mark.parametrize(("rows", "vocabulary"), [(2, 4096), (3, 4093)])
def test_a_mesh_gives_what_one_device_does_and_gathers_no_logits(rows, vocabulary):
    mesh = make_mesh({"data": 2, "model": 4})
    logits = np.random.default_rng(0).normal(0, 3, (rows, 2, 4096)).round(1).astype("f")  # with many ties
    settings = sampling.SamplingArrays(*(np.full(rows, value) for value in (0.9, 300, 0.9, 0.0, 1.0)))

    @jax.jit
    def results(logits):
        logits = logits[..., :vocabulary]
        logp = sampling.distribution(logits, settings, np.zeros((rows, 1), bool), np.zeros((rows, 1, 0), int))
        favourite = expansion.likeliest(logits + np.arange(vocabulary, dtype="f") * 1e-5, 1)[0]
        return (logp > -np.inf).sum(-1), sampling.top(logits, 20), favourite

    split = jax.device_put(logits, sharding(mesh, ("rows" if rows == 2 else None, None, "vocabulary")))
    jax.tree.map(np.testing.assert_array_equal, results(split), results(logits))
    sent = re.findall(
        r"= (.*) (?:all-[a-z-]+|collective-permute)\(", results.lower(split).compile().as_text()
    )
    assert 0 < max(int(size) for size in re.findall(r"\d+(?=[,\]])", " ".join(sent))) <= expansion.CLASSES


def test_tokens_that_tie_at_a_cut_all_stay_and_greedy_takes_the_first():
    logits = np.array([[1, 3, 3, 0]] * 2, "f")
    columns = [np.array(pair) for pair in ((1.0, 0.0), (1, 0), (1.0, 1.0), (0.0, 0.0), (1.0, 1.0))]
    assert probabilities(logits, np.zeros((2, 1), int), columns).tolist() == [[0, 0.5, 0.5, 0], [0, 1, 0, 0]]


def test_top_p_does_not_depend_on_the_order_of_its_sums():
    """Each row's top_p lies right on a cut, where rounding decides."""
    random, rows = np.random.default_rng(0), 200
    logits, order = random.normal(0, 2, (rows, 5000)).astype("f"), random.permutation(5000)
    top_p = -np.sort(-jax.nn.softmax(logits))[:, :1000].sum(1)
    columns = [np.ones(rows), np.zeros(rows, int), top_p, np.zeros(rows), np.ones(rows)]
    kept, shuffled = (
        probabilities(x, np.zeros((rows, 1), int), columns) > 0 for x in (logits, logits[:, order])
    )
    assert (kept[:, order] == shuffled).all() and set(kept.sum(1).tolist()) == {1000, 1001}
