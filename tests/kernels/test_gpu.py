"""The GPU backend in the real loop, and how it gives way to XLA. With no GPU, it is interpreted."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.kernels import selection
from specjax.kernels.gpu import attention, checks, norm, packed_attention, products, tiles
from specjax.kernels.xla.backend import XlaBackend
from specjax.models.model import LanguageModel
from specjax.models.sharding import make_mesh
from tests import tiny
from tests.kernels.test_backends import BF16, F32

slow = pytest.mark.exhaustive
PROMPTS = tiny.random_prompts(9, 70)
OPTIONS = {"max_new_tokens": 24, "temperature": [0, 1], "seed": [1, 2]}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"gamma": "auto", "draft_weights": "int8"}, marks=slow),
        pytest.param(
            {"gamma": "auto", "data": 2, "model": 2, "shard_draft": True, "draft_weights": "int8"},
            marks=[slow, tiny.on_cpu_only],
        ),
        pytest.param(
            {"model": 3, "verifier": "coupled", "draft_weights": "int4"}, marks=[slow, tiny.on_cpu_only]
        ),
    ],
    ids=["trees", "mesh", "uneven mesh"],
)
def test_speculation_gives_the_tokens_of_plain_decoding_on_another_backend(options, monkeypatch):
    monkeypatch.setattr("specjax.api.loading.cost_table", None)  # typical costs, on a real card too
    size = options.get("data", 1)
    results = tiny.decoder.__wrapped__(tiny.QWEN, tiny.QWEN, "gpu", batch_size=size, **options).generate(
        PROMPTS, **OPTIONS
    )
    assert [each.tokens for each in results] == tiny.tokens(
        tiny.decoder(tiny.QWEN, batch_size=1), PROMPTS, **OPTIONS
    )
    assert sum(each.stats.accepted for each in results) > 15


@slow
@pytest.mark.parametrize("gamma", [4, 39])
def test_in_bfloat16_a_chain_gives_the_very_tokens_of_plain_decoding(talker, gamma):
    options = {"max_new_tokens": 320, "temperature": [0, 1], "seed": [1, 2], "eos_token_ids": []}
    load = functools.partial(tiny.decoder, talker, kernels="gpu", dtype="bfloat16", batch_size=1)
    results = load(draft=talker, gamma=gamma, verifier="coupled").generate(PROMPTS, **options)
    assert [each.tokens for each in results] == tiny.tokens(load(), PROMPTS, **options)
    # The draft reads one token at a time, so any rounding apart from the target's chain would show here.
    assert all(each.stats.accepted == each.stats.proposed for each in results)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setenv("SPECJAX_KERNELS", "gpu")
    monkeypatch.setattr(checks, "_passes", functools.cache(checks._passes.__wrapped__))
    return selection.choose_backend(make_mesh({}))


def refuse(*arguments, **options):
    raise RuntimeError("out of shared memory")


def test_kernels_that_fail_or_disagree_give_way_to_xla_at_load(unchecked, monkeypatch, caplog):
    monkeypatch.setattr(norm, "normalise", lambda x, *_, **__: x)
    monkeypatch.setattr(products, "products", refuse)
    monkeypatch.setattr(attention, "store_and_attend", refuse)
    checkpoint, expected = tiny.Checkpoint(tiny.LLAMA), tiny.expected("llama")
    model = LanguageModel(checkpoint.config, "float32", unchecked)
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    assert [message.split()[2] for message in caplog.messages] == ["normalisation", "attention", "product"]
    assert "it is off by" in caplog.messages[0] and "out of shared memory" in caplog.messages[1]
    np.testing.assert_allclose(tiny.logits_of(model, [expected["tokens"]])[0], expected["logits"], atol=2e-4)
    assert len(caplog.messages) == 3


def test_so_does_the_kernel_for_training(unchecked, monkeypatch, caplog):
    monkeypatch.setattr(packed_attention, "attend_to_texts", refuse)
    ops, ones, start = unchecked.training, np.ones((1, 5, 1, 4), "f"), np.zeros(1, int)
    attend = jax.jit(
        lambda x: ops.attend(x, x, x, None, ops.texts(np.arange(5)[None], "f"), start, start, 0)[0]
    )
    np.testing.assert_allclose(attend(ones), 1, rtol=1e-6)
    assert "training attention kernel does not work" in caplog.text


@slow
@pytest.mark.parametrize(("dtype", "dim", "bits"), [("bfloat16", 128, 8), ("float32", 80, 0)])
def test_the_kernels_pass_their_own_checks(unchecked, caplog, dtype, dim, bits):
    unchecked.check_kernels(dtype, dim, bits)
    assert checks.passes(
        checks.training_attention, type(unchecked), unchecked.mesh, jax.numpy.dtype(dtype), dim
    )
    assert checks.runs_loops_as_graphs(type(unchecked), jax.devices()[0]) and not caplog.messages


@slow
@pytest.mark.parametrize(
    "case",
    [(checks.attention, BF16, 64, False), (checks.experts, BF16), (checks.delta_rule, F32, 128, 128)],
    ids=["ring", "experts", "delta rule"],
)
def test_so_do_those_of_hybrid_and_sparse_models(unchecked, case):
    assert unchecked._has(*case)


def test_a_loop_that_xla_leaves_outside_the_graph_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(checks, "compile_with_host_waits", lambda program: (program.compile(), 1))
    assert not checks.runs_loops_as_graphs.__wrapped__(XlaBackend, jax.devices()[0])
    assert "it needs CUDA 12.3" in caplog.text


@slow
def test_the_check_catches_attention_that_ignores_a_trees_mask(unchecked, monkeypatch):
    monkeypatch.setattr("specjax.kernels.gpu.backend.tree_of", lambda *_: None)
    assert not checks.passes(
        checks.attention, type(unchecked), unchecked.mesh, jax.numpy.dtype("bfloat16"), 64
    )


@pytest.mark.parametrize(
    ("capability", "asked", "name"),
    [
        ("8.0", "", "gpu"),
        ("12.0", "auto", "gpu"),
        ("9.0", "xla", "xla"),
        ("7.5", "", "xla"),
        ("gfx942", "", "xla"),
    ],
)
def test_the_backend_follows_the_card(monkeypatch, capability, asked, name):
    card = SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="card")
    mesh = SimpleNamespace(devices=np.array([card]), size=1)
    monkeypatch.setenv("SPECJAX_KERNELS", asked)
    backend = selection.choose_backend(mesh)
    assert backend.name == name and "WHILE" in backend.loop_compiler_options["xla_gpu_enable_command_buffer"]
    if capability == "7.5":
        monkeypatch.setenv("SPECJAX_KERNELS", "gpu")
        with pytest.raises(SpecjaxError, match="from Ampere on"):
            selection.choose_backend(mesh)


@given(
    st.integers(1, 2**16),
    st.integers(1, 2**19),
    st.integers(1, 2**15),
    st.sampled_from([2, 4]),
    st.integers(1, 2),
)
def test_every_tiling_is_pipelined_and_fits_any_card(rows, outputs, inputs, itemsize, matrices):
    tile = products.tiling(rows, outputs, inputs, itemsize, matrices)
    stage = (tile.rows + matrices * tile.outputs) * tile.chunks * products.CHUNK * itemsize
    assert 2 * stage <= tile.stages * stage <= tiles.SHARED_BYTES
    assert all(side >= 16 and side.bit_count() == 1 for side in tile[:2])
