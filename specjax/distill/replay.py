"""Measures a draft in the decoding loop, against a recording of the target.

When decoding is greedy or `coupled`, the text does not depend on the draft, and a round uses the target's
output only along that text. So a recording gives the counts of a live run, for the cost of the draft alone.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.api.loading import drafter_for
from specjax.core.loop import TRACE_ROUNDS, Loop
from specjax.core.protocols import Span
from specjax.core.verifiers import VERIFIERS
from specjax.distill.batches import Example
from specjax.engine.engine import Engine
from specjax.engine.request import Request
from specjax.models.config import ModelConfig

log = logging.getLogger(__name__)

ROWS = 8


class Recording(NamedTuple):
    tokens: Int[Array, "B S"]
    features: Float[Array, "B S F"]


class RecordedTarget:
    """Implements `protocols.Model`. Its hidden state is the token that came next."""

    params = None

    def __init__(self, vocabulary: int, logit_width: int) -> None:
        self.vocabulary, self.logit_width = vocabulary, logit_width

    def init_cache(self, rows: int, capacity: int) -> None:
        return None

    def forward(
        self, params: Recording, cache: None, span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Int[Array, "B N 1"], Float32[Array, "B N F"] | None, None]:
        following = jnp.take_along_axis(params.tokens, span.positions + 1, 1, mode="clip")[..., None]
        if not taps:
            return following, None, None
        features = jnp.take_along_axis(params.features, span.positions[..., None], 1, mode="clip")
        return following, features.astype(jnp.float32), None

    def commit(self, cache: None, span: Span, path: Array, count: Array) -> None:
        return None

    def reset(self, cache: None) -> None:
        return None

    def unembed(
        self, params: Recording, hidden: Int[Array, "B N 1"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        return jnp.where(jnp.arange(self.logit_width) == hidden, 0.0, -1e30)


class Replay:
    """Keeps its compiled programs from one draft of a shape to the next."""

    def __init__(
        self, target: ModelConfig, logit_width: int, gamma: int, features_of: Callable[[Example], np.ndarray]
    ) -> None:
        self._target, self._gamma, self._features_of = target, gamma, features_of
        self._recorded = RecordedTarget(target.vocabulary, logit_width)
        self._engine: Engine | None = None

    def accepted(self, draft: Any, requests: Sequence[Request], texts: Sequence[Example]) -> list[list[int]]:
        """For each request, how many drafts each round accepted. `texts` are the target's answers."""
        if self._engine is None:
            loop = Loop(self._recorded, drafter_for(draft), VERIFIERS["coupled"], self._gamma)
            self._engine = Engine(loop, draft.backend, self._target.context)
        rows = self._engine.rows_for(ROWS, ROWS)
        order = sorted(range(len(texts)), key=lambda index: texts[index].size)
        counts: dict[int, list[int]] = {}
        for first in range(0, len(order), rows):
            log.info("Measuring acceptance: %d of %d prompts", first, len(order))
            group = order[first : first + rows]
            pairs = [(requests[index], texts[index]) for index in group]
            counts |= dict(zip(group, self._decode(self._engine, draft, pairs, rows), strict=False))
        return [counts[index] for index in range(len(texts))]

    def _decode(
        self, engine: Engine, draft: Any, pairs: list[tuple[Request, Example]], rows: int
    ) -> list[list[int]]:
        capacity = engine.capacity_for(max(len(text.tokens) for _, text in pairs))
        engine.use(
            self._recording([text for _, text in pairs], rows, capacity, engine.loop.drafter.taps),
            draft.params,
        )
        state, counts = engine.prefilled_together([request for request, _ in pairs], rows, capacity), []
        while np.any(state.rows.active):
            state, trace, rounds = engine.run(state, TRACE_ROUNDS)
            counts.append(np.where(trace.count, trace.accepted, -1)[:rounds])
        return [row[row >= 0].tolist() for row in np.concatenate(counts).T]

    def _recording(self, texts: list[Example], rows: int, capacity: int, taps: tuple[int, ...]) -> Recording:
        tokens: Any = np.zeros((rows, capacity), np.int32)
        features: Any = np.zeros((rows, capacity, len(taps) * self._target.hidden), np.float32)
        for row, text in enumerate(texts):
            tokens[row, : len(text.tokens)] = text.tokens
            if taps:
                features[row, : text.size] = self._features_of(text)[:, : features.shape[2]]
        return Recording(tokens, features)
