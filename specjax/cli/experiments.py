"""The commands of `specjax.study`."""

import argparse
from pathlib import Path

from specjax import study
from specjax.cli import options
from specjax.cli.terminal import Terminal
from specjax.utils.errors import SpecjaxError

STATUS = {"reject": options.NEGATIVE, "inconclusive": options.UNDECIDED}


def check_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_study_arguments(parser)
    parser.add_argument("--seconds", type=float, metavar="S", help="how long to decode (default: 40)")


def check(args: argparse.Namespace, terminal: Terminal) -> None:
    """Measures a pair for about a minute: is it worth using, and at which gamma?"""
    options.keep_compiled_programs()
    predictions = study.check(args.config, **options.study_arguments(args) | options.given(args, "seconds"))
    terminal.write("\n\n".join(map(str, predictions)) + "\n")


def audit_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_study_arguments(parser)
    parser.add_argument("--tokens", type=int, metavar="N", help="to sample, at the least (default: 384)")
    parser.add_argument("--level", type=float, metavar="P", help="the false-alarm rate (default: 0.01)")
    parser.epilog = "The exit status is 3 if the audit fails."


def audit(args: argparse.Namespace, terminal: Terminal) -> int:
    """Tests that the output is really the target's, greedy and sampled."""
    options.keep_compiled_programs()
    found = study.audit(args.config, **options.study_arguments(args) | options.given(args, "tokens", "level"))
    terminal.write(f"{found}\n")
    return 0 if found.passed else options.NEGATIVE


def run_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_argument(parser, required=True)
    parser.add_argument("--out", required=True, metavar="DIR", help="the run's folder")
    options.add_host_arguments(parser)
    parser.epilog = "The exit status is 3 for reject and 4 for inconclusive."


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    """Runs an experiment config, or resumes it, and ends with its verdict."""
    options.join_hosts(args, terminal)
    from specjax.engine import hosts
    from specjax.study import folders, runner
    from specjax.study.report import overview

    options.keep_compiled_programs()
    finished = runner.run(args.config, args.out, **args.overrides)

    def show() -> int:
        terminal.write(overview([finished]))
        terminal.note(f"Report: {Path(args.out, folders.REPORT)}")
        return STATUS.get((finished.verdict or {}).get("outcome") or "", 0)

    return hosts.on_first(show)


def report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: DIR/report.html, or comparison.html for several runs",
    )
    parser.add_argument(
        "--export",
        type=Path,
        metavar="DIR",
        help="also write the main table there as Markdown and LaTeX, and the figures as PDF and SVG",
    )


def report(args: argparse.Namespace, terminal: Terminal) -> None:
    """Prints the tables of runs, side by side, and writes a page with their plots."""
    if args.out and args.out.suffix.lower() not in (".html", ".htm"):
        raise SpecjaxError(f"--out is {str(args.out)!r}; give a file name that ends in .html")
    if args.out and not args.out.parent.is_dir():
        raise SpecjaxError(f"there is no folder {str(args.out.parent)!r}; make it, or choose another --out")
    from specjax.study import folders, runs
    from specjax.study.report import export, overview, write_report

    loaded = [runs.load_run(folder) for folder in args.folders]
    path = args.out or (Path("comparison.html") if loaded[1:] else loaded[0].folder / folders.REPORT)
    try:
        write_report(loaded, path)  # first, as whoever reads the tables may stop early
        if args.export:
            export(loaded, args.export.expanduser())
    finally:
        terminal.write(overview(loaded))
    terminal.note(f"Report: {path}")


def share_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that `specjax run` wrote")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, for the copy")


def share(args: argparse.Namespace, terminal: Terminal) -> None:
    """Copies a run without its prompts and answers, so that it can be passed on."""
    shared = study.share(args.folder, args.out)
    terminal.note(f"Copy: {shared.folder}. It keeps the names of models, parts and categories")
