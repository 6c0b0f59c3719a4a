"""The host's side of decoding: prompts in, results or streamed text out."""

import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float32
from transformers import PreTrainedTokenizerBase

from specjax.api import parts
from specjax.api.features import FeatureReader
from specjax.api.prompts import Prompt, as_list
from specjax.api.requests import make_requests
from specjax.api.sampler import Sample, make_sampler, rows_described
from specjax.api.scoring import Scored, Scorer, continuation_ids
from specjax.core.protocols import Drafter
from specjax.core.state import Params
from specjax.engine import hosts
from specjax.engine.engine import Engine
from specjax.engine.outputs import RequestOutput
from specjax.engine.request import Request
from specjax.engine.results import Result
from specjax.engine.scheduler import serve
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.files import Json

log = logging.getLogger(__name__)


class Decoder:
    """Made by `specjax.load`."""

    def __init__(
        self,
        engine: Engine,
        target: Checkpoint,
        batch_size: int,
        remake: Callable[..., "Decoder"] | None = None,
    ) -> None:
        self._engine, self._target, self._batch_size, self._remake = engine, target, batch_size, remake

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The target's, if it has one."""
        return self._target.tokenizer

    @property
    def drafter(self) -> Drafter:
        """With its weights loaded, to be wrapped or given to `using`."""
        return self._engine.loop.drafter

    @property
    def params(self) -> Params:
        """Every weight as the programs read it, for a `sampler`. The layout is the backend's."""
        with self._engine.turn:
            return self._engine.for_call([]).params

    def sampler(self, **options: Any) -> Sample:
        """Prefill and the whole loop as a pure function `(params, key, tokens, lengths)`, for your own `jit`.

        It takes the sampling options of `generate`. `tokens` are [B, P], padded on the right. The result has
        the new `tokens` and their `logprobs`, and each row's `lengths`, `rounds` and `failed`.
        """
        prompts = [[0]] * rows_described(options)
        return make_sampler(self._engine, requests_for(self._target, prompts, seed=0, logprobs=0, **options))

    def using(self, **changes: object) -> "Decoder":
        """Another decoder on the same target's weights, with other arguments of `load`.

        If its parts differ from this one's in their weights alone, it shares the compiled programs too.
        """
        if self._remake is None:
            raise SpecjaxError("this decoder was put together by hand; make it with specjax.load")
        return self._remake(**changes)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 128,
        temperature: float | Sequence[float] = 0.0,
        top_k: int | Sequence[int] = 0,
        top_p: float | Sequence[float] = 1.0,
        min_p: float | Sequence[float] = 0.0,
        repetition_penalty: float | Sequence[float] | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Sequence[str] | None = None,
        eos_token_ids: int | Sequence[int] | None = None,
        raw: bool = False,
        *,
        n: int = 1,
        logprobs: int | None = None,
        json_schema: object = None,
        regex: str | Sequence[str | None] | None = None,
        logit_bias: Mapping[int, float] | None = None,
        presence_penalty: float | Sequence[float] = 0.0,
        frequency_penalty: float | Sequence[float] = 0.0,
        min_new_tokens: int | Sequence[int] | None = None,
        system: str | None = None,
        chat_template_kwargs: Json | None = None,
        separate_reasoning: bool = True,
        use_generation_config: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        **unknown: object,
    ) -> list[Result]:
        """`n` results for each prompt, side by side, in order. docs/generation.md has every option.

        A prompt is a string (put in the chat template unless `raw`), a list of chat messages or a list of
        token ids. Settings may be lists with one value for each prompt. One `seed` gives every prompt a
        stream of its own; a list gives each exactly that seed. With none, each call takes a fresh one.
        """
        options = {name: value for name, value in locals().items() if name in _DEFAULTS}
        requests = agreed_requests(self._target, prompts, (), **options, **unknown)
        with self._engine.turn:
            outputs, progress = start(self._engine, self._target, requests, self._batch_size, streaming=False)
            for _ in progress:
                pass
        return [output.result() for output in outputs]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The text that `generate([prompt], **options)` would give, in pieces as rounds commit it."""
        requests = agreed_requests(self._target, [prompt], (), **options)
        if len(requests) > 1 or requests[0].logprobs is not None:
            raise SpecjaxError("a stream is one text alone; use `generate` for n and logprobs")
        if requests[0].error:  # a stream has no other way to tell it
            raise SpecjaxError(requests[0].error)
        (output,), progress = start(self._engine, self._target, requests, self._batch_size, streaming=True)
        texts = ("".join(piece.text for piece in output.take_pieces()) for _ in progress)
        return (text for text in texts if text)

    def score(
        self,
        prompts: Prompt | Sequence[Prompt],
        continuations: str | Sequence[str | Sequence[int]],
        raw: bool = False,
        *,
        system: str | None = None,
        chat_template_kwargs: Json | None = None,
    ) -> list[list[float]]:
        """For each pair, the target's log-probability of each token of the continuation.

        A continuation is text or token ids. A lone prompt goes with every one of them.
        """
        texts = self._encoded(prompts, raw=raw, system=system, chat_template_kwargs=chat_template_kwargs)
        endings = [continuations] if isinstance(continuations, str) else as_list(continuations)
        if endings is None or len(texts) not in (1, len(endings)):
            raise SpecjaxError(
                f"continuations is {continuations!r:.80}; give a list with one for each prompt"
            )
        pairs = []
        for index, (text, ending) in enumerate(zip(itertools.cycle(texts), endings)):
            try:
                pairs.append((text, continuation_ids(text, ending, self._target)))
            except SpecjaxError as error:
                raise type(error)(f"pair {index + 1}: {error}") from None
        return [scored.logprobs for scored in self._scored(pairs)]

    def features(
        self, prompts: Prompt | Sequence[Prompt], taps: Sequence[int] = (-1,), raw: bool = False
    ) -> list[Float32[np.ndarray, "_ F"]]:
        """For each prompt, the target's `taps` side by side at each token, as `read_features` gets them."""
        if not (taps := parts.checked_taps(taps, self._target)):
            raise SpecjaxError("taps is empty; give at least one layer's number")
        texts = self._encoded(prompts, raw=raw)
        hosts.require_agreement("prompts or taps", texts, taps)
        with self._engine.turn:
            self._engine.follow_parts()
            return [self._feature_reader(text, taps) for text in texts]

    def _encoded(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[list[int]]:
        options |= {"use_generation_config": False, "separate_reasoning": False}
        return [request.prompt for request in requests_for(self._target, prompts, **options)]

    def _scored(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Scored]:
        with self._engine.turn:
            self._engine.follow_parts()
            return list(self._scorer(pairs))

    @functools.cached_property
    def _feature_reader(self) -> FeatureReader:
        return FeatureReader(self._engine)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._engine)


