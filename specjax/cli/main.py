"""Parses the command line, runs a command, and turns its outcome into an exit status."""

import argparse
import gc
import importlib.metadata
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NoReturn

from specjax.cli import bench, chat, distill, experiments, generate, plan
from specjax.cli.terminal import Terminal
from specjax.inputs import config_files
from specjax.utils import termination
from specjax.utils.errors import SpecjaxError, brief

# For each: what adds its arguments, and what runs it, whose docstring or module's is its summary.
COMMANDS: dict[str, tuple[Callable, Callable]] = {
    "generate": (generate.add_arguments, generate.run),
    "chat": (chat.add_arguments, chat.run),
    "check": (experiments.check_arguments, experiments.check),
    "audit": (experiments.audit_arguments, experiments.audit),
    "run": (experiments.run_arguments, experiments.run),
    "report": (experiments.report_arguments, experiments.report),
    "share": (experiments.share_arguments, experiments.share),
    "distill": (distill.add_arguments, distill.run),
    "plan": (plan.add_arguments, plan.run),
    "bench": (bench.add_arguments, bench.run),
}
FAILED, USER_ERROR, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SpecjaxError(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a new flag must not change what an old command line means.
    parser = _Parser(prog="specjax", description="Exact speculative decoding in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=importlib.metadata.version("specjax"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, run) in COMMANDS.items():
        summary = run.__doc__ or sys.modules[run.__module__].__doc__
        add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    takes_config = bool(argv) and argv[0] in ("check", "audit", "run", "distill")
    others, overrides = config_files.split_overrides(argv) if takes_config else (argv, {})
    if misplaced := overrides.keys() & {"config", "out"}:
        raise SpecjaxError(f"the config has no key {min(misplaced)!r}; see `specjax {argv[0]} --help`")
    args, unknown = _parser().parse_known_args(others)
    if unknown:
        remedy = "set a config's key with --config.KEY=VALUE" if takes_config else "see `specjax --help`"
        raise SpecjaxError(f"unrecognized arguments: {' '.join(unknown)}; {remedy}")
    args.overrides = {key: config_files.parse_value(text) for key, text in overrides.items()}
    return args


def _run_interruptibly(args: argparse.Namespace, terminal: Terminal) -> int:
    """Works on another thread, as Python cannot act on Ctrl-C while its main thread is inside XLA."""
    outcome: Future[int | None] = Future()

    def work() -> None:
        try:
            terminal.progress("Starting")
            outcome.set_result(COMMANDS[args.command][1](args, terminal))
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while worker.is_alive():
        worker.join(0.2)
    return outcome.result() or 0


def main(argv: Sequence[str] | None = None) -> int:
    # Imports and tracing make objects that live on, and each collection walks them.
    gc.set_threshold(100_000, 20, 20)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with Terminal() as terminal, termination.listening():
        try:
            return _run_interruptibly(_parse(sys.argv[1:] if argv is None else argv), terminal)
        except BrokenPipeError:
            os._exit(BROKEN_PIPE)
        except termination.Terminated:
            terminal.note("specjax: terminated, with the work saved; the same command resumes it")
            raise
        except KeyboardInterrupt:
            terminal.note("specjax: interrupted")
            os._exit(INTERRUPTED)  # an orderly exit would wait for the device
        except SpecjaxError as error:
            terminal.error(str(error))
            if terminal.has_peers:
                os._exit(USER_ERROR)  # an orderly exit would wait for them
            return USER_ERROR
        except Exception as error:
            if not terminal.has_peers:
                raise
            if isinstance(error, sys.modules["jax"].errors.JaxRuntimeError) or "Gloo" in str(error):
                terminal.error(f"{brief(error)}; did another process fail?")
            else:
                traceback.print_exc()
            os._exit(FAILED)
