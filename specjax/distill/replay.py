"""Measures a draft in the decoding loop, against a recording of the target.

When decoding is greedy or `coupled`, the text does not depend on the draft, and a round uses the target's
output only along that text. So a recording gives the counts of a live run, for the cost of the draft alone.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.loop import Loop
from specjax.core.protocols import Drafter, Model, PyTree, Span
from specjax.core.protocols.rounds import TRACE_ROUNDS
from specjax.core.state import Params
from specjax.core.trees import pick
from specjax.core.verifiers import VERIFIERS
from specjax.distill.batches import Example, FeatureReader
from specjax.distill.teacher import LoadedTeacher
from specjax.engine import hosts
from specjax.engine.programs import Runtime
from specjax.engine.request import Request
from specjax.engine.runner import ModelRunner
from specjax.models.model import LanguageModel
from specjax.models.network import Weights

log = logging.getLogger(__name__)

ROWS = 8


class Recording(NamedTuple):
    tokens: Int[Array, "B S"]
    features: Float[Array, "B S F"]
    top: Weights | None  # the target's final norm and output layer, for a drafter that uses them


class RecordedTarget(Model):
    """Its hidden state is the token that came next.

    Hidden states that a drafter brings are floats, and go through the real norm and output layer.
    """

    def __init__(self, model: LanguageModel, params: Recording) -> None:
        self.params, self._model, self.vocabulary = params, model, model.vocabulary

    @property
    def logit_width(self) -> int:
        return self._model.logit_width

    def init_cache(self, rows: int, capacity: int) -> None:
        return None

    def forward(
        self, params: Recording, cache: None, span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Int[Array, "B N 1"], Float32[Array, "B N F"] | None, None]:
        rows = len(span.tokens)  # fewer than were recorded, when a user's drafter is checked on shapes
        following = pick(params.tokens[:rows], span.positions + 1)[..., None]
        features = pick(params.features[:rows], span.positions).astype(jnp.float32) if taps else None
        return following, features, None

    def final_norm(self, params: Recording, features: Float32[Array, "B N H"]) -> Float32[Array, "B N H"]:
        return self._model.final_norm(params.top or {}, features)

    def unembed(self, params: Recording, hidden: Array, live: Bool[Array, "B N"]) -> Float32[Array, "B N V"]:
        if jnp.issubdtype(hidden.dtype, jnp.floating):
            return self._model.unembed(params.top or {}, hidden, live)
        return jnp.where(jnp.arange(self.logit_width) == hidden, 0.0, -1e30)


class Replay:
    """Keeps its compiled programs from one draft of a shape to the next."""

    def __init__(
        self, teacher: LoadedTeacher, gamma: int, features_of: FeatureReader, with_top: bool = False
    ) -> None:
        self._teacher, self._gamma, self._features_of = teacher, gamma, features_of
        self._top = teacher.decoding_top() if with_top else None
        self._runner: ModelRunner | None = None

    def accepted(
        self, drafter: Drafter, requests: Sequence[Request], examples: Sequence[Example]
    ) -> list[list[int]]:
        """For each request, how many drafts each round accepted. `examples` are the target's answers."""
        if self._runner is None:
            teacher, empty = self._teacher, self._recording([], 1, 1, drafter.taps)
            loop = Loop(RecordedTarget(teacher.model, empty), drafter, VERIFIERS["coupled"], self._gamma)
            self._runner = ModelRunner(loop, Runtime(teacher.setup.backend), teacher.config.context)
        rows = self._runner.rows_for(ROWS, ROWS)
        order = sorted(range(len(examples)), key=lambda index: examples[index].size)
        counts: dict[int, list[int]] = {}
        for first in range(0, len(order), rows):
            log.info("Measuring acceptance: %d of %d prompts", first, len(order))
            hosts.stop_if_terminated()
            group = order[first : first + rows]
            pairs = [(requests[index], examples[index]) for index in group]
            counts |= dict(zip(group, self._decode(self._runner, drafter, pairs, rows), strict=False))
        return [counts[index] for index in range(len(examples))]

    def _decode(
        self, runner: ModelRunner, drafter: Drafter, pairs: list[tuple[Request, Example]], rows: int
    ) -> list[list[int]]:
        capacity = runner.capacity_for(max(len(example.tokens) for _, example in pairs))
        with hosts.failing_together():
            recording = self._recording([example for _, example in pairs], rows, capacity, drafter.taps)
        runner = runner.using(Params(recording, drafter.params))
        requests = [request for request, _ in pairs]
        state, counts = runner.prefilled([*requests, *[None] * (rows - len(pairs))], capacity), []
        while hosts.to_host(state.rows.active).any():
            state, trace, rounds = runner.run(state, TRACE_ROUNDS)
            counts.append(np.where(trace.count, trace.accepted, -1)[:rounds])
        return [row[row >= 0].tolist() for row in np.concatenate(counts).T]

    def _recording(
        self, examples: list[Example], rows: int, capacity: int, taps: tuple[int, ...]
    ) -> Recording:
        tokens: PyTree = np.zeros((rows, capacity), np.int32)
        features: PyTree = np.zeros((rows, capacity, len(taps) * self._teacher.config.hidden), np.float32)
        for row, example in enumerate(examples):
            tokens[row, : len(example.tokens)] = example.tokens
            if taps:
                features[row, : example.size] = self._features_of(example)[:, : features.shape[2]]
        return Recording(tokens, features, self._top)
