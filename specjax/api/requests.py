"""Checks what a caller asked for, and turns it into one request for each result. Needs no weights."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from specjax.api import generation_configs
from specjax.api.chats import checked_variables
from specjax.api.prompts import (
    Prompt,
    as_list,
    as_prompts,
    awaits_assistant,
    count_of,
    encode,
    is_chat,
    token_ids,
)
from specjax.core.logprobs import MOST_TOP
from specjax.engine import hosts
from specjax.engine.request import Request
from specjax.engine.thoughts import marks_after
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.values import Limits, checked_number, choice, flag, is_integer

_OFFER = '(or skip such prompts: on_error="skip", --on-error skip)'


_LIMITS: dict[str, Limits] = {
    "presence_penalty": (False, -1e6, 1e6),
    "frequency_penalty": (False, -1e6, 1e6),
    "min_new_tokens": (True, 0, 2**31 - 1),
}
MOST_SAMPLES, MOST_RESULTS = 2**16, 2**20
MOST_STOP_CHARACTERS = 2**14  # in all; each token is held against each start of each


def _per_prompt(name: str, value: object, prompts: int) -> list[Any]:
    values = as_list(value)
    if values is None:
        return [checked_number(name, value, _LIMITS.get(name))] * prompts
    if len(values) != prompts:
        raise SpecjaxError(
            f"{name} has {len(values)} values for {prompts} prompt(s); give one, or one for each"
        )
    return [checked_number(name, item, _LIMITS.get(name)) for item in values]


def _stop_strings(stop: object, model: Checkpoint) -> tuple[str, ...]:
    strings = as_list(stop)
    strings = [stop] if strings is None else strings
    if not all(isinstance(string, str) and string for string in strings):
        raise SpecjaxError(f"stop is {stop!r:.80}; give a string, or a list of strings, and none empty")
    if (length := sum(map(len, strings))) > MOST_STOP_CHARACTERS:
        raise SpecjaxError(f"stop has {length:,} characters; give at most {MOST_STOP_CHARACTERS:,} in all")
    if strings and model.tokenizer is None:
        raise SpecjaxError(f"{model.name!r} has no tokenizer to find stop strings with; use eos_token_ids")
    return tuple(strings)


def _end_tokens(given: object, model: Checkpoint, for_chat: bool) -> tuple[int, ...]:
    own = model.chat_end_tokens if for_chat else model.end_tokens
    ends = own if given is None else as_list(given)
    return tuple(token_ids([given] if ends is None else list(ends), model.config.vocabulary))


def _logit_bias(given: object, model: Checkpoint) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise SpecjaxError(f"logit_bias is {given!r:.80}; give a dict from token ids to numbers")
    # JSON's keys are text.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in given or {}]
    values = (
        x if x == -math.inf else checked_number("a logit_bias", x, (False, -1e9, 1e9))
        for x in (given or {}).values()
    )
    return dict(zip(token_ids(keys, model.config.vocabulary), values, strict=True))


def _models_own(model: Checkpoint, is_followed: bool, is_sampled: bool) -> dict[str, Any]:
    """The options that its generation config sets."""
    try:
        config = model.generation_config if is_followed else {}
        own = generation_configs.options_of(config, model.end_tokens, is_sampled)
        # transformers passes over an id beyond the vocabulary.
        size = model.config.vocabulary
        known = {x: bias for x, bias in own["logit_bias"].items() if not (is_integer(x) and x >= size)}
        return own | {"logit_bias": _logit_bias(known, model)}
    except SpecjaxError as error:
        remedy = "remove it there, or give use_generation_config=False (--no-use-generation-config)"
        raise SpecjaxError(f"in the generation config of {model.name!r}, {error}; {remedy}") from None


def _grammars(json_schema: object, regex: object, prompts: int) -> list[tuple[object, object]]:
    columns = []
    for name, value in ("json_schema", json_schema), ("regex", regex):
        values = as_list(value)
        if values is not None and len(values) != prompts:
            raise SpecjaxError(
                f"{name} has {len(values)} values for {prompts} prompt(s); give one, or one for each"
            )
        columns.append([value] * prompts if values is None else values)
    return list(zip(*columns, strict=True))


def _under_grammar(request: Request, schema: object, regex: object, model: Checkpoint) -> Request:
    if request.error or (schema is None and regex is None):
        return request
    from specjax.api.grammars import automata, patterns, schemas, spellings  # slow to import

    if schema is not None and regex is not None:
        raise SpecjaxError("json_schema and regex are both given; give one of them")
    if schema is None and not (isinstance(regex, str) and len(regex) <= patterns.LONGEST):
        raise SpecjaxError(f"regex is {regex!r:.80}; give text of at most {patterns.LONGEST:,} characters")
    if model.tokenizer is None or not request.end_tokens:
        raise SpecjaxError(
            "a grammar needs a tokenizer and an end token; give a model and eos_token_ids with those"
        )
    whole = patterns.whole(str(regex)) if schema is None else schemas.regex_of(schema)
    marks = request.thought_marks
    of_tokens = spellings.spellings_of(
        model.tokenizer, model.config.vocabulary, marks.letters if marks else ()
    )
    return replace(
        request, regex=whole, automaton=automata.automaton_of(whole, of_tokens, request.end_tokens, marks)
    )


def _words(seed: int, *stream: int) -> tuple[int, ...]:
    return tuple(np.random.SeedSequence(seed, spawn_key=stream).generate_state(2).tolist())


def _with_room(prompt: Any, model: Checkpoint) -> Any:
    if (length := count_of(prompt)) >= (context := model.config.context):
        raise ContextError(f"its {length:,} tokens leave no room in the context of {context:,}; shorten it")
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
    n: object,
    logprobs: object,
    logit_bias: object,
    json_schema: object,
    regex: object,
    separate_reasoning: object,
    use_generation_config: object,
    labels: Sequence[str] = (),
    **numeric: object,
) -> list[Request]:
    """Takes the arguments of `Decoder.generate`. `labels` name the prompts in errors."""
    samples = checked_number("n", n, (True, 1, MOST_SAMPLES))
    if (count := max(1, count_of(prompts))) * samples > MOST_RESULTS:
        cause = f"{count:,} prompts with n={samples:,} are over the {MOST_RESULTS:,} results of one call"
        raise SpecjaxError(f"{cause}; ask in several calls")
    items, skips = as_prompts(prompts), choice("on_error", on_error, ("raise", "skip")) == "skip"
    is_sampled = any(_per_prompt("temperature", numeric["temperature"], len(items)))
    stated = _models_own(model, flag("use_generation_config", use_generation_config), is_sampled)
    numeric |= {name: stated[name] for name in stated.keys() & numeric.keys() if numeric[name] is None}
    columns = {name: _per_prompt(name, value, len(items)) for name, value in numeric.items()}
    if seed is None:  # JSON's readers keep 53 bits
        seed = hosts.exchange(secrets.randbits(53))[0] if is_sampled else 0
    budgets, seeds = columns.pop("max_new_tokens"), _per_prompt("seed", seed, len(items))
    has_one_seed = as_list(seed) is None
    stop = _stop_strings(stated["stop"] if stop is None else stop, model)
    variables, chats = checked_variables(chat_template_kwargs), [is_chat(x, model, raw) for x in items]
    ends = {for_chat: _end_tokens(eos_token_ids, model, for_chat) for for_chat in {False, *chats}}
    grammars, biases = _grammars(json_schema, regex, len(items)), _logit_bias(logit_bias, model)
    biases |= {token: bias + biases.get(token, 0) for token, bias in stated["logit_bias"].items()}
    top = None if logprobs is None else checked_number("logprobs", logprobs, (True, 0, MOST_TOP))
    alike: dict[str, Any] = {
        "logprobs": top,
        "logit_bias": biases,
        "has_twins": samples > 1,
    }
    may_think = flag("separate_reasoning", separate_reasoning) and model.tokenizer is not None

    requests = []
    for index, item in enumerate(items):
        try:
            prompt = _with_room(encode(_with_room(item, model), model, raw, system, variables), model)
            failure = None
        except SpecjaxError as error:
            prompt, failure = [], f"{labels[index] if labels else f'prompt {index + 1}'}: {error}"
            if not skips:
                raise type(error)(f"{failure} {_OFFER}" if len(items) > 1 else failure) from None
        settings = {name: column[index] for name, column in columns.items()}
        own = alike | {name: settings.pop(name) for name in _LIMITS}
        if may_think and prompt:
            own["thought_marks"] = marks_after(
                prompt, model.tokenizer, chats[index] and awaits_assistant(item)
            )
        budget = 0 if failure else min(budgets[index], model.config.context - len(prompt))
        seed, stream = seeds[index], index if has_one_seed else 0
        first = Request(
            prompt, budget, settings, _words(seed, stream), ends[chats[index]], stop, failure, seed, **own
        )
        first = _under_grammar(first, *grammars[index], model)
        requests += [first, *(replace(first, seed=_words(seed, stream, x)) for x in range(1, samples))]
    return requests