def start(
    engine: Engine, target: Checkpoint, requests: list[Request], batch_size: int, streaming: bool
) -> tuple[list[RequestOutput], Iterator[None]]:
    """The requests' outputs, which grow each time that the iterator is advanced."""
    hosts.require_agreement("prompts or settings", requests, streaming)
    outputs = [RequestOutput(request, target.tokenizer) for request in requests]

    def progress() -> Iterator[None]:
        yield from serve(engine, outputs, batch_size, streaming)
        if count := sum(output.has_ended_in_thought for output in outputs):
            remedy = "if their finish_reason is 'length', raise max_new_tokens"
            log.warning("%d result(s) ended in a thought, and so have an empty text; %s", count, remedy)

    return outputs, progress()


def requests_for(
    target: Checkpoint, prompts: Prompt | Sequence[Prompt], labels: Sequence[str] = (), /, **options: Any
) -> list[Request]:
    """The requests that `Decoder.generate` would make, for callers that have no decoder yet."""
    if unknown := sorted(options.keys() - _DEFAULTS.keys()):
        raise SpecjaxError(f"there is no option {unknown[0]!r}; {suggestion(unknown[0], _DEFAULTS)}")
    return make_requests(target, prompts, labels=labels, **_DEFAULTS | options)


def agreed_requests(
    target: Checkpoint, prompts: Prompt | Sequence[Prompt], labels: Sequence[str] = (), /, **options: Any
) -> list[Request]:
    """As `requests_for`, for a user's options. Hosts wait for a fresh seed, so all must want one."""
    hosts.require_agreement("prompts or settings", options.get("seed"), options.get("temperature"))
    requests = requests_for(target, prompts, labels, **options)
    if requests and not any(request.settings["temperature"] for request in requests):
        idle = [
            x
            for x in ("top_k", "top_p", "min_p", "n")
            if np.not_equal(options.get(x, _DEFAULTS[x]), _DEFAULTS[x]).any()
        ]
        if idle:
            log.warning("At temperature 0 nothing is sampled, whatever %s is; give a temperature", idle[0])
    return requests


def defaults_of(function: Callable) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }


_DEFAULTS = defaults_of(Decoder.generate)
