"""Rings, sinks, score scales, partial RoPE, blocks that see both ways and shared caches, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special

from specjax.core import trees
from specjax.utils.errors import SpecjaxError
from tests import tiny
from tests.kernels.test_backends import BF16, F32, normal, rotated, rounded, slow, tree_shapes

WINDOW, SCALE, KV_HEADS, HEADS, HALF, NODES = 37, 0.4, 2, 4, 2, 7
SINKS = 2 * normal(HEADS)


def partly_rotated(x, angles):
    return np.concatenate([rotated(x[..., : 2 * HALF], angles), x[..., 2 * HALF :]], -1)


def attended(q, entries):
    keys, values = np.repeat(np.reshape(entries, (-1, 2, KV_HEADS, q.shape[1])), 2, 2).swapaxes(0, 1)
    scores = np.concatenate([np.einsum("hd,thd->ht", q, keys) * SCALE, SINKS[:, None]], 1)
    return np.einsum("ht,thd->hd", special.softmax(scores, 1)[:, :-1], values)


@functools.cache
def programs(name, mesh=()):
    backend = tiny.backend(name, dict(mesh))

    def attend(q, k, v, angles, cache, start, count, branches, from_base=False):
        turn = jnp.cos(angles), jnp.sin(angles)
        return backend.attend(q, k, v, turn, cache, start, count, WINDOW, branches, SCALE, SINKS, from_base)

    return backend, jax.jit(attend, static_argnums=8), jax.jit(backend.commit)


def check(name, dim, dtype, lengths, parents, mesh=()):
    backend, attend, commit = programs(name, mesh)
    cache, texts = backend.init_cache(2, KV_HEADS, 1024, dim, dtype, WINDOW), [[], []]
    assert cache.keys.shape[-2] == 192

    def read(count, mask, is_tree=True, stores=True, from_base=False):
        nonlocal cache
        start, size = np.int32([len(text) for text in texts]), len(mask)
        q, angles = normal(2, size, HEADS, dim, seed=start[0]), normal(2, size, HALF)
        k, v = normal(2, 2, size, KV_HEADS, dim, seed=start[0])
        new, branches = (k, v) if stores else (None, None), (start, np.array([mask] * 2)) if is_tree else None
        found, cache = attend(q, *new, angles, cache, start, np.int32(count), branches, from_base)
        entries = np.stack([rounded(partly_rotated(k, angles), dtype), rounded(v, dtype)], 2)
        found, q = np.asarray(found, float), partly_rotated(q, angles)
        for row, node in zip(*np.nonzero(np.arange(size) < np.array(count)[:, None]), strict=True):
            seen = np.flatnonzero(mask[node, : count[row]])
            ageing = seen[seen <= node][: 0 if from_base else None]
            visible = [*texts[row][-WINDOW:], *entries[row, ageing]][-WINDOW:]
            expected = attended(q[row, node], [*visible, *entries[row, seen[len(ageing) :]]])
            assert np.abs(found[row, node] - expected).max() < (2e-5 if dtype == F32 else 0.1), (row, node)
        return entries, start

    for first in range(0, max(lengths), 128):
        count = np.clip(np.array(lengths) - first, 0, 128)
        entries, _ = read(count, np.tri(128, dtype=bool), is_tree=False)
        texts = [[*texts[row], *entries[row, : count[row]]] for row in (0, 1)]
    ancestors, whole = np.asarray(trees.ancestry(jnp.array([parents] * 2))), np.ones((NODES, NODES), bool)
    read([NODES, 4], whole)
    read([NODES, 4], whole, from_base=True)
    read([NODES, NODES], ~whole, stores=False)
    entries, start = read([NODES, NODES], ancestors[0])
    read([NODES, NODES], ancestors[0], stores=False)
    way = np.flatnonzero(ancestors[0, -1])
    (cache,) = commit(
        [cache], start, trees.path_to(np.full(2, NODES - 1), ancestors), np.int32([len(way)] * 2)
    )
    texts = [[*texts[row], *entries[row, way]] for row in (0, 1)]
    read([NODES, 1], np.tri(NODES, dtype=bool))


@pytest.mark.parametrize(
    "name", ["xla", "cpu", *(pytest.param(name, marks=slow) for name in ("tpu-xla", "tpu", "gpu"))]
)
@settings(max_examples=4)
@given(st.lists(st.integers(0, 600), min_size=2, max_size=2), tree_shapes(NODES - 1))
@example([381, 509], (0, 0, 2, 1, 3, 5))  # trees across the ring's end, and across two of the GPU's stretches
def test_a_ring_with_sinks_and_any_mask(name, lengths, parents):
    check(name, 10, F32, lengths, parents)


@slow
@pytest.mark.parametrize("name", ["xla", "cpu", "gpu", "tpu"])
def test_the_widest_heads(name):
    check(name, 512, BF16, [190, 3], (0, 0, 2, 1, 3, 5))


@slow
@tiny.on_cpu_only
@pytest.mark.parametrize("name", ["xla", "gpu", "tpu"])
def test_over_a_mesh(name):
    check(name, 10, F32, [190, 3], (0, 0, 2, 1, 3, 5), (("data", 2), ("model", 2)))


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=slow)])
def test_a_ring_gives_a_chain_the_bits_of_single_steps(name):
    backend, attend, _ = programs(name)
    q, (k, v), angles = normal(1, 520, HEADS, 16), normal(2, 1, 520, KV_HEADS, 16), normal(1, 520, HALF)

    def outputs(sizes):
        cache, found, start = backend.init_cache(1, KV_HEADS, 1024, 16, BF16, WINDOW), [], 0
        for size in [125] * 4 + sizes:
            part = (x[:, start : start + size] for x in (q, k, v, angles))
            mixed, cache = attend(*part, cache, np.int32([start]), np.int32([size]), None)
            found, start = [*found, np.asarray(mixed, "f")], start + size
        return np.concatenate(found, 1)

    np.testing.assert_array_equal(outputs([20]), outputs([1] * 20))


def test_a_pass_that_would_write_over_its_own_window_is_refused():
    backend, attend, _ = programs("xla")
    x, span = normal(1, 156, HEADS, 4), (np.int32([0]), np.int32([156]))

    def read(capacity):
        cache = jax.eval_shape(lambda: backend.init_cache(1, HEADS, capacity, 4, F32, WINDOW))
        return attend.eval_shape(x, x, x, normal(1, 156, HALF), cache, *span, None)

    assert not read(160)[1].wraps
    with pytest.raises(SpecjaxError, match="at most 155 at once"):
        read(1024)


def test_training_attends_as_decoding_does():
    (backend, attend, _), positions = programs("xla"), np.int32([[*range(5), *range(50)]])
    q, (k, v), angles = normal(1, 55, HEADS, 10), normal(2, 1, 55, KV_HEADS, 10), normal(1, 55, HALF)

    @jax.jit
    def twice(q, k, v):
        ops, turn = backend.training, (np.cos(angles), np.sin(angles))
        rest = positions[:, 0], positions[:, 0], WINDOW, None, SCALE, SINKS
        own, texts = ops.attend(q, k, v, turn, ops.sequences(positions, F32), *rest)
        return own, ops.attend(q, None, None, turn, texts, *rest)[0]

    second = (x[:, 5:] for x in (q, k, v, angles))
    expected, _ = attend(*second, backend.init_cache(1, KV_HEADS, 64, 10, F32), *np.int32([[0], [50]]), None)
    for found in twice(q, k, v):
        np.testing.assert_allclose(found[:, 5:], expected, atol=1e-5)
