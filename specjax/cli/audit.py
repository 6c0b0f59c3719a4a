"""Tests that the output is really the target's, greedy and sampled."""

import argparse

from specjax.cli import options
from specjax.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_study_arguments(parser)
    parser.add_argument("--tokens", type=int, metavar="N", help="to sample, at the least (default: 384)")
    parser.add_argument("--level", type=float, metavar="P", help="the false-alarm rate (default: 0.01)")
    parser.epilog = "The exit status is 3 if the audit fails."


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    terminal.progress("Starting")
    from specjax.study.auditing import audit

    options.keep_compiled_programs()
    found = audit(args.config, **options.study_arguments(args) | options.given(args, "tokens", "level"))
    terminal.write(f"{found}\n")
    return 0 if found.passed else options.NEGATIVE
