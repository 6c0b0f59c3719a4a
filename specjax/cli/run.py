"""Runs an experiment config, or resumes it, and ends with its verdict."""

import argparse
from pathlib import Path

from specjax.cli import options
from specjax.cli.terminal import Terminal

STATUS = {"reject": options.NEGATIVE, "inconclusive": options.UNDECIDED}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_argument(parser, required=True)
    parser.add_argument("--out", required=True, metavar="DIR", help="the run's folder")
    options.add_host_arguments(parser)
    parser.epilog = "The exit status is 3 for reject and 4 for inconclusive."


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    terminal.progress("Starting")
    options.join_hosts(args, terminal)
    from specjax.engine import hosts
    from specjax.study import folders, runner, tables

    options.keep_compiled_programs()
    finished = runner.run(args.config, args.out, **args.overrides)

    def show() -> int:
        terminal.write(tables.overview([finished]))
        terminal.note(f"Report: {Path(args.out, folders.REPORT)}")
        return STATUS.get((finished.verdict or {}).get("outcome") or "", 0)

    return hosts.on_first(show)
