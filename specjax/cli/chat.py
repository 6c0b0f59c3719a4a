"""Holds a conversation: a message on each line, until /exit or the end of the input."""

import argparse
import io
import itertools
import sys
from collections.abc import Iterator

from specjax.cli import decoding, options
from specjax.cli.terminal import Terminal
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.files import Json

HELP = "/undo takes back a turn, /clear starts again, and /exit leaves. A final \\ joins the next line."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--color", "--colour", action="store_true", help="show tokens as accepted, resampled or bonus"
    )
    options.add_model_arguments(parser, batch_size=1)
    decoding.add_arguments(
        parser, max_new_tokens=1024, without=("raw", "n", "logprobs", "logprobs_mode", "trace", "on_error")
    )


def _typed_messages(terminal: Terminal) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a bad byte is a mistake in its own message
    lines: list[str] = []
    while True:
        if sys.stdin.isatty():
            terminal.write("" if lines else "\n")  # which also stops any spinner
            print("... " if lines else ">>> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        line = line.rstrip("\r\n")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []
    yield "\n".join(lines)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    if args.batch_size not in (None, 1):
        raise SpecjaxError("a chat has one answer at a time; leave out --batch-size")
    setup = options.set_up(args, terminal)
    from specjax.api.requests import agreed_requests, requests_for

    asked, chat = decoding.given(args), list[Json]()
    # So that a mistake in the options shows before the weights are fetched.
    (trial,) = agreed_requests(setup.target, [{"role": "user", "content": "Hi"}], ["the chat"], **asked)
    seeds = itertools.count(
        trial.params.seed or 0
    )  # the first repeats the chat, and a turn after /undo differs
    decoder, clock = setup.load(), setup.runtime.clock
    if sys.stdin.isatty():
        terminal.note(HELP)

    for message in filter(str.strip, _typed_messages(terminal)):
        command = message.strip().lower()
        if command in ("/exit", "/quit"):
            return
        if command in ("/undo", "/clear"):
            chat = chat[:-2] if command == "/undo" else []
        elif command.startswith("/") and command[1:].isalpha():
            terminal.note(HELP)
        else:
            turn = [*chat, {"role": "user", "content": message}]
            try:
                requests = requests_for(setup.target, [turn], ["the chat"], **asked | {"seed": next(seeds)})
            except SpecjaxError as error:
                if not sys.stdin.isatty():
                    raise  # a script's later lines would not fit what went before
                terminal.error(
                    f"{error}, with /undo or /clear" if isinstance(error, ContextError) else str(error)
                )
                continue
            (output,), progress = decoder._start(requests, streaming=True)
            started = clock()
            decoding.show(output, progress, terminal, args.color)
            for _ in progress:  # to its end, where it may warn
                pass
            decoding.summarise([output], clock() - started, setup, terminal, args.color)
            chat = [*turn, {"role": "assistant", "content": output.result().text}]
