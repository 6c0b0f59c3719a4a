"""The gated delta rule on every backend, against its recurrence in NumPy's float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special

from specjax.core import trees
from specjax.kernels.operands import DeltaInputs, DeltaWeights
from tests import tiny
from tests.kernels.test_backends import normal, slow, tree_shapes

KEY_HEADS, HEADS, KEY_DIM, DIM, TAPS = SIZES = 2, 4, 10, 70, 4
SHAPES = (KEY_HEADS, KEY_DIM), (KEY_HEADS, KEY_DIM), (HEADS, DIM), (HEADS,), (HEADS,)
WEIGHTS = DeltaWeights(
    tuple(normal(heads * dim, TAPS, seed=i) for i, (heads, dim) in enumerate(SHAPES[:3])),
    np.float32([-5, -2, 0, 3]),  # from a long memory to none
    normal(HEADS),
)
PROMPT, NODES = 70, 9


def inputs(*shape, seed=0):
    return [normal(*shape, *each, seed=5 * seed + i) for i, each in enumerate(SHAPES)]


def recurrence(text):
    """The outputs along one text, and the last state."""
    *projected, a, b = (x.astype(float) for x in text)

    def convolved(x, taps):
        padded = np.pad(x, ((TAPS - 1, 0), (0, 0), (0, 0)))
        y = sum(padded[tap : tap + len(x)] * taps[:, tap].reshape(x.shape[1:]) for tap in range(TAPS))
        return y * special.expit(y)

    q, k, v = map(convolved, projected, WEIGHTS.taps)
    q, k = ((x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6)).repeat(HEADS // KEY_HEADS, 1) for x in (q, k))
    state, outputs = np.zeros((HEADS, KEY_DIM, DIM)), np.zeros(v.shape)
    for t in range(len(v)):
        state *= np.exp(-np.exp(WEIGHTS.log_rate) * np.logaddexp(0, a[t] + WEIGHTS.bias))[:, None, None]
        update = special.expit(b[t])[:, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t][:, :, None] * update[:, None]
        outputs[t] = np.einsum("hkv,hk->hv", state, q[t]) / KEY_DIM**0.5
    return outputs, state


@functools.cache
def round_of(name, mesh=()):
    backend = tiny.backend(name, dict(mesh))

    @jax.jit
    def read(cache, new, count, ancestors, path, accepted):
        branches = None if ancestors is None else (count * 0, ancestors)
        found, cache = backend.delta_rule(DeltaInputs(*new), WEIGHTS, cache, count, branches)
        return found, backend.commit([None, cache], count * 0, path, accepted, branches is None)[1]

    return backend, read


def check(name, lengths, parents, last, mesh=()):
    """Ragged prompts, a tree, and a chain of which one row accepts a part and the other nothing."""
    backend, read = round_of(name, mesh)
    cache, texts = backend.init_recurrent(2, *SIZES), [inputs(0), inputs(0)]
    tree = np.asarray(trees.ancestry(jnp.array([parents])))[0]
    ends = [last, min(last, 4)]
    rounds = [
        (np.tri(PROMPT, dtype=bool), lengths, [np.arange(length) for length in lengths]),
        (tree, [NODES, 5], [np.flatnonzero(tree[end]) for end in ends]),
        (np.tri(NODES, dtype=bool), [NODES, 2], [np.arange(2), np.arange(0)]),
    ]
    for seed, (sees, count, ways) in enumerate(rounds):
        new = inputs(2, len(sees), seed=seed)
        for x in new:
            x[np.arange(len(sees)) >= np.array(count)[:, None]] = np.nan  # nodes that are not live
        path = np.int32([np.pad(way, (0, len(sees) - len(way))) for way in ways])
        ancestors = np.array([sees] * 2) if sees is tree else None
        found, cache = read(cache, new, np.int32(count), ancestors, path, np.int32(list(map(len, ways))))

        def extended(row, nodes, new=new):
            return [np.concatenate([old, x[row, nodes]]) for old, x in zip(texts[row], new, strict=True)]

        for row in (0, 1):
            for node in range(count[row]) if sees is tree else range(count[row])[-1:]:
                way = np.flatnonzero(sees[node])
                expected = recurrence(extended(row, way))[0][-len(way) :]
                np.testing.assert_allclose(np.asarray(found)[row, way], expected, atol=2e-5)
            texts[row] = extended(row, ways[row])
            np.testing.assert_allclose(np.asarray(cache.state)[row], recurrence(texts[row])[1], atol=2e-5)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(cache.cleared()))


@pytest.mark.parametrize("name", ["xla", "cpu", pytest.param("gpu", marks=slow)])
@settings(max_examples=6)
@given(
    st.lists(st.integers(0, PROMPT), min_size=2, max_size=2),
    tree_shapes(NODES - 1),
    st.integers(0, NODES - 1),
)
@example([PROMPT, 1], (0, 0, 1, 2, 2, 4, 3, 6), 8)
def test_prompts_trees_and_chains(name, lengths, parents, last):
    check(name, lengths, parents, last)


@slow
@tiny.on_cpu_only
@pytest.mark.parametrize("name", ["xla", "gpu"])
def test_over_a_mesh(name):
    check(name, [PROMPT, 1], (0, 0, 1, 2, 2, 4, 3, 6), 8, (("data", 2), ("model", 2)))


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=slow)])
@settings(max_examples=6)
@given(tree_shapes(NODES - 1), st.integers(0, NODES - 1))
def test_a_path_gets_the_bits_of_single_steps(name, parents, last):
    (backend, read), one, ancestors = round_of(name), np.int32([1]), trees.ancestry(jnp.array([parents]))
    first = np.zeros((1, 1), np.int32)
    _, cache = read(backend.init_recurrent(1, *SIZES), inputs(1, 1), one, None, first, one)
    new, way = inputs(1, NODES), np.flatnonzero(ancestors[0, last])
    together, after = read(
        cache, new, one * NODES, ancestors, trees.path_to(one * last, ancestors), one * len(way)
    )
    for node in way:
        alone, cache = read(cache, [x[:, node, None] for x in new], one, None, first, one)
        np.testing.assert_array_equal(alone[0, 0], together[0, node])
    jax.tree.map(np.testing.assert_array_equal, cache, after)


def test_packed_texts_and_their_gradient():
    ops, lengths = tiny.backend("xla").training, [3, 80, 1, 50]
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])[None]
    new, direction, cotangent = inputs(1, 134), inputs(1, 134, seed=1), normal(134, HEADS, DIM, seed=9)

    def expected(step):
        moved = [x[0] + step * by[0].astype(float) for x, by in zip(new, direction, strict=True)]
        texts = zip(*(np.split(x, np.cumsum(lengths)[:-1]) for x in moved), strict=True)
        return np.concatenate([recurrence(text)[0] for text in texts])

    def loss(new):
        found = ops.delta_rule(
            DeltaInputs(*new), WEIGHTS, ops.sequences(positions, "float32"), positions[:, 0], None
        )[0][0]
        return (found * cotangent).sum(), found

    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(new)
    np.testing.assert_allclose(found, expected(0), atol=2e-5)
    slope = ((expected(1e-6) - expected(-1e-6)) * cotangent).sum() / 2e-6
    assert sum(map(np.vdot, gradient, direction)) == pytest.approx(slope, rel=1e-3)
