"""Every option of `generate`, stated once. The flags and an experiment's keys are made from these fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.files import Json
from specjax.utils.values import Limits, checked_number

MOST_SAMPLES, MOST_TOP_LOGPROBS = 2**16, 20
_PENALTY: Limits = (False, -1e6, 1e6)


def _option(default: object, about: str, limits: Limits | None = None) -> Any:
    return field(default=default, metadata={"help": about, "limits": limits})


@dataclass(frozen=True)
class SamplingParams:
    """How one prompt is answered. `Decoder.generate` takes one, a list of them, or the fields by name.

    When given by name, `json_schema`, `regex` and the numbers other than `n` and `logprobs` may be lists,
    with a value for each prompt. Logits pass through the bias, the presence and frequency penalties,
    `min_new_tokens`, your processors, the grammar, the repetition penalty, temperature, top-k, top-p and
    min-p, in that order.

    Attributes:
        max_new_tokens: The longest answer. It also ends where the model's context does.
        temperature: 0 is greedy.
        top_k, top_p, min_p: As in transformers, and off by default. Tokens that tie at a cut all stay.
        repetition_penalty: On the tokens of the prompt and the answer. None is the model's, or else 1.
        seed: A number or a JAX key, from which each prompt gets its own noise. A list gives each prompt
            exactly that seed. None takes a fresh one, which `Result.seed` reports.
        stop: Strings that end the answer, of 16,384 characters in all. None is the model's.
        eos_token_ids: End tokens in place of the model's, or [] for none. A chat also ends at the token with
            which its template ends a turn.
        raw: Do not put a string in the chat template. One that starts with the BOS token gets no second.
        n: Answers for each prompt, up to 65,536.
        logprobs: From 0 to 20: gives each token's log-probability, and that many top alternatives.
        json_schema, regex: A grammar that the answer must follow.
        logit_bias: From token ids to what is added to their logits. `-math.inf` forbids a token.
        presence_penalty, frequency_penalty: Subtracted from the logit of each token that the answer already
            has: once, or for each time that it has it. The prompt does not count.
        min_new_tokens: No end token comes before this many tokens, unless a grammar allows nothing else. Stop
            strings still stop. None is the model's, or else 0.
        system: The system message, for each chat that has none.
        chat_template_kwargs: The chat template's variables, such as `tools` and `enable_thinking`.
        separate_reasoning: False leaves a thought in `text`, and starts a grammar at the first token.
        use_generation_config: False takes only the end tokens from the model's generation config.
        on_error: With "skip", a bad prompt gets the `finish_reason` "error", and the others go on.
        logprobs_mode: "raw" gives the target's own. "processed" gives those of the distribution that was
            sampled, which lists no token that cannot be drawn, and has 0 for a greedy token.
        trace: Record every drafted token, in `Result.trace`.
    """

    max_new_tokens: int = _option(128, "the longest answer (default: %(default)s)", (True, 0, math.inf))
    temperature: float = _option(0.0, "default: 0, which is greedy", (False, 0, 1e6))
    top_k: int = _option(0, "default: 0, which is off", (True, 0, 2**31 - 1))
    top_p: float = _option(1.0, "default: 1, which is off", (False, 1e-30, 1))
    min_p: float = _option(0.0, "default: 0, which is off", (False, 0, 1))
    repetition_penalty: float | None = _option(None, "default: the model's, or 1 (off)", (False, 1e-6, 1e6))
    seed: Any = _option(None, "default: a fresh one, which the result tells", (True, 0, math.inf))
    stop: str | Sequence[str] | None = _option(None, "end the answer before this text; there may be several")
    eos_token_ids: int | Sequence[int] | None = _option(None, "in place of the model's own")
    raw: bool = _option(False, "do not put text in the chat template")
    n: int = _option(1, "answers for each prompt (default: 1)", (True, 1, MOST_SAMPLES))
    logprobs: int | None = _option(
        None, "each token's, and so many of the best", (True, 0, MOST_TOP_LOGPROBS)
    )
    json_schema: Any = _option(None, "a JSON schema for the answer")
    regex: str | None = _option(None, "a regular expression for the whole answer")
    logit_bias: Mapping[int, float] | None = _option(None, "added to those tokens' logits")
    presence_penalty: float = _option(0.0, "default: 0, which is off", _PENALTY)
    frequency_penalty: float = _option(0.0, "default: 0, which is off", _PENALTY)
    min_new_tokens: int | None = _option(None, "no end token before so many", (True, 0, 2**31 - 1))
    system: str | None = _option(None, "the system message, for a chat that has none")
    chat_template_kwargs: Json | None = _option(None, "the chat template's variables, such as tools")
    separate_reasoning: bool = _option(True, "default: a thought is kept apart from the answer")
    use_generation_config: bool = _option(True, "default: the model's is followed")
    on_error: Literal["raise", "skip"] = _option("raise", "skip goes on past a bad prompt")
    logprobs_mode: Literal["raw", "processed"] = _option(
        "raw", "processed: of the distribution that is sampled"
    )
    trace: bool = _option(False, "record every drafted node")

    @property
    def filters(self) -> dict[str, float]:
        """The fields of `SamplingArrays`."""
        names = "temperature", "top_k", "top_p", "min_p"
        return {x: getattr(self, x) for x in names} | {"repetition_penalty": self.repetition_penalty or 1.0}

    @property
    def has_penalties(self) -> bool:
        return any((self.logit_bias, self.presence_penalty, self.frequency_penalty, self.min_new_tokens))

    def costly_filters(self) -> frozenset[tuple[str, float]]:
        """Those in use that add work to a round, each with a typical value to time it at."""
        is_sampled = self.temperature > 0
        is_used = {
            ("temperature", 1.0): is_sampled,
            ("top_k", 50): is_sampled and self.top_k > 0,
            ("top_p", 0.9): is_sampled and self.top_p < 1,
            ("repetition_penalty", 1.1): self.filters["repetition_penalty"] != 1,
        }
        return frozenset(filter(is_used.get, is_used))


OPTIONS = {each.name: each for each in fields(SamplingParams)}
DEFAULTS = vars(SamplingParams())
PER_PROMPT = [x for x, each in OPTIONS.items() if each.metadata["limits"] and x not in ("n", "logprobs")]
PER_PROMPT += ["json_schema", "regex"]


def checked_option(name: str, value: object, may_be_unset: bool = True) -> Any:
    """A number within its limits. Other options can only be checked against a model."""
    limits = OPTIONS[name].metadata["limits"]
    is_unset = may_be_unset and value is None and DEFAULTS[name] is None
    return checked_number(name, value, limits) if limits and not is_unset else value


def named_options(in_order: Sequence[object], named: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. `SamplingParams`, one or a list, stand for all that are not named."""
    if unknown := sorted(named.keys() - OPTIONS.keys()):
        raise SpecjaxError(f"there is no option {unknown[0]!r}; {suggestion(unknown[0], OPTIONS)}")
    given = in_order[0] if in_order and isinstance(in_order[0], list | tuple) else in_order
    if given and len(in_order) == 1 and all(isinstance(each, SamplingParams) for each in given):
        columns = {name: [getattr(each, name) for each in given] for name in OPTIONS if name not in named}
        differing = [name for name, values in columns.items() if values.count(values[0]) < len(values)]
        if shared := [name for name in differing if name not in PER_PROMPT]:
            raise SpecjaxError(
                f"the SamplingParams differ in {shared[0]}, which a call shares; make two calls"
            )
        options = {name: values if name in differing else values[0] for name, values in columns.items()}
        return {name: value for name, value in options.items() if value is not DEFAULTS[name]} | dict(named)
    SamplingParams(*in_order, **named)  # type: ignore[arg-type]  # refuses an option that is given twice
    return dict(zip(OPTIONS, in_order, strict=False)) | dict(named)
