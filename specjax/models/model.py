"""A transformer as the loop sees it: pure functions of a flat dict of weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import Span
from specjax.kernels.xla import backend as xla
from specjax.models.checkpoints.weights import EMBEDDING
from specjax.models.config import ModelConfig
from specjax.models.network import AS_STORED, Network, WeightFormat, Weights
from specjax.models.transformer import Transformer

OUTPUT = "lm_head.weight"


class LanguageModel(Network):
    """Implements `protocols.Model`."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        mesh: Mesh,
        ops: ModuleType = xla,
        split: bool = True,
        weight_format: WeightFormat = AS_STORED,
    ) -> None:
        # A form changes the output layer and not the embedding, so the two can no longer be one matrix.
        self._copies_output = config.tied and weight_format != AS_STORED
        super().__init__(
            replace(config, tied=config.tied and weight_format == AS_STORED),
            dtype,
            mesh,
            ops,
            split,
            weight_format,
        )

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().stored_shapes()
        whole = {} if self.config.tied or self._copies_output else {OUTPUT: shapes[EMBEDDING]}
        return {name: shape for name, shape in shapes.items() if name != OUTPUT} | whole

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        super().load_weights(lambda name: read(EMBEDDING if name == OUTPUT and self._copies_output else name))

    def _build(self, sizes: Mapping[str, int]) -> Transformer:
        return Transformer(self.config, sizes)

    def forward(
        self, params: Weights, cache: list[Any], span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, list[Any]]:
        return self.module(params)(self.ops, cache, span, taps)

    def keep(
        self, cache: list[Any], start: Int[Array, " B"], path: Int[Array, "B N"], count: Int[Array, " B"]
    ) -> list[Any]:
        return [self.ops.keep(layer, start, path, count) for layer in cache]

    def unembed(
        self, params: Weights, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        return self.module(params).unembed(self.ops, hidden, live)
