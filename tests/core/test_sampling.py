import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from specjax.core import sampling
from tests import tiny, toy

NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@jax.jit
def probabilities(logits, history, columns):
    seen = sampling.one_hot(history, logits.shape[-1]).any(1)
    logp = sampling.distribution(logits[:, None], sampling.Settings(*columns), seen, history[:, None, :0])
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
