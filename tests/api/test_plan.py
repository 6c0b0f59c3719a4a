"""The real compilers for GPUs and TPUs, where installed. They change JAX's set-up, so they run apart."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from specjax import SpecjaxError
from specjax.drafters.eagle.config import new_head
from specjax.engine import inspection, memory
from specjax.kernels.chips import TPUS
from specjax.kernels.devices import NamedDevice
from specjax.kernels.topologies import host_waits, planned_devices
from specjax.models.checkpoints.shapes import BUILT_IN, Shape
from specjax.models.model import LanguageModel
from specjax.models.sharding import make_mesh
from tests import tiny

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="install the tpu extra")
# `make gpu-compiler` keeps it off the usual path, where JAX would always remark on the missing driver.
GPU_COMPILER = Path(sys.prefix, "gpu-compiler")
needs_gpu_compiler = pytest.mark.skipif(
    not GPU_COMPILER.exists() and not any(importlib.util.find_spec(f"jax_cuda{x}_plugin") for x in (12, 13)),
    reason="run make gpu-compiler",
)
slow = pytest.mark.exhaustive


def one_layer_pair(folder, vocabulary=8192):
    for role, name in (("target", "Llama-3.1-8B"), ("draft", "Llama-3.2-1B")):
        (folder / role).mkdir()
        config = BUILT_IN[name] | {"num_hidden_layers": 1, "vocab_size": vocabulary}
        (folder / role / "config.json").write_text(json.dumps(config))
    return "--target", folder / "target", "--draft", folder / "draft"


def with_gpu_compiler():
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(GPU_COMPILER)]))


def for_gpus(*arguments, **environment):
    done = tiny.run_command(*arguments, PYTHONPATH=with_gpu_compiler(), XLA_FLAGS="", **environment)
    assert done.returncode == 0 and "compiled, not run" in done.stdout, done.stderr
    return done.stdout


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("topology", "kernels", "options"),
    [
        ("h100:1", "auto", "--batch-size 1 --gamma 0"),
        pytest.param("h100:1", "auto", "--batch-size 1 --draft-weights int8", marks=slow),
        pytest.param("a100:1", "xla", "--batch-size 1 --gamma 0", marks=slow),
        pytest.param("a100:1", "auto", "--dtype float32 --gamma 64", marks=slow),
        pytest.param("h200:1", "xla", "--batch-size 2", marks=slow),
        pytest.param("h100:4", "auto", "--mesh data=2,model=2 --shard-draft", marks=slow),
        pytest.param("h100:16", "xla", "--gamma 2", marks=slow),
    ],
)
def test_the_loop_compiles_for_gpus_with_no_cache_copy_and_on_one_no_wait(
    tmp_path, topology, kernels, options
):
    arguments = *one_layer_pair(tmp_path), "--topology", topology, "--context", 8000, *options.split()
    shown = for_gpus("plan", *arguments, SPECJAX_KERNELS=kernels)
    assert "Cache copies in the loop: none" in shown and "serial loops: none" in shown
    assert ("Host waits in the loop: none" in shown) == topology.endswith(":1") and "Host waits" in shown
    assert len(re.findall(r"\d+ at width \d+", shown)) == (1 if "gamma" in options else 3)


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("name", "topology", "kernels", "options"),
    [
        pytest.param(*case, marks=slow)
        for case in [
            ("Llama-3.1-8B", "h100:1", "auto", "--target-weights int4"),
            ("Llama-3.1-8B", "h100:1", "auto", "--target-weights int8"),
            ("Llama-3.1-8B", "h100:1", "xla", "--target-weights int4"),
            ("gpt-oss-20b", "h100:1", "auto", ""),
            ("gpt-oss-20b", "h100:1", "xla", ""),
            ("Qwen3-30B-A3B", "a100:2", "auto", "--target-weights int4"),
        ]
    ],
)
def test_only_the_xla_form_writes_a_widened_matrix(tmp_path, name, topology, kernels, options):
    smaller = KINDS.get(name, {"num_hidden_layers": 1}) | {"vocab_size": 8192}
    (tmp_path / "config.json").write_text(json.dumps(BUILT_IN[name] | smaller))
    arguments = "--target", tmp_path, "--draft", "lookup", "--gamma", 4, "--batch-size", 1, *options.split()
    shown = for_gpus("plan", *arguments, "--topology", topology, SPECJAX_KERNELS=kernels)
    found = re.search(r"write a widened matrix: (\w+)", shown)[1]
    assert (found == "none") == (kernels == "auto") and "Cache copies in the loop: none" in shown, shown


def test_gpt_oss_is_counted_as_it_is_stored():
    model = LanguageModel(Shape("gpt-oss-20b").config, "bfloat16", tiny.backend())
    experts = 24 * 32 * 3 * 2880 * 2880 * (1 / 2 + 1 / 32)
    rest = 2 * 2880 * (2 * 201_088 + 24 * 2 * (4096 + 512))
    assert memory.bytes_per_device(model.params) == pytest.approx(experts + rest, rel=0.005)
    assert experts + rest < 15 * 2**30


def largest_collective(shown):
    return max(int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes", shown))


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("rows", "gamma", "nodes"),
    [
        (1, 0, 1),
        *(pytest.param(*x, marks=slow) for x in [(8, 0, 1), (1, "auto", 16), (8, "auto", 16), (8, 4, 5)]),
    ],
)
def test_four_cards_send_each_other_nothing_larger_than_activations(tmp_path, rows, gamma, nodes):
    arguments = *one_layer_pair(tmp_path, 128_256), "--batch-size", rows, "--gamma", gamma
    shown = for_gpus("plan", *arguments, "--topology", "h100:4")
    assert largest_collective(shown) == 4 * rows * nodes * 4096 < 32e6
    assert "Cache copies in the loop: none" in shown


LAUNCHES = """
import jax, jax.numpy as jnp
from jax.sharding import SingleDeviceSharding
from specjax.core import sampling
from specjax.engine import inspection
from specjax.kernels.topologies import planned_devices

