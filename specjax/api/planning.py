"""Compiles the real programs for GPUs or TPUs that are not there, and reports what they need."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from specjax.api.loading import Setup
from specjax.engine import inspection, memory, prefill
from specjax.engine.controller import USUAL_STEPS
from specjax.engine.runner import ModelRunner
from specjax.kernels.devices import NamedDevice
from specjax.kernels.topologies import compile_with_host_waits, planned_devices
from specjax.models.checkpoints.shapes import Shape
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    title: str
    needs: dict[str, int]  # bytes on each chip
    usable_memory: float
    details: list[str]  # lines of text


def make_plan(topology: str, context: int | None, **arguments: object) -> Plan:
    """`arguments` are those of `load`. `context` is the longest text, prompt and answer together."""
    chip, devices = planned_devices(topology, must_compile=False)
    setup = Setup(**arguments, devices=devices, open_model=Shape)
    has_compiler = not isinstance(devices[0], NamedDevice)
    if not has_compiler:
        setup.mesh = setup.mesh.abstract_mesh
    longest = setup.target.config.context
    context = min(4000, longest) if context is None else context
    if not 1 <= context <= longest:
        raise SpecjaxError(f"context is {context}; give a whole number from 1 to the target's {longest:,}")
    models = setup.abstract_models()
    memory.require_room(models, setup.mesh, chip.usable_memory)
    runner = setup.runner(models)
    rows, capacity = runner.rows_for(setup.batch_size, setup.batch_size), runner.capacity_for(context)
    state = runner.layout(rows, capacity)

    caches = memory.bytes_per_device(state) + prefill.bytes_beside(runner, rows, capacity)
    weights = memory.bytes_per_device(runner.params)
    if weights + caches > chip.usable_memory:
        beside = runner.replicas * (rows > 1)  # the rows that prefill
        fitting = int((chip.usable_memory - weights) / caches * (rows + beside)) - beside
        raise SpecjaxError(
            f"it does not fit: weights and caches need {(weights + caches) / 2**30:.1f} GiB on each chip, "
            f"which allows {chip.usable_memory / 2**30:.1f}; "
            f"use {f'a batch of {fitting}, ' if fitting > 0 else ''}"
            "a shorter context, or more chips"
        )
    needs = {
        "target weights": memory.bytes_per_device(runner.params.target),
        "draft weights": memory.bytes_per_device(runner.params.drafter),
        "caches": caches,
    }
    if has_compiler:
        details, also_needed = _compile(runner, rows, capacity)
        needs |= also_needed
    else:
        log.info("Lowering prefill and the loop for %s", topology)
        runner.lower_prefill(capacity)
        runner.lower_decode(rows, capacity)
        details = [
            "\nTemporaries, collectives and kernels are left out: only the TPU's compiler knows them.",
            "To compile, run `pip install 'jax[tpu]'` (Linux, x86-64).\n",
        ]

    steps = setup.gamma if isinstance(setup.gamma, int) else USUAL_STEPS
    (target, *drafts), own_rows = models, rows // runner.replicas
    verified = own_rows * (steps + 1)
    weights_read = memory.bytes_read_by_a_pass(target, verified)
    weights_read += sum(steps * memory.bytes_read_by_a_pass(draft, own_rows) for draft in drafts)
    caches_read = memory.bytes_per_device(state.cache) + steps * memory.bytes_per_device(state.drafter)
    empty, full = (f"{(weights_read + x) / chip.bandwidth * 1e3:.1f} ms" for x in (0, caches_read))
    floor = f"Bandwidth floor of a round (an estimate): {empty} with empty caches, {full} with full ones"
    experts = _active_experts(target, {1, own_rows, verified}) if target.is_sparse else ()

    draft = getattr(setup.draft, "name", type(setup.draft).__name__ if setup.gamma else "none")
    gamma = setup.gamma if isinstance(setup.gamma, int | str) else type(setup.gamma).__name__
    mesh = ",".join(f"{axis}={size}" for axis, size in setup.mesh.shape.items())
    done = "compiled, not run" if has_compiler else "only lowered; nothing was compiled or run"
    title = (
        f"{setup.target.name} with draft {draft} on {topology}: {done}\n"
        f"mesh {mesh}, {rows} x {capacity:,} slots, gamma {gamma}, {setup.dtype}"
    )
    return Plan(title, needs, chip.usable_memory, [*experts, *details, floor])


def _active_experts(target: Any, token_counts: set[int]) -> Iterator[str]:
    yield f"\nExperts that a pass wakes, of {target.config.experts.count}, if tokens choose evenly"
    for tokens in sorted(token_counts):
        experts, weights = target.config.experts.expected(tokens), memory.bytes_read_by_a_pass(target, tokens)
        yield f"  {tokens:4} token(s) {experts:7.1f}, with {weights / 2**30:.2f} GiB of weights on each chip"


def _compile(runner: ModelRunner, rows: int, capacity: int) -> tuple[list[str], dict[str, int]]:
    """What the compiled loop does, and the memory that only a compiler knows of."""
    with memory.explained_exhaustion():
        log.info("Compiling prefill")
        prefilling = runner.lower_prefill(capacity).compile()
        log.info("Compiling the loop")
        loop, host_waits = compile_with_host_waits(runner.lower_decode(rows, capacity))
    analyses: list[Any] = [program.memory_analysis() for program in (prefilling, loop)]
    needs = {
        "temporaries": max(analysis.temp_size_in_bytes for analysis in analyses),
        "programs": sum(analysis.generated_code_size_in_bytes for analysis in analyses),
    }

    groups = Counter((-each.size, each.operation, each.nested) for each in inspection.collectives(loop))
    heading = ", with the bytes that each gives a chip" if groups else ": none"
    lines = [f"\nCollectives in the loop{heading}"]
    for (size, operation, nested), count in sorted(groups.items()):
        lines.append(f"  {count:4} {operation:18} {-size:13,} bytes{', in branches or inner loops' * nested}")
    widths = runner.loop.widths(rows)
    kernels = zip(inspection.kernels_in_rounds(loop, len(widths)), widths, strict=True)
    lines.append("\nKernels in a round: " + ", ".join(f"{n:,} at width {width}" for n, width in kernels))
    faults = {
        "Cache copies in the loop": len(inspection.cache_copies(loop, runner.layout(rows, capacity))),
        "Kernels that write a widened matrix": len(inspection.widened_matrices(loop, runner.params)),
        "Host waits in the loop": host_waits,  # None if the compiler does not tell
        "Writes that became serial loops": len(inspection.serial_writes(loop)),
    }
    return lines + [f"{name}: {n or 'none'}" for name, n in faults.items() if n is not None], needs
