"""Has a model answer prompts, in batches, and stores each answer as it ends.

A batch's rows are spread over the mesh's `data` axis, and so over the hosts.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Span
from specjax.core.verifiers import VERIFIERS
from specjax.distill.store import Store
from specjax.drafters.none import NoDrafter
from specjax.engine import hosts
from specjax.engine.batch import Batch
from specjax.engine.engine import Engine
from specjax.engine.outputs import RequestOutput
from specjax.engine.request import Request
from specjax.models.model import LanguageModel
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

OnFeatures = Callable[[list[int], Float[np.ndarray, "T-1 F"]], None]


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
        self._engine: Engine | None = None

    def forget_weights(self) -> None:
        self._engine = None

    def answer(
        self,
        requests: Sequence[Request],
        what: str,
        taps: tuple[int, ...] = (),
        on_features: OnFeatures | None = None,
    ) -> list[list[int]]:
        store, identity = self._store, self.identity
        missing = [request for request in requests if store.answer(identity, request) is None]
        if missing:
            self._generate(missing, len(requests), what, taps if on_features else (), on_features)
        self.seconds += sum(store.seconds(identity, request) for request in requests)
        return [store.answer(identity, request) or [] for request in requests]

    def _generate(
        self,
        requests: list[Request],
        total: int,
        what: str,
        taps: tuple[int, ...],
        on_features: OnFeatures | None,
    ) -> None:
        model = self._load()
        if self._engine is None or self._engine.loop.drafter.taps != taps:
            # Under `coupled` a seed gives the same text with any draft, so a replay can stand in for it.
            loop = Loop(model, _Recorder(taps, model), VERIFIERS["coupled"], 0)
            self._engine = Engine(loop, model.backend, model.config.context)
        self._engine.use(model.params, None)
        batch = Batch(self._engine, min(self._batch_size, len(requests)), watched=False)
        queue, last = deque(RequestOutput(request, None) for request in requests), time.perf_counter()
        while queue or batch.running:
            log.info(
                "Generating %s: %d of %d",
                what,
                total - len(queue) - len(batch.running),
                total,
                extra={"lasting": True},
            )
            hosts.stop_if_terminated()
            if queue and batch.has_room:
                batch.admit(*(queue.popleft() for _ in range(min(len(queue), batch.room))))
            rows = {id(output): row for row, output in batch.running.items()}
            for output in batch.advance():
                if output.failure:
                    raise SpecjaxError(output.failure)
                text = output.request.prompt + output.tokens
                if on_features and batch.state:
                    on_features(text, hosts.to_host(batch.state.drafter[rows[id(output)]])[: len(text) - 1])
                seconds, last = time.perf_counter() - last, time.perf_counter()
                self._store.add_answer(self.identity, output.request, output.tokens, seconds)
