"""How the C++ kernels get built."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from specjax.kernels.cpu import build
from tests import tiny

pytestmark = tiny.on_cpu_only


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
def test_another_instruction_set_passes_the_same_tests():
    cpuinfo = Path("/proc/cpuinfo")
    has_avx512 = cpuinfo.exists() and "avx512f" in cpuinfo.read_text()
    flags = {"SPECJAX_CXXFLAGS": "-march=haswell" if has_avx512 else "-march=x86-64", "SPECJAX_THREADS": "3"}
    suite = str(Path(__file__).with_name("test_backends.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", suite, "-k", "cpu"]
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
