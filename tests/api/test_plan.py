"""The real TPU compiler, where libtpu is installed. It changes JAX's set-up, so it runs apart."""

import importlib.util
import json
import re
import subprocess
import sys

import pytest

from specjax import SpecjaxError
from specjax.api.planning import planned_devices
from specjax.drafters.eagle.config import new_head
from specjax.models.checkpoints.shapes import BUILT_IN, Shape
from tests import tiny

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="install the tpu extra")


@pytest.mark.parametrize("topology", ["", "v5e", "v5e:8", "v5e:2x2x2", "v9:2x2", "v5e:0x4"])
def test_a_topology_that_is_not_one(topology):
    with pytest.raises(SpecjaxError, match="like v5e:2x4"):
        planned_devices(topology)


@needs_libtpu
@pytest.mark.parametrize(("gamma", "nodes"), [(4, 5), ("auto", 16)])
def test_the_sharded_loop_compiles_for_a_tpu_with_no_copy_gather_or_serial_write(tmp_path, gamma, nodes):
    for folder, name in (("target", "Llama-3.1-8B"), ("draft", "Llama-3.2-1B")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(
            json.dumps(BUILT_IN[name] | {"num_hidden_layers": 1, "vocab_size": 8192})
        )
    models = ["--target", tmp_path / "target", "--draft", tmp_path / "draft", "--mesh", "data=2,model=4"]
    done = tiny.run_command("plan", *models, "--gamma", gamma, "--topology", "v5e:2x4")
    assert (done.returncode, done.stderr) == (0, "")
    for line in (
        "compiled, not run",
        "fits in 16 GiB",
        "Cache copies in the loop: none",
        "serial loops: none",
        "an estimate",
    ):
        assert line in done.stdout
    weights = 2 * (2 * 8192 * 4096 + 218_103_808) / 4
    assert re.search(rf"target weights +{weights / 2**30:.2f} GiB", done.stdout)
    sizes = [int(size.replace(",", "")) for size in re.findall(r"largest ([\d,]+) bytes", done.stdout)]
    assert 0 < max(sizes) <= 4 * 4 * nodes * 4096  # the activations of four rows


@needs_libtpu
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
    assert (done.returncode, done.stderr) == (0, "") and "fits in 16 GiB" in done.stdout
    models = "--target", tmp_path / "target", "--draft", tmp_path / "head"
    done = tiny.run_command("plan", *models, "--topology", "v5e:2x2")
    assert "Cache copies in the loop: none" in done.stdout and "serial loops: none" in done.stdout


@pytest.mark.exhaustive
def test_the_accelerator_benchmark_runs(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))
    command = [sys.executable, "-m", "experiments.accelerator", "--target", tmp_path, "--draft", tmp_path]
    command += ["--batches", "2", "--gammas", "2", "--context", "16", "--out", tmp_path / "out.json"]
    subprocess.run(command, check=True, cwd=tiny.REFERENCE.parents[1])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["what"] for row in rows] == ["plain step", "draft pass", "verify pass", "round"]
