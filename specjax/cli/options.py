"""Options that several commands share, and the process-wide set-up behind them."""

import argparse
import os
import re
from typing import TYPE_CHECKING, Any

from specjax.api.defaults import DEFAULT_DRAFT, DEFAULT_TARGET
from specjax.cli.terminal import Terminal

if TYPE_CHECKING:
    from specjax.api.loading import Setup


NEGATIVE, UNDECIDED = 3, 4  # exit statuses of a command that worked, and whose answer is not yes


def mesh_sizes(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*(\d{1,9})\s*", part) for part in text.split(",")]
    sizes = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(sizes) != len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form data=1,model=4")
    return sizes


def _gamma(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text) else text


# For each argument of `load`: what stands for its value, and its help.
_MODEL_OPTIONS = {
    "target": ("MODEL", f"hub id, folder or FILE.py:NAME (default: {DEFAULT_TARGET})"),
    "draft": (
        "MODEL",
        "hub id or folder of a model, a head or a block draft, lookup, history, mtp, self, none or "
        f"FILE.py:NAME (default: {DEFAULT_DRAFT} without --target, else none)",
    ),
    "gamma": ("N", "tokens drafted in each round, tree:DEPTH:TOP_K:NODES or FILE.py:NAME (default: auto)"),
    "lookup": (
        "KIND",
        "whose guess joins a draft's tree: true for lookup's, false or history (default: true)",
    ),
    "verifier": ("NAME", "token, block, coupled or FILE.py:NAME (default: coupled, or block with --gamma N)"),
    "dtype": ("TYPE", "bfloat16 or float32 (default: bfloat16)"),
    "draft_weights": ("FORM", "full, int8 or int4 (default: the fastest, or full with --gamma N)"),
    "draft_vocabulary": ("N", "draft only the first N tokens (default: all)"),
    "target_weights": ("FORM", "int8 or int4 changes the target's output (default: full)"),
    "processors": ("FILE.py:NAME", "of logits; may be repeated"),
    "prefix_cache": ("GIB", "for text that is prefilled once (default: {prefix_cache})"),
    "mesh": ("data=D,model=M", "or expert=E too (default: all devices, on model)"),
    "shard_draft": (None, "split the draft too, instead of copying it to each device"),
    "batch_size": ("N", "prompts decoded at once (default: {batch_size})"),
}
_TYPES = {
    "gamma": _gamma,
    "draft_vocabulary": int,
    "prefix_cache": float,
    "mesh": mesh_sizes,
    "batch_size": int,
}


def add_model_arguments(parser: argparse.ArgumentParser, batch_size: int = 8, prefix_cache: int = 1) -> None:
    group = parser.add_argument_group("models")
    for name, (metavar, about) in _MODEL_OPTIONS.items():
        flags = f"--{name.replace('_', '-')}", *["--processor"] * (name == "processors")
        how: dict[str, Any] = {"metavar": metavar, "type": _TYPES.get(name, str)} if metavar else {}
        action = "store_true" if not metavar else "append" if name == "processors" else "store"
        about = about.format(batch_size=batch_size, prefix_cache=prefix_cache)
        group.add_argument(*flags, action=action, default=None, help=about, **how)


def given(args: argparse.Namespace, *names: str) -> dict:
    """The options that were typed. The rest keep the library's defaults."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def model_arguments(args: argparse.Namespace) -> dict:
    defaults = {"target": DEFAULT_TARGET, "draft": DEFAULT_DRAFT} if args.target is None else {}
    return defaults | given(args, *_MODEL_OPTIONS)


def add_config_argument(parser: argparse.ArgumentParser, required: bool) -> None:
    help = "a Python file with get_config(); --config.KEY=VALUE overrides one of its keys"
    parser.add_argument("config", nargs=None if required else "?", metavar="CONFIG", help=help)


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser, required=False)
    add_model_arguments(parser, batch_size=1, prefix_cache=0)
    add = parser.add_argument_group("workload (a config has more keys)").add_argument
    add("--prompts", metavar="FILE", help="default: the built-in set")
    add("--temperature", type=float, metavar="T")
    add("--seed", type=int, metavar="N")


def study_arguments(args: argparse.Namespace) -> dict:
    return args.overrides | given(args, *_MODEL_OPTIONS, "prompts", "temperature", "seed")


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument_group("several hosts").add_argument, os.environ.get
    add("--distributed", action="store_true", help="find the other processes of a TPU pod, Slurm or MPI job")
    add("--coordinator", metavar="HOST:PORT", default=default("JAX_COORDINATOR_ADDRESS"), help="process 0")
    add("--num-processes", type=int, metavar="N", default=default("JAX_NUM_PROCESSES"))
    add("--process-id", type=int, metavar="I", default=default("JAX_PROCESS_ID"), help="from 0 to N - 1")


def join_hosts(args: argparse.Namespace, terminal: Terminal) -> None:
    import jax

    from specjax.engine import hosts

    if args.distributed or given(args, "coordinator", "num_processes", "process_id"):
        terminal.progress("Waiting for the other processes")
        address = args.coordinator, args.num_processes, args.process_id, args.distributed
        hosts.check_address(*address)
        terminal.has_peers = True
        hosts.join(*address)
        terminal.hide_native_output()
    terminal.process, terminal.has_peers = jax.process_index(), jax.process_count() > 1


def set_up(args: argparse.Namespace, terminal: Terminal) -> "Setup":
    """Only now is JAX imported, so that a mistake on the command line shows at once."""
    from specjax.kernels.cpu import build

    if build.is_wanted():
        build.in_background()
    from specjax.api.loading import Setup

    if "distributed" in args:
        join_hosts(args, terminal)
    keep_compiled_programs()
    return Setup(**model_arguments(args))


def keep_compiled_programs() -> None:
    """All of them, and not the loop's alone, as the process is ours."""
    from specjax.engine import program_cache

    program_cache.turn_on()
