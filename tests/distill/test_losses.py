"""The losses against SciPy, and their chunked form against the whole one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import spatial, special, stats

from specjax.distill import losses
from specjax.distill.losses import LOSSES, FactoredLogits
from tests import tiny

PLAIN = {name: loss for name, loss in LOSSES.items() if name != "dpace"}


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.floats(0.1, 8))
def test_values_match_scipy(seed, spread):
    p, q = special.softmax(np.random.default_rng(seed).normal(0, spread, (2, 7)), axis=1)
    alpha, kl = np.minimum(p, q).sum(), stats.entropy(p, q)
    expected = {
        "forward_kl": kl,
        "reverse_kl": stats.entropy(q, p),
        "jensen_shannon": spatial.distance.jensenshannon(p, q) ** 2,
        "total_variation": np.abs(p - q).sum() / 2,
        "lk": np.exp(-3 * alpha) * kl + (1 - np.exp(-3 * alpha)) * (1 - alpha),
        "cross_entropy": -np.log(q[p.argmax()]),
        "dspark": -0.1 * np.log(q[p.argmax()]) + 0.9 * np.abs(p - q).sum(),
    }
    values = {name: float(loss(jnp.log(p), jnp.log(q))) for name, loss in PLAIN.items()}
    assert values == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_no_gradient_passes_through_the_blend():
    logp, logits = jnp.log(jnp.array([0.6, 0.3, 0.1])), jnp.array([0.0, 1.0, 2.0])
    slopes = {
        name: jax.grad(lambda x, f=f: f(logp, jax.nn.log_softmax(x)))(logits) for name, f in PLAIN.items()
    }
    blend = np.exp(-3 * losses.acceptance(logp, jax.nn.log_softmax(logits)))
    expected = blend * slopes["forward_kl"] + (1 - blend) * slopes["total_variation"]
    np.testing.assert_allclose(slopes["lk"], expected, atol=1e-6)


@pytest.mark.parametrize(("name", "ids"), [("lk", np.array([0, 3, 4, 9])), ("jensen_shannon", None)])
def test_chunks_give_the_sums_and_gradients_of_the_whole(name, ids, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_LOGITS", 150)
    capped = functools.partial(FactoredLogits, finish=lambda products: 2 * jnp.tanh(products / 2))
    random, weights = np.random.default_rng(0), np.array([1, 0.5], "f")
    student = capped(
        *(random.normal(size=shape).astype("f") for shape in ((2, 13, 2, 5), (11 if ids is None else 4, 5)))
    )
    teacher = capped(*(random.normal(size=shape).astype("f") for shape in ((2, 13, 6), (11, 6))))
    trained = random.random((2, 13, 2)) < 0.3
    full = jax.nn.log_softmax(teacher.finish(teacher.hidden @ teacher.matrix.T) / 0.7)[:, :, None]
    covered = np.arange(11) if ids is None else ids

    def whole(student):
        logq = jax.nn.log_softmax(student.finish(student.hidden @ student.matrix.T) / 0.7)
        values = (
            LOSSES[name](full[..., covered], logq),
            jnp.minimum(jnp.exp(full[..., covered]), jnp.exp(logq)).sum(-1),
        )
        agrees = jnp.array(covered)[logq.argmax(-1)] == full.argmax(-1)
        sums = [(value * trained).sum((0, 1)) for value in (*values, agrees, 1)]
        return weights @ sums[0], sums

    gradient, sums = jax.jit(jax.grad(whole, has_aux=True))(student)
    found = jax.jit(functools.partial(losses.compare, tiny.backend().training, LOSSES[name]))(
        student, teacher, trained, weights, ids, 0.7
    )
    for ours, expected in zip(jax.tree.leaves(found), jax.tree.leaves([sums, gradient]), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_whole_logits_are_never_held():
    abstract = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    student, teacher = (
        FactoredLogits(abstract((1, 2048, *steps, 64)), abstract((128_000, 64))) for steps in ((1,), ())
    )
    arguments = student, teacher, abstract((1, 2048, 1), dtype=bool), abstract((1,))
    program = (
        jax.jit(functools.partial(losses.compare, tiny.backend().training, losses.lk))
        .lower(*arguments)
        .compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 0.3e9 < 2048 * 128_000 * 4
