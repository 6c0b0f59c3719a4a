"""Measures a pair for about a minute: is it worth using, and at which gamma?"""

import argparse

from specjax.cli import options
from specjax.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_study_arguments(parser)
    parser.add_argument("--seconds", type=float, metavar="S", help="how long to decode (default: 40)")


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    terminal.progress("Starting")
    from specjax.study.checking import check

    options.keep_compiled_programs()
    predictions = check(args.config, **options.study_arguments(args) | options.given(args, "seconds"))
    terminal.write("\n\n".join(map(str, predictions)) + "\n")
