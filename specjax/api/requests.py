"""Checks what a caller asked for, and turns it into one request for each result. Needs no weights."""

import logging
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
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
from specjax.engine import hosts
from specjax.engine.request import Request
from specjax.engine.sampling_params import DEFAULTS, PER_PROMPT, SamplingParams, checked_option, named_options
from specjax.engine.thoughts import marks_after
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.values import checked_number, choice, flag, is_integer

log = logging.getLogger(__name__)

_OFFER = '(or skip such prompts: on_error="skip", --on-error skip)'
MOST_RESULTS = 2**20
MOST_STOP_CHARACTERS = 2**14  # in all; each token is held against each start of each


def _per_prompt(name: str, value: object, prompts: int) -> list[Any]:
    values = as_list(value)
    if values is None:
        return [checked_option(name, value)] * prompts
    if len(values) != prompts:
        raise SpecjaxError(
            f"{name} has {len(values)} values for {prompts} prompt(s); give one, or one for each"
        )
    return [checked_option(name, item, may_be_unset=False) for item in values]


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


def _under_grammar(request: Request, model: Checkpoint) -> Request:
    schema, regex = request.params.json_schema, request.params.regex
    if request.error or (schema is None and regex is None):
        return request
    from specjax.api.grammars import automata, patterns, schemas  # slow to import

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
    of_tokens = automata.token_bytes_of(
        model.tokenizer, model.config.vocabulary, marks.stand_ins if marks else ()
    )
    automaton = automata.automaton_of(whole, of_tokens, request.end_tokens, marks)
    return replace(request.with_params(regex=whole, json_schema=None), automaton=automaton)


def _as_number(seed: Any) -> Any:
    """A JAX key, typed or a pair of words, stands for the number that its words spell."""
    if isinstance(seed, jax.core.Tracer):
        raise SpecjaxError("the seed is being traced; inside `jit`, use `decoder.sampler`")
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        words = np.asarray(jax.random.key_data(seed))
    elif isinstance(seed, jax.Array) and seed.dtype == np.uint32 and seed.shape[-1:] == (2,):
        words = np.asarray(seed)
    else:
        return list(map(_as_number, seed)) if isinstance(seed, list | tuple) else seed
    numbers = [int.from_bytes(key.astype(">u4").tobytes()) for key in words.reshape(-1, words.shape[-1])]
    return numbers if words.ndim > 1 else numbers[0]


def _words(seed: int, *stream: int) -> tuple[int, ...]:
    return tuple(np.random.SeedSequence(seed, spawn_key=stream).generate_state(2).tolist())


def _within_context(prompt: Any, model: Checkpoint) -> Any:
    if (length := count_of(prompt)) >= (context := model.config.context):
        raise ContextError(f"its {length:,} tokens leave no room in the context of {context:,}; shorten it")
    return prompt


def _for_each_prompt(model: Checkpoint, options: dict[str, Any], count: int) -> list[SamplingParams]:
    """With the model's own settings, and a fresh seed, where the caller gave none."""
    for name in ("separate_reasoning", "use_generation_config", "trace"):
        flag(name, options[name])
    mode = choice("logprobs_mode", options["logprobs_mode"], ("raw", "processed"))
    if mode == "processed" and options["logprobs"] is None:
        raise SpecjaxError("logprobs_mode is given, but no log-probabilities are asked for; add logprobs=0")
    is_sampled = any(_per_prompt("temperature", options["temperature"], count))
    stated = _models_own(model, options["use_generation_config"], is_sampled)
    biases = _logit_bias(options["logit_bias"], model)
    biases |= {token: bias + biases.get(token, 0) for token, bias in stated["logit_bias"].items()}
    if options["seed"] is None:  # JSON's readers keep 53 bits
        stated["seed"] = hosts.exchange(secrets.randbits(53))[0] if is_sampled else 0
    options = options | {name: value for name, value in stated.items() if options[name] is None}
    options |= {
        "logit_bias": biases,
        "stop": _stop_strings(options["stop"], model),
        "logprobs": checked_option("logprobs", options["logprobs"]),
    }
    columns = {name: _per_prompt(name, options[name], count) for name in PER_PROMPT}
    return [
        SamplingParams(**options | {x: column[at] for x, column in columns.items()}) for at in range(count)
    ]


def requests_for(
    model: Checkpoint, prompts: Prompt | Sequence[Prompt], labels: Sequence[str] = (), /, **given: Any
) -> list[Request]:
    """Takes the options of `Decoder.generate`. `labels` name the prompts in errors."""
    options = DEFAULTS | named_options((), given)
    options["seed"] = _as_number(options["seed"])
    samples, raw = checked_option("n", options["n"]), options["raw"]
    if (count := max(1, count_of(prompts))) * samples > MOST_RESULTS:
        cause = f"{count:,} prompts with n={samples:,} are over the {MOST_RESULTS:,} results of one call"
        raise SpecjaxError(f"{cause}; ask in several calls")
    items, skips = as_prompts(prompts), choice("on_error", options["on_error"], ("raise", "skip")) == "skip"
    each_params, has_one_seed = _for_each_prompt(model, options, len(items)), as_list(options["seed"]) is None
    variables = checked_variables(options["chat_template_kwargs"])
    chats = [is_chat(x, model, raw) for x in items]
    ends = {for_chat: _end_tokens(options["eos_token_ids"], model, for_chat) for for_chat in {False, *chats}}

    requests = []
    for index, (item, params) in enumerate(zip(items, each_params, strict=True)):
        try:
            prompt = encode(_within_context(item, model), model, raw, params.system, variables)
            budget, failure = model.config.context - len(_within_context(prompt, model)), None
        except SpecjaxError as error:
            prompt, budget, failure = [], 0, f"{labels[index] if labels else f'prompt {index + 1}'}: {error}"
            if not skips:
                raise type(error)(f"{failure} {_OFFER}" if len(items) > 1 else failure) from None
        marks = None
        if params.separate_reasoning and model.tokenizer is not None and prompt:
            marks = marks_after(prompt, model.tokenizer, chats[index] and awaits_assistant(item))
        params = replace(
            params, max_new_tokens=min(params.max_new_tokens, budget), eos_token_ids=ends[chats[index]]
        )
        params = replace(params, chat_template_kwargs=None)  # spent, and its tools may be functions
        seed, stream = params.seed or 0, index if has_one_seed else 0
        first = _under_grammar(Request(prompt, params, _words(seed, stream), failure, marks), model)
        requests += [first, *(replace(first, key=_words(seed, stream, x)) for x in range(1, samples))]
    return requests


def agreed_requests(
    model: Checkpoint, prompts: Prompt | Sequence[Prompt], labels: Sequence[str] = (), /, **options: Any
) -> list[Request]:
    """As `requests_for`, for a user's options, on which all hosts must agree."""
    # First, as hosts wait for a fresh seed, and so all must want one.
    hosts.require_agreement("prompts or settings", options.get("seed"), options.get("temperature"))
    requests = requests_for(model, prompts, labels, **options)
    hosts.require_agreement("prompts or settings", requests)
    if not any(request.params.temperature for request in requests):
        for name in ("top_k", "top_p", "min_p", "n"):
            if any(getattr(request.params, name) != DEFAULTS[name] for request in requests):
                log.warning("At temperature 0 nothing is sampled, whatever %s is; give a temperature", name)
                break
    return requests
