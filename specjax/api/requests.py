"""Checks what a caller asked for, and turns it into one request for each prompt. Needs no weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.api.prompts import Prompt, as_list, encode, token_ids
from specjax.engine.request import Request
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.values import checked_number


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


def make_requests(
    model: Checkpoint,
    prompts: str | Sequence[Prompt],
    *,
    stop: object,
    eos_token_ids: object,
    raw: bool,
    labels: Sequence[str] = (),
    **numeric: object,
) -> list[Request]:
    """Takes the arguments of `Decoder.generate`. `labels` name the prompts in errors."""
    items = [prompts] if isinstance(prompts, str) else as_list(prompts)
    if items is None:
        raise SpecjaxError(f"prompts is {prompts!r:.80}; give a string, or a list of prompts")
    columns = {name: _per_prompt(name, value, len(items)) for name, value in numeric.items()}
    budgets, seeds = columns.pop("max_new_tokens"), columns.pop("seed")
    one_seed = as_list(numeric["seed"]) is None
    stop = _stop_strings(stop, model)
    ends = model.end_tokens if eos_token_ids is None else as_list(eos_token_ids)
    ends = tuple(token_ids([eos_token_ids] if ends is None else list(ends), model.config.vocabulary))

    requests = []
    for index, item in enumerate(items):
        try:
            prompt = encode(item, model, raw)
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
