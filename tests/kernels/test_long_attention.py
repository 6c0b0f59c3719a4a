"""The XLA form's attention over a cache of several blocks."""

from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.kernels.cache import KeyValues
from tests import tiny

CAPACITY, BLOCK = 160, 64  # so the last block overlaps
RANDOM = np.random.default_rng(0)
KEYS, VALUES = RANDOM.normal(size=(2, 2, CAPACITY, 4)).astype("f")
Q, K, V = RANDOM.normal(size=(3, 2, CAPACITY, 1, 4)).astype("f")


def attend(block, q, start, count, window, values=VALUES):
    """In blocks, it takes the TPU's layout in some cases and the usual one in others."""
    nodes, keys, backend = q.shape[1], KEYS, tiny.backend("tpu-xla")
    if block == CAPACITY or window == 5:
        keys, values, backend = keys[:, None], values[:, None], tiny.backend("xla")
    with mock.patch.object(type(backend), "attention_block", block):
        arguments = (
            K[:, :nodes],
            V[:, :nodes],
            None,
            KeyValues(keys, values),
            np.array(start),
            np.array(count),
        )
        return jax.jit(lambda q, *rest: backend.attend(q, *rest, window)[0])(q, *arguments)


@settings(max_examples=8)
@given(st.lists(st.integers(0, CAPACITY - 3), min_size=2, max_size=2), st.sampled_from([0, 5, 70]))
def test_blocks_give_what_one_pass_gives(start, window):
    blocked, whole = (attend(block, Q[:, :3], start, [3, 3], window) for block in (BLOCK, CAPACITY))
    np.testing.assert_allclose(blocked, whole, atol=1e-5)


@pytest.mark.parametrize(("start", "window", "dead"), [(60, 0, slice(64, None)), (100, 5, slice(None, 64))])
def test_blocks_that_no_live_row_sees_are_not_read(start, window, dead):
    values = VALUES.copy()
    values[:, dead] = np.nan  # masking would not hide this
    outs = [
        attend(block, Q[:, :3], [start, 150], [3, 0], window, values=values) for block in (BLOCK, CAPACITY)
    ]
    assert np.isfinite(outs[0][0]).all() and np.isnan(outs[1][0]).all()


def test_a_whole_text_has_gradients():
    def gradient(block):
        return jax.grad(lambda q: attend(block, q, [0, 0], [CAPACITY] * 2, 0).sum())(Q)

    np.testing.assert_allclose(gradient(BLOCK), gradient(CAPACITY), atol=1e-4)
