"""Has a model answer prompts, in batches, and stores each answer as it ends.

A batch's rows are spread over the mesh's `data` axis, and so over the hosts.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Span
from specjax.core.state import Params
from specjax.core.verifiers import VERIFIERS
from specjax.distill.store import Store
from specjax.drafters.lookup import NoDrafter
from specjax.engine import hosts
from specjax.engine.engine import Engine
from specjax.engine.outputs import RequestOutput
from specjax.engine.programs import Runtime
from specjax.engine.request import Request
from specjax.engine.runner import ModelRunner
from specjax.models.model import LanguageModel
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


class FeatureSink(NamedTuple):
    """Takes each finished sequence, with its features at `taps`."""

    taps: tuple[int, ...]
    add: Callable[[list[int], Float[np.ndarray, "T-1 F"]], None]


class _Recorder(NoDrafter):
    """Keeps the features that decoding computes anyway, which saves a second pass of the target."""

    def __init__(self, taps: tuple[int, ...], model: LanguageModel) -> None:
        self.taps, self._width = taps, len(taps) * model.config.hidden
        self._dtype = model.buffer_dtype

    def init(self, rows: int, capacity: int) -> PyTree:
        return jnp.zeros((rows, capacity, self._width), self._dtype) if self.taps else None

    def read_features(
        self, params: PyTree, state: PyTree, span: Span, features: Float32[Array, "B N F"]
    ) -> PyTree:
        return span.write(state, features)


class Generator:
    """`identity` names the weights in the store. `load` is called only if an answer is missing."""

    def __init__(
        self, identity: object, load: Callable[[], LanguageModel], store: Store, batch_size: int
    ) -> None:
        self.identity, self._load = identity, load
        self._store, self._batch_size = store, batch_size
        self.seconds = 0.0  # that the answers given so far took to write, whenever that was
        self._runner: ModelRunner | None = None

    def forget_weights(self) -> None:
        self._runner = None

    def answer(
        self, requests: Sequence[Request], what: str, sink: FeatureSink | None = None
    ) -> list[list[int]]:
        store, identity = self._store, self.identity
        missing = [request for request in requests if store.answer(identity, request) is None]
        if missing:
            self._generate(missing, len(requests), what, sink)
        self.seconds += sum(store.seconds(identity, request) for request in requests)
        return [store.answer(identity, request) or [] for request in requests]

    def _generate(self, requests: list[Request], total: int, what: str, sink: FeatureSink | None) -> None:
        model, taps = self._load(), sink.taps if sink else ()
        if self._runner is None or self._runner.loop.drafter.taps != taps:
            # Under `coupled` a seed gives the same text with any draft, so a replay can stand in for it.
            loop = Loop(model, _Recorder(taps, model), VERIFIERS["coupled"], 0)
            self._runner = ModelRunner(loop, Runtime(model.backend), model.config.context)
        engine = Engine(self._runner.using(Params(model.params, None)), min(self._batch_size, len(requests)))
        engine.add(*(RequestOutput(request, None) for request in requests))
        last = time.perf_counter()
        while engine.has_work:
            done = total - len(engine.waiting) - len(engine.batch.running)
            log.info("Generating %s: %d of %d", what, done, total, extra={"lasting": True})
            hosts.stop_if_terminated()
            for output in engine.step():
                if output.failure:
                    raise SpecjaxError(output.failure)
                text = output.request.prompt + output.tokens
                if sink and (state := engine.batch.state):
                    sink.add(text, hosts.to_host(state.drafter[output.row])[: len(text) - 1])
                seconds, last = time.perf_counter() - last, time.perf_counter()
                self._store.add_answer(self.identity, output.request, output.tokens, seconds)
