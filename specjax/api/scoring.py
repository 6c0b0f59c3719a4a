"""The target's log-probabilities of given texts, outside the loop."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from specjax.api.prompts import as_list, require_readable, token_ids
from specjax.core import sampling
from specjax.core.protocols import PyTree, Span
from specjax.core.protocols.model import can_cut_back, read_chunk
from specjax.engine import hosts, memory
from specjax.engine.engine import Engine
from specjax.engine.prefixes import shared_length
from specjax.engine.rows import chunk_of
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.sharding import sharding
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


class Scorer:
    """Reads in prefill's chunks, and never holds more logits than one chunk's."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._target = engine, engine.loop.target
        self._empty = jax.jit(lambda capacity: self._target.init_cache(1, capacity), static_argnums=0)
        self._read = jax.jit(self._forward, donate_argnums=1)

    def _forward(
        self, params: PyTree, cache: PyTree, chunk: Span, following: Int[Array, "1 N"]
    ) -> tuple[Float32[Array, "2 N"], PyTree]:
        """`following` has the token after each of the chunk's, or -1 where none is to be scored."""
        hidden, _, cache = read_chunk(self._target, params, cache, chunk)

        def scored() -> Array:
            logits = self._target.unembed(params, hidden, chunk.live).astype(jnp.float32)
            logprobs = sampling.value_at(logits, following) - jax.nn.logsumexp(logits, -1)
            return jnp.concatenate([logprobs, sampling.argmax(logits) == following])

        found = sampling.if_any(following >= 0, scored, lambda: jnp.zeros((2, following.size), jnp.float32))
        return jax.lax.with_sharding_constraint(found, sharding(self._engine.mesh, ())), cache

    def __call__(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Iterator[Scored]:
        """What a prompt shares with the pair before it is read once, if the cache can be cut back."""
        hosts.require_agreement("prompts or continuations", pairs)
        engine, size = self._engine, self._engine.backend.prefill_chunk
        cache, capacity, read, reached = None, 0, list[int](), 0
        for prompt, continuation in pairs:
            if not continuation:
                yield Scored([], True)
                continue
            text, following = (prompt + continuation)[:-1], [-1] * (len(prompt) - 1) + continuation
            first, pieces = shared_length(read, prompt[:-1]), []
            with memory.explained_exhaustion():
                if capacity < len(text) or not can_cut_back(self._target, reached, first):
                    del cache  # before its successor is allocated
                    capacity, first, reached = engine.capacity_for(len(text)), 0, 0
                    cache = self._empty(capacity)
                for start in range(first, len(text), size):
                    chunk, wanted = chunk_of([text], start, size), following[start : start + size]
                    padded = np.array([wanted + [-1] * (size - len(wanted))], np.int32)
                    found, cache = self._read(engine.params.target, cache, chunk, padded)
                    pieces.append(np.asarray(found)[:, padded[0] >= 0])
            read, reached, (logprobs, is_best) = text, max(reached, len(text)), np.concatenate(pieces, 1)
            if np.isnan(logprobs).any():
                raise SpecjaxError(
                    "the target's logits are not finite; check its weights for NaN or infinity"
                )
            yield Scored(logprobs.tolist(), bool(is_best.all()))
