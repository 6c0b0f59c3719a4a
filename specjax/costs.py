"""The controller's table of costs: measured in the real loop, once for each machine, pair and batch size."""

import contextlib
import logging
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Float32

from specjax import files, hosts, machine
from specjax.controller import DEEP, FULL, SHALLOW, Costs
from specjax.engine import Engine, blank_rows
from specjax.errors import SpecjaxError, brief
from specjax.kernels import build
from specjax.paths import cache_folder

log = logging.getLogger(__name__)

FORMAT = {"format": "specjax-costs", "format_version": 1}
FEWEST_TURNS, MOST_TURNS, SECONDS = 3, 25, 5.0
_FIELDS = ("base", "step", "node")
Table = Float32[np.ndarray, "3 2"]


def cost_table(engine: Engine, rows: int) -> Costs:
    """Every host uses the first one's."""
    name = files.digest(_identity(engine, rows)).removeprefix("sha256:")[:24] + ".json"
    table = _from_first_host(_stored(name))
    if not table.any():
        table = _from_first_host(_measure(engine, rows))
        about = {"rows": rows, "widths": engine.loop.widths(rows)[1:]}
        try:
            fields = dict(zip(_FIELDS, table.tolist(), strict=True))
            files.write_json(cache_folder("costs") / name, FORMAT | about | fields)
        except (OSError, SpecjaxError) as error:
            log.warning("The measured costs will not be kept (%s); set SPECJAX_CACHE", brief(error))
    return Costs(*table)


def _identity(engine: Engine, rows: int) -> Any:
    loop, device = engine.loop, engine.mesh.devices.flat[0]
    parts = [f"{type(part).__module__}.{type(part).__qualname__}" for part in (loop.drafter, loop.verifier)]
    arrays = [(x.shape, x.dtype, x.sharding.spec) for x in jax.tree.leaves(engine.params[:2])]
    hardware = machine.describe(), device.device_kind, dict(engine.mesh.shape), build.thread_count()
    return [FORMAT, jax.__version__, hardware, parts, arrays, loop.policy, rows]


def _stored(name: str) -> Table:
    """Zeros if there is none that can be used."""
    with contextlib.suppress(OSError, SpecjaxError, KeyError, TypeError, ValueError, OverflowError):
        found = files.require_format(cache_folder("costs") / name, FORMAT)
        table = np.array([found[field] for field in _FIELDS], np.float32).reshape(3, 2)
        if np.isfinite(table).all() and (table >= 0).all() and (table[0] >= 1).all():
            return table
    return np.zeros((3, 2), np.float32)


def _from_first_host(value: Any) -> Any:
    hosts.wait_for_all()
    return np.asarray(multihost_utils.broadcast_one_to_all(value)) if jax.process_count() > 1 else value


def _measure(engine: Engine, rows: int) -> Table:
    """The trials take turns, and the fastest turn of each counts, as other work can only slow one."""
    texts: Any = blank_rows(rows, engine.capacity_for(4), engine.loop.target.logit_width)
    texts.length[:], texts.limit[:], texts.active[:] = 4, 100, True  # four zeros, so that lookup matches
    state, nominal = engine.start(texts), engine.params.policy
    # The host's share of a call, a plain step, and three rounds of each width.
    trials = [(0, 0, FULL), (1, 0, FULL), *((1, i, kind) for i in (1, 2) for kind in (SHALLOW, DEEP, FULL))]
    seconds, counts, spent = np.full(len(trials), np.inf), np.zeros((len(trials), 2)), 0.0
    for turn in range(1, MOST_TURNS + 1):
        log.info("Measuring what drafts cost on this machine (once)")
        for number, (rounds, *trial) in enumerate(trials):
            state = jax.block_until_ready(engine.begin(state, texts))
            started = engine.clock()
            state, trace, _ = engine.run(state, rounds, nominal._replace(trial=np.array(trial, np.int32)))
            seconds[number] = min(seconds[number], elapsed := engine.clock() - started)
            counts[number], spent = (trace.steps[0, 0], trace.proposed[0].mean()), spent + elapsed
        if turn >= FEWEST_TURNS and _from_first_host(np.float32(spent)) > SECONDS:
            break
    tick = time.get_clock_info("perf_counter").resolution
    shallow, deep, full = ((seconds[2:] - seconds[0]) / max(seconds[1] - seconds[0], tick)).reshape(2, 3).T
    steps, nodes = counts[2:].reshape(2, 3, 2).T
    step, node = _slope(deep - shallow, steps[1] - steps[0]), _slope(full - deep, nodes[2])
    step = np.where(steps[1] > steps[0], step, step[1])  # a width of 1 has a single step
    return np.array([np.maximum(shallow - step * steps[0], 1), step, node], np.float32)


def _slope(rise: np.ndarray, run: np.ndarray) -> np.ndarray:
    return np.maximum(rise, 0) / np.where(run > 0, run, np.inf)
