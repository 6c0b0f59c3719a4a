"""Compiles for GPUs or TPUs without having them: does it fit, and what does a round cost at the least?"""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from specjax.cli import options
from specjax.cli.terminal import Terminal
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from specjax.api.planning import CompiledLoop, Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--topology",
        required=True,
        metavar="CHIPS",
        help="such as h100:1, a100:8, h200:4, v5e:2x4 or v5p:2x2x1",
    )
    add("--context", type=int, metavar="N", help="the longest prompt and answer, in tokens (default: 4000)")
    options.add_model_arguments(parser)
    parser.epilog = (
        "Some models are built in, and need no download: Llama-3.1-8B, Qwen3.5-9B, Qwen3-30B-A3B, "
        "gpt-oss-20b and gemma-3-12b among them."
    )


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    terminal.progress("Starting")
    from specjax.api.planning import make_plan

    plan = make_plan(args.topology, args.context, **options.model_arguments(args))
    terminal.write("\n".join(_lines(plan, args.topology)) + "\n")
    if not plan.fits:
        raise SpecjaxError("it does not fit; use a smaller batch, a shorter context or more chips")


def memory_lines(needs: dict[str, int], fits: bool, room: float) -> Iterator[str]:
    yield "\nMemory per chip"
    for name, size in (needs | {"total": sum(needs.values())}).items():
        yield f"  {name:16}{size / 2**30:7.2f} GiB"
    yield f"  {'fits' if fits else 'does not fit'} in the {room / 2**30:.1f} GiB that JAX may use"


def _lines(plan: "Plan", topology: str) -> Iterator[str]:
    setup = plan.setup
    draft = getattr(setup.draft, "name", type(setup.draft).__name__ if setup.gamma else "none")
    gamma = setup.gamma if isinstance(setup.gamma, int | str) else type(setup.gamma).__name__
    mesh = ",".join(f"{axis}={size}" for axis, size in setup.mesh.shape.items())
    done = "compiled, not run" if plan.compiled else "only lowered; nothing was compiled or run"
    yield f"{setup.target.name} with draft {draft} on {topology}: {done}"
    yield f"mesh {mesh}, {plan.rows} x {plan.capacity:,} slots, gamma {gamma}, {setup.dtype}"

    yield from memory_lines(plan.needs, plan.fits, plan.chip.usable_memory)

    if plan.sparse_passes and (sparse := setup.target.config.experts):
        yield f"\nExperts that a pass wakes, of {sparse.count}, if tokens choose evenly"
    for tokens, (experts, weights) in plan.sparse_passes.items():
        yield f"  {tokens:4} token(s) {experts:7.1f}, with {weights / 2**30:.2f} GiB of weights on each chip"

    if plan.compiled:
        yield from _compiled_lines(plan.compiled)
    else:
        yield "\nTemporaries, collectives and kernels are left out: only the TPU's compiler knows them."
        yield "To compile, run `pip install 'jax[tpu]'` (Linux, x86-64).\n"
    empty, full = (f"{seconds * 1e3:.1f} ms" for seconds in plan.floor)
    yield f"Bandwidth floor of a round (an estimate): {empty} with empty caches, {full} with full ones"


def _compiled_lines(loop: "CompiledLoop") -> Iterator[str]:
    groups = Counter((-each.size, each.operation, each.nested) for each in loop.collectives)
    yield "\nCollectives in the loop" + (", with the bytes that each gives a chip" if groups else ": none")
    for (size, operation, nested), count in sorted(groups.items()):
        yield f"  {count:4} {operation:18} {-size:13,} bytes" + ", in branches or inner loops" * nested

    counts = (f"{count:,} at width {width}" for width, count in loop.kernels.items())
    yield f"\nKernels in a round: {', '.join(counts)}"
    yield f"Cache copies in the loop: {len(loop.cache_copies) or 'none'}"
    if loop.host_waits is not None:
        yield f"Host waits in the loop: {loop.host_waits or 'none'}"
    yield f"Writes that became serial loops: {len(loop.serial_writes) or 'none'}"
