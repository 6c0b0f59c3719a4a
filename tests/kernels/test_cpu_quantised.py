"""The C++ kernels' products with quantised weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.kernels.operands import Matrix
from specjax.kernels.quantised import Quantised, Scheme
from specjax.kernels.quantiser import SCHEMES
from tests import tiny

pytestmark = tiny.on_cpu_only

EVERY = [
    *SCHEMES.values(),
    Scheme("int4", 128, "float16", has_zeros=True),
    Scheme("int4", 16, "bfloat16"),
    Scheme("int8", 1000),
    Scheme("fp4", 32, "float8_e8m0fnu"),
    Scheme("fp8", 128),
]


def random_matrix(scheme, shape, dtype, seed=0):
    random, like = np.random.default_rng(seed), scheme.shapes(shape, dtype)
    codes, zeros = (random.integers(256, size=x.shape, dtype=np.uint8) for x in (like.codes, like.scales))
    codes[(codes & 127 == 127) & (scheme.kind == "fp8")] = 0  # NaN
    scales = random.uniform(1, 9, zeros.shape).astype(like.scales.dtype)
    gains = like.gains and random.uniform(1, 2, like.gains.shape).astype("f")
    return Quantised(codes, scales, like.zeros and zeros, gains, scheme, like.dtype)


def packed(matrix, shape):
    return tiny.backend("cpu").packers({"it": matrix.scheme.shapes(shape, matrix.dtype)})["it"](matrix)


def products(x, matrices, live=None):
    live = np.ones(len(x), bool) if live is None else live
    held = [Matrix(packed(each, (len(each.codes), x.shape[1])), len(each.codes)) for each in matrices]
    return [
        np.asarray(y[0]) for y in jax.jit(lambda: tiny.backend("cpu").linear(x[None], held, live[None]))()
    ]


@settings(max_examples=8)
@given(st.integers(1, 27), st.integers(1, 300), st.integers(1, 70), st.sampled_from(["float32", "bfloat16"]))
def test_every_scheme_multiplies_in_one_call_and_no_row_depends_on_another(rows, width, outputs, dtype):
    x, last = np.random.default_rng(0).standard_normal((rows, width), "f"), np.arange(rows) == rows - 1
    matrices = [random_matrix(scheme, (outputs, width), dtype) for scheme in EVERY]
    for matrix, found, alone in zip(
        matrices, products(x, matrices), products(x, matrices, last), strict=True
    ):
        weights = matrix.dequantised(width)
        size = np.outer(abs(x).max(1), np.linalg.norm(weights, axis=1) + 10)
        assert (abs(found - x @ weights.T) <= (1e-5 if dtype == "float32" else 0.02) * size).all(), (
            matrix.scheme
        )
        np.testing.assert_array_equal(alone, found * last[:, None])


@pytest.mark.parametrize("scheme", EVERY, ids=str)
def test_panels_give_their_weights_back_whole_and_as_embeddings(scheme):
    backend, matrix = tiny.backend("cpu"), random_matrix(scheme, (2, 37, 200), "bfloat16")
    held, ids = packed(matrix, (2, 37, 200)), np.array([[36, 0, 17]])
    np.testing.assert_array_equal(backend.unpack(held, (2, 37, 200)), matrix.dequantised(200))
    found = jax.jit(lambda table: backend.embed(table, ids, 200))(jax.tree.map(lambda x: x[1], held))
    np.testing.assert_array_equal(found, matrix.dequantised(200)[1][ids])


@pytest.mark.parametrize(("kind", "code"), [("int8", 127), ("int8", 128), ("int4", 255), ("fp4", 0x77)])
def test_the_largest_codes_and_inputs_do_not_overflow_16_bits(kind, code):
    matrix = random_matrix(Scheme(kind, 64), (16, 256), "bfloat16")
    matrix.codes[:] = code
    random = np.random.default_rng(0)
    x = np.vstack([np.ones((1, 256)), random.uniform(0.9, 1, (20, 256)) * (random.random((20, 256)) < 0.7)])
    x = np.vstack([x, -x]).astype("f")
    np.testing.assert_allclose(products(x, [matrix])[0], x @ matrix.dequantised(256).T, rtol=0.02)


def test_an_outlier_spoils_only_its_own_block_and_a_nan_is_not_hidden():
    x, matrix = np.ones((2, 256), "f"), random_matrix(SCHEMES[8], (16, 256), "bfloat16")
    x[:, 0], matrix.codes[:, :64] = (1e3, np.nan), 0
    (found,), weights = products(x, [matrix]), matrix.dequantised(256)
    np.testing.assert_allclose(found[0], weights.sum(1), rtol=0.02)
    assert jnp.isnan(found[1]).all()


def test_with_8_bits_an_outliers_neighbours_are_kept_whatever_the_other_rows_hold():
    x, matrix = (
        np.random.default_rng(0).standard_normal((5, 1000), "f"),
        random_matrix(SCHEMES[8], (16, 1000), "bfloat16"),
    )
    x[0, 70], x[1, 999] = 300, -300  # all else in their blocks would round to 0 or 1
    (found,), weights = products(x, [matrix]), matrix.dequantised(1000)
    assert (abs(found - x @ weights.T) < 0.05 * np.linalg.norm(weights, axis=1)).all()
    for row in range(3):
        np.testing.assert_array_equal(products(x[row : row + 1], [matrix])[0][0], found[row])