card = SingleDeviceSharding(planned_devices("h100:1")[1][0])
for weigh in (lambda x: jnp.ones_like(x, jnp.int32), lambda x: sampling._as_integers(jnp.exp(x))):
    keep = jax.jit(lambda x: sampling._keep_best(x, weigh(x), share=0.9))
    program = keep.lower(jax.ShapeDtypeStruct((1, 1, 128_256), "f", sharding=card)).compile()
    (in_a_turn,) = inspection.kernels_in_rounds(program, 1)
    entry = list(inspection._computations(program).values())[-1]
    (loop,) = (each.text for each in entry if each.operation == "while")
    turns = int(loop.split('"known_trip_count":{"n":"')[1].split('"')[0])
    print(turns * in_a_turn + sum(x.operation not in {*inspection._FREE, "while"} for x in entry))
"""


@slow
@needs_gpu_compiler
def test_top_k_and_top_p_each_launch_under_a_quarter_of_what_a_search_bit_by_bit_does():
    environment = os.environ | {"PYTHONPATH": with_gpu_compiler(), "XLA_FLAGS": ""}
    shown = subprocess.check_output([sys.executable, "-c", LAUNCHES], env=environment, text=True)
    top_k, top_p = map(int, shown.split())
    assert top_k <= top_p <= 31 * 5 / 4


SLIDING_AND_FULL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "Qwen3.5-35B-A3B": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "gpt-oss-20b": SLIDING_AND_FULL,
    "gemma-4-E2B": {
        "num_hidden_layers": 4,
        "layer_types": SLIDING_AND_FULL["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 8192,
    },
}


@slow
@needs_gpu_compiler
@pytest.mark.parametrize(
    ("name", "topology", "kernels", "options"),
    [
        ("Qwen3.5-35B-A3B", "h100:1", "auto", ""),
        ("Qwen3.5-35B-A3B", "h100:1", "xla", "--gamma 4"),
        ("gpt-oss-20b", "h100:4", "auto", "--gamma 4 --mesh expert=2,model=2"),
        ("gemma-4-E2B", "a100:1", "auto", "--gamma 4"),
    ],
)
def test_so_does_each_kind_of_model(tmp_path, name, topology, kernels, options):
    (tmp_path / "config.json").write_text(json.dumps(BUILT_IN[name] | KINDS[name] | {"vocab_size": 8192}))
    arguments = "--target", tmp_path, "--draft", "lookup", "--batch-size", 1, "--topology", topology
    shown = for_gpus("plan", *arguments, *options.split(), SPECJAX_KERNELS=kernels)
    assert "Cache copies in the loop: none" in shown and "serial loops: none" in shown, shown
    assert ("Host waits in the loop: none" in shown) == topology.endswith(":1"), shown
    woken = {"Qwen3.5-35B-A3B": ["8.0", "37.6"], "gpt-oss-20b": ["4.0", "15.6"], "gemma-4-E2B": []}
    assert re.findall(r"token\(s\) +([\d.]+)", shown) == woken[name]


@slow
@tiny.on_cpu_only
@pytest.mark.parametrize("family", tiny.LATER_FAMILIES[:2])
def test_the_cpu_kernels_copy_no_state_and_no_shared_cache(family):
    runner = tiny.decoder(tiny.REFERENCE / family, "lookup")._runner
    assert not inspection.cache_copies(runner.lower_decode(1, 1024).compile(), runner.layout(1, 1024))


def test_a_copy_of_a_ring_or_of_a_recurrent_state_is_found():
    backend = tiny.backend("xla")
    caches = backend.init_cache(1, 2, 1024, 8, "f", 10), backend.init_recurrent(1, 2, 2, 8, 8, 4)

    def copies(change):
        def step(_, caches):
            ring, recurrent = caches
            return ring.replace(keys=change(ring.keys)), recurrent.replace(state=change(recurrent.state))

        program = jax.jit(lambda n, caches: jax.lax.fori_loop(0, n, step, caches)).lower(3, caches).compile()
        return " ".join(inspection.cache_copies(program, caches))

    assert not copies(lambda x: x.at[0, 0, 0].set(1))
    found = copies(lambda x: x.mT.reshape(x.shape))
    assert "[1,2,192,8]" in found and "[1,2,8,8]" in found


@slow
@needs_gpu_compiler
def test_a_layer_takes_eight_kernels(tmp_path):
    def kernels(layers):
        (tmp_path / "config.json").write_text(
            json.dumps(BUILT_IN["Llama-3.1-8B"] | {"num_hidden_layers": layers})
        )
        return int(
            re.search(r"(\d+) at width 0", for_gpus("plan", "--target", tmp_path, "--topology", "h100:1"))[1]
        )

    assert kernels(4) - kernels(2) == 2 * 8


@slow
@needs_gpu_compiler
def test_a_training_step_for_gpus_takes_memory_in_proportion_to_the_length(tmp_path):
    def temporaries(length, kernels):
        changes = {"target": target, "head.taps": "[0,1]", "head.vocabulary": 1024, "train.length": length}
        flags = [f"--config.{key}={value}" for key, value in changes.items()]
        shown = for_gpus("distill", "--topology", "h100:2", *flags, SPECJAX_KERNELS=kernels)
        return float(re.search(r"temporaries +([\d.]+)", shown)[1])

    target = one_layer_pair(tmp_path)[3]
    long = temporaries(8192, "auto")
    assert long < 4 * temporaries(2048, "auto") and 2 * long < temporaries(8192, "xla")


def test_a_loop_or_a_branch_outside_every_graph_is_a_wait():
    thunks = (
        "000: kWhile\n  001: kCommandBuffer\n    002: kConditional\n  003: kConditional\n    004: kKernel"
    )
    assert (host_waits(thunks), host_waits("000: kCommandBuffer\n  001: kWhile")) == (2, 0)


@pytest.mark.parametrize(
    "topology", ["", "v5e", "v5e:8", "v5e:2x2x2", "v9:2x2", "v5e:0x4", "h100", "h100:0", "h100:2x2"]
)
def test_a_topology_that_is_not_one(topology):
    with pytest.raises(SpecjaxError, match="like v5e:2x4"):
        planned_devices(topology)


@pytest.mark.skipif(bool(importlib.util.find_spec("libtpu")), reason="with libtpu it is compiled")
@pytest.mark.parametrize(
    ("topology", "devices", "room"),
    [
        ("v6e:2x2", 4, 31.8),
        pytest.param("v4:2x2x2", 8, 31.8, marks=slow),
        pytest.param("v5e:1x1", 1, 15.8, marks=slow),
        pytest.param("v5p:2x2x1", 4, 94.8, marks=slow),
        pytest.param("v7x:2x2x1", 8, 94.8, marks=slow),
    ],
)
def test_with_no_libtpu_the_programs_are_lowered_and_the_memory_is_given(tmp_path, topology, devices, room):
    done = tiny.run_command("plan", *one_layer_pair(tmp_path), "--topology", topology)
    assert (done.returncode, done.stderr) == (0, "")
    assert "nothing was compiled" in done.stdout and f"fits in the {room} GiB" in done.stdout
    weights = 2 * (2 * 8192 * 4096 + 218_103_808) / devices
    assert re.search(rf"target weights +{weights / 2**30:.2f} GiB", done.stdout)
    assert "Cache copies" not in done.stdout and "Collectives in" not in done.stdout


@pytest.mark.parametrize("name", TPUS)
def test_an_abstract_mesh_names_the_chip_as_pallas_knows_it(name):
    tpu = TPUS[name]
    mesh = make_mesh(None, [NamedDevice(index, "tpu", tpu.kind, tpu.cores) for index in range(4)])
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        known = pltpu.get_tpu_info()
    assert known.generation == int(name[1]) and known.num_cores == tpu.cores
    assert known.hbm_capacity_bytes * tpu.cores == pytest.approx(tpu.gibibytes * 2**30, rel=0.02)
    assert known.mem_bw_bytes_per_second * tpu.cores == pytest.approx(tpu.bandwidth, rel=0.01)


@needs_libtpu
@pytest.mark.parametrize(("gamma", "nodes"), [(4, 5), ("auto", 16)])
def test_the_sharded_loop_compiles_for_a_tpu_with_no_copy_gather_or_serial_write(tmp_path, gamma, nodes):
    models = [*one_layer_pair(tmp_path), "--mesh", "data=2,model=4"]
    done = tiny.run_command("plan", *models, "--gamma", gamma, "--topology", "v5e:2x4")
    assert (done.returncode, done.stderr) == (0, "")
    for line in (
        "compiled, not run",
        "fits in the 15.8 GiB",
        "Cache copies in the loop: none",
        "serial loops: none",
        "an estimate",
    ):
        assert line in done.stdout
    weights = 2 * (2 * 8192 * 4096 + 218_103_808) / 4
    assert re.search(rf"target weights +{weights / 2**30:.2f} GiB", done.stdout)
    assert 0 < largest_collective(done.stdout) <= 4 * 4 * nodes * 4096  # the activations of four rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "Llama-3.1-70B"], "a mesh with model=16"),
        (["--target", "Llama-3.1-8B", "--context", 100_000, "--batch-size", 64], "a batch of 5,"),
    ],
)
def test_what_does_not_fit_gets_advice(arguments, message):
    done = tiny.run_command("plan", *arguments, "--topology", "v5e:2x4")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr


@needs_libtpu
def test_a_heads_training_step_and_its_loop_compile_for_a_tpu(tmp_path):
    small = BUILT_IN["Llama-3.2-1B"] | {"num_hidden_layers": 1, "vocab_size": 4096, "intermediate_size": 1024}
    for name in ("target", "head"):
        (tmp_path / name).mkdir()
    (tmp_path / "target/config.json").write_text(json.dumps(small))
    (tmp_path / "head/config.json").write_text(
        json.dumps(new_head(Shape(tmp_path / "target"), (0, 1), 1024, None))
    )
    changes = {
        "target": tmp_path / "target",
        "student": tmp_path / "head",
        "head.unroll": 2,
        "train.length": 128,
    }
    done = tiny.run_command(
        "distill", "--topology", "v5e:2x2", *(f"--config.{k}={v}" for k, v in changes.items())
    )
    assert (done.returncode, done.stderr) == (0, "") and "fits in the 15.8 GiB" in done.stdout
    models = "--target", tmp_path / "target", "--draft", tmp_path / "head"
    done = tiny.run_command("plan", *models, "--topology", "v5e:2x2")
    assert "Cache copies in the loop: none" in done.stdout and "serial loops: none" in done.stdout


@slow
@tiny.on_cpu_only
def test_the_benchmark_of_each_kind_runs(tmp_path):
    command = [
        sys.executable,
        "-m",
        "experiments.kinds",
        "--toy",
        "--only",
        "Qwen3.5-35B-A3B",
        "--turns",
        "1",
    ]
    subprocess.run([*command, "--out", tmp_path / "out.json"], cwd=tiny.REFERENCE.parents[1], check=True)
    (figures,) = json.loads((tmp_path / "out.json").read_text())["medians"].values()
    assert 0 < figures["active GB"] < figures["held GB"] and all(value > 0 for value in figures.values())
