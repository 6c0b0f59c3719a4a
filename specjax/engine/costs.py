"""The controller's table of costs: measured in the real loop, by machine, pair, rows and sampling."""

import contextlib
import logging
import math
import os
import time
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Float32

from specjax.core.loop import NO_FEATURES
from specjax.core.state import Rows
from specjax.engine import hosts
from specjax.engine.controller import DEEP, FULL, SHALLOW, TYPICAL, Costs
from specjax.engine.identity import parts_of
from specjax.engine.request import Request, rows_of
from specjax.engine.runner import ModelRunner
from specjax.engine.sampling_params import SamplingParams
from specjax.kernels.cpu import build
from specjax.utils import files, machine
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.paths import cache_folder, source_digest, trim
from specjax.utils.user_code import is_user_defined

log = logging.getLogger(__name__)

FORMAT = {"format": "specjax-costs", "format_version": 2}
FEWEST_TURNS, MOST_TURNS, SECONDS = 5, 25, 3.0
# The share of our cores that other processes leave us: on a busy machine, and on one that is quiet again.
BUSY, QUIET = 0.75, 0.9
LOOKING_SECONDS, BUSY_SECONDS = 0.25, 600  # for which a machine is watched, and then taken to stay busy
MOST_BYTES = 2**22
_FIELDS = ("base", "step", "node")
Table = Float32[np.ndarray, "3 2"]
_NONE: Table = np.zeros((3, 2), np.float32)


def cost_table(runner: ModelRunner, rows: int) -> tuple[Costs, float]:
    """Every host uses the first one's. Also gives the time at which it should be measured again."""
    typical = runner.loop.initial_params().policy.costs
    if runner.backend.is_emulated:
        return typical, math.inf
    name = files.digest(_identity(runner, rows)).removeprefix("sha256:")[:24] + ".json"
    # A user's class can change its cost and keep its name, so it is measured at every load.
    is_kept = not any(map(is_user_defined, parts_of(runner.loop)))
    table, free_share = _stored(name) if is_kept else (_NONE, 1)
    if not (table := hosts.from_first(_NONE if free_share < BUSY and _is_quiet() else table)).any():
        table, free_share = _measure(runner, rows)
        table = hosts.from_first(table)
        if is_kept and table.any():
            _store(name, runner, rows, table, free_share)
    is_busy = free_share < BUSY and jax.process_count() == 1  # the clocks of several would not agree
    if not table.any():
        log.info("The target's step is too short to be timed, so typical costs are used")
    return Costs(*table) if table.any() else typical, time.monotonic() + BUSY_SECONDS if is_busy else math.inf


def _is_quiet() -> bool:
    meter = machine.CoreMeter()
    time.sleep(LOOKING_SECONDS)
    return meter.free_share() >= QUIET


