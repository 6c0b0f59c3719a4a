"""Times what users run on this machine's GPUs or TPUs, with random weights and no download.

    python -m experiments.accelerator --out accelerator.json

A decoding time stands beside its floor: the bytes that a device must read, over the rate at which it was
measured to read. The same command resumes a stopped run. With no accelerator, it runs cut-down models.
"""

import argparse
import importlib.util
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from experiments.accelerator_bench import Bench, Figures
from experiments.common import machine, save_json
from experiments.static_transformers import StaticTransformers
from specjax import SpecjaxError
from specjax.cli.options import mesh_sizes
from specjax.drafters.eagle.config import new_head, usual_taps
from specjax.kernels.devices import shares_host_memory
from specjax.models.checkpoints.shapes import Shape
from specjax.models.sharding import make_mesh
from specjax.utils import files

NODES, GAMMA = 16, 4


def measurements(bench: Bench, args: argparse.Namespace) -> dict[str, Callable[[], Figures]]:
    """By name, with those that the goals rest on first."""
    short, long, rows = args.context, args.long_context, args.batch
    found = {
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
    }
    if importlib.util.find_spec("torch") and bench.mesh.size == 1:
        peer = StaticTransformers(Shape(bench.folders["target"]).raw, bench.dtype, not bench.is_cut_down)
        cases = {"step": (1, 1, short), "step, long context": (1, 1, long), "step, batch": (rows, 1, short)}
        for name, case in (cases | {f"pass, a chain of {NODES}": (1, NODES, short)}).items():
            found[f"transformers {name}"] = lambda case=case: {"ms": 1e3 * peer.pass_seconds(*case)}
    return found


def goals(rows: dict[str, Figures]) -> dict[str, tuple[float, float]]:
    """Each figure that has been measured, and the most that it should be."""

    def ms(name: str) -> float:
        return rows.get(name, {}).get("ms", math.nan)

    in_models = ms(f"target pass, a chain of {GAMMA + 1}") + GAMMA * ms("draft pass")
    found = {
        "a plain step, in floors": (rows.get("plain step", {}).get("floors", math.nan), 1.2),
        f"verifying {NODES} nodes, in plain steps": (
            ms(f"target pass, a tree of {NODES}") / ms("plain step"),
            1.1,
        ),
        "share of a round outside the models": (1 - in_models / ms(f"round at gamma {GAMMA}"), 0.05),
        "a step at long context, in plain steps": (ms("plain step, long context") / ms("plain step"), 1.15),
    }
    return {name: pair for name, pair in found.items() if not math.isnan(pair[0])}


def write_shapes(folder: Path, args: argparse.Namespace, cut_down: bool) -> dict[str, Path]:
    """Configs of the target, the draft and a head. Cut down, they keep a sixteenth of layers and tokens."""

    def write(role: str, config: dict) -> Path:
        (folder / role).mkdir()
        files.write_json(folder / role / "config.json", config)
        return folder / role

    def config_of(name: str) -> dict:
        shape = Shape(name)
        layers, vocabulary = math.ceil(len(shape.config.layers) / 16), shape.config.vocabulary // 16
        return shape.raw | ({"num_hidden_layers": layers, "vocab_size": vocabulary} if cut_down else {})

    folders = {role: write(role, config_of(getattr(args, role))) for role in ("target", "draft")}
    target = Shape(folders["target"])
    layers = len(target.config.layers)
    taps = usual_taps(layers) if layers > 6 else (0, layers)
    return folders | {"head": write("head", new_head(target, taps, 32_000, None))}


def run(args: argparse.Namespace, folder: Path) -> None:
    deadline, mesh = time.monotonic() + 60 * args.minutes, make_mesh(args.mesh)
    cut_down = shares_host_memory(mesh)
    bench = Bench(write_shapes(folder, args, cut_down), mesh, cut_down)
    settings = {name: value for name, value in vars(args).items() if name not in ("out", "minutes", "only")}
    devices = {"kind": mesh.devices.flat[0].device_kind, "count": mesh.size, "kernels": bench.backend.name}
    about = {"settings": settings | {"cut down": cut_down}, "machine": machine(), "devices": devices}
    stored = json.loads(args.out.read_bytes()) if args.out and args.out.exists() else about | {"rows": {}}
    if any(stored.get(key) != value for key, value in about.items()):
        raise SpecjaxError(f"{args.out} holds a run with other settings or hardware; choose another --out")
    wanted = {name: work for name, work in measurements(bench, args).items() if args.only in name}
    if not wanted:
        raise SpecjaxError(f"no measurement has {args.only!r} in its name; try 'plain' or 'auto'")

    rows, reading = stored["rows"], f"reading {bench.bandwidth / 1e9:.0f} GB/s each"
    print("{count} x {kind}, {kernels} kernels,".format(**devices), reading + ", cut-down models" * cut_down)
    for name, work in wanted.items():
        if name not in rows:
            if time.monotonic() > deadline:
                print("Out of time; the same command, with --out, goes on from here")
                break
            rows[name] = work()
            if args.out:
                save_json(args.out, stored)
        print(
            f"{name:38}", "  ".join(f"{value:.4g} {unit}" for unit, value in rows[name].items()), flush=True
        )
    for name, (value, most) in goals(rows).items():
        print(f"{name:42}{value:6.2f}  (the goal on an H100 is at most {most})")


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--target", default="Llama-3.1-8B", help="a built-in shape, or a folder with config.json")
    add("--draft", default="Llama-3.2-1B")
    add("--mesh", type=mesh_sizes)
    add("--batch", type=int, default=32)
    add("--context", type=int, default=512)
    add("--long-context", type=int, default=8000)
    add("--only", default="", metavar="TEXT", help="the measurements with this in their names")
    add("--minutes", type=float, default=math.inf, help="start no measurement after so long")
    add("--out", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(args, Path(folder))
        except SpecjaxError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
