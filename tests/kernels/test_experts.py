"""Routers, experts and gates on every backend, against NumPy in float64."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh
from scipy import special

from specjax.kernels.operands import Experts, Matrix
from specjax.kernels.xla.experts import Runs, ragged_matmul, tiled_matmul
from tests import tiny
from tests.kernels.test_backends import BF16, F32, each_backend, held, normal, rounded, slow

EXPERTS, TOP, HIDDEN, INNER = 6, 2, 35, 70
SHAPES = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
BIASES = tuple(4 * normal(EXPERTS, outputs, seed=i) for i, (outputs, _) in enumerate(SHAPES))
GATED = {
    "silu": lambda x, gain: x * special.expit(x) * gain,
    "clamped": lambda x, gain: (
        x.clip(max=7) * special.expit(1.702 * x.clip(max=7)) * (np.clip(gain, -7, 7) + 1)
    ),
    "sigmoid": lambda x, gain: special.expit(x) * gain,
    "tanh": lambda x, gain: np.tanh(x) * gain,
    "identity": lambda x, gain: x * gain,
}


def stacks(dtype):
    return [(normal(EXPERTS, *shape, seed=i) / 8).astype(dtype) for i, shape in enumerate(SHAPES)]


def mixture(ops, activation, x, logits, weights, live):
    """As in gpt-oss if it is clamped, and otherwise with no biases and no renormalising."""
    matrices = [Matrix(weight, outputs) for weight, (outputs, _) in zip(weights, SHAPES, strict=True)]
    experts = Experts(*matrices, BIASES if activation == "clamped" else None)
    return ops.experts(activation, x, experts, *ops.route(logits, TOP, activation == "clamped"), live)


@functools.cache
def program(backend, activation):
    return jax.jit(functools.partial(mixture, backend, activation))


def expected(activation, x, logits, weights, dtype):
    is_chosen = logits >= np.sort(logits, -1)[..., -TOP, None]
    shares = special.softmax(np.where(is_chosen | (activation != "clamped"), logits, -np.inf), -1) * is_chosen
    biases, (gate, up, down) = (
        BIASES if activation == "clamped" else (0, 0, 0),
        (w.astype(float) for w in weights),
    )
    x = x if dtype is float else rounded(x, dtype)
    inner = GATED[activation](
        *(np.einsum("bnh,eih->bnei", x, w) + biases[i] for i, w in enumerate([gate, up]))
    )
    return ((np.einsum("bnei,ehi->bneh", inner, down) + biases[2]) * shares[..., None]).sum(2)


def check(backend, activation, dtype, nodes, seed):
    x, logits, weights = (
        normal(2, nodes, HIDDEN, seed=seed),
        normal(2, nodes, EXPERTS, seed=seed),
        stacks(dtype),
    )
    live = normal(2, nodes, seed=seed) < 1
    found = program(backend, activation)(x, logits, [held(backend, each) for each in weights], live)
    wanted = expected(activation, x, logits, weights, dtype)
    tolerance = np.abs(wanted).max() * (1e-5 if dtype == F32 else 0.01)
    np.testing.assert_allclose(np.asarray(found)[live], wanted[live], atol=tolerance)


@pytest.mark.parametrize("name", ["xla", "cpu", "tpu", pytest.param("gpu", marks=slow)])
@pytest.mark.parametrize("case", [("silu", BF16, 1), ("clamped", F32, 40)], ids=["step", "prompt"])
@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_experts(name, case, seed):
    check(tiny.backend(name), *case, seed)


@settings(max_examples=20)
@given(st.lists(st.integers(0, EXPERTS), min_size=20, max_size=20).map(sorted))
def test_a_tpus_ragged_product_and_the_tiled_one(owners):
    """Rows whose owner is past the last expert have none."""
    owners, x, stack = np.int32(owners), normal(20, HIDDEN), stacks(F32)[0]
    runs, owned = Runs(owners, np.bincount(owners, minlength=EXPERTS)[:EXPERTS]), owners < EXPERTS
    for products in (ragged_matmul, tiled_matmul):
        found = np.asarray(jax.jit(products)(x, [stack], runs)[0])[owned]
        np.testing.assert_allclose(found, np.einsum("mk,mok->mo", x[owned], stack[owners[owned]]), atol=1e-5)


@slow
@tiny.on_cpu_only
@pytest.mark.parametrize("name", ["xla", "gpu", "tpu"])
def test_experts_over_a_mesh(name):
    backend = tiny.backend(name)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("data", "expert", "model"))
    check(type(backend)(**vars(backend) | {"mesh": mesh}), "clamped", F32, 5, 0)


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=slow)])
def test_a_token_gets_the_same_bits_in_any_batch_and_reads_only_its_experts(name):
    backend, x, logits, weights = (
        tiny.backend(name),
        normal(2, 40, HIDDEN),
        normal(2, 40, EXPERTS),
        stacks(BF16),
    )
    mix = program(backend, "clamped")
    together = mix(x, logits, [held(backend, each) for each in weights], np.ones((2, 40), bool))
    for each in weights:
        each[np.argsort(logits[0, 0])[:-TOP]] = np.nan  # a share of 0 would not hide these
    alone = mix(
        x[:1, :2], logits[:1, :2], [held(backend, each) for each in weights], np.array([[True, False]])
    )
    np.testing.assert_array_equal(alone[0, 0], together[0, 0])
    assert np.isfinite(alone).all()


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((2, 2, 2), marks=[slow, tiny.on_cpu_only])])
def test_the_gradient_of_experts(mesh):
    grid = np.reshape(jax.devices()[: np.prod(mesh)], mesh)
    ops = type(tiny.backend("xla"))(Mesh(grid, ("data", "expert", "model"))).training
    point = [normal(2, 5, HIDDEN), normal(2, 5, EXPERTS), *stacks(F32)]
    direction, cotangent = [normal(*x.shape, seed=7) for x in point], normal(2, 5, HIDDEN, seed=8)

    def loss(point):
        return (mixture(ops, "clamped", *point[:2], point[2:], np.ones((2, 5), bool)) * cotangent).sum()

    def moved(step):
        x, logits, *weights = (x + step * by.astype(float) for x, by in zip(point, direction, strict=True))
        return (expected("clamped", x, logits, weights, float) * cotangent).sum()

    found = sum(map(np.vdot, jax.jit(jax.grad(loss))(point), direction))
    assert found == pytest.approx((moved(1e-7) - moved(-1e-7)) / 2e-7, rel=1e-3)


@each_backend
def test_gates_and_caps_broadcast(name):
    backend, (x, gain) = tiny.backend(name), 6 * normal(2, 2, 3, 21)
    cases = [
        (kind, *pair)
        for kind in GATED
        for pair in [(x, gain), (x, 30.0), (x[..., :1], gain), (x, gain[0, 0])]
    ]
    found = jax.jit(lambda: [backend.activate(*case) for case in cases])()
    for ours, (kind, x, gain) in zip(found, cases, strict=True):
        np.testing.assert_allclose(ours, GATED[kind](x.astype(float), gain), rtol=1e-5, atol=2e-5)
