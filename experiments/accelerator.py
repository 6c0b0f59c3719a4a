"""`specjax bench`, with transformers timed beside it if torch is installed and there is one device.

python -m experiments.accelerator --out accelerator.json
"""

import argparse
import importlib.util
import os

from experiments.static_transformers import StaticTransformers
from specjax import SpecjaxError
from specjax.benchmark.measurements import Benchmark
from specjax.benchmark.runner import NODES, Measurements, Workload, measurements
from specjax.cli import bench as command
from specjax.cli.terminal import Terminal
from specjax.models.checkpoints.shapes import Shape


def with_transformers(bench: Benchmark, workload: Workload) -> Measurements:
    found, short, long = measurements(bench, workload), workload.context, workload.long_context
    if importlib.util.find_spec("torch") and bench.mesh.size == 1:
        peer = StaticTransformers(Shape(bench.folders["target"]).raw, bench.dtype, not bench.is_cut_down)
        cases = {
            "step": (1, 1, short),
            "step, long context": (1, 1, long),
            "step, batch": (workload.batch, 1, short),
        }
        for name, case in (cases | {f"pass, a chain of {NODES}": (1, NODES, short)}).items():
            found[f"transformers {name}"] = lambda case=case: {"ms": 1e3 * peer.pass_seconds(*case)}
    return found


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    command.add_arguments(parser)
    try:
        with Terminal() as terminal:
            command.run(parser.parse_args(), terminal, choose=with_transformers)
    except SpecjaxError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
