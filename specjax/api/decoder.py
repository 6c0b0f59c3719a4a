"""The host's side of decoding: prompts in, results or streamed text out."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float32, Int
from transformers import PreTrainedTokenizerBase

from specjax.api import parts, scoring
from specjax.api.prompts import Prompt, as_list
from specjax.api.requests import agreed_requests, requests_for
from specjax.api.sampler import Sample, make_sampler, rows_described
from specjax.api.weights import read_in, read_out
from specjax.core.protocols import Drafter, Policy
from specjax.core.state import Params
from specjax.engine import hosts
from specjax.engine.engine import serve
from specjax.engine.history import History
from specjax.engine.identity import Snapshot
from specjax.engine.outputs import RequestOutput
from specjax.engine.request import Request
from specjax.engine.results import Result
from specjax.engine.runner import ModelRunner
from specjax.engine.sampling_params import named_options
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.likelihood import token_logprobs
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

if TYPE_CHECKING:
    from specjax.api.loading import Setup

log = logging.getLogger(__name__)


class Decoder:
    """A target and its draft, ready to decode. Made by `specjax.load`.

    It is thread-safe: threads take turns, for a whole call or for a piece of a stream. It can still be used
    after a call is interrupted or abandoned.
    """

    def __init__(self, runner: ModelRunner, setup: "Setup", remake: Callable[..., "Decoder"]) -> None:
        self._setup, self._remake = setup, remake
        self._target: Checkpoint = setup.target
        self._batch_size: int = setup.batch_size
        self._latest, self._snapshot = runner, Snapshot(runner.loop)

    @property
    def _runner(self) -> ModelRunner:
        """A runner never changes. If something was assigned to a part, a new one takes its place."""
        with self._latest.runtime.lock:
            if (now := Snapshot(self._latest.loop)).versions != self._snapshot.versions:
                now.require_passed_on(self._snapshot)
                self._latest = self._latest.refreshed()
                self._snapshot = Snapshot(self._latest.loop)  # tracing may have assigned more
            return self._latest

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The target's tokenizer, if it has one."""
        return self._target.tokenizer

    @property
    def drafter(self) -> Drafter:
        """The loaded `Drafter`, which you can wrap or give to `using`."""
        return self._latest.loop.drafter

    @property
    def policy(self) -> Policy | None:
        """What chooses the draft length: a `Controller` under gamma "auto", and None if gamma is a number."""
        return self._latest.loop.policy

    @property
    def params(self) -> Params:
        """The pytree of all weights, which a `sampler` takes. Its layout depends on the backend."""
        return self._runner.with_history()

    @property
    def history(self) -> History:
        """The answers that "history" drafts from. The decoders that come from one `load` share them."""
        return self._latest.history

    def sampler(self, *in_order: Any, **options: Any) -> Sample:
        """Prefill and the whole loop as a pure function `(params, key, tokens, lengths)`, for your own `jit`.

        `tokens` are [B, P], padded on the right. It takes the options of `generate` that choose tokens, and
        not those that work on text, such as `stop`. A grammar for a reasoning model needs
        `separate_reasoning=False`. Under gamma "auto", the first trace at each batch size also times a few
        rounds.

        Returns:
            tokens, logprobs: [B, max_new_tokens]: the new tokens and their log-probabilities, then zeros.
            lengths, rounds: [B]: how many tokens there are, with the end token, and the rounds they took.
            failed: [B]: True, with NaN `logprobs`, where `generate` would raise an error: for a prompt that
                is empty, too long or out of range, or logits that are not finite.
        """
        prompts = [[0]] * rows_described(options := named_options(in_order, options))
        return make_sampler(self._runner, requests_for(self._target, prompts, seed=0, logprobs=0, **options))

    def using(self, **changes: object) -> "Decoder":
        """A new decoder with some arguments of `load` changed, or with new `weights` for the target.

        It keeps the arguments that are left out, and cannot change `target`, `dtype`, `mesh` or
        `target_weights`. `draft=None` also drops the verifier and the policy. If only weights change, the new
        decoder shares this one's compiled programs, and its policy keeps what this one's has learnt.

        `weights` are NumPy or JAX arrays of any float type, named as in `Decoder.weights`. They are copied,
        from device to device on an accelerator, and no cached prefix is kept. "self", "mtp" and heads that
        use the target's embedding get the new weights too, even if they are chosen later.
        """
        other = self._remake(**changes)
        if changes.keys() & {"weights", "draft"} and "gamma" not in changes:
            ours, theirs = self._runner, other._latest
            theirs.learnt = dict(ours.learnt) if theirs.programs.keys == ours.programs.keys else {}
        return other

    @property
    def weights(self) -> dict[str, Array]:
        """A new copy of the target's weights, under the checkpoint's own names and in its shapes.

        Matrices have the decoder's dtype, and vectors are float32. A tied model has no `lm_head.weight`. A
        quantised target gives its rounded weights. The weights of your own `Model` are named by their pytree
        paths, joined with dots.
        """
        runner = self._runner
        return read_out(runner.loop.target, runner.params.target)

    def token_logprobs(
        self, weights: Mapping[str, ArrayLike], tokens: Int[ArrayLike, "B T"], temperature: ArrayLike = 1.0
    ) -> Float32[Array, "B T-1"]:
        """The log-probability of each token after the first. It is pure, and differentiable in `weights`.

        Rows are padded on the right. A negative id is padding, and gets 0. A token after padding is refused,
        or gets NaN under `jit`. Matmuls are in the decoder's dtype. The gradient recomputes each layer, and
        holds a chunk of the logits at a time, unless a `Model` defines only `logits`.
        """
        target = self._latest.loop.target
        return token_logprobs(target, read_in(target, weights), tokens, temperature)

    def generate(self, prompts: Prompt | Sequence[Prompt], *in_order: Any, **options: Any) -> list[Result]:
        """Gives a list of `Result`: `n` for each prompt, in order. Takes `SamplingParams` or its fields.

        A prompt is a string (put in the chat template unless `raw`), a list of chat messages or a list of
        token ids. A lone prompt also gives a list. One call gives at most 1,048,576 results.
        """
        requests = agreed_requests(self._target, prompts, (), **named_options(in_order, options))
        with self._latest.runtime.lock:
            outputs, progress = self._start(requests, streaming=False)
            for _ in progress:
                pass
        return [output.result() for output in outputs]

    def stream(self, prompt: Prompt, *in_order: Any, **options: Any) -> Iterator[str]:
        """The text that `generate([prompt], **options)` would give, in pieces as rounds commit it.

        A piece never splits a character or holds the start of a stop string. It takes no `n`, `logprobs` or
        `trace`.
        """
        requests = agreed_requests(self._target, [prompt], (), **named_options(in_order, options))
        if len(requests) > 1 or requests[0].params.logprobs is not None or requests[0].params.trace:
            raise SpecjaxError("a stream is one text alone; use `generate` for n, logprobs and trace")
        if requests[0].error:  # a stream has no other way to tell it
            raise SpecjaxError(requests[0].error)
        (output,), progress = self._start(requests, streaming=True)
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

        A continuation is token ids, or text that is tokenized after its prompt. A lone prompt goes with every
        one of them. Pairs are read one at a time, and share a prefix with the pair before.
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
                pairs.append((text, scoring.continuation_ids(text, ending, self._target)))
            except SpecjaxError as error:
                raise type(error)(f"pair {index + 1}: {error}") from None
        return [scored.logprobs for scored in self._scored(pairs)]

    def features(
        self, prompts: Prompt | Sequence[Prompt], taps: Sequence[int] = (-1,), raw: bool = False
    ) -> list[Float32[np.ndarray, "_ F"]]:
        """For each prompt, the target's hidden states at the layers `taps`, concatenated for each token.

        Tap i is layer i's input. Of L layers, tap L or -1 is the last one's output, before the final norm.
        """
        if not (taps := parts.checked_taps(taps, self._target)):
            raise SpecjaxError("taps is empty; give at least one layer's number")
        texts = self._encoded(prompts, raw=raw)
        with self._latest.runtime.lock:
            return scoring.features(self._runner, texts, taps)

    def _encoded(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[list[int]]:
        options |= {"use_generation_config": False, "separate_reasoning": False}
        return [request.prompt for request in requests_for(self._target, prompts, **options)]

    def _scored(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[scoring.Scored]:
        with self._latest.runtime.lock:
            return list(scoring.scored(self._runner, pairs))

    def _start(self, requests: list[Request], streaming: bool) -> tuple[list[RequestOutput], Iterator[None]]:
        """The requests' outputs, which grow each time that the iterator is advanced."""
        hosts.require_agreement("prompts or settings", streaming)
        outputs = [RequestOutput(request, self.tokenizer) for request in requests]

        def progress() -> Iterator[None]:
            yield from serve(self._runner, outputs, self._batch_size, streaming)
            if count := sum(output.has_ended_in_thought for output in outputs):
                remedy = "if their finish_reason is 'length', raise max_new_tokens"
                log.warning("%d result(s) ended in a thought, and so have an empty text; %s", count, remedy)

        return outputs, progress()
