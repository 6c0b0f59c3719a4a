"""How the C++ kernels get built."""

import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import specjax
from specjax.kernels.cpu import build
from specjax.models import placement
from tests import tiny

pytestmark = tiny.on_cpu_only


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
def test_another_instruction_set_passes_the_same_tests():
    cpuinfo = Path("/proc/cpuinfo")
    has_avx512 = cpuinfo.exists() and "avx512f" in cpuinfo.read_text()
    flags = {"SPECJAX_CXXFLAGS": "-march=haswell" if has_avx512 else "-march=x86-64", "SPECJAX_THREADS": "3"}
    suite = [str(Path(__file__).with_name(name)) for name in ("test_backends.py", "test_cpu_quantised.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *suite, "-k", "cpu"]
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
    library.write_bytes(library.read_bytes()[: library.stat().st_size // 2])
    assert builds_after(1) == 2


@pytest.mark.parametrize("works", [True, False])
def test_weights_load_while_the_kernels_build_and_xla_takes_over_if_that_fails(monkeypatch, works):
    loading, library, place = threading.Event(), build.load(), placement.load
    building = threading.Thread(target=loading.wait, args=[60], daemon=True)
    building.start()

    def load():
        assert loading.is_set()
        building.join()
        return library if works else None

    monkeypatch.setattr(build, "is_wanted", lambda: True)
    monkeypatch.setattr(build, "in_background", lambda: building)
    monkeypatch.setattr(build, "load", load)
    monkeypatch.setattr(placement, "load", lambda *arguments: loading.set() or place(*arguments))
    decoder = specjax.load(tiny.LLAMA, dtype="float32", mesh={"model": 1})
    assert any(name.startswith("stacks.") for name in decoder.params.target) == works
