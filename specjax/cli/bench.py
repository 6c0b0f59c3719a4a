"""Checks exactness on this machine's GPUs or TPUs, times decoding with no download, and writes one file."""

import argparse
import math
from pathlib import Path
from typing import Any

from specjax.cli import options
from specjax.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--target",
        default="Llama-3.1-8B",
        help="a built-in shape, or a model whose config is read (%(default)s)",
    )
    add("--draft", default="Llama-3.2-1B", help="likewise (%(default)s)")
    add("--mesh", type=options.mesh_sizes, help="such as data=2,model=4 (default: all devices, on model)")
    add("--batch", type=int, default=32, metavar="N", help="rows of the batched measurements (%(default)s)")
    add("--context", type=int, default=512, metavar="N", help="tokens in the cache (%(default)s)")
    add("--long-context", type=int, default=8000, metavar="N", help="and in a long one (%(default)s)")
    add("--only", default="", metavar="TEXT", help="the measurements with this in their names")
    add("--minutes", type=float, default=math.inf, help="start no measurement after so long")
    add("--out", type=Path, default=Path("specjax-bench.json"), help="the same file resumes (%(default)s)")
    parser.epilog = "With no accelerator it runs cut-down models, which shows only that it works."


def run(args: argparse.Namespace, terminal: Terminal, **overrides: Any) -> None:
    from specjax.benchmark import runner
    from specjax.models.sharding import make_mesh

    workload = runner.Workload(args.target, args.draft, args.batch, args.context, args.long_context)
    for line in runner.run(workload, make_mesh(args.mesh), args.out, args.only, args.minutes, **overrides):
        terminal.write(line + "\n")
