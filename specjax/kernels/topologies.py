"""Compiles for chips that are not there."""

import importlib.util
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc

from specjax.kernels.chips import GPUS, TPUS, Chip, Gpu
from specjax.kernels.devices import NamedDevice
from specjax.utils.errors import SpecjaxError, brief

GPUS_IN_A_HOST, MOST_GPUS = 8, 1024
JAX_SHARE = 0.75  # of a GPU's memory, unless XLA_CLIENT_MEM_FRACTION says otherwise
TPU_RESERVED = 2**28  # bytes that the runtime keeps for itself on each device


def planned_devices(topology: str, must_compile: bool = True) -> tuple[Chip, list[Any]]:
    """Unless they `must_compile`, a TPU's may be `NamedDevice`s.

    It keeps JAX to the CPU for the rest of the process.
    """
    name, _, shape = topology.strip().lower().partition(":")
    if name in GPUS and re.fullmatch(r"[1-9]\d{0,8}", shape):
        memory = GPUS[name].mebibytes * 2**20
        chip = Chip(memory, GPUS[name].bandwidth, memory * _share_of_memory())
        devices = _gpus(GPUS[name], int(shape))
    elif name in TPUS and re.fullmatch("x".join([r"[1-9]\d?"] * TPUS[name].axes), shape):
        memory = TPUS[name].gibibytes * 2**30
        chip = Chip(memory, TPUS[name].bandwidth, memory - TPU_RESERVED)
        devices = _tpu_slice(name, shape, must_compile)
    else:
        raise SpecjaxError(
            f"topology is {topology!r}; give GPUs like h100:1, h200:8 or a100:4, "
            "or a TPU slice like v5e:2x4, v6e:4x4, v4:2x2x2, v5p:2x2x1 or v7x:2x2x1"
        )
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program leaves no dump to read
    return chip, devices


def _share_of_memory() -> float:
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if text := os.environ.get(name):
            if not re.fullmatch(r"\d*\.?\d+", text):
                raise SpecjaxError(f"{name} is {text!r}; set it to a share such as 0.9")
            return float(text)
    return JAX_SHARE


def _gpus(gpu: Gpu, count: int) -> list[jax.Device]:
    """For XLA's GPU compiler, which needs no GPU and no driver."""
    if count > MOST_GPUS or (count > GPUS_IN_A_HOST and count % GPUS_IN_A_HOST):
        remedy = f"give up to 8, or a multiple of 8 up to {MOST_GPUS:,}"
        raise SpecjaxError(f"{count} cards are not whole hosts; {remedy}")
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        wheels = " ".join(f"jax-cuda12-{part}=={jax.__version__}" for part in ("plugin", "pjrt"))
        command = f"pip install --no-deps {wheels} nvidia-cuda-nvcc-cu12"
        raise SpecjaxError(f"the GPU compiler is not installed; run `{command}` (Linux)")
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # which finds the plugin
    hosts = math.ceil(count / GPUS_IN_A_HOST)
    options = {"target_config": gpu.target_config(), "topology": f"{hosts}x1x{count // hosts}"}
    try:
        return get_topology_desc(platform="cuda", **options).devices
    except (RuntimeError, NotImplementedError) as error:
        remedy = f"install the plugin of jax {jax.__version__}"
        raise SpecjaxError(f"the GPU compiler cannot be used ({brief(error)}); {remedy}") from None


def _tpu_slice(name: str, shape: str, must_compile: bool) -> list[Any]:
    """For libtpu's compiler, which needs no TPU. Without it, devices that only name the chip."""
    tpu, sizes = TPUS[name], list(map(int, shape.split("x")))
    has_compiler = importlib.util.find_spec("libtpu") is not None
    if must_compile and not has_compiler:
        raise SpecjaxError("the TPU compiler is not installed; run `pip install 'jax[tpu]'` (Linux, x86-64)")
    jax.config.update("jax_platforms", "cpu")
    if not has_compiler:
        count = math.prod(sizes) * tpu.devices
        return [NamedDevice(index, "tpu", tpu.kind, tpu.cores) for index in range(count)]

    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    options: dict[str, object] = {"chips_per_host_bounds": (min(sizes[0], 2), min(sizes[1], 2), 1)}
    if tpu.cores > 1:
        options["chip_config_name"] = "megacore"
    known_as = "tpu7x" if tpu.kind == "TPU7x" else name
    try:
        return get_topology_desc(f"{known_as}:{shape}", "tpu", **options).devices
    except RuntimeError as error:
        cause = f"libtpu refuses {name}:{shape} ({brief(error)})"
        raise SpecjaxError(f"{cause}; give a slice that exists") from None


def compile_with_host_waits(program: jax.stages.Lowered) -> tuple[jax.stages.Compiled, int | None]:
    """Also counts the loops and branches outside every CUDA graph, whose conditions the host reads back.

    The count is None for a chip that runs its own loops.
    """
    with tempfile.TemporaryDirectory() as folder:
        compiled = program.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "^$"})
        dumps = [path.read_text() for path in Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")]
    return compiled, sum(map(host_waits, dumps)) if dumps else None


def host_waits(thunks: str) -> int:
    """From XLA's list of what it will launch, which indents what a graph, a loop or a branch holds."""
    listed = re.findall(r"(?m)^( *)\d+: (k\w+)", thunks)
    if not listed:
        raise ValueError("XLA's list of thunks is in a form that is not known")
    waits, graph_indent = 0, None
    for indent, kind in listed:
        if graph_indent is None or len(indent) <= graph_indent:
            graph_indent = len(indent) if kind == "kCommandBuffer" else None
            waits += kind in ("kWhile", "kConditional")
    return waits
