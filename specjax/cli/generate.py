"""Streams the target's answer to a prompt, or to each prompt in a file."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from specjax.cli import decoding, options
from specjax.cli.terminal import Terminal
from specjax.inputs.prompt_files import FilePrompt, read_prompts
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import without_nan

if TYPE_CHECKING:
    from specjax.engine.outputs import RequestOutput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT")
    add("--prompts", metavar="FILE", help="text (a prompt on each line), JSON, JSON Lines or a table")
    add("--column", metavar="NAME", help="the prompts' column, or a template such as '{question} {choices}'")
    options.add_model_arguments(parser)
    options.add_host_arguments(parser)
    decoding.add_arguments(parser, max_new_tokens=128)
    output = parser.add_argument_group("output")
    add = output.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print one JSON object for each answer")
    add("--color", "--colour", action="store_true", help="show tokens as accepted, resampled or bonus")


def _show_json(
    output: "RequestOutput", progress: Iterator[None], terminal: Terminal, where: str | None
) -> None:
    while not output.finish_reason:
        next(progress)
    fields = dataclasses.asdict(result := output.result()) | {"where": where, "_pieces": None, "_own": None}
    if result.trace is not None:
        fields["trace"] = without_nan(result.trace.to_dict("records"))
    terminal.write(json.dumps({name: value for name, value in fields.items() if value is not None}) + "\n")


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    if (args.prompt is None) == (args.prompts is None):
        raise SpecjaxError("give either a PROMPT in quotes or --prompts FILE")
    if args.column is not None and args.prompts is None:
        raise SpecjaxError("--column names a column of a file; give that with --prompts")
    if (args.logprobs is not None or args.trace) and not args.json:
        raise SpecjaxError(
            f"plain text has no place for --{'trace' if args.trace else 'logprobs'}; add --json"
        )
    prompts, labels, found = [args.prompt], ["the prompt"], list[FilePrompt]()
    if args.prompts is not None:
        found = read_prompts(args.prompts, args.column, args.on_error)
        prompts, labels = [x.prompt for x in found], [f"{args.prompts!r}: {x.where}" for x in found]
        if longer := sum(bool(x.follow_ups) for x in found):
            terminal.note(f"{longer} record(s) have later turns, which only `specjax run` asks")

    setup = options.set_up(args, terminal)
    from specjax.api.requests import agreed_requests

    requests = agreed_requests(setup.target, prompts, labels, **decoding.given(args))  # before any download
    setup.prefix_cache *= len(requests) > 1
    outputs, progress = setup.load()._start(requests, streaming=not args.json)
    started = setup.runtime.clock()
    for number, output in enumerate(outputs, 1):
        if len(outputs) > 1 and not args.json:
            terminal.write(f"--- {number} of {len(outputs)} ---\n")
        if output.request.error:
            terminal.note(f"Skipped {output.request.error}")
        terminal.progress(f"Answering prompt {number} of {len(outputs)}")
        if args.json:
            where = found[(number - 1) // (args.n or 1)].where if found else None
            _show_json(output, progress, terminal, where)
        else:
            decoding.show(output, progress, terminal, args.color)
    decoding.summarise(outputs, setup.runtime.clock() - started, setup, terminal, args.color)
