"""Checks what a caller asked for, and turns it into one request for each prompt. Needs no weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.engine.request import Request
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError, brief
from specjax.utils.values import checked_number, is_integer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_CHARACTERS_PER_TOKEN = 256  # longer than any token, so that a huge text is refused without tokenizing it


def _as_list(value: Any) -> list[Any] | None:
    """The items of a list, tuple or array; None for anything else."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else None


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
        if not is_integer(token) or not 0 <= token < vocabulary:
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
