"""The TPU's kernels under the race detector, and lowered for real chips at real models' shapes."""

import contextlib
import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding, PartitionSpec

from specjax.core.protocols import Span, TreeSpan
from specjax.kernels.chips import TPUS
from specjax.kernels.devices import NamedDevice
from specjax.kernels.selection import choose_backend
from specjax.kernels.tpu import attention, tiles
from specjax.models.checkpoints.shapes import Shape
from specjax.models.model import LanguageModel
from specjax.models.sharding import make_mesh
from tests import tiny
from tests.kernels import test_backends, test_experts, test_sliding_attention
from tests.kernels.test_backends import BF16, F32, normal, slow

MESH, TREE = (("data", 2), ("model", 2)), (0, 0, 2, 1, 3, 5)
CONFORMANCE = {
    "trees": lambda: test_backends.check_attention("tpu", 2, 2, 128, 0, BF16, [254, 9], TREE, 6),
    "wide trees": lambda: test_backends.check_attention("tpu", 4, 3, 64, 37, F32, [250, 0], (0,) * 64, 64),
    "trees on a mesh": lambda: test_backends.check_attention(
        "tpu", 2, 3, 10, 0, F32, [254, 9], TREE, 3, MESH
    ),
    "rings": lambda: test_sliding_attention.check("tpu", 10, F32, [381, 30], TREE),
    "rings on a mesh": lambda: test_sliding_attention.check("tpu", 128, BF16, [190, 3], TREE, MESH),
    "experts": lambda: test_experts.check(tiny.backend("tpu"), "clamped", BF16, 5, 0),
    "training": lambda: test_backends.check_training("tpu", 70, BF16),
}


@contextlib.contextmanager
def simulated_memory(cores=2):
    """Memory starts as NaN, and a block is written back only when Pallas would write it."""
    how = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=cores, uninitialized_memory="nan")
    try:
        with pltpu.force_tpu_interpret_mode(how):
            yield
    finally:
        pltpu.reset_tpu_interpret_mode_state()


@tiny.on_cpu_only
@pytest.mark.parametrize("case", [pytest.param(x, marks=[slow] * (x != "trees")) for x in CONFORMANCE])
def test_conformance_with_the_race_detector_on(case, capfd):
    # Splash declares its scratch as results that it discards, and two cores would both write those.
    with simulated_memory(cores=1 if case == "training" else 2):
        CONFORMANCE[case]()
    assert "RACE DETECTED" not in capfd.readouterr().out


@slow
@tiny.on_cpu_only
def test_the_detector_finds_cores_that_share_a_result(monkeypatch, capfd):
    def all_parallel(dimension_semantics, real=pltpu.CompilerParams, **rest):
        return real(dimension_semantics=["parallel"] * len(dimension_semantics), **rest)

    def two_steps(*arguments, grid, real=tiles.launch, **rest):
        return real(*arguments, grid=(*grid[:-1], 2), **rest)

    monkeypatch.setattr(tiles.pltpu, "CompilerParams", all_parallel)
    monkeypatch.setattr(tiles, "launch", two_steps)
    backend, x, span = tiny.backend("tpu"), normal(1, 1, 1, 8), np.int32([[500], [1]])
    with simulated_memory():
        jax.block_until_ready(
            backend.attend(x, None, None, None, backend.init_cache(1, 1, 512, 8, F32), *span, 300)
        )
    assert "RACE DETECTED" in capfd.readouterr().out


@functools.cache
def reader(variant, window):
    backend = replace(tiny.backend("tpu"), variant=variant)
    return backend, jax.jit(
        lambda q, cache, *span: backend.attend(q, None, None, None, cache, *span, window)[0]
    )


@pytest.mark.parametrize("window", [0, 1100])
@settings(max_examples=5)
@given(st.lists(st.integers(0, 3000), min_size=2, max_size=2))
def test_every_size_of_block_gives_the_same_bits_and_reads_no_dead_slot(window, starts):
    (backend, expected), q, span = reader("xla", window), normal(2, 3, 2, 256), np.int32([starts, [3, 2]])
    cache = backend.init_cache(2, 2, 3008, 256, F32, window)
    entries, ends = normal(2, *cache.keys.shape), span.sum(0)[:, None]
    age = ends - 1 - np.arange(entries.shape[2])
    slot = ends - 1 - (age % cache.ring if window else age)
    is_live = (slot >= np.maximum(span[0, :, None] - window + 1, 0) * (window > 0)) & (slot < ends)
    keys, values = np.where(is_live[..., None], entries, np.nan)
    small, large = (
        reader(x, window)[1](q, cache.replace(keys=keys, values=values), *span)[:, :2] for x in (1, 0)
    )
    np.testing.assert_array_equal(small, large)
    wanted = expected(q, cache.replace(keys=entries[0], values=entries[1]), *span)[:, :2]
    np.testing.assert_allclose(small, wanted, atol=1e-5)


