"""Compiles the real programs for a TPU slice that is not there, and reports what they need."""

import importlib.util
import logging
import os
import re
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies

from specjax.api.loading import Setup
from specjax.engine import inspection, memory
from specjax.engine.controller import USUAL_STEPS
from specjax.models.checkpoints.shapes import Shape
from specjax.utils.errors import SpecjaxError, brief

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chip:
    memory: float  # bytes
    bandwidth: float  # bytes a second
    axes: int  # of its topologies

    @property
    def usable_memory(self) -> float:
        return self.memory - RESERVED


# Nominal figures, as in JAX's `pallas.tpu.get_tpu_info_for_chip`.
CHIPS = {
    "v4": Chip(32 * 2**30, 1.23e12, 3),
    "v5e": Chip(16 * 2**30, 0.82e12, 2),
    "v5p": Chip(95 * 2**30, 2.46e12, 3),
    "v6e": Chip(32 * 2**30, 1.64e12, 2),
}
RESERVED = 2**28  # what the runtime keeps for itself on each chip


@dataclass(frozen=True)
class Plan:
    """Sizes are bytes on one chip."""

    setup: Setup
    chip: Chip
    rows: int
    capacity: int
    needs: dict[str, int]
    collectives: list[inspection.Collective]
    cache_copies: list[str]
    serial_writes: list[str]
    floor: tuple[float, float]  # seconds for a round, with empty caches and with full ones

    @property
    def fits(self) -> bool:
        return sum(self.needs.values()) <= self.chip.memory - RESERVED


def planned_devices(topology: str) -> tuple[Chip, list[Any]]:
    parts = re.fullmatch(r"(\w+):([1-9]\d?(?:x[1-9]\d?){1,2})", topology)
    if not parts or parts[1] not in CHIPS or parts[2].count("x") + 1 != CHIPS[parts[1]].axes:
        raise SpecjaxError(f"topology is {topology!r}; give one like v5e:2x4, v6e:4x4, v4:2x2x2 or v5p:2x2x1")
    if not importlib.util.find_spec("libtpu"):
        raise SpecjaxError("the TPU compiler is not installed; run `pip install 'jax[tpu]'` (Linux, x86-64)")
    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    jax.config.update("jax_platforms", "cpu")

    chip, sizes = CHIPS[parts[1]], [*map(int, parts[2].split("x")), 1]
    options: dict[str, Any] = {"chips_per_host_bounds": (min(sizes[0], 2), min(sizes[1], 2), 1)}
    if chip.axes == 3:
        options["chip_config_name"] = "megacore"  # their two cores act as one device
    try:
        return chip, topologies.get_topology_desc(topology, "tpu", **options).devices
    except RuntimeError as error:
        raise SpecjaxError(f"libtpu refuses {topology} ({brief(error)}); give a slice that exists") from None


def make_plan(topology: str, context: int | None, **arguments: Any) -> Plan:
    """`arguments` are those of `load`. `context` is the longest text, prompt and answer together."""
    chip, devices = planned_devices(topology)
    setup = Setup.with_defaults(**arguments, devices=devices, open_model=Shape)
    longest = setup.target.config.context
    context = min(4000, longest) if context is None else context
    if not 1 <= context <= longest:
        raise SpecjaxError(f"context is {context}; give a whole number from 1 to the target's {longest:,}")
    models = setup.abstract_models()
    memory.require_room(models, setup.mesh, chip.memory - RESERVED)
    engine = setup.engine(models)
    rows, capacity = engine.rows_for(setup.batch_size, setup.batch_size), engine.capacity_for(context)
    state = engine.layout(rows, capacity)

    # A batch prefills its newcomers in a row of their own.
    caches = memory.bytes_per_device([state, engine.layout(1, capacity) if rows > 1 else None])
    weights = memory.bytes_per_device(engine.params)
    if weights + caches > chip.memory - RESERVED:
        fitting = int((chip.memory - RESERVED - weights) / caches * (rows + (rows > 1))) - 1
        raise SpecjaxError(
            f"it does not fit: weights and caches need {(weights + caches) / 2**30:.1f} GiB on each chip, "
            f"which has {chip.memory / 2**30:.0f}; use {f'a batch of {fitting}, ' if fitting > 0 else ''}"
            "a shorter context, or more chips"
        )
    with memory.explained_exhaustion():
        log.info("Compiling prefill for %s", topology)
        prefill = engine.lower_prefill(capacity).compile()
        log.info("Compiling the loop for %s", topology)
        decode = engine.lower_decode(rows, capacity).compile()

    analyses: list[Any] = [program.memory_analysis() for program in (prefill, decode)]
    needs = {
        "target weights": memory.bytes_per_device(engine.params.target),
        "draft weights": memory.bytes_per_device(engine.params.drafter),
        "caches": caches,
        "temporaries": max(analysis.temp_size_in_bytes for analysis in analyses),
        "programs": sum(analysis.generated_code_size_in_bytes for analysis in analyses),
    }
    steps = setup.gamma if isinstance(setup.gamma, int) else USUAL_STEPS
    passes = (1, steps)
    weights_read = sum(
        n * memory.bytes_read_by_a_pass(model) for n, model in zip(passes, models, strict=False)
    )
    caches_read = memory.bytes_per_device(state.cache) + steps * memory.bytes_per_device(state.drafter)
    floor = weights_read / chip.bandwidth, (weights_read + caches_read) / chip.bandwidth
    faults = inspection.cache_copies(decode, state), inspection.serial_writes(decode)
    return Plan(setup, chip, rows, capacity, needs, inspection.collectives(decode), *faults, floor)
