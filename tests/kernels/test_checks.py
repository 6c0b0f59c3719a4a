"""How a kernel is checked at a model's own shapes, gives way to XLA, and is tuned. Chips are interpreted."""

import functools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice

from specjax import SpecjaxError
from specjax.core.protocols import TreeSpan
from specjax.kernels import selection
from specjax.kernels.devices import NamedDevice
from specjax.kernels.gpu import attention, graphs, matmul, packed_attention, rowwise
from specjax.kernels.gpu.backend import GpuBackend
from specjax.kernels.pallas import checks, trials, tuning
from specjax.kernels.tpu import attention as tpu_attention
from specjax.kernels.tpu import stock, store
from specjax.kernels.xla.backend import Backend
from specjax.models.model import LanguageModel
from specjax.models.sharding import make_mesh
from tests import tiny
from tests.kernels.test_backends import normal, slow

pytestmark = tiny.on_cpu_only


@pytest.fixture
def chosen(monkeypatch):
    """Gives a backend that has checked nothing yet."""

    def choose(name):
        monkeypatch.setenv("SPECJAX_KERNELS", name)
        return selection.choose_backend(make_mesh({}))

    monkeypatch.setattr(checks, "checks_of", functools.cache(checks.Checks))
    return choose


def loaded(backend, family="llama", dtype="float32"):
    checkpoint = tiny.Checkpoint(tiny.REFERENCE / family)
    model = LanguageModel(checkpoint.config, dtype, backend)
    model.load_weights(checkpoint.weights(model.stored_shapes()).read)
    return model


def refuse(*arguments, **options):
    raise RuntimeError("out of on-chip memory")


def assert_right_logits(model):
    expected = tiny.expected("llama")
    np.testing.assert_allclose(tiny.logits_of(model, [expected["tokens"]])[0], expected["logits"], atol=2e-4)


def test_kernels_that_fail_or_disagree_give_way_at_load_with_one_warning_each(chosen, monkeypatch, caplog):
    monkeypatch.setattr(rowwise, "normalise", lambda x, *_, **__: x)
    monkeypatch.setattr(matmul, "matmul", refuse)
    monkeypatch.setattr(attention, "store_and_attend", refuse)
    model = loaded(chosen("gpu"))
    assert [message.split()[2] for message in caplog.messages] == ["normalisation", "matmul", "attention"]
    assert "it is off by" in caplog.messages[0] and "out of on-chip memory" in caplog.messages[1]
    assert_right_logits(model)
    assert len(caplog.messages) == 3 and len(model.backend.findings()["failed"]) == 3


def test_so_does_one_that_fails_only_at_a_later_shape(chosen, monkeypatch, caplog):
    def for_one_node(nodes, *rest, kernel=tpu_attention.attend):
        return kernel(nodes, *rest) if nodes.q.shape[1] == 1 else refuse()

    monkeypatch.setattr(tpu_attention, "attend", for_one_node)
    model = loaded(chosen("tpu"))
    assert not caplog.messages and model.backend.findings()["passed"] == 1
    assert_right_logits(model)
    assert len(caplog.messages) == 1 and "attention kernel does not work" in caplog.text


@pytest.mark.parametrize(
    ("name", "module", "kernel"),
    [("gpu", packed_attention, "attend_to_texts"), ("tpu", stock, "attend_to_passes")],
)
def test_so_does_the_kernel_for_training(chosen, monkeypatch, caplog, name, module, kernel):
    monkeypatch.setattr(module, kernel, refuse)
    ops, ones, start = chosen(name).training, np.ones((1, 5, 1, 4), "f"), np.zeros(1, int)
    texts = ops.sequences(np.arange(5)[None], "bfloat16")
    np.testing.assert_allclose(
        jax.jit(lambda x: ops.attend(x, x, x, None, texts, start, start, 0)[0])(ones), 1
    )
    assert "training attention kernel does not work" in caplog.text


def test_a_kernel_that_fails_in_another_process_is_given_up_here_too(monkeypatch, caplog):
    monkeypatch.setattr(checks, "process_allgather", lambda failed: np.array([failed, True]))
    known = checks.Checks(GpuBackend, jax.devices()[0], has_peers=True)
    assert known.variant_for(trials.normalisation, (8, False), 1) is None and "another process" in caplog.text


def trace_a_round(model, nodes=16):
    def verify(params):
        one, sees = jnp.ones(1, jnp.int32), jnp.tri(nodes, dtype=bool)[None]
        span = TreeSpan(jnp.zeros((1, nodes), int), one, one, one, sees, sees.sum(2))
        return model.commit(model.forward(params, model.init_cache(1, 1024), span)[2], span, span.tokens, one)

    jax.eval_shape(verify, model.params)


@slow
@pytest.mark.parametrize("name", ["gpu", "tpu"])
@pytest.mark.parametrize(("family", "dtype"), [("gpt_oss", "bfloat16"), ("qwen3_5_moe_text", "float32")])
def test_the_kernels_pass_their_own_checks(chosen, caplog, name, family, dtype):
    model = loaded(chosen(name), family, dtype)
    trace_a_round(model)
    ops, x, start = model.backend.training, normal(1, 40, 2, 8), np.zeros(1, int)
    texts = ops.sequences(np.arange(40)[None], dtype)
    jax.eval_shape(lambda: ops.attend(x, x, x, None, texts, start, start, 9, sinks=normal(2)))
    assert not caplog.messages and model.backend.findings()["passed"] >= 4


