"""The CPU form against the XLA form, on sizes that fill no vector, and how it gets built."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from specjax.kernels.cache import KeyValues
from specjax.kernels.cpu import backend as cpu
from specjax.kernels.cpu import build
from specjax.kernels.cpu import training as packed_cpu
from specjax.kernels.xla import backend as xla
from specjax.kernels.xla import training as packed
from tests import tiny

pytestmark = tiny.on_cpu_only
DTYPES = st.sampled_from([jnp.float32, jnp.bfloat16])


@pytest.fixture(autouse=True, scope="module")
def built():
    assert build.load()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f")


@settings(max_examples=20)
@given(st.integers(1, 27), st.integers(1, 150), st.lists(st.integers(1, 210), min_size=1, max_size=3), DTYPES)
@example(1, 33, [209, 48, 1], jnp.bfloat16)
@example(2, 64, [113], jnp.float32)
def test_linear_agrees_and_no_row_depends_on_the_others(rows, width, outputs, dtype):
    matrices = [normal(size, width).astype(dtype) for size in outputs]
    panels = cpu.allocate(matrices)
    for matrix, room in zip(matrices, panels, strict=True):
        cpu.arrange(matrix, room)
    x, live = normal(1, rows, width), np.ones((1, rows), bool)
    linear = jax.jit(lambda live: jnp.concatenate(cpu.linear(x, panels, outputs, live), -1))
    together = np.asarray(linear(live))
    expected = x.astype(dtype).astype(float) @ np.concatenate(matrices).astype(float).T
    np.testing.assert_allclose(together, expected, atol=1e-4)
    for some in (np.arange(rows) == rows - 1, np.arange(rows) % 2 == 0):
        np.testing.assert_array_equal(linear(some[None]), together * some[:, None])
    ids = np.array([[0, outputs[0] - 1]])
    np.testing.assert_array_equal(
        jax.jit(cpu.embed, static_argnums=2)(panels[0], ids, width), matrices[0][ids]
    )


@settings(max_examples=5)
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 70), DTYPES)
def test_products_for_training_agree_with_their_gradients(rows, width, outputs, dtype):
    def results(ops):
        x, matrix = normal(2, rows, width), normal(outputs, width).astype(dtype)
        out, backward = jax.vjp(lambda x, matrix: ops.multiplier(matrix)(x), x, matrix)
        gradient = normal(2, rows, outputs, seed=1) * (np.arange(rows) % 3 > 0)[:, None]
        return out, *(part.astype("f") for part in backward(gradient))

    for ours, theirs in zip(*jax.jit(lambda: (results(packed_cpu), results(packed)))(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.2 if dtype == jnp.bfloat16 else 1e-4)


@settings(max_examples=12)
@given(st.integers(1, 70), st.booleans(), st.sampled_from([1e-3, 1, 100]))
def test_rowwise_operations_agree(width, second, scale):
    def results(ops):
        x, other = normal(2, 3, width) * scale, normal(2, 3, width, seed=1)
        normalised = ops.normalise(x, other[0, 0], other[0, 1] if second else None, 1e-5)
        return normalised, ops.activate(x, other if second else None)

    np.testing.assert_allclose(*jax.jit(lambda: (results(cpu), results(xla)))(), rtol=1e-4, atol=1e-5)


@settings(max_examples=12)
@given(
    nodes=st.integers(1, 35),
    kv_heads=st.integers(1, 3),
    sharing=st.integers(1, 5),
    half=st.integers(1, 40),
    window=st.sampled_from([0, 1, 37]),
    rotate=st.booleans(),
    dtype=DTYPES,
    layout=st.sampled_from(["cpu", "tpu"]),
)
def test_attention_agrees(nodes, kv_heads, sharing, half, window, rotate, dtype, layout):
    """Three passes over ragged rows. Each overwrites the end of the last, as after a rejection."""
    dim, start = 2 * half, np.zeros(3, np.int32)
    attend = {ops: jax.jit(ops.attend, static_argnums=7) for ops in (cpu, xla)}
    caches = {
        ops: KeyValues(*np.zeros((2, *ops.cache_shape(3, kv_heads, 128, dim, layout)), dtype))
        for ops in attend
    }
    for seed in range(3):
        count = np.array([nodes, (nodes + 1) // 2, seed % 2], np.int32)
        q = normal(3, nodes, kv_heads * sharing, dim, seed=seed)
        k, v = normal(2, 3, nodes, kv_heads, dim, seed=seed)
        angles, outs = normal(3, nodes, half, seed=seed), []
        rotation = (np.cos(angles), np.sin(angles)) if rotate else None
        for ops in attend:
            out, caches[ops] = attend[ops](q, k, v, rotation, caches[ops], start, count, window)
            outs.append(np.asarray(out)[np.arange(nodes) < count[:, None]])
        np.testing.assert_allclose(*outs, atol=3e-2 if dtype == jnp.bfloat16 else 1e-5)
        start += count - count // 4


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
def test_another_instruction_set_passes_the_same_tests():
    cpuinfo = Path("/proc/cpuinfo")
    has_avx512 = cpuinfo.exists() and "avx512f" in cpuinfo.read_text()
    flags = {"SPECJAX_CXXFLAGS": "-march=haswell" if has_avx512 else "-march=x86-64", "SPECJAX_THREADS": "3"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "agree"]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_concurrent_starts_build_once_and_a_damaged_library_is_rebuilt(tmp_path):
    compiler, built = tmp_path / "compiler", build.load()._name
    compiler.write_text(f'#!/bin/sh\necho >> "$0.runs"\nfor out; do :; done\nsleep 1\ncp "{built}" "$out"\n')
    compiler.chmod(0o755)
    environment = os.environ | {"CXX": str(compiler), "SPECJAX_CACHE": str(tmp_path)}

    def builds_after(starts):
        command = [sys.executable, "-c", "from specjax.kernels.cpu import build; assert build.load()"]
        processes = [subprocess.Popen(command, env=environment) for _ in range(starts)]
        assert [process.wait() for process in processes] == [0] * starts
        return len((tmp_path / "compiler.runs").read_text())

    assert builds_after(3) == 1
    (library,) = (tmp_path / "kernels").glob("*.so")
    library.write_bytes(b"")
    assert builds_after(1) == 2
