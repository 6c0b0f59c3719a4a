"""Runs one model over given texts, outside the loop, in prefill's chunks: for scores, features and audits."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Model, PyTree, Span
from specjax.core.protocols.model import read_chunk
from specjax.engine import memory
from specjax.engine.prefix_cache import shared_length
from specjax.engine.request import chunk_of
from specjax.engine.runner import ModelRunner


class Chunk(NamedTuple):
    """What a forward pass gave."""

    unembed: Callable[[], Float32[Array, "1 N V"]]  # the logits, where there is a label
    features: Float32[Array, "1 N F"] | None
    labels: Int[Array, "1 N"]  # the token after each, or -1 where nothing is wanted
    hidden: Float[Array, "1 N H"]  # what `unembed` takes


class Reader:
    """`output` is traced on each chunk. Of several texts, a start that one shares with the last runs once."""

    def __init__(
        self,
        runner: ModelRunner,
        output: Callable[[Chunk], Array],
        taps: tuple[int, ...] = (),
        draft: Model | None = None,
    ) -> None:
        """It runs the target, or else the model of the runner's drafter."""
        self._runner, self._output, self._taps = runner, output, taps
        self._model = draft or runner.loop.target
        self._params = runner.params.drafter if draft else runner.params.target
        self._key = runner.programs.keys.prefill, draft is None
        self._cache: PyTree = None
        self._capacity, self._text, self._max_written = 0, list[int](), 0

    def _forward(self, params: PyTree, cache: PyTree, chunk: Span, labels: Array) -> tuple[Array, PyTree]:
        hidden, features, cache = read_chunk(self._model, params, cache, chunk, self._taps)
        found = self._output(
            Chunk(lambda: self._model.unembed(params, hidden, labels >= 0), features, labels, hidden)
        )
        return jax.lax.with_sharding_constraint(found, self._runner.programs.everywhere), cache

    def _empty(self) -> PyTree:
        return self._model.init_cache(1, self._capacity)

    def _call(self, function: Callable, key: tuple, *args: PyTree) -> PyTree:
        """A cache is sharded as in a batch of one row."""
        layout = self._runner.layout(1, self._capacity)
        spread = jax.tree.map(lambda x: x.sharding, layout.cache if self._key[1] else layout.drafter.cache)
        jitted = jax.jit(
            function, donate_argnums=(1,) if args else (), out_shardings=(None, spread) if args else spread
        )
        key = function.__name__, *key, *self._key, self._capacity
        return self._runner.programs.cached(key, lambda: jitted.lower(*args))(*args)

    def __call__(
        self, text: list[int], labels: list[int]
    ) -> Iterator[tuple[np.ndarray, Int[np.ndarray, " N"]]]:
        """The output of each chunk that has a label, and each label's place among them, or -1.

        `labels` are those of the text's last tokens.
        """
        size, unlabelled = self._runner.backend.prefill_chunk, len(text) - len(labels)
        first, padded = shared_length(self._text, text[:unlabelled]), np.array([*labels, -1], np.int32)
        with memory.explained_exhaustion():
            if self._capacity < len(text) or not self._model.can_cut_back(self._max_written, first):
                self._cache = None  # before its successor is allocated
                self._capacity, self._max_written, first = self._runner.capacity_for(len(text)), 0, 0
                self._cache = self._call(self._empty, ())
            self._text, self._max_written = text, max(self._max_written, len(text))
            for start in range(first, len(text), size):
                places = start - unlabelled + np.arange(size)
                places = np.where((places >= 0) & (places < len(labels)), places, -1)
                args = self._params, self._cache, chunk_of([text], start, size), padded[places][None]
                found, self._cache = self._call(self._forward, (self._output, self._taps), *args)
                if places.max() >= 0:
                    yield np.asarray(found), places