def drops_later_tiles(nodes, new, stored, how, kernel=attention.store_and_attend):
    """As if only the first tile of queries saw the entries that all of them write."""
    mixed, updated = kernel(nodes, new, stored, how)
    is_first = jnp.arange(mixed.shape[1])[:, None, None] * mixed.shape[2] < 16 * stored[0].shape[1]
    return jnp.where(is_first, mixed, kernel(nodes, (), stored, how)[0]), updated


@slow
@pytest.mark.parametrize(
    ("name", "part", "wrong", "kernel"),
    [
        ("tpu", "specjax.kernels.pallas.backend.tree_of", lambda *_: None, "attention"),
        ("tpu", f"{store.__name__}.commit", lambda stored, *_, **__: stored, "commit"),
        ("gpu", f"{attention.__name__}.store_and_attend", drops_later_tiles, "attention"),
    ],
)
def test_the_checks_catch_wrong_kernels(chosen, monkeypatch, name, part, wrong, kernel):
    monkeypatch.setattr(part, wrong)
    model = loaded(chosen(name), dtype="bfloat16")
    assert not model.backend.findings()["failed"]
    trace_a_round(model)
    assert list(model.backend.findings()["failed"]) == [f"bfloat16 {kernel}"]


def test_tuning_takes_the_fastest_tiling_that_gives_the_same_bits_and_keeps_it(monkeypatch, tmp_path):
    """Variant 1 is fastest but rounds otherwise, and 2 does not compile."""
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    times = [1.0, 0.1, 0.5, 0.495]
    monkeypatch.setattr(tuning, "seconds_for", lambda call: times.pop(0))

    def program(variant):
        return refuse if variant == 2 else lambda x: x + 1e-6 * (variant == 1)

    choose = functools.partial(tuning.Tuner.choose, device=jax.devices()[0], inputs=(jnp.ones(4),), choices=5)
    assert choose(tuning.Tuner(), "step", program=program) == 3 and not times
    assert choose(tuning.Tuner(), "step", program=refuse) == 3
    assert choose(tuning.Tuner(seconds_left=0), "another step", program=refuse) == 0
    for path in (tmp_path / "tilings").iterdir():
        path.write_text("7")
    assert choose(tuning.Tuner(seconds_left=0), "step", program=refuse) == 0


@slow
@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_every_tiling_runs_when_a_chip_is_tuned(chosen, monkeypatch, tmp_path, caplog, name):
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(type(backend := chosen(name)), "is_emulated", False)
    monkeypatch.setattr(tuning, "MOST_COPIES", 1)
    backend._checks.tuner.seconds_left = 1e9
    caplog.set_level("INFO", tuning.__name__)
    timings = loaded(backend, "qwen3_moe", "bfloat16").backend.findings()["tilings"]
    assert {len(each) for each in timings.values()} == set(backend.tilings.values()) and not caplog.messages


@pytest.mark.parametrize("kind", [Backend, pytest.param(GpuBackend, marks=slow)])
def test_a_graph_that_leaves_a_loop_outside_or_gives_other_results_is_not_used(kind, monkeypatch, caplog):
    def works(compile):
        monkeypatch.setattr(graphs, "compile_with_host_waits", compile)
        return graphs.runs_loops_as_graphs.__wrapped__(kind, jax.devices()[0])

    def stale(program):
        """As a graph whose buffers were not updated for the second call."""
        results, compiled = [], program.compile()
        return lambda *inputs: results.append(compiled(*inputs)) or results[0], 0

    assert works(lambda program: (program.compile(), 0)) and not caplog.messages
    assert not works(lambda program: (None, 1)) and "before CUDA 12.3" in caplog.text
    assert not works(stale) and "it is off by" in caplog.text


def mesh_of(capability):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    described = SimpleNamespace(abstract_device=AbstractDevice("card", None, "gpu"))
    return SimpleNamespace(devices=np.array([card]), size=1, abstract_mesh=described)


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
    monkeypatch.setenv("SPECJAX_KERNELS", asked)
    backend = selection.choose_backend(mesh_of(capability))
    assert backend.name == name and "WHILE" in backend.loop_compiler_options["xla_gpu_enable_command_buffer"]
    monkeypatch.setenv("SPECJAX_CUDA_GRAPHS", "0")
    assert selection.choose_backend(mesh_of(capability)).loop_compiler_options == {
        "xla_gpu_enable_command_buffer": ""
    }


def test_a_jax_with_no_triton_backend_gives_a_gpu_xla(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    assert selection.choose_backend(mesh_of("9.0")).name == "xla"
    assert len(caplog.messages) == 1 and "Triton" in caplog.text


def test_a_tpu_that_the_kernels_are_not_for_gets_xla():
    mesh = make_mesh(None, [NamedDevice(0, "tpu", "TPU v3", 1)]).abstract_mesh
    assert selection.choose_backend(mesh).name == "xla"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("SPECJAX_KERNELS", "gpu", "from Ampere on"),
        ("SPECJAX_KERNELS", "tpu", "TPU kernels do not run on a card"),
        ("SPECJAX_KERNELS", "cuda", "auto, xla, gpu or tpu"),
        ("SPECJAX_CUDA_GRAPHS", "no", "1 or 0"),
    ],
)
def test_kernels_that_cannot_be_had_are_refused(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SpecjaxError, match=message):
        selection.choose_backend(mesh_of("7.5"))
