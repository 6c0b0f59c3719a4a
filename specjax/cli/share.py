"""Copies a run without its prompts and answers, so that it can be passed on."""

import argparse

from specjax.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that `specjax run` wrote")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, for the copy")


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    terminal.progress("Reading")
    from specjax.study.sharing import share

    shared = share(args.folder, args.out)
    terminal.note(f"Copy: {shared.folder}. It keeps the names of models, parts and categories")
