"""A transformer as the loop sees it: pure functions of a flat dict of weights."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import Array, Bool, Float32

from specjax.models.network import Network, Weights
from specjax.models.transformer import Transformer
from specjax.protocols import Span


class LanguageModel(Network):
    """Implements `protocols.Model`."""

    def _build(self, sizes: Mapping[str, int]) -> Transformer:
        return Transformer(self.config, sizes)

    def forward(
        self, params: Weights, cache: list[Any], span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, list[Any]]:
        return self.module(params)(self.ops, cache, span, taps)

    def unembed(
        self, params: Weights, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        return self.module(params).unembed(self.ops, hidden, live)
