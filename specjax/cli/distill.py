"""Trains a draft for a target, or resumes or extends that, and measures the gain."""

import argparse

from specjax.cli import options
from specjax.cli.plan import memory_lines
from specjax.cli.terminal import Terminal
from specjax.utils.errors import SpecjaxError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_argument(parser, required=False)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--out", metavar="DIR", help="the run's folder; DIR/draft is then a valid --draft")
    add(
        "--topology",
        metavar="SLICE",
        help="only compile the training step, for chips such as h100:8 or v5e:2x4",
    )
    options.add_host_arguments(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    if args.topology is not None:
        if args.distributed:
            raise SpecjaxError("--topology compiles in one process; leave out --distributed")
        from specjax.distill.planning import make_plan

        title, needs, room = make_plan(args.config, args.topology, args.overrides)
        fits = sum(needs.values()) <= room
        terminal.write("\n".join([title, *memory_lines(needs, fits, room)]) + "\n")
        if not fits:
            raise SpecjaxError("it does not fit; use fewer train.rows, a shorter train.length or more chips")
        return
    options.join_hosts(args, terminal)
    from specjax.distill import results, runner

    options.keep_compiled_programs()
    finished = runner.run(args.config, args.out, **args.overrides)
    terminal.write(f"{finished}\n")
    if isinstance(finished, results.Sweep):
        terminal.note(f"Figure: {finished.folder / results.FIGURE}")
    for each in finished.runs if isinstance(finished, results.Sweep) else [finished]:
        terminal.note(f"Draft: {each.draft}")
