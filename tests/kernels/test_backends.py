"""One suite for every backend, against NumPy in float64, on sizes that fill no vector and no tile.

With no such chip, a GPU's or a TPU's kernels run in Pallas' interpreter. "tpu-xla" is a TPU's XLA form.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import special

import specjax
from specjax.core import trees
from specjax.kernels.operands import Matrix
from specjax.kernels.quantiser import quantise
from tests import tiny

F32, BF16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
slow = pytest.mark.exhaustive
each_backend = pytest.mark.parametrize("name", ["xla", "cpu", "gpu"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f")


def rounded(x, dtype):
    return np.asarray(x).astype(dtype).astype(float)


def held(backend, matrix, bits=0):
    weight = quantise(matrix, bits, matrix.dtype) if bits else matrix
    packers = backend.packers({"it": jax.eval_shape(lambda: weight)})
    return packers["it"](weight) if packers else jax.device_put(weight)


def check_products(name, rows, width, outputs, dtype, bits=0):
    backend, x, live = tiny.backend(name), normal(1, rows, width), np.ones((1, rows), bool)
    matrices = [
        (normal(size, width, seed=i) / width**0.5).astype(dtype) for i, size in enumerate(outputs * 2)
    ]
    weights, residual = [held(backend, each, bits) for each in matrices], normal(1, rows, outputs[0])

    @jax.jit
    def products(x, weights):
        each = [Matrix(weight, size) for weight, size in zip(weights, outputs * 2, strict=True)]
        return (
            jnp.concatenate(backend.linear(x, each[: len(outputs)], live), -1),
            backend.add_linear(residual, x, each[0], live),
            backend.gated_linear("silu", x, each[0], each[len(outputs)], live).astype(F32),
        )

    exact = [rounded(x, dtype) @ each.astype(float).T for each in matrices]
    gated = exact[0] * special.expit(exact[0]) * exact[len(outputs)]
    expected = np.concatenate(exact[: len(outputs)], -1), residual + exact[0], gated
    tolerances = [0.15] * 3 if bits else [1e-4, 1e-4, 1e-4 if dtype == F32 else 0.04]
    for found, wanted, tolerance in zip(products(x, weights), expected, tolerances, strict=True):
        np.testing.assert_allclose(found, wanted, atol=tolerance)
    if not bits:
        ids = np.array([[0, outputs[0] - 1]])
        looked_up = jax.jit(backend.embed, static_argnums=2)(weights[0], ids, width)
        np.testing.assert_array_equal(looked_up, matrices[0][ids])


@each_backend
@pytest.mark.parametrize(
    "case", [(1, 33, [209, 48, 1], BF16), (70, 128, [113], F32), (5, 70, [20, 9], BF16, 8)]
)
def test_products(name, case):
    check_products(name, *case)


@pytest.mark.parametrize("name", [pytest.param("xla", marks=slow), "cpu", pytest.param("gpu", marks=slow)])
@settings(max_examples=12)
@given(
    st.integers(1, 140),
    st.integers(1, 150),
    st.lists(st.integers(1, 210), min_size=1, max_size=3),
    st.sampled_from([F32, BF16]),
)
def test_products_of_any_size(name, rows, width, outputs, dtype):
    check_products(name, rows, width, outputs, dtype)


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu", marks=slow)])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(BF16, 0), pytest.param(F32, 0, marks=slow), pytest.param(BF16, 4, marks=slow)]
)
def test_a_rows_product_and_norm_do_not_depend_on_the_other_rows(name, dtype, bits, monkeypatch):
    def in_order(total, weights, x):
        """The interpreter leaves a tile's product to the host, whose order may follow the tile's shape."""
        columns = weights.T.astype(F32), x.T.astype(F32)
        return jax.lax.scan(lambda total, pair: (total + jnp.outer(*pair), None), total, columns)[0]

    if jax.default_backend() == "cpu":
        monkeypatch.setattr("specjax.kernels.gpu.matmul._accumulate", in_order)
    backend, x = tiny.backend(name), normal(1, 130, 384)
    weight = held(backend, normal(8200, 384).astype(dtype), bits)  # so that the GPU's tiles differ

    @jax.jit
    def results(x):
        normed = backend.normalise(x, normal(384), None, 1e-5)
        return normed, backend.linear(normed, [Matrix(weight, 8200)], np.ones(x.shape[:2], bool))[0]

    for rows in (1, 17):
        for alone, together in zip(results(x[:, -rows:]), results(x), strict=True):
            np.testing.assert_array_equal(alone, together[:, -rows:])


def test_the_cpu_product_skips_nodes_that_are_not_live():
    backend, x = tiny.backend("cpu"), normal(1, 27, 70)
    linear = jax.jit(lambda live: backend.linear(x, [Matrix(held(backend, normal(9, 70)), 9)], live[None])[0])
    for some in (np.arange(27) == 26, np.arange(27) % 2 == 0):
        np.testing.assert_array_equal(linear(some), linear(np.ones(27, bool)) * some[:, None])


@each_backend
@settings(max_examples=4)
@given(st.integers(1, 70), st.sampled_from([1e-3, 1, 100]))
def test_norms_and_activations(name, width, size):
    backend, x, (gain, scale, bias) = tiny.backend(name), normal(2, 3, width) * size, normal(3, 2, 3, width)

    def normed(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale[0, 0]

    found = jax.jit(
        lambda: (
            [backend.normalise(x, scale[0, 0], each, 1e-5) for each in (None, bias[0, 0])]
            + [backend.activate(kind, x, each) for kind in ("silu", "gelu") for each in (None, gain)]
        )
    )()
    x = x.astype(float)
    silu, gelu = x * special.expit(x), x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    expected = (
        normed(x),
        normed(x - x.mean(-1, keepdims=True)) + bias[0, 0],
        silu,
        silu * gain,
        gelu,
        gelu * gain,
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def rotated(x, angles):
    first, second = np.split(x.astype(float), 2, -1)
    turned = (first + 1j * second) * np.exp(1j * angles)[..., None, :]
    return np.concatenate([turned.real, turned.imag], -1)


def attended(q, keys, values, window):
    """One node's [heads, D], over the [T, kv_heads, D] of its text."""
    keys, values = (np.repeat(x[-window:], len(q) // len(x[0]), 1) for x in (keys, values))
    weights = special.softmax(np.einsum("hd,thd->ht", q, keys) / q.shape[1] ** 0.5, 1)
    return np.einsum("ht,thd->hd", weights, values)


@functools.cache
def attention_of(name, mesh=()):
    backend = tiny.backend(name, dict(mesh))
    return backend, jax.jit(backend.attend, static_argnums=7), jax.jit(backend.commit)


PROMPT, CAPACITY = 270, 352


def check_attention(name, kv_heads, group, dim, window, dtype, lengths, parents, last, mesh=()):
    """Ragged prompts, a tree, and then a chain that writes over what the tree's path left behind."""
    (backend, attend, commit), nodes = attention_of(name, mesh), len(parents) + 1
    cache, texts = backend.init_cache(2, kv_heads, CAPACITY, dim, dtype), [[], []]
    ancestors = np.asarray(trees.ancestry(jnp.array([parents] * 2)))

    def read(count, sees, is_tree=False):
        nonlocal cache
        size, start = len(sees), np.array([len(text) for text in texts], np.int32)
        q, (k, v) = normal(2, size, kv_heads * group, dim), normal(2, 2, size, kv_heads, dim)
        angles, branches = normal(2, size, dim // 2), (start, ancestors) if is_tree else None
        rotation = np.cos(angles), np.sin(angles)
        found, cache = attend(q, k, v, rotation, cache, start, np.int32(count), window, branches)
        entries = np.stack([rounded(rotated(k, angles), dtype), rounded(v, dtype)], 2)
        found, q = np.asarray(found, float), rotated(q, angles)
        for row, node in zip(*np.nonzero(np.arange(size) < np.array(count)[:, None]), strict=True):
            text = np.array([*texts[row], *entries[row, sees[node]]])
            expected = attended(q[row, node], text[:, 0], text[:, 1], window)
            assert np.abs(found[row, node] - expected).max() < (1e-5 if dtype == F32 else 5e-2), (row, node)
        return entries, start

    entries, _ = read(lengths, np.tri(PROMPT, dtype=bool))
    texts = [list(entries[row, :length]) for row, length in enumerate(lengths)]
    entries, start = read([nodes, (nodes + 1) // 2], ancestors[0], is_tree=True)
    ends = np.array([last, min(last, (nodes - 1) // 2)])
    ways = [np.flatnonzero(ancestors[0, end]) for end in ends]
    (cache,) = commit([cache], start, trees.path_to(ends, ancestors), np.int32([len(way) for way in ways]))
    texts = [[*texts[row], *entries[row, way]] for row, way in enumerate(ways)]
    read([3, last % 2], np.tri(3, dtype=bool))


def tree_shapes(drafts):
    return st.tuples(*(st.integers(max(0, draft - 3), draft) for draft in range(drafts)))


LENGTHS = st.lists(st.integers(0, PROMPT), min_size=2, max_size=2)
EVERY_LAYOUT = ["xla", "tpu-xla", "cpu", "gpu", "tpu"]


@pytest.mark.parametrize("name", EVERY_LAYOUT)
@pytest.mark.parametrize("shape", [(2, 3, 10, 37, F32), (1, 2, 32, 0, BF16)], ids=["window", "bfloat16"])
@settings(max_examples=3)
@given(LENGTHS, tree_shapes(64), st.integers(0, 64))
@example([250, 0], (0,) * 32 + tuple(range(32, 64)), 64)  # a tree across two of the GPU's stretches
def test_attention_over_prompts_trees_and_chains(name, shape, lengths, parents, last):
    check_attention(name, *shape, lengths, parents, last)


@slow
@pytest.mark.parametrize("name", EVERY_LAYOUT)
@settings(max_examples=6)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 70).map(lambda half: 2 * half)),
    st.sampled_from([0, 1, 37]),
    st.sampled_from([F32, BF16]),
    LENGTHS,
    st.integers(1, 35).flatmap(tree_shapes),
)
def test_attention_of_any_size(name, heads, window, dtype, lengths, parents):
    check_attention(name, *heads, window, dtype, lengths, parents, len(parents))


@slow
@tiny.on_cpu_only
@pytest.mark.parametrize("name", ["xla", "gpu", "tpu"])
def test_attention_over_a_mesh(name):
    check_attention(name, 2, 3, 10, 0, F32, [254, 9], (0, 0, 2, 1), 3, (("data", 2), ("model", 2)))


@pytest.mark.parametrize("name", ["cpu", "gpu"])
@pytest.mark.parametrize("window", [0, pytest.param(100, marks=slow)])
def test_a_chain_attends_to_the_bits_of_single_steps_in_any_cache(name, window):
    backend, attend, _ = attention_of(name)
    q, (k, v), angles = normal(1, 270, 4, 16), normal(2, 1, 270, 2, 16), normal(1, 270, 8)

    def outputs(capacity, sizes):
        cache, found, start = backend.init_cache(1, 2, capacity, 16, BF16), [], 0
        for size in sizes:
            *entries, part = (x[:, start : start + size] for x in (q, k, v, angles))
            span = np.int32([start]), np.int32([size])
            mixed, cache = attend(*entries, (np.cos(part), np.sin(part)), cache, *span, window, None)
            found, start = [*found, np.asarray(mixed, "f")], start + size
        return np.concatenate(found, 1)

    np.testing.assert_array_equal(outputs(288, [250, 20]), outputs(1024, [250, *[1] * 20]))


def test_the_gpu_reads_only_live_slots():
    backend, attend, _ = attention_of("gpu")
    cache, (q, k, v) = backend.init_cache(1, 1, 9000, 16, F32), normal(3, 1, 2, 1, 16)
    values = np.full(cache.values.shape, np.nan, "f")  # masking the scores would not hide these
    values[:, :, 4992:5200] = 1  # 5,120 is where the merge of the stretches takes a second turn
    found, _ = attend(
        q, k, v * 0 + 1, None, cache.replace(values=values), np.int32([5200]), np.int32([2]), 150, None
    )
    np.testing.assert_allclose(found, 1, rtol=1e-6)


def check_training(name, window, dtype, sinks=None):
    positions = np.array([[*range(100), *range(45), 0, 0, 0], [*range(148)]], np.int32)

    def results(ops):
        def three_passes(x, matrix):
            texts, outputs = ops.sequences(positions, dtype), []
            for y in ops.multiplier(matrix)(x).reshape(3, 2, 148, 8, 10):
                q, k, v = jnp.split(y, [4, 6], 2)
                mixed, texts = ops.attend(q, k, v, None, texts, *[positions[:, 0]] * 2, window, sinks=sinks)
                outputs.append(mixed)
            return jnp.stack(outputs)

        mixed, backward = jax.vjp(three_passes, normal(3, 2, 148, 9), (normal(80, 9) / 3).astype(dtype))
        gradient = normal(*mixed.shape) * (np.arange(148) % 3 > 0)[:, None, None]
        return mixed, *(each.astype(F32) for each in backward(gradient))

    found = jax.jit(lambda: [results(tiny.backend(each).training) for each in (name, "xla")])()
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=np.abs(theirs).max() * (1e-5 if dtype == F32 else 0.03))


@pytest.mark.parametrize(
    "case",
    [
        ("cpu", 0, F32),
        ("gpu", 0, F32),
        ("tpu", 0, BF16),
        *(pytest.param((name, *x), marks=slow) for name in ("cpu", "gpu") for x in [(2, F32), (70, BF16)]),
        *(pytest.param(("tpu", window, BF16, normal(4)), marks=slow) for window in (2, 70)),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
def test_training_agrees_with_xla_and_so_do_its_gradients(case):
    check_training(*case)


def test_nothing_outside_the_kernels_asks_which_chip_it_is_on():
    package = Path(specjax.__file__).parent
    asking = re.compile(r"\.platform\b|default_backend|platform_dependent|platform_of|(Cpu|Gpu|Tpu)Backend")
    found = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        # Top-k's search goes by the chip in its speed alone, which test_sampling.py checks.
        if asking.search(path.read_text()) and path != package / "core" / "sampling.py"
    }
    assert found == {"kernels"}
