"""Chooses the measurements, takes those that a result file lacks, and sets them beside the goals."""

import math
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from specjax.benchmark.measurements import Benchmark, Figures, inexact_modes
from specjax.core.protocols import PyTree
from specjax.drafters.eagle.config import new_head, taps_of_new_head
from specjax.kernels.devices import shares_host_memory
from specjax.kernels.xla.backend import Backend
from specjax.models.checkpoints.shapes import Shape
from specjax.utils import files, machine
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.paths import source_digest
from specjax.utils.values import checked_number

FORMAT = {"format": "specjax-bench", "version": 1}
NODES, GAMMA = 16, 4
Measurements = dict[str, Callable[[], Figures]]


@dataclass(frozen=True)
class Workload:
    target: str
    draft: str
    batch: int
    context: int
    long_context: int

    def __post_init__(self) -> None:
        for name in ("batch", "context", "long_context"):
            checked_number(name.replace("_", "-"), getattr(self, name), (True, 1, 2**20))


def measurements(bench: Benchmark, workload: Workload) -> Measurements:
    """By name, with those that the goals rest on first."""
    short, long, rows = workload.context, workload.long_context, workload.batch
    return {
        "plain step": lambda: bench.plain(1, short),
        "plain step, long context": lambda: bench.plain(1, long),
        "target pass": lambda: bench.model_pass("target", 1, short),
        f"target pass, a tree of {NODES}": lambda: bench.model_pass("target", NODES, short, is_tree=True),
        f"target pass, a chain of {GAMMA + 1}": lambda: bench.model_pass("target", GAMMA + 1, short),
        "draft pass": lambda: bench.model_pass("draft", 1, short),
        "draft pass, int8": lambda: bench.model_pass("int8 draft", 1, short),
        f"round at gamma {GAMMA}": lambda: bench.fixed_round(GAMMA, short),
        f"round at gamma {GAMMA}, top-k and top-p": lambda: bench.fixed_round(GAMMA, short, sampled=True),
        "auto with a head": lambda: bench.auto(1, short),
        "auto with a head, top-k and top-p": lambda: bench.auto(1, short, sampled=True),
        "auto with a head, long context": lambda: bench.auto(1, long),
        "plain step, batch": lambda: bench.plain(rows, short),
        "auto with a head, batch": lambda: bench.auto(rows, short),
        "prefill": lambda: bench.prefill(long),
        "training step of a head": lambda: bench.training_step(min(long, 2048)),
        "draft pass, int4": lambda: bench.model_pass("int4 draft", 1, short),
        **{
            f"{role} pass, {nodes} node(s)": partial(bench.model_pass, role, nodes, short, is_tree=nodes > 1)
            for role, nodes in product(("int8 target", "int4 target"), (1, NODES))
        },
    }


def goals(rows: dict[str, Figures]) -> dict[str, tuple[float, float]]:
    """Each figure that has been measured, and the most that it should be."""

    def ms(name: str) -> float:
        return rows.get(name, {}).get("ms", math.nan)

    in_models = ms(f"target pass, a chain of {GAMMA + 1}") + GAMMA * ms("draft pass")
    tree = ms(f"target pass, a tree of {NODES}")
    found = {
        "a plain step, in floors": (rows.get("plain step", {}).get("floors", math.nan), 1.2),
        f"verifying {NODES} nodes, in plain steps": (tree / ms("plain step"), 1.1),
        "share of a round outside the models": (1 - in_models / ms(f"round at gamma {GAMMA}"), 0.05),
        "a step at long context, in plain steps": (ms("plain step, long context") / ms("plain step"), 1.15),
    }
    return {name: pair for name, pair in found.items() if not math.isnan(pair[0])}


def write_shapes(folder: Path, workload: Workload, cut_down: bool) -> dict[str, Path]:
    """Configs of the target, the draft and a head. Cut down, they keep a sixteenth of layers and tokens."""

    def write(role: str, config: dict) -> Path:
        (folder / role).mkdir()
        files.write_json(folder / role / "config.json", config)
        return folder / role

    def config_of(name: str) -> dict:
        shape = Shape(name)
        layers, vocabulary = math.ceil(len(shape.config.layers) / 16), shape.config.vocabulary // 16
        smaller = {"num_hidden_layers": layers, "vocab_size": vocabulary}
        return (shape.raw or {}) | (smaller if cut_down else {})

    folders = {role: write(role, config_of(getattr(workload, role))) for role in ("target", "draft")}
    target: Any = Shape(folders["target"])
    layers = len(target.config.layers)
    taps = taps_of_new_head(layers)
    return folders | {"head": write("head", new_head(target, taps, 32_000, None))}


