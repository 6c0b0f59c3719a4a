"""The base of a drafter that changes a little of another."""

import copy
import os
from typing import Self

from jaxtyping import Array, Float32, Int

from specjax.core.protocols import Context, Draft, Drafter, PyTree, Span
from specjax.utils.errors import SpecjaxError


class ParamsOf:
    """A drafter's `params` that are those of its member `name`, until it is assigned its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, drafter: Drafter | None, kind: type) -> PyTree:
        return getattr(getattr(drafter, self._name, None), "params", None)


class WrappedDrafter(Drafter):
    """Passes every call on to `inner`, which may be given by name, for `load` to load."""

    inner: Drafter
    params: PyTree = ParamsOf("inner")
    inner_name: str | os.PathLike[str] | None = None  # until it is loaded

    def __init__(self, inner: Drafter | str | os.PathLike[str]) -> None:
        self.inner_name = None if isinstance(inner, Drafter) else inner
        if isinstance(inner, Drafter):
            self.inner, self.taps, self.block_size = inner, inner.taps, inner.block_size
            self.reads_history |= inner.reads_history

    def around(self, inner: Drafter) -> Self:
        if self.params is not None or self.taps:
            raise SpecjaxError(
                f"{type(self).__name__} has params or taps of its own, and wraps a draft by name; "
                "give it a loaded one, such as decoder.drafter"
            )
        other = copy.copy(self)
        WrappedDrafter.__init__(other, inner)
        return other

    def init(self, rows: int, capacity: int) -> PyTree:
        return self.inner.init(rows, capacity)

    def prefill(self, params: PyTree, state: PyTree, chunk: Span) -> PyTree:
        return self.inner.prefill(params, state, chunk)

    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        return self.inner.propose(params, state, context, width)

    def observe(self, params: PyTree, state: PyTree, committed: Span) -> PyTree:
        return self.inner.observe(params, state, committed)

    def read_features(
        self, params: PyTree, state: PyTree, span: Span, features: Float32[Array, "B N F"]
    ) -> PyTree:
        return self.inner.read_features(params, state, span, features)

    def cut_back(self, state: PyTree, length: Int[Array, " B"]) -> PyTree:
        return self.inner.cut_back(state, length)

    def can_cut_back(self, read: int, keep: int) -> bool:
        return super().can_cut_back(read, keep) and self.inner.can_cut_back(read, keep)

    def catch_up(self, params: PyTree, state: PyTree, context: Context) -> PyTree:
        return self.inner.catch_up(params, state, context)
