"""Compiles for chips that are not there."""

import re
import tempfile
from pathlib import Path

import jax

from specjax.kernels.chips import Chip
from specjax.kernels.gpu import topology as gpu
from specjax.kernels.tpu import topology as tpu
from specjax.utils.errors import SpecjaxError


def planned_devices(topology: str, must_compile: bool = True) -> tuple[Chip, list[jax.Device]]:
    """Unless they `must_compile`, a TPU's may be `NamedDevice`s.

    It keeps JAX to the CPU for the rest of the process.
    """
    name, _, shape = topology.strip().lower().partition(":")
    if found := gpu.planned_devices(name, shape) or tpu.planned_devices(name, shape, must_compile):
        jax.config.update(
            "jax_enable_compilation_cache", False
        )  # a cached program leaves no account of itself
        return found
    raise SpecjaxError(
        f"topology is {topology!r}; give GPUs like h100:1, h200:8 or a100:4, "
        "or a TPU slice like v5e:2x4, v6e:4x4, v4:2x2x2, v5p:2x2x1 or v7x:2x2x1"
    )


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