@given(st.integers(0, 9000), st.integers(0, 65), st.sampled_from([0, 128, 1000]), st.sampled_from([256, 512]))
def test_a_walk_visits_each_live_block_once_and_no_other(start, count, window, size):
    capacity = 1536 if window else 9216
    nodes = attention.Queries(np.zeros((1, 65)), None, np.int32([start]), np.int32([count]), None, None)
    sight = attention._sight(nodes, window, 1, 80, F32)
    walk = attention._schedule(nodes, sight, 1, attention.AttentionTiling(80, 1, size), capacity, window > 0)
    live = range(max(start - window + 1, 0) if window else 0, start + count if count else 0)
    visited = walk.block(0, np.arange(64))[: walk.blocks[0]].tolist()
    assert visited == sorted({slot % capacity // size for slot in live})


def mesh_of(chip, devices=1):
    named = [NamedDevice(index, "tpu", TPUS[chip].kind, TPUS[chip].cores) for index in range(devices)]
    return make_mesh(None, named).abstract_mesh


def test_the_ridge_follows_the_chip():
    ridges = {chip: choose_backend(mesh_of(chip)).ridge for chip in ("v4", "v5e", "v5p", "v6e", "v7")}
    assert ridges == {"v4": 224, "v5e": 240, "v5p": 187, "v6e": 561, "v7": 312}


def launches(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from launches(inner)


def vmem_of(launch):
    """Two buffers for each block, and the scratch, padded to whole registers."""

    def size(ref):
        *outer, rows, lanes = 1, *ref.shape
        return math.prod(outer) * -(-rows // 16) * 16 * -(-lanes // 128) * 128 * ref.dtype.itemsize

    grid, refs = launch["grid_mapping"], [each.aval for each in launch["jaxpr"].invars]
    return 2 * sum(map(size, refs[grid.slice_block_ops])) + sum(map(size, refs[grid.slice_scratch_ops]))


def every_pass(model, params):
    """A step, a tree of 64 drafts with its commit, a chunk of a prompt, and training's gradient."""
    cache, one, results = model.init_cache(8, 8192), jnp.ones(8, jnp.int32), []
    for nodes in (1, 65, model.backend.prefill_chunk):
        span = Span(jnp.zeros((8, nodes), jnp.int32), one, one)
        if nodes == 65:
            sees = jnp.ones((8, nodes, nodes), bool)
            span = TreeSpan(span.tokens, one, one, one, sees, sees.sum(2))
        hidden, _, cache = model.forward(params, cache, span)
        cache, results = model.commit(cache, span, span.tokens, one), [*results, hidden]

    def loss(q, entries):
        ops = model.backend.training
        texts = ops.sequences(jnp.arange(2048)[None], BF16)
        for _ in range(2):
            mixed, texts = ops.attend(q, entries, entries, None, texts, one[:1], one[:1], 0)
        return mixed.sum()

    heads = (jnp.zeros((1, 2048, x, model.config.head_dim)) for x in (model.config.heads, 8))
    return results, cache, jax.grad(loss, (0, 1))(*heads)


@pytest.mark.parametrize(
    ("name", "chip", "devices", "variant"),
    [
        pytest.param(name, chip, devices, variant, marks=[slow] * ((name, chip) != ("gpt-oss-20b", "v5p")))
        for name in ("Llama-3.1-8B", "Qwen3-30B-A3B", "gpt-oss-20b")
        for chip, devices, variant in [
            ("v5e", 8, 0),
            ("v5p", 1, 0),
            ("v6e", 4, 0),
            ("v4", 1, 2),
            ("v7", 2, 2),
        ]
    ],
)
def test_each_kernel_lowers_within_vmem(name, chip, devices, variant):
    mesh, config = mesh_of(chip, devices), Shape(name).config
    backend = replace(choose_backend(mesh), variant=variant)
    model = LanguageModel(replace(config, layers=config.layers[:2]), "bfloat16", backend)
    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.jit(
            functools.partial(every_pass, model), out_shardings=NamedSharding(mesh, PartitionSpec())
        )
        traced = program.trace(model.params)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    for kernel in (
        "attend",
        "store",
        "commit",
        "splash_mha_fwd",
        "splash_mha_dkv",
        *["quantised_matmul" if config.quantisation else "gmm"] * model.is_sparse,
    ):
        assert kernel in text
    assert "ragged_dot" not in text and "tpu_custom_call" in text
    for launch in launches(traced.jaxpr.jaxpr):
        limit = launch["compiler_params"].vmem_limit_bytes or 16 * 2**20
        assert 0 < vmem_of(launch) <= 0.75 * limit <= 0.75 * tiles.chip(mesh).vmem_capacity_bytes
