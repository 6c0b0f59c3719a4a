"""Between the host and the devices: each call's report, fetched at once, with the time that it took."""

import contextlib
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, Int, Shaped

from specjax.core.protocols import PyTree, Round


@struct.dataclass
class Packed:
    """A PyTree as one array for each type, as each array that the host fetches is a transfer of its own."""

    buffers: dict[str, Shaped[Array, " _"]]
    structure: PyTreeDef = struct.field(pytree_node=False)
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, arrays: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(arrays)
        buffers = {
            kind: jnp.concatenate([x.astype(kind).ravel() for x in leaves if _carrier(x.dtype) == kind])
            for kind in dict.fromkeys(_carrier(leaf.dtype) for leaf in leaves)
        }
        return cls(buffers, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def fetched(self) -> PyTree:
        """As NumPy arrays, once the program that gives them has run."""
        unread, leaves = {kind: np.asarray(buffer) for kind, buffer in self.buffers.items()}, []
        for shape, dtype in self.leaves:
            kind, size = _carrier(dtype), math.prod(shape)
            leaves.append(unread[kind][:size].reshape(shape).astype(dtype, copy=False))
            unread[kind] = unread[kind][size:]
        return jax.tree.unflatten(self.structure, leaves)


def _carrier(dtype: np.dtype) -> str:
    return "int32" if dtype in (np.int32, np.bool_) else dtype.name


class Clock:
    """Seconds on a clock that stands still during compilation."""

    def __init__(self) -> None:
        self.compile_seconds = 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self.compile_seconds

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        started = self()
        yield
        self.compile_seconds += self() - started


class Report(NamedTuple):
    """Of one call of the loop."""

    trace: Round  # stacked, of which the first `rounds` happened
    rounds: int
    active: Bool[np.ndarray, " B"]
    length: Int[np.ndarray, " B"]
    seconds: float


class Receiver:
    """Fetches and times the calls' reports, in the order of the calls."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "specjax-reports")
        self._latest: list[Future[Report]] = []
        self._idle_since = 0.0

    def receive(self, packed: Packed, launched: float, in_background: bool) -> Future[Report]:
        """A thread sees when the call ends, however long the caller is busy with other things."""
        if in_background:
            self._latest = [self._thread.submit(self._fetch, packed, launched)]
            return self._latest[0]
        self.wait()
        future = Future[Report]()
        future.set_result(self._fetch(packed, launched))
        return future

    def wait(self) -> None:
        """Until every call has ended, those that nobody will read included."""
        if self._latest:
            wait(self._latest)
            self._latest = []

    def _fetch(self, packed: Packed, launched: float) -> Report:
        trace, rounds, active, length = packed.fetched()
        started, self._idle_since = max(launched, self._idle_since), time.perf_counter()
        return Report(trace, int(rounds), active, length, self._idle_since - started)
