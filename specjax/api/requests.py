"""Checks what a caller asked for, and turns it into one request for each prompt. Needs no weights."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.api.chats import checked_variables
from specjax.api.prompts import Prompt, as_list, as_prompts, encode, is_chat, token_ids
from specjax.engine import hosts
from specjax.engine.request import Request
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.values import checked_number, choice

_OFFER = '(or skip such prompts: on_error="skip", --on-error skip)'


def _per_prompt(name: str, value: object, prompts: int) -> list[Any]:
    values = as_list(value)
    if values is None:
        return [checked_number(name, value)] * prompts
    if len(values) != prompts:
        raise SpecjaxError(
            f"{name} has {len(values)} values for {prompts} prompt(s); give one, or one for each"
        )
    return [checked_number(name, item) for item in values]


def _stop_strings(stop: object, model: Checkpoint) -> tuple[str, ...]:
    strings = [] if stop is None else as_list(stop)
    strings = [stop] if strings is None else strings
    if not all(isinstance(string, str) and string for string in strings):
        raise SpecjaxError(f"stop is {stop!r:.80}; give a string, or a list of strings, and none empty")
    if strings and model.tokenizer is None:
        raise SpecjaxError(f"{model.name!r} has no tokenizer to find stop strings with; use eos_token_ids")
    return tuple(strings)


def _end_tokens(given: object, model: Checkpoint, for_chat: bool) -> tuple[int, ...]:
    own = model.chat_end_tokens if for_chat else model.end_tokens
    ends = own if given is None else as_list(given)
    return tuple(token_ids([given] if ends is None else list(ends), model.config.vocabulary))


def _with_room(prompt: list[int], model: Checkpoint) -> list[int]:
    if len(prompt) >= (context := model.config.context):
        raise ContextError(
            f"its {len(prompt):,} tokens leave no room in the context of {context:,}; shorten it"
        )
    return prompt


def make_requests(
    model: Checkpoint,
    prompts: Prompt | Sequence[Prompt],
    *,
    seed: object,
    stop: object,
    eos_token_ids: object,
    raw: bool,
    system: str | None,
    chat_template_kwargs: object,
    on_error: str,
    labels: Sequence[str] = (),
    **numeric: object,
) -> list[Request]:
    """Takes the arguments of `Decoder.generate`. `labels` name the prompts in errors."""
    items, skips = as_prompts(prompts), choice("on_error", on_error, ("raise", "skip")) == "skip"
    if seed is None:
        seed = hosts.exchange(secrets.randbits(53))[0]  # JSON's readers keep 53 bits
    columns = {name: _per_prompt(name, value, len(items)) for name, value in numeric.items()}
    budgets, seeds = columns.pop("max_new_tokens"), _per_prompt("seed", seed, len(items))
    has_one_seed = as_list(seed) is None
    stop, variables = _stop_strings(stop, model), checked_variables(chat_template_kwargs)
    chats = [is_chat(item, model, raw) for item in items]
    ends = {for_chat: _end_tokens(eos_token_ids, model, for_chat) for for_chat in {False, *chats}}

    requests = []
    for index, item in enumerate(items):
        try:
            prompt, failure = _with_room(encode(item, model, raw, system, variables), model), None
        except SpecjaxError as error:
            prompt, failure = [], f"{labels[index] if labels else f'prompt {index + 1}'}: {error}"
            if not skips:
                raise type(error)(f"{failure} {_OFFER}" if len(items) > 1 else failure) from None
        stream = np.random.SeedSequence(seeds[index], spawn_key=(index if has_one_seed else 0,))
        settings = {name: column[index] for name, column in columns.items()}
        budget = 0 if failure else min(budgets[index], model.config.context - len(prompt))
        words = tuple(stream.generate_state(2).tolist())
        requests.append(
            Request(prompt, budget, settings, words, ends[chats[index]], stop, failure, seeds[index])
        )
    return requests
