"""Cheaper forms of a model's weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.kernels.cpu import build, panels
from specjax.kernels.operands import Matrix
from specjax.kernels.quantised import quantise
from specjax.models.model import LanguageModel
from specjax.models.network import WeightFormat
from tests import tiny

pytestmark = tiny.on_cpu_only


def rounded(matrix, bits, group):
    """What the codes stand for, worked out another way."""
    parts = []
    for part in np.split(matrix, range(group, matrix.shape[1], group), 1):
        scale = np.take_along_axis(part, np.abs(part).argmax(1)[:, None], 1) / -(2 ** (bits - 1))
        parts.append(np.minimum(np.round(part * (1 / scale)), 2 ** (bits - 1) - 1) * scale)
    return np.hstack(parts)


@settings(max_examples=6)
@given(st.integers(1, 27), st.integers(1, 200), st.integers(1, 70), st.sampled_from([4, 8]))
def test_both_forms_agree_with_the_rounded_weights_and_no_row_depends_on_another(rows, width, outputs, bits):
    assert build.load()
    random = np.random.default_rng(0)
    matrix, x = (random.standard_normal(shape, "f") for shape in ((outputs, width), (1, rows, width)))
    x[0, 0, 0], live = 50, np.ones((1, rows), bool)
    _, (room,) = panels.allocate([matrix], [bits])
    panels.arrange(matrix, room, bits)
    linear = jax.jit(lambda live: panels.linear(x, [Matrix(room, outputs)], live)[0])
    np.testing.assert_allclose(linear(live), x @ rounded(matrix, bits, 8 * bits).T, atol=0.03)
    last = np.arange(rows) == rows - 1
    np.testing.assert_array_equal(linear(last[None]), linear(live) * last[:, None])
    (theirs,) = jax.jit(
        lambda: tiny.backend().linear(x, [Matrix(quantise(jnp.array(matrix), bits), outputs)], live)
    )()
    np.testing.assert_allclose(
        theirs, x @ rounded(matrix, bits, np.gcd(width, 32) if bits == 4 else width).T, atol=1e-3
    )


@pytest.mark.parametrize(("family", "kernels", "mesh"), [("gpt2", "cpu", {}), ("llama", "xla", {"model": 4})])
def test_a_cut_and_quantised_model_has_nearly_the_first_logits(family, kernels, mesh):
    assert build.load()
    checkpoint, expected = tiny.Checkpoint(tiny.REFERENCE / family), tiny.expected(family)
    model = LanguageModel(
        checkpoint.config, "float32", tiny.backend(kernels, mesh), True, WeightFormat(8, 40)
    )
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    error = tiny.logits_of(model, [expected["tokens"]])[0] - expected["logits"][:, :40]
    assert 1e-4 < error.std() < 0.1 * expected["logits"].std()


def test_speculation_is_exact_for_a_quantised_target():
    prompts, options = tiny.random_prompts(9), {"dtype": "bfloat16", "batch_size": 1}
    plain = tiny.tokens(tiny.decoder(target_weights="int4", **options), prompts, 60)
    assert tiny.tokens(tiny.decoder(draft="lookup", target_weights="int4", **options), prompts, 60) == plain
    assert plain != tiny.tokens(tiny.decoder(**options), prompts, 60)
