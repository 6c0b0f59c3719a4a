"""Quantising weights as they load."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.kernels.quantiser import quantise_from_host
from tests import tiny

pytestmark = [tiny.on_cpu_only, pytest.mark.parametrize("bits", [4, 8])]


def on_cpu_kernels(matrix, bits):
    return tiny.backend("cpu").quantise(matrix, bits)


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 30]))
def test_xla_and_the_cpu_kernels_give_the_same_codes(bits, seed, degrees_of_freedom):
    random = np.random.default_rng(seed)
    matrix = random.standard_t(degrees_of_freedom, (60, 603)) * 10.0 ** random.integers(-20, 9, (60, 1))
    matrix[0], matrix[1], matrix[2, 5:], matrix[3] = 0, -3, 0, abs(matrix[3])
    matrix[4] = -1 + 0.02 * random.standard_normal(603)
    matrix = matrix.astype(jnp.bfloat16 if bits == 4 else np.float32)
    jax.tree.map(
        np.testing.assert_array_equal, on_cpu_kernels(matrix, bits), quantise_from_host(matrix, bits)
    )


def test_the_error_is_below_that_of_a_grid_from_the_least_weight_to_the_greatest(bits):
    matrix = np.random.default_rng(0).standard_normal((64, 1024), "f")
    groups = matrix.reshape(-1, 8 * bits)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / (2**bits - 1)
    naive = (np.round((groups - low) / step) * step + low - groups).std()
    error = on_cpu_kernels(matrix, bits).dequantised(1024) - matrix
    assert error.std() < (0.92 if bits == 4 else 1.15) * naive  # int8 has no zero points
    assert abs(error.mean()) < 0.02 * naive


@pytest.mark.parametrize("quantise", [on_cpu_kernels, quantise_from_host])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_stays_so(bits, quantise, bad):
    matrix = np.ones((2, 603), jnp.bfloat16 if bits == 4 else np.float32)
    matrix[0, 7] = bad
    first, second = quantise(matrix, bits).dequantised(603)
    assert np.isnan(first).all()
    np.testing.assert_allclose(second, 1, rtol=0.01)


@pytest.mark.parametrize("mean", [-1, 1])
def test_weights_of_one_sign_lose_no_more_than_on_a_grid_from_zero(bits, mean):
    matrix = mean + 0.02 * np.random.default_rng(0).standard_normal((16, 1024), "f")
    error = on_cpu_kernels(matrix, bits).dequantised(1024) - matrix
    assert abs(error).max() < 1.1 / {4: 15, 8: 127}[bits]