def _identity(runner: ModelRunner, rows: int) -> list[object]:
    device = runner.mesh.devices.flat[0]
    hardware = (
        machine.describe(),
        device.device_kind,
        runner.backend.name,
        dict(runner.mesh.shape),
        build.thread_count(),
    )
    flags = [os.environ.get(name) for name in ("SPECJAX_CXXFLAGS", "CXX", "XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    software = source_digest(), jax.__version__, flags, runner.backend.loop_compiler_options
    return [FORMAT, software, hardware, runner.programs.keys.loop, rows, sorted(runner.costly_filters)]


def _stored(name: str) -> tuple[Table, float]:
    """With the share of the cores that was free as it was measured. Zeros if none can be used."""
    with contextlib.suppress(OSError, SpecjaxError, KeyError, TypeError, ValueError, OverflowError):
        found = files.require_format(cache_folder("costs") / name, FORMAT)
        table = np.array([found[field] for field in _FIELDS], np.float32).reshape(3, 2)
        if np.isfinite(table).all() and (table >= 0).all() and (table[0] >= 1).all():
            return table, float(found["free_share"])
    return _NONE, 1


def _store(name: str, runner: ModelRunner, rows: int, table: Table, free_share: float) -> None:
    about = {
        "rows": rows,
        "widths": runner.loop.widths(rows)[1:],
        "sampling": dict(sorted(runner.costly_filters)),
    }
    fields = about | {"free_share": free_share} | dict(zip(_FIELDS, table.tolist(), strict=True))
    try:
        files.write_json((folder := cache_folder("costs")) / name, FORMAT | fields)
        trim(folder, MOST_BYTES)
    except (OSError, SpecjaxError) as error:
        log.warning("The measured costs will not be kept (%s); set SPECJAX_CACHE", brief(error))


def _texts(runner: ModelRunner, rows: int) -> Rows:
    """Each repeats itself, so that lookup matches. They differ, or all would wake the same experts."""
    # Lookup drafts one period. A network draws its own tokens, and would be timed reading a longer text.
    period = 1 if jax.tree.leaves(runner.params.drafter) else runner.loop.width + 1
    tokens = np.random.default_rng(0).integers(runner.loop.target.vocabulary, size=(rows, period))
    params = SamplingParams(96, **dict[str, Any](runner.costly_filters))
    requests = [Request(np.resize(x, period + 3).tolist(), params, (0, row)) for row, x in enumerate(tokens)]
    return rows_of(requests, runner.capacity_for(period + 3), runner.loop.target.logit_width)


def _measure(runner: ModelRunner, rows: int) -> tuple[Table, float]:
    """As `_stored`, from medians. Drafting is timed with an idle target, whose noise would drown it."""
    runner, texts = runner.using(features=NO_FEATURES), _texts(runner, rows)
    state, nominal, turns = runner.start(texts), runner.params.policy.costs, list[list[tuple]]()
    # The host's share of a call, a plain step without and with the target, and three rounds of each width.
    trials = [(0, 0, FULL), (1, 0, DEEP), (1, 0, FULL)]
    trials += [(1, index, kind) for index in (1, 2) for kind in (SHALLOW, DEEP, FULL)]
    state = runner.run(runner.restart(state, texts), 0)[0]  # compiles, which is not to be watched
    meter = machine.CoreMeter()
    while len(turns) < MOST_TURNS:
        log.info("Measuring what drafts cost on this machine (once)")
        turns.append([])
        for rounds, *trial in trials:
            state = jax.block_until_ready(runner.restart(state, texts))
            started = runner.clock()
            state, trace, _ = runner.run(state, rounds, nominal._replace(trial=np.array(trial, np.int32)))
            turns[-1].append((runner.clock() - started, trace.steps[0, 0], trace.proposed[0].mean()))
        if len(turns) >= FEWEST_TURNS and hosts.from_first(np.array(turns, "f")[..., 0].sum()) > SECONDS:
            break
    return table_of(np.array(turns)), meter.free_share()


def table_of(turns: Float[np.ndarray, "turns 9 3"]) -> Table:
    """From each trial's seconds, draft steps and drafts verified. Zeros if noise drowns a plain step."""
    (call, idle, plain), rounds = turns[:, :3, :1].swapaxes(0, 1), turns[:, 3:].reshape(-1, 2, 3, 3)
    shallow, deep, full = rounds[..., 0].transpose(2, 0, 1)
    _, steps, nodes = rounds[0].T
    if np.quantile(plain - call, 0.25) <= 0:
        return _NONE
    unit = np.median(plain - call)

    def cost(seconds: np.ndarray, units: np.ndarray | int = 1) -> np.ndarray:
        return np.maximum(np.median(seconds, 0), 0) / unit / np.where(units > 0, units, np.inf)

    step = cost(deep - shallow, steps[1] - steps[0])
    step = np.where(steps[1] > steps[0], step, step[1])  # a width of 1 has a single step
    base = 1 + np.maximum(cost(shallow - idle) - step * steps[0], 0)
    node = np.where(nodes[2] > 0, cost(full - deep - (plain - idle), nodes[2]), TYPICAL.node)
    return np.array([base, step, node], np.float32)
