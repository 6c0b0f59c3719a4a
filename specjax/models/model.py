"""A transformer as the loop sees it: pure functions of a flat dict of weights."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import Span
from specjax.kernels.cache import KeyValues
from specjax.kernels.protocols import Backend
from specjax.models.config import EMBEDDING, OUTPUT, ModelConfig
from specjax.models.layers.linear import Sizes, project
from specjax.models.network import AS_STORED, Network, WeightFormat, Weights
from specjax.models.transformer import Transformer


def _has_output(read: Callable[[str], np.ndarray]) -> bool:
    try:
        read(OUTPUT)
    except KeyError:
        return False
    return True


class LanguageModel(Network[Transformer]):
    """Implements `protocols.Model`."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        backend: Backend,
        split: bool = True,
        weight_format: WeightFormat = AS_STORED,
    ) -> None:
        # A format changes the output layer and not the embedding, so the two can no longer be one matrix.
        self._copies_output = config.tied and weight_format != AS_STORED
        config = replace(config, tied=config.tied and not self._copies_output)
        super().__init__(config, dtype, backend, split, weight_format)

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().stored_shapes()
        whole = {} if self.config.tied or self._copies_output else {OUTPUT: shapes[EMBEDDING]}
        return {name: shape for name, shape in shapes.items() if name != OUTPUT} | whole

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        """A tied model is untied if `read` has an output layer for it."""
        is_tied = self.config.tied or self._copies_output
        if is_tied and _has_output(read):
            is_tied = self._copies_output = False
            self._lay_out(replace(self.config, tied=False))
        super().load_weights(lambda name: read(EMBEDDING if name == OUTPUT and is_tied else name))

    def _build(self, sizes: Sizes) -> Transformer:
        return Transformer(self.config, sizes)

    def forward(
        self, params: Weights, cache: list[KeyValues], span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, list[KeyValues]]:
        return self.module(params)(self.backend, cache, span, taps)

    def commit(
        self, cache: list[KeyValues], span: Span, path: Int[Array, "B N"], count: Int[Array, " B"]
    ) -> list[KeyValues]:
        """A chain's accepted entries are in place already."""
        return self.backend.commit(cache, span.start, path, count) if span.branches else cache

    def reset(self, cache: list[KeyValues]) -> list[KeyValues]:
        """Attention never reads a slot that the new text has not written."""
        return cache

    @property
    def top_names(self) -> list[str]:
        """The weights that `final_norm` and `unembed` need."""
        output = EMBEDDING if self.config.tied else OUTPUT
        return [name for name in self.params if name == output or name.startswith("norm.")]

    def final_norm(self, params: Weights, features: Float32[Array, "B N H"]) -> Float32[Array, "B N H"]:
        """From the last layer's output to what `unembed` takes."""
        return self.module(params).norm(self.backend, features)

    def unembed(
        self, params: Weights, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        module = self.module(params)
        return module.finished_logits(project(self.backend, hidden, live, module.output_layer)[0])
