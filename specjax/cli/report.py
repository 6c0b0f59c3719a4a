"""Prints the tables of runs, side by side, and writes a page with their plots."""

import argparse
from pathlib import Path

from specjax.cli.terminal import Terminal
from specjax.utils.errors import SpecjaxError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: DIR/report.html, or comparison.html for several runs",
    )


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    if args.out and args.out.suffix.lower() not in (".html", ".htm"):
        raise SpecjaxError(f"--out is {str(args.out)!r}; give a file name that ends in .html")
    if args.out and not args.out.parent.is_dir():
        raise SpecjaxError(f"there is no folder {str(args.out.parent)!r}; make it, or choose another --out")
    terminal.progress("Reading")
    from specjax.study import folders, report, runs, tables

    loaded = [runs.load_run(folder) for folder in args.folders]
    path = args.out or (Path("comparison.html") if loaded[1:] else loaded[0].folder / folders.REPORT)
    try:
        report.write_report(loaded, path)  # first, as whoever reads the tables may stop early
    finally:
        terminal.write(tables.overview(loaded))
    terminal.note(f"Report: {path}")
