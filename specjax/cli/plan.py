"""Compiles for GPUs or TPUs without having them: does it fit, and what does a round cost at the least?"""

import argparse
from collections.abc import Iterator

from specjax.cli import options
from specjax.cli.terminal import Terminal
from specjax.utils.errors import SpecjaxError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, examples = parser.add_argument, "h100:1, a100:8, h200:4, v5e:2x4 or v5p:2x2x1"
    add("--topology", required=True, metavar="CHIPS", help=f"such as {examples}")
    add("--context", type=int, metavar="N", help="the longest prompt and answer, in tokens (default: 4000)")
    options.add_model_arguments(parser)
    parser.epilog = (
        "Some models are built in, and need no download: Llama-3.1-8B, Qwen3.5-9B, Qwen3-30B-A3B, "
        "gpt-oss-20b and gemma-3-12b among them."
    )


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    from specjax.api.planning import make_plan

    plan = make_plan(args.topology, args.context, **options.model_arguments(args))
    fits = sum(plan.needs.values()) <= plan.usable_memory
    lines = plan.title, *memory_lines(plan.needs, fits, plan.usable_memory), *plan.details
    terminal.write("\n".join(lines) + "\n")
    if not fits:
        raise SpecjaxError("it does not fit; use a smaller batch, a shorter context or more chips")


def memory_lines(needs: dict[str, int], fits: bool, usable_memory: float) -> Iterator[str]:
    yield "\nMemory per chip"
    for name, size in (needs | {"total": sum(needs.values())}).items():
        yield f"  {name:16}{size / 2**30:7.2f} GiB"
    yield f"  {'fits' if fits else 'does not fit'} in the {usable_memory / 2**30:.1f} GiB that JAX may use"
