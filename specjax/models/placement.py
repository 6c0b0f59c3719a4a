"""Takes weights from a checkpoint's shapes to their devices: padded, split, packed or quantised."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from specjax.kernels.quantised import Quantised, Scheme
from specjax.kernels.quantiser import quantise
from specjax.kernels.xla.backend import Backend
from specjax.models.matrices import Coded, Streamed, release

LOADING_THREADS = 2
BLOCK = 2**21  # weights that are converted at once


def _aligned_empty(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """A CPU device takes such an array as it is, and copies any other."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def copied(array: ArrayLike, sharding: Sharding | None = None) -> Array:
    """Either may then be donated. A transfer to another sharding keeps the shards that are in place."""
    return jax.device_put(jax.device_put(array, sharding), may_alias=False)


@dataclass(frozen=True)
class Placement:
    """Where one weight goes."""

    sources: list[Int[np.ndarray, " size"]]  # for each axis, as `sharding.axis_sources` gives them
    dtype: np.dtype
    sharding: NamedSharding
    is_matrix: bool
    scheme: Scheme | None = None  # in the stored shape

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(map(len, self.sources)), self.dtype, sharding=self.sharding)

    @property
    def held(self) -> jax.ShapeDtypeStruct | Quantised:
        return jax.tree.map(lambda part: part.abstract, self._parts) if self.scheme else self.abstract

    @property
    def _parts(self) -> Quantised:
        """Where each array of a quantised matrix goes. Groups that a shard or padding cuts get smaller."""
        assert self.scheme is not None
        *rows, columns = self.sources
        groups, shard = columns // self.scheme.group, self.sharding.shard_shape(self.abstract.shape)[-1]
        cuts = np.r_[np.flatnonzero(np.diff(groups)) + 1, shard : len(columns) : shard]
        scheme = self.scheme._replace(group=int(np.gcd.reduce(cuts)) or self.scheme.group)
        shapes, in_a_byte = scheme.shapes(self.abstract.shape, self.dtype), 8 // scheme.bits
        by_row = NamedSharding(self.sharding.mesh, PartitionSpec(*self.sharding.spec[: len(rows)]))

        def part(like: Any, sources: np.ndarray, sharding: NamedSharding = self.sharding) -> Any:
            return None if like is None else Placement([*rows, sources], like.dtype, sharding, False)

        return replace(
            shapes,
            codes=part(shapes.codes, columns[::in_a_byte] // in_a_byte),
            scales=part(shapes.scales, groups[:: scheme.group]),
            zeros=part(shapes.zeros, groups[:: scheme.group]),
            gains=part(shapes.gains, np.arange(1), by_row),
        )

    def _by_part(self, place: Callable[["Placement", Any], Any], matrix: Quantised) -> Quantised:
        parts, structure = jax.tree.flatten(self._parts)
        return jax.tree.unflatten(structure, map(place, parts, jax.tree.leaves(matrix)))

    def padded(self, stored: Array) -> Array:
        """As `read` would place it, inside a program."""
        return jax.lax.with_sharding_constraint(self._spread(stored), self.sharding)

    def moved(self, stored: Array) -> Array | Quantised:
        """As `read` would place it, from device to device."""
        if self.scheme:
            matrix = quantise(stored.astype(self.dtype), self.scheme.bits, self.dtype)
            return jax.block_until_ready(self._by_part(Placement.moved, matrix))
        return copied(self._spread(stored), self.sharding)

    def unpadded(self, weight: Any) -> Any:
        """In the stored shape again."""
        for axis, sources in enumerate(self.sources):
            found, first = np.unique(sources, return_index=True)
            if len(first := first[found >= 0]) != len(sources):
                weight = weight.take(first, axis)
        return weight

    def _spread(self, stored: Array) -> Array:
        weight = stored.astype(self.dtype)
        for axis, sources in enumerate(self.sources):
            if len(sources) != weight.shape[axis]:
                sources = np.where(sources < 0, weight.shape[axis], sources)
                weight = jnp.take(weight, sources, axis, mode="fill", fill_value=0)
        return weight

    def streamed(self, stored: np.ndarray | Coded, backend: Backend) -> Streamed:
        return Streamed(stored, int(self.sources[-2].max()) + 1, self.scheme, self.dtype, backend)

    def read(self, stored: np.ndarray | Coded | Quantised) -> Array | Quantised:
        """Each shard goes straight to its device, so that no host holds more than a few at a time."""
        if isinstance(stored, Quantised):
            return self._by_part(Placement.read, stored)
        values = np.asarray(stored)

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            rows, *others = [sources[part] for sources, part in zip(self.sources, index or (), strict=True)]
            # Always a copy, or a CPU device would go on reading the file, which may be replaced.
            copy = _aligned_empty([len(rows), *map(len, others)], self.dtype)
            step = max(BLOCK // copy[0].size, 1)
            for first in range(0, len(rows), step):
                copy[first : first + step] = _pick(values, [rows[first : first + step], *others])
                release(values)
            return copy

        return jax.make_array_from_callback(self.abstract.shape, self.sharding, shard).block_until_ready()


class _Layers:
    """A stack of matrices, of which each is read when it is asked for."""

    def __init__(self, names: Sequence[str], read: Callable[[str], Streamed]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, index: int) -> Streamed:
        return self._read(self._names[index])


def _with_stacks(
    places: Mapping[str, Placement], stacked: Mapping[str, Sequence[str]]
) -> dict[str, Placement]:
    """Only a single device holds stacks."""
    in_stacks = {name for names in stacked.values() for name in names}
    held = {name: place for name, place in places.items() if name not in in_stacks}
    for stack, names in stacked.items():
        place = places[names[0]]
        whole = NamedSharding(place.sharding.mesh, PartitionSpec())
        held[stack] = replace(place, sources=[np.arange(len(names)), *place.sources], sharding=whole)
    return held


def shapes(places: Mapping[str, Placement], stacked: Mapping[str, Sequence[str]]) -> dict:
    return {name: place.held for name, place in _with_stacks(places, stacked).items()}


def load(
    places: Mapping[str, Placement],
    stacked: Mapping[str, Sequence[str]],
    read: Callable[[str], Any],
    backend: Backend,
    identity: object = None,
) -> dict:
    """`read` may give JAX's arrays, unless the backend packs them."""
    places = _with_stacks(places, stacked)
    packers = backend.packers({name: x.held for name, x in places.items() if x.is_matrix}, identity)

    def place(name: str) -> Any:
        if name in packers:

            def stream(source: str) -> Streamed:
                return places[name].streamed(read(source), backend)

            lazy: Any = _Layers(stacked[name], stream) if name in stacked else stream(name)
            return packers[name](lazy)
        if name in stacked:
            return places[name].read(np.stack([np.asarray(read(x), np.float32) for x in stacked[name]]))
        if isinstance(stored := read(name), jax.Array):
            return None
        own = places[name]
        return own.read(own.streamed(stored, backend).whole() if own.scheme else stored)

    with ThreadPoolExecutor(LOADING_THREADS) as pool:
        # Programs on the mesh start from this thread alone, so that every host starts them in one order.
        return {
            name: places[name].moved(read(name)) if weight is None else weight
            for name, weight in zip(places, pool.map(place, places), strict=True)
        }


def _pick(values: np.ndarray, wanted: list[np.ndarray]) -> np.ndarray:
    """The entries at the wanted indices along each axis, with zeros for -1. A view, where one will do."""
    for axis, indices in enumerate(wanted):
        values = values.swapaxes(0, axis)
        if indices[0] >= 0 and (np.diff(indices) == 1).all():
            values = values[indices[0] : indices[-1] + 1]
        else:
            values = values[np.maximum(indices, 0)]
            values[indices < 0] = np.zeros((), values.dtype)  # E8M0 has no 0 to convert to
        values = values.swapaxes(0, axis)
    return values
