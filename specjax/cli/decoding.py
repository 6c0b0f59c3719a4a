"""What `generate` and `chat` share: the options of `Decoder.generate`, and the showing of its answers."""

import argparse
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specjax.cli import options
from specjax.cli.terminal import COLOURS, Terminal, painted
from specjax.engine.sampling_params import OPTIONS
from specjax.utils.errors import brief
from specjax.utils.files import MAX_RECORD_BYTES, Json

if TYPE_CHECKING:
    from specjax.api.loading import Setup
    from specjax.engine.outputs import RequestOutput


def _token_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ids like 2,17") from None


def _json_object(text: str) -> Json:
    """As it is typed, or in the file that it names."""
    try:
        if os.path.isfile(text) and os.path.getsize(text) > MAX_RECORD_BYTES:
            raise ValueError(f"it is over {MAX_RECORD_BYTES:,} bytes")
        if not isinstance(
            value := json.loads(Path(text).read_bytes() if os.path.isfile(text) else text), dict
        ):
            raise ValueError("it is no object")
    except (OSError, ValueError, RecursionError) as error:
        cause = f"{text!r:.80} is neither a JSON object nor a file that holds one ({brief(error)})"
        raise argparse.ArgumentTypeError(cause) from None
    return value


def _logit_bias(text: str) -> dict[int, float]:
    try:
        pairs = (pair.replace(":", "=").replace('"', "").split("=") for pair in text.strip("{} ").split(","))
        return {int(token): float(bias) for token, bias in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not of the form 17=-100,42=2.5") from None


def seed(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


# How those options are typed that are not plain numbers.
_FLAGS: dict[str, dict[str, Any]] = {
    "seed": {"type": seed, "metavar": "N"},
    "stop": {"action": "append", "metavar": "TEXT"},
    "eos_token_ids": {"action": "extend", "type": _token_ids, "metavar": "ID,ID"},
    "raw": {"action": "store_true"},
    "json_schema": {"type": _json_object, "metavar": "JSON|FILE"},
    "regex": {"metavar": "PATTERN"},
    "logit_bias": {"type": _logit_bias, "metavar": "ID=BIAS,..."},
    "system": {"metavar": "TEXT"},
    "chat_template_kwargs": {"type": _json_object, "metavar": "JSON|FILE"},
    "separate_reasoning": {"action": argparse.BooleanOptionalAction},
    "use_generation_config": {"action": argparse.BooleanOptionalAction},
    "logprobs_mode": {"choices": ("raw", "processed")},
    "trace": {"action": "store_true"},
    "on_error": {"choices": ("raise", "skip"), "default": "raise"},
}


def add_arguments(
    parser: argparse.ArgumentParser, max_new_tokens: int, without: Collection[str] = ()
) -> None:
    """A flag for each field of `SamplingParams`."""
    group = parser.add_argument_group("decoding")
    for name in (name for name in OPTIONS if name not in without):
        about, limits = OPTIONS[name].metadata.values()
        how = _FLAGS.get(name) or (
            {"type": int, "metavar": "N"} if limits[0] else {"type": float, "metavar": "X"}
        )
        group.add_argument(f"--{name.replace('_', '-')}", *["-n"] * (name == "n"), help=about, **how)
    parser.set_defaults(max_new_tokens=max_new_tokens)


def given(args: argparse.Namespace) -> dict:
    return options.given(args, *OPTIONS.keys() & vars(args).keys())


def show(output: "RequestOutput", progress: Iterator[None], terminal: Terminal, colour: bool) -> None:
    """Follows one output to its end. Later ones grow meanwhile, and wait their turn."""
    thought = ""
    while True:
        shown, thought = len(thought), output.reasoning or ""
        terminal.think(thought[shown:])
        for text, origin in output.take_pieces():
            terminal.write(text, origin if colour else "plain")
        if output.finish_reason:
            break
        next(progress)
    if output.tokens and output.tokenizer is None:
        terminal.write(" ".join(map(str, output.tokens)))
    terminal.end_line()


def summarise(
    outputs: list["RequestOutput"], seconds: float, setup: "Setup", terminal: Terminal, colour: bool
) -> None:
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
    if total("cached_tokens"):
        parts.append(f"{total('cached_tokens')} of {total('prompt_tokens')} prompt tokens reused")
    if outputs and (params := outputs[0].request.params).temperature:
        parts.append(f"seed {params.seed}")
    if cut_short := sum(output.finish_reason == "length" for output in outputs):
        parts.append("hit the length limit" if len(outputs) == 1 else f"{cut_short} hit the length limit")
    if skipped := sum(output.finish_reason == "error" for output in outputs):
        parts.append(f"{skipped} skipped")
    legend = " | " + " ".join(painted(origin, origin) for origin in COLOURS) if colour else ""
    terminal.note(" | ".join(parts), legend)
