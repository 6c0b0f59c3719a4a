"""Checks what a caller asked for, and turns it into one request for each prompt. Needs no weights."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError, brief

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

# name: (whole numbers only, least, most)
_RANGES: dict[str, tuple[bool, float, float]] = {
    "max_new_tokens": (True, 0, math.inf),
    "temperature": (False, 0, 1e6),
    "top_k": (True, 0, 2**31 - 1),
    "top_p": (False, 1e-30, 1),
    "min_p": (False, 0, 1),
    "repetition_penalty": (False, 1e-6, 1e6),
    "seed": (True, 0, math.inf),
    "gamma": (True, 0, 64),
    "batch_size": (True, 1, 2**16),
}
_CHARACTERS_PER_TOKEN = 256  # longer than any token, so that a huge text is refused without tokenizing it


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    budget: int  # new tokens, already cut to the context
    settings: Mapping[str, float]  # the fields of `sampling.Settings`
    seed: tuple[int, ...]  # two 32-bit words
    end_tokens: tuple[int, ...]
    stop: tuple[str, ...]


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _as_list(value: Any) -> list[Any] | None:
    """The items of a list, tuple or array; None for anything else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else None


def checked_number(name: str, value: Any, limits: tuple[bool, float, float] | None = None) -> Any:
    whole, least, most = limits or _RANGES[name]
    is_number = (
        _is_integer(value) if whole else isinstance(value, numbers.Real) and not isinstance(value, bool)
    )
    if not is_number or not least <= value <= most:
        span = f"from {least:g} " + ("up" if most == math.inf else f"to {most:,.0f}")
        raise SpecjaxError(f"{name} is {value!r:.80}; give a {'whole ' * whole}number {span}")
    return int(value) if whole else float(value)


def checked_gamma(value: Any) -> int | str:
    if isinstance(value, str) and value == "auto":
        return value
    try:
        return checked_number("gamma", value)
    except SpecjaxError as error:
        raise SpecjaxError(f"{error}, or 'auto'") from None


def _per_prompt(name: str, value: Any, prompts: int) -> list[Any]:
    values = _as_list(value)
    if values is None:
        return [checked_number(name, value)] * prompts
    if len(values) != prompts:
        raise SpecjaxError(
            f"{name} has {len(values)} values for {prompts} prompt(s); give one, or one for each"
        )
    return [checked_number(name, item) for item in values]


def _token_ids(ids: list[Any], vocabulary: int) -> list[int]:
    for token in ids:
        if not _is_integer(token) or not 0 <= token < vocabulary:
            raise SpecjaxError(
                f"{token!r:.80} is not a token id; give whole numbers from 0 to {vocabulary - 1}"
            )
    return [int(token) for token in ids]


def _stop_strings(stop: Any, model: Checkpoint) -> tuple[str, ...]:
    strings = [] if stop is None else _as_list(stop)
    strings = [stop] if strings is None else strings
    if not all(isinstance(string, str) and string for string in strings):
        raise SpecjaxError(f"stop is {stop!r:.80}; give a string, or a list of strings, and none empty")
    if strings and model.tokenizer is None:
        raise SpecjaxError(f"{model.name!r} has no tokenizer to find stop strings with; use eos_token_ids")
    return tuple(strings)


def _chat_text(messages: list[Any], model: Checkpoint) -> str:
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(k), str) for k in ("role", "content")
        ):
            raise SpecjaxError(f"{message!r:.80} is not a chat message; give text under 'role' and 'content'")
    if not any(message["content"].strip() for message in messages):
        raise SpecjaxError("every message is empty; write something")
    if not model.tokenizer.chat_template:
        raise SpecjaxError(f"{model.name!r} has no chat template; give the prompt as plain text")
    try:
        return model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template can raise anything
        raise SpecjaxError(f"the chat template refused it ({brief(error)}); change the messages") from None


def _encode(prompt: Any, model: Checkpoint, raw: bool) -> list[int]:
    items, context = _as_list(prompt), model.config.context
    if items is None and not isinstance(prompt, str):
        raise SpecjaxError(
            f"{prompt!r:.80} is not a prompt; give a list of strings, chats or lists of token ids"
        )
    if items == [] or (items is None and not (prompt if raw else prompt.strip())):
        raise SpecjaxError("it is empty; write something")
    if items is not None and not isinstance(items[0], Mapping):
        return _token_ids(items, model.config.vocabulary)
    if model.tokenizer is None:
        raise SpecjaxError(f"{model.name!r} has no tokenizer; give token ids, or add tokenizer.json")
    if items is None and model.tokenizer.chat_template and not raw:
        items = [{"role": "user", "content": prompt}]
    text = prompt if items is None else _chat_text(items, model)
    if len(text) > context * _CHARACTERS_PER_TOKEN:
        raise ContextError(
            f"its {len(text):,} characters are beyond the context of {context:,} tokens; shorten it"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecjaxError("it is not valid Unicode; give UTF-8 text") from None
    # A chat template writes its own special tokens.
    ids = model.tokenizer.encode(text, add_special_tokens=items is None, verbose=False)
    if not ids:
        raise SpecjaxError("the tokenizer finds no tokens in it; write something")
    return _token_ids(ids, model.config.vocabulary)


def make_requests(
    model: Checkpoint,
    prompts: Any,
    *,
    stop: Any,
    eos_token_ids: Any,
    raw: bool,
    labels: Sequence[str] = (),
    **numeric: Any,
) -> list[Request]:
    """Takes the arguments of `Decoder.generate`. `labels` name the prompts in errors."""
    items = [prompts] if isinstance(prompts, str) else _as_list(prompts)
    if items is None:
        raise SpecjaxError(f"prompts is {prompts!r:.80}; give a string, or a list of prompts")
    columns = {name: _per_prompt(name, value, len(items)) for name, value in numeric.items()}
    budgets, seeds = columns.pop("max_new_tokens"), columns.pop("seed")
    one_seed = _as_list(numeric["seed"]) is None
    stop = _stop_strings(stop, model)
    ends = model.end_tokens if eos_token_ids is None else _as_list(eos_token_ids)
    ends = tuple(_token_ids([eos_token_ids] if ends is None else list(ends), model.config.vocabulary))

    requests = []
    for index, item in enumerate(items):
        try:
            prompt = _encode(item, model, raw)
            room = model.config.context - len(prompt)
            if room < 1:
                raise ContextError(
                    f"its {len(prompt):,} tokens leave no room in the context of {model.config.context:,}; "
                    "shorten it"
                )
        except SpecjaxError as error:
            raise type(error)(f"{labels[index] if labels else f'prompt {index + 1}'}: {error}") from None
        stream = np.random.SeedSequence(seeds[index], spawn_key=(index if one_seed else 0,))
        settings = {name: column[index] for name, column in columns.items()}
        seed = tuple(stream.generate_state(2).tolist())
        requests.append(Request(prompt, min(budgets[index], room), settings, seed, ends, stop))
    return requests
