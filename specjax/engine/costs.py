"""The controller's table of costs: measured in the real loop, once for each machine, pair and batch size."""

import contextlib
import logging
import os
from importlib.metadata import version

import jax
import numpy as np
from jaxtyping import Float, Float32

from specjax.core.state import Rows
from specjax.engine import hosts
from specjax.engine.controller import DEEP, FULL, SHALLOW, TYPICAL, Costs
from specjax.engine.engine import Engine
from specjax.engine.request import Request
from specjax.engine.rows import rows_of
from specjax.kernels.cpu import build
from specjax.utils import files, machine
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.paths import cache_folder
from specjax.utils.user_code import is_own

log = logging.getLogger(__name__)

FORMAT = {"format": "specjax-costs", "format_version": 1}
FEWEST_TURNS, MOST_TURNS, SECONDS = 5, 25, 5.0
_FIELDS = ("base", "step", "node")
Table = Float32[np.ndarray, "3 2"]


def cost_table(engine: Engine, rows: int) -> Costs:
    """Every host uses the first one's."""
    typical = engine.loop.params.policy
    if engine.backend.is_emulated:
        return typical
    name = files.digest(_identity(engine, rows)).removeprefix("sha256:")[:24] + ".json"
    # A user's class can change its cost and keep its name, so it is measured at every load.
    is_kept = not any(map(is_own, (engine.loop.target, engine.loop.drafter, engine.loop.verifier)))
    if is_kept and (table := hosts.from_first(_stored(name))).any():
        return Costs(*table)
    table = hosts.from_first(_measure(engine, rows))
    if not table.any():
        log.info("The target's step is too short to be timed, so typical costs are used")
        return typical
    if is_kept:
        about = {"rows": rows, "widths": engine.loop.widths(rows)[1:]}
        try:
            fields = dict(zip(_FIELDS, table.tolist(), strict=True))
            files.write_json(cache_folder("costs") / name, FORMAT | about | fields)
        except (OSError, SpecjaxError) as error:
            log.warning("The measured costs will not be kept (%s); set SPECJAX_CACHE", brief(error))
    return Costs(*table)


def _parts(engine: Engine) -> list[str]:
    kinds = type(engine.loop.drafter), type(engine.loop.verifier)
    return [f"{kind.__module__}.{kind.__qualname__}" for kind in kinds]


def _identity(engine: Engine, rows: int) -> list[object]:
    device = engine.mesh.devices.flat[0]
    weights = jax.tree.leaves((engine.params.target, engine.params.drafter))
    arrays = [(x.shape, x.dtype, x.sharding.spec) for x in weights]
    hardware = (
        machine.describe(),
        device.device_kind,
        engine.backend.name,
        dict(engine.mesh.shape),
        build.thread_count(),
    )
    software = version("specjax"), jax.__version__, os.environ.get("SPECJAX_CXXFLAGS")
    return [FORMAT, software, hardware, _parts(engine), arrays, engine.loop.policy, rows]


def _stored(name: str) -> Table:
    """Zeros if there is none that can be used."""
    with contextlib.suppress(OSError, SpecjaxError, KeyError, TypeError, ValueError, OverflowError):
        found = files.require_format(cache_folder("costs") / name, FORMAT)
        table = np.array([found[field] for field in _FIELDS], np.float32).reshape(3, 2)
        if np.isfinite(table).all() and (table >= 0).all() and (table[0] >= 1).all():
            return table
    return np.zeros((3, 2), np.float32)


def _texts(engine: Engine, rows: int) -> Rows:
    """Each repeats itself, so that lookup matches. They differ, or all would wake the same experts."""
    # Lookup drafts one period. A network draws its own tokens, and would be timed reading a longer text.
    period = 1 if jax.tree.leaves(engine.params.drafter) else engine.loop.width + 1
    tokens = np.random.default_rng(0).integers(engine.loop.target.vocabulary, size=(rows, period))
    requests = [Request(np.resize(each, period + 3).tolist(), 96, {}, (0, 0), (), ()) for each in tokens]
    return rows_of(requests, engine.capacity_for(period + 3), engine.loop.target.logit_width)


def _measure(engine: Engine, rows: int) -> Table:
    """Medians over turns. Drafting is timed with an idle target, whose noise would drown it."""
    engine, texts = engine.apart(), _texts(engine, rows)
    state, nominal, turns = engine.start(texts), engine.params.policy, list[list[tuple]]()
    # The host's share of a call, a plain step without and with the target, and three rounds of each width.
    trials = [(0, 0, FULL), (1, 0, DEEP), (1, 0, FULL)]
    trials += [(1, index, kind) for index in (1, 2) for kind in (SHALLOW, DEEP, FULL)]
    while len(turns) < MOST_TURNS:
        log.info("Measuring what drafts cost on this machine (once)")
        turns.append([])
        for rounds, *trial in trials:
            state = jax.block_until_ready(engine.restart(state, texts))
            started = engine.clock()
            state, trace, _ = engine.run(state, rounds, nominal._replace(trial=np.array(trial, np.int32)))
            turns[-1].append((engine.clock() - started, trace.steps[0, 0], trace.proposed[0].mean()))
        if len(turns) >= FEWEST_TURNS and hosts.from_first(np.array(turns, "f")[..., 0].sum()) > SECONDS:
            break
    return table_of(np.array(turns))


def table_of(turns: Float[np.ndarray, "turns 9 3"]) -> Table:
    """From each trial's seconds, draft steps and drafts verified. Zeros if noise drowns a plain step."""
    (call, idle, plain), rounds = turns[:, :3, :1].swapaxes(0, 1), turns[:, 3:].reshape(-1, 2, 3, 3)
    shallow, deep, full = rounds[..., 0].transpose(2, 0, 1)
    _, steps, nodes = rounds[0].T
    if np.quantile(plain - call, 0.25) <= 0:
        return np.zeros((3, 2), np.float32)
    unit = np.median(plain - call)

    def cost(seconds: np.ndarray, units: np.ndarray | int = 1) -> np.ndarray:
        return np.maximum(np.median(seconds, 0), 0) / unit / np.where(units > 0, units, np.inf)

    step = cost(deep - shallow, steps[1] - steps[0])
    step = np.where(steps[1] > steps[0], step, step[1])  # a width of 1 has a single step
    base = 1 + np.maximum(cost(shallow - idle) - step * steps[0], 0)
    node = np.where(nodes[2] > 0, cost(full - deep - (plain - idle), nodes[2]), TYPICAL.node)
    return np.array([base, step, node], np.float32)
