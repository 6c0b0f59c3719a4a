"""The target's hidden states on given texts, outside the loop."""

import jax
import numpy as np
from jaxtyping import Array, Float32

from specjax.core.protocols import PyTree, Span
from specjax.core.protocols.model import read_chunk
from specjax.engine import memory
from specjax.engine.engine import Engine
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError


class FeatureReader:
    """Reads in prefill's chunks, with a program for each set of taps and each capacity."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._target = engine, engine.loop.target
        self._empty = jax.jit(lambda capacity: self._target.init_cache(1, capacity), static_argnums=0)
        self._read = jax.jit(self._forward, static_argnums=0, donate_argnums=2)

    def _forward(
        self, taps: tuple[int, ...], params: PyTree, cache: PyTree, chunk: Span
    ) -> tuple[Float32[Array, "N F"], PyTree]:
        _, features, cache = read_chunk(self._target, params, cache, chunk, taps)
        if features is None:
            raise SpecjaxError("the target gave no features for its taps; mend `forward`")
        return jax.lax.with_sharding_constraint(features[0], sharding(self._engine.mesh, ())), cache

    def __call__(self, text: list[int], taps: tuple[int, ...]) -> Float32[np.ndarray, "T F"]:
        engine, pieces = self._engine, []
        with memory.explained_exhaustion():
            cache = self._empty(engine.capacity_for(len(text)))
            for chunk in engine.chunks([text]):
                features, cache = self._read(taps, engine.params.target, cache, chunk)
                pieces.append(np.asarray(features, np.float32)[: int(chunk.count[0])])
        return np.concatenate(pieces)
