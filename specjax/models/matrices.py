"""Matrices that are read, and if need be quantised, a few rows at a time."""

import functools
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from specjax.kernels.quantised import Quantised, Scheme
from specjax.kernels.xla.backend import Backend

Index = int | EllipsisType  # an expert, or the whole of a matrix


@dataclass(frozen=True)
class Coded:
    """A matrix that its files hold quantised, or one for each expert. `np.asarray` dequantises it."""

    shape: tuple[int, ...]
    scheme: Scheme
    matrix: Callable[[Index], Quantised]

    @functools.cached_property
    def _whole(self) -> Quantised:
        return self.matrix(...)

    def __getitem__(self, index: int | slice) -> Any:
        """An expert, or a matrix's rows."""
        if isinstance(index, slice):
            return self._whole[index]
        return Coded(self.shape[1:], self.scheme, lambda _: self.matrix(index))

    def __array__(self, dtype: object = None, copy: object = None) -> Float32[np.ndarray, "*E O K"]:
        if len(self.shape) > 2:
            return np.stack([self[expert] for expert in range(self.shape[0])])
        return np.asarray(self.matrix(...).dequantised(self.shape[-1]))


def release(stored: object) -> None:
    """If it maps a file, the pages that were read go."""
    owner = stored
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and isinstance(stored, np.ndarray) and not stored.flags.writeable:
        owner.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class Streamed:
    """What a packer reads: an index steps into a stack, and a slice gives rows in the form that is wanted."""

    stored: np.ndarray | Coded
    rows: int  # that are kept
    scheme: Scheme | None
    dtype: np.dtype
    backend: Backend

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return replace(self, stored=self.stored[index])
        release(self.stored)
        rows = self.stored[slice(*index.indices(self.rows))]
        if isinstance(rows, Quantised):
            if rows.scheme == self.scheme:
                return replace(rows, dtype=self.dtype)
            rows = np.asarray(rows.dequantised(self.stored.shape[-1]))
        return self.backend.quantise(np.asarray(rows, self.dtype), self.scheme.bits) if self.scheme else rows

    def whole(self) -> Any:
        if len(self.stored.shape) == 2:
            return self[:]
        return jax.tree.map(
            lambda *parts: np.stack(parts), *(self[i][:] for i in range(self.stored.shape[0]))
        )
