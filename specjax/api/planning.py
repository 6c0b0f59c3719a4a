"""Compiles the real programs for GPUs or TPUs that are not there, and reports what they need."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from specjax.api.loading import Setup
from specjax.engine import inspection, memory, prefill
from specjax.engine.controller import USUAL_STEPS
from specjax.engine.engine import Engine
from specjax.kernels.chips import Chip
from specjax.kernels.devices import NamedDevice
from specjax.kernels.topologies import compile_with_host_waits, planned_devices
from specjax.models.checkpoints.shapes import Shape
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


class Pass(NamedTuple):
    experts: float  # that it is expected to wake, in each sparse layer
    weights: int


class CompiledLoop(NamedTuple):
    collectives: list[inspection.Collective]
    cache_copies: list[str]
    serial_writes: list[str]
    kernels: dict[int, int]  # in a round, by its width
    host_waits: int | None


@dataclass(frozen=True)
class Plan:
    """Sizes are bytes on one chip."""

    setup: Setup
    chip: Chip
    rows: int
    capacity: int
    needs: dict[str, int]
    floor: tuple[float, float]  # seconds for a round, with empty caches and with full ones
    sparse_passes: dict[int, Pass]  # of a target with experts, by the tokens that it reads
    compiled: CompiledLoop | None  # None if the programs were only lowered, for want of a compiler

    @property
    def fits(self) -> bool:
        return sum(self.needs.values()) <= self.chip.usable_memory


def make_plan(topology: str, context: int | None, **arguments: object) -> Plan:
    """`arguments` are those of `load`. `context` is the longest text, prompt and answer together."""
    chip, devices = planned_devices(topology, must_compile=False)
    setup = Setup.with_defaults(**arguments, devices=devices, open_model=Shape)
    has_compiler = not isinstance(devices[0], NamedDevice)
    if not has_compiler:
        setup.mesh = setup.mesh.abstract_mesh
    longest = setup.target.config.context
    context = min(4000, longest) if context is None else context
    if not 1 <= context <= longest:
        raise SpecjaxError(f"context is {context}; give a whole number from 1 to the target's {longest:,}")
    models = setup.abstract_models()
    memory.require_room(models, setup.mesh, chip.usable_memory)
    engine = setup.engine(models)
    rows, capacity = engine.rows_for(setup.batch_size, setup.batch_size), engine.capacity_for(context)
    state = engine.layout(rows, capacity)

    caches = memory.bytes_per_device(state) + prefill.bytes_beside(engine, rows, capacity)
    weights = memory.bytes_per_device(engine.params)
    if weights + caches > chip.usable_memory:
        beside = engine.replicas * (rows > 1)  # the rows that prefill
        fitting = int((chip.usable_memory - weights) / caches * (rows + beside)) - beside
        raise SpecjaxError(
            f"it does not fit: weights and caches need {(weights + caches) / 2**30:.1f} GiB on each chip, "
            f"which allows {chip.usable_memory / 2**30:.1f}; "
            f"use {f'a batch of {fitting}, ' if fitting > 0 else ''}"
            "a shorter context, or more chips"
        )
    needs = {
        "target weights": memory.bytes_per_device(engine.params.target),
        "draft weights": memory.bytes_per_device(engine.params.drafter),
        "caches": caches,
    }
    if has_compiler:
        compiled, also_needed = _compile(engine, rows, capacity)
        needs |= also_needed
    else:
        log.info("Lowering prefill and the loop for %s", topology)
        engine.lower_prefill(capacity)
        engine.lower_decode(rows, capacity)
        compiled = None

    steps = setup.gamma if isinstance(setup.gamma, int) else USUAL_STEPS
    (target, *drafts), own_rows = models, rows // engine.replicas
    verified = own_rows * (steps + 1)
    weights_read = memory.bytes_read_by_a_pass(target, verified)
    weights_read += sum(steps * memory.bytes_read_by_a_pass(draft, own_rows) for draft in drafts)
    passes = {
        tokens: Pass(target.config.experts.expected(tokens), memory.bytes_read_by_a_pass(target, tokens))
        for tokens in ((1, own_rows, verified) if target.is_sparse else ())
    }
    caches_read = memory.bytes_per_device(state.cache) + steps * memory.bytes_per_device(state.drafter)
    floor = weights_read / chip.bandwidth, (weights_read + caches_read) / chip.bandwidth
    return Plan(setup, chip, rows, capacity, needs, floor, passes, compiled)


def _compile(engine: Engine, rows: int, capacity: int) -> tuple[CompiledLoop, dict[str, int]]:
    """Also gives the memory that only a compiler knows of."""
    with memory.explained_exhaustion():
        log.info("Compiling prefill")
        reading = engine.lower_prefill(capacity).compile()
        log.info("Compiling the loop")
        decode, waits = compile_with_host_waits(engine.lower_decode(rows, capacity))
    analyses: list[Any] = [program.memory_analysis() for program in (reading, decode)]
    needs = {
        "temporaries": max(analysis.temp_size_in_bytes for analysis in analyses),
        "programs": sum(analysis.generated_code_size_in_bytes for analysis in analyses),
    }
    faults = inspection.cache_copies(decode, engine.layout(rows, capacity)), inspection.serial_writes(decode)
    widths = engine.loop.widths(rows)
    kernels = dict(zip(widths, inspection.kernels_in_rounds(decode, len(widths)), strict=True))
    return CompiledLoop(inspection.collectives(decode), *faults, kernels, waits), needs
