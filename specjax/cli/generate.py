"""Streams the target's answer to a prompt, or to each prompt in a file."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from specjax.cli import options
from specjax.cli.terminal import COLOURS, Terminal, painted
from specjax.inputs.prompt_files import read_prompts
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from specjax.api.loading import Setup
    from specjax.engine.outputs import RequestOutput

_DECODING = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def _token_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ids like 2,17") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    parser.add_argument(
        "--prompts", metavar="FILE", help="plain text (a prompt on each line), JSON or JSON Lines"
    )
    parser.add_argument("--raw", action="store_true", help="do not put text in the chat template")
    options.add_model_arguments(parser)
    options.add_host_arguments(parser)
    add = parser.add_argument_group("decoding").add_argument
    add("--max-new-tokens", type=int, metavar="N", help="default: 128")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="default: 0, which is off")
    add("--top-p", type=float, metavar="P", help="default: 1, which is off")
    add("--min-p", type=float, metavar="P", help="default: 0, which is off")
    add("--repetition-penalty", type=float, metavar="R", help="default: 1, which is off")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--stop", action="append", metavar="TEXT", help="end the answer before this text; may be repeated")
    add(
        "--eos-token-ids",
        action="extend",
        type=_token_ids,
        metavar="ID,ID",
        help="instead of the model's own",
    )
    add = parser.add_argument_group("output").add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print one JSON object for each prompt")
    add("--color", "--colour", action="store_true", help="show tokens as accepted, resampled or bonus")


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    if (args.prompt is None) == (args.prompts is None):
        raise SpecjaxError("give either a PROMPT in quotes or --prompts FILE")
    prompts, labels = [args.prompt], ["the prompt"]
    if args.prompts is not None:
        found = read_prompts(args.prompts)
        prompts, labels = (
            [item.prompt for item in found],
            [f"{args.prompts!r}: {item.where}" for item in found],
        )

    terminal.progress("Starting")
    from specjax.api.decoder import requests_for, start
    from specjax.api.loading import Setup
    from specjax.engine import hosts

    options.join_hosts(args, terminal)
    options.keep_compiled_programs()
    setup = Setup.with_defaults(**options.model_arguments(args))
    decoding = options.given(args, *_DECODING, "stop", "eos_token_ids", "raw")
    requests = requests_for(setup.target, prompts, labels, **decoding)
    hosts.require_agreement("prompts or settings", requests)  # now, and not only after the download
    engine = setup.engine(setup.load_models({}))

    outputs, progress = start(engine, setup.target, requests, setup.batch_size, streaming=not args.json)
    started = engine.clock()
    for number, output in enumerate(outputs, 1):
        if len(outputs) > 1 and not args.json:
            terminal.write(f"--- {number} of {len(outputs)} ---\n")
        terminal.progress(f"Answering prompt {number} of {len(outputs)}")
        _show(output, progress, args, terminal)
    legend = " | " + " ".join(painted(origin, origin) for origin in COLOURS) if args.color else ""
    terminal.note(_summary(outputs, engine.clock() - started, setup), legend)


def _show(
    output: "RequestOutput", progress: Iterator[None], args: argparse.Namespace, terminal: Terminal
) -> None:
    """Follows one output to its end. Later ones grow meanwhile, and wait their turn."""
    while True:
        for text, origin in () if args.json else output.take_pieces():
            terminal.write(text, origin if args.color else "plain")
        if output.finish_reason:
            break
        next(progress)
    result = output.result()
    if args.json:
        terminal.write(json.dumps(dataclasses.asdict(result)) + "\n")
    elif result.tokens and output.tokenizer is None:
        terminal.write(" ".join(map(str, result.tokens)))
    terminal.end_line()


def _summary(outputs: list["RequestOutput"], seconds: float, setup: "Setup") -> str:
    def total(name: str) -> float:
        return sum(getattr(output.stats, name) for output in outputs)

    tokens = sum(len(output.tokens) for output in outputs)
    decoding = seconds - total("prefill_seconds")  # not the rows' sum, as a batch shares its rounds
    parts = [f"{tokens} tokens in {decoding:.1f} s"]
    if tokens:
        parts += [f"{tokens / decoding:.1f} tokens/s", f"{tokens / total('rounds'):.2f} per round"]
    if total("proposed") and setup.gamma != "auto":  # most of a tree cannot be accepted
        parts.append(f"{total('accepted') / total('proposed'):.0%} of drafts accepted")
    if setup.gamma and total("plain_rounds"):
        parts.append(
            f"fell back to plain decoding in {total('plain_rounds') / total('rounds'):.0%} of rounds"
        )
    if setup.target_format.bits:
        parts.append(f"exact for the {setup.target_format.bits}-bit target")
    parts.append(f"prefill {total('prefill_seconds'):.1f} s")
    if cut_short := sum(output.finish_reason == "length" for output in outputs):
        parts.append("hit the length limit" if len(outputs) == 1 else f"{cut_short} hit the length limit")
    return " | ".join(parts)
