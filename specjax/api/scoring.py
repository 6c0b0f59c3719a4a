"""The target's log-probabilities and hidden states on given texts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from specjax.api.prompts import as_list, require_readable, token_ids
from specjax.core import sampling
from specjax.engine import hosts
from specjax.engine.reader import Chunk, Reader
from specjax.engine.runner import ModelRunner
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.errors import ContextError, SpecjaxError

_LOOK_BACK = 8  # tokens of a prompt that may bear on how the text after it is split


class Scored(NamedTuple):
    logprobs: list[float]
    is_greedy: bool  # each token was the likeliest


def continuation_ids(prompt: list[int], given: object, model: Checkpoint) -> list[int]:
    """Text is tokenized after its prompt, whose own tokens stay as they are."""
    ids, tokenizer = as_list(given), model.tokenizer
    if isinstance(given, str) and tokenizer is not None:
        ending = tokenizer.decode(prompt[-_LOOK_BACK:], clean_up_tokenization_spaces=False)
        for before in str(ending), "\n", "":  # the later ones if a token would span the two
            try:
                require_readable(given, model)
                known, both = (
                    tokenizer.encode(x, add_special_tokens=False, verbose=False)
                    for x in (before, before + given)
                )
            except TypeError:
                raise SpecjaxError("its continuation is not valid Unicode; give UTF-8 text") from None
            if both[: len(known)] == known:
                ids = both[len(known) :]
                break
    if ids is None:
        remedy = "give token ids" if tokenizer is None else "give text or token ids"
        raise SpecjaxError(f"its continuation is {given!r:.80}; {remedy}")
    if len(prompt) + len(ids) - 1 > model.config.context:
        cause = f"with its continuation it has {len(prompt) + len(ids):,} tokens"
        raise ContextError(f"{cause}, beyond the context of {model.config.context:,}; shorten it")
    return token_ids(ids, model.config.vocabulary)


def _scores(chunk: Chunk) -> Float32[Array, "2 N"]:
    """Each label's log-probability, and whether it is the likeliest. It holds one chunk's logits."""
    labels = chunk.labels

    def scored() -> Array:
        logits = chunk.unembed().astype(jnp.float32)
        logprobs = sampling.value_at(logits, labels) - jax.nn.logsumexp(logits, -1)
        return jnp.concatenate([logprobs, sampling.argmax(logits) == labels])

    return sampling.if_any(labels >= 0, scored, lambda: jnp.zeros((2, labels.size), jnp.float32))


def scored(runner: ModelRunner, pairs: Sequence[tuple[list[int], list[int]]]) -> Iterator[Scored]:
    hosts.require_agreement("prompts or continuations", pairs)
    reader = Reader(runner, _scores)
    for prompt, continuation in pairs:
        if not continuation:
            yield Scored([], True)
            continue
        chunks = reader((prompt + continuation)[:-1], continuation)
        logprobs, is_best = np.concatenate([found[:, places >= 0] for found, places in chunks], 1)
        if np.isnan(logprobs).any():
            raise SpecjaxError("the target's logits are not finite; check its weights for NaN or infinity")
        yield Scored(logprobs.tolist(), bool(is_best.all()))


def _features(chunk: Chunk) -> Float32[Array, "N F"]:
    if chunk.features is None:
        raise SpecjaxError("the target gave no features for its taps; mend `forward`")
    return chunk.features[0].astype(jnp.float32)


def features(
    runner: ModelRunner, texts: list[list[int]], taps: tuple[int, ...]
) -> list[Float32[np.ndarray, "_ F"]]:
    hosts.require_agreement("prompts or taps", texts, taps)
    reader = Reader(runner, _features, taps)
    return [np.concatenate([found[places >= 0] for found, places in reader(x, x)]) for x in texts]
