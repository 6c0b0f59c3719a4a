import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Workers and subprocesses share the kernels and compiled programs, and leave the user's own cache alone.
CACHE = Path(__file__).parents[1] / "build" / "test-cache"
os.environ["SPECJAX_CACHE"] = str(CACHE)
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
jax.config.update("jax_compilation_cache_dir", str(CACHE / "programs"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000, 20, 20)  # tracing makes many objects that live on, and each collection walks them

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A random model with a byte tokenizer, a chat template and a long context."""
    from tests import tiny  # starts JAX, so not before the settings above

    return tiny.write_model(tmp_path_factory.mktemp("talker"), tokenizer=True, max_position_embeddings=2304)


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    """Answers every chat with `tiny.PARROT_SAYS`, a byte at a time, and then ends."""
    from tests import tiny

    return tiny.write_parrot(tmp_path_factory.mktemp("parrot"))


@pytest.fixture
def two_hosts():
    """Starts a command as two processes on loopback, with two devices each."""
    started = []

    def start(*arguments, second=(), count=2, stderr=subprocess.PIPE):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            address = f"127.0.0.1:{unused.getsockname()[1]}"
        command = [sys.executable, "-m", "tests.loopback", *map(str, arguments)]
        command += ["--coordinator", address, "--num-processes", "2", "--process-id"]
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        options |= {"env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}}
        processes = []
        for ending in (["0"], ["1", *second])[:count]:
            processes.append(subprocess.Popen(command + ending, cwd=Path(__file__).parents[1], **options))
        started.extend(processes)
        return processes

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def small_tables(monkeypatch):
    """Shortens the audit's test of a verifier."""
    monkeypatch.setattr("specjax.study.auditing.VerifierTest.ROWS", 256)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Gives the controller costs at which drafting always pays, in place of measured ones."""
    from specjax.engine.controller import Costs

    cheap = Costs(*np.array([[1, 1], [0, 0], [1e-3, 1e-3]], np.float32))
    monkeypatch.setattr("specjax.api.loading.cost_table", lambda *_: (cheap, np.inf))