def _about(bench: Benchmark, workload: Workload) -> files.Json:
    """What a run is of. The file is for sending, so it has no path and no name of a host or a user."""
    device, mesh = bench.mesh.devices.flat[0], dict(bench.mesh.shape)
    names = {role: Path(getattr(workload, role)).name for role in ("target", "draft")}
    return FORMAT | {
        "settings": asdict(workload) | names | {"cut down": bench.is_cut_down},
        "devices": {"kind": device.device_kind, "mesh": mesh, "kernels": bench.backend.name},
        "compiler options": bench.backend.loop_compiler_options,
        "machine": machine.describe(),
        "software": {name: version(name) for name in ("specjax", "jax", "jaxlib")}
        | {"source": source_digest(), "runtime": device.client.platform_version},
    }


def _without_folders(found: PyTree) -> PyTree:
    """A compiler's error quotes the source's paths, and may quote a whole program."""
    return jax.tree.map(lambda x: re.sub(r"(?<!\w)/\S*/", "", x)[:4000] if isinstance(x, str) else x, found)


class Results:
    """One run's file, which is saved after each step, whether or not that works."""

    def __init__(self, path: Path, about: files.Json, backend: Backend) -> None:
        self._path, self._backend = path, backend
        self.stored: files.Json = about | {"rows": {}, "errors": {}, "checks": []}
        if path.exists():
            self.stored = {}
            with suppress(SpecjaxError):
                self.stored = files.read_json(path)
        if any(self.stored.get(key) != value for key, value in about.items()):
            raise SpecjaxError(f"{path} is not this run on this hardware; choose another --out")
        self._save()  # so that a path that cannot be written is found at once

    def attempt(self, name: str, work: Callable[[], object], into: files.Json) -> None:
        try:
            into[name] = work()
            self.stored["errors"].pop(name, None)
        except Exception as error:  # compilers and drivers raise errors of every kind
            self.stored["errors"][name] = _without_folders(f"{type(error).__name__}: {error}")
        self._save()

    def _save(self) -> None:
        checks = [*self.stored["checks"], *filter(None, [_without_folders(self._backend.findings())])]
        files.write_json(self._path, self.stored | {"checks": checks})


def run(
    workload: Workload,
    mesh: Mesh,
    out: Path,
    only: str = "",
    minutes: float = math.inf,
    choose: Callable[[Benchmark, Workload], Measurements] = measurements,
) -> Iterator[str]:
    """Gives lines to show. A measurement that fails does not stop the others."""
    if jax.process_count() > 1:
        raise SpecjaxError("the benchmark runs in one process; run it on one host's devices")
    deadline, cut_down = time.monotonic() + 60 * minutes, shares_host_memory(mesh)
    with tempfile.TemporaryDirectory() as folder:
        bench = Benchmark(write_shapes(Path(folder), workload, cut_down), mesh, cut_down)
        wanted = {name: work for name, work in choose(bench, workload).items() if only in name}
        if not wanted:
            raise SpecjaxError(f"no measurement has {only!r} in its name; try 'plain' or 'auto'")
        results = Results(out, _about(bench, workload), bench.backend)
        stored, note = results.stored, ", cut-down models" * cut_down
        rows, errors = stored["rows"], stored["errors"]
        yield f"{mesh.size} x {stored['devices']['kind']}, {bench.backend.name} kernels{note}"

        if stored.get("inexact") != []:
            head_dim = Shape(bench.folders["target"]).config.head_dim
            results.attempt("inexact", lambda: inexact_modes(Path(folder) / "small", head_dim, mesh), stored)
        if "inexact" in errors or stored["inexact"]:
            cause = errors.get("inexact") or f"{' and '.join(stored['inexact'])} differ from plain decoding"
            raise SpecjaxError(
                f"the check of exactness failed ({brief(cause)}); "
                f"send us {out}, and try SPECJAX_CUDA_GRAPHS=0 or SPECJAX_KERNELS=xla"
            )
        yield "Exact: chains and trees give plain decoding's tokens"

        results.attempt("bandwidth", lambda: bench.bandwidth, stored)
        yield f"Each device reads {stored.get('bandwidth', math.nan) / 1e9:.0f} GB/s"
        for name, work in wanted.items():
            if name not in rows:
                if time.monotonic() > deadline:
                    yield "Out of time; the same command goes on from here"
                    break
                results.attempt(name, work, rows)
            figures = "  ".join(f"{value:.4g} {unit}" for unit, value in rows.get(name, {}).items())
            yield f"{name:38} {figures or 'failed: ' + brief(errors[name])}"
    for name, (value, most) in goals(rows).items():
        yield f"{name:42}{value:6.2f}  (the goal on an H100 is at most {most})"
    yield f"Wrote {out}"
