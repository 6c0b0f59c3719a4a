"""Takes weights from a checkpoint's shapes to their devices: padded, split, packed or quantised."""

import functools
import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from specjax.core.protocols import PyTree
from specjax.kernels.quantised import Quantised, quantise
from specjax.kernels.xla.backend import Backend

LOADING_THREADS = 2
QUANTISED_AT_ONCE = 8  # weights that are on the devices in full, waiting their turn
BLOCK = 2**21  # weights that are converted at once
_quantise = functools.partial(jax.jit, quantise, static_argnums=1)


@functools.cache  # most layers are alike
def _quantised_shapes(matrix: jax.ShapeDtypeStruct, bits: int) -> PyTree:
    return jax.eval_shape(_quantise(), matrix, bits)


class Streamed:
    """An array to read a block at a time. If it maps a file, each block's pages go when the next comes."""

    def __init__(self, stored: np.ndarray) -> None:
        self._stored, self.shape = stored, stored.shape
        owner: object = stored
        while isinstance(owner, np.ndarray):
            owner = owner.base
        self._file = owner if isinstance(owner, mmap.mmap) and not stored.flags.writeable else None

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int | slice) -> np.ndarray:
        if self._file is not None:
            self._file.madvise(mmap.MADV_DONTNEED)
        return self._stored[index]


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
    bits: int

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(map(len, self.sources)), self.dtype, sharding=self.sharding)

    @property
    def held(self) -> jax.ShapeDtypeStruct | Quantised:
        if not self.bits:
            return self.abstract
        shapes = _quantised_shapes(self.abstract, self.bits)
        by_row = NamedSharding(self.sharding.mesh, PartitionSpec(*self.sharding.spec[:1]))
        is_even = shapes.codes.shape[1] % self.sharding.mesh.shape["model"] == 0
        codes = shapes.codes.update(sharding=self.sharding if is_even else by_row)
        return replace(shapes, codes=codes, scales=shapes.scales.update(sharding=by_row))

    def padded(self, stored: Array) -> Array:
        """As `read` would place it, inside a program."""
        return jax.lax.with_sharding_constraint(self._spread(stored), self.sharding)

    def moved(self, stored: Array) -> Array:
        """As `read` would place it, from device to device."""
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

    def read(self, stored: np.ndarray) -> Array:
        """Each shard goes straight to its device, so that no host holds more than a few at a time."""

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            rows, *others = [sources[part] for sources, part in zip(self.sources, index or (), strict=True)]
            # Always a copy, or a CPU device would go on reading the file, which may be replaced.
            copy, streamed = _aligned_empty([len(rows), *map(len, others)], self.dtype), Streamed(stored)
            step = max(BLOCK // copy[0].size, 1)
            for first in range(0, len(rows), step):
                copy[first : first + step] = _pick(streamed[:], [rows[first : first + step], *others])
            return copy

        return jax.make_array_from_callback(self.abstract.shape, self.sharding, shard).block_until_ready()

    def quantised(self, weight: Array) -> Quantised:
        return _quantise(out_shardings=jax.tree.map(lambda part: part.sharding, self.held))(weight, self.bits)


class _Layers:
    """A stack of matrices, of which each is read when it is asked for."""

    def __init__(self, names: Sequence[str], read: Callable[[str], np.ndarray]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, index: int) -> Streamed:
        return Streamed(self._read(self._names[index]))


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
    matrices = {name: place.abstract for name, place in places.items() if place.is_matrix}
    packers = backend.packers(matrices, {name: places[name].bits for name in matrices}, identity)
    unquantised = {name for name, place in places.items() if place.bits and name not in packers}

    def place(name: str) -> Array | None:
        if name not in packers:
            if name in stacked:
                return places[name].read(np.stack([np.asarray(read(x), np.float32) for x in stacked[name]]))
            return None if isinstance(stored := read(name), jax.Array) else places[name].read(stored)
        rows = matrices[name].shape[0]
        lazy = _Layers(stacked[name], read) if name in stacked else Streamed(read(name)[:rows])
        return packers[name](cast(np.ndarray, lazy))  # a packer only takes slices

    names, params = list(places), dict[str, Array | Quantised]()
    at_once = QUANTISED_AT_ONCE if unquantised else max(len(names), 1)
    with ThreadPoolExecutor(LOADING_THREADS) as pool:
        for some in (names[first : first + at_once] for first in range(0, len(names), at_once)):
            # Programs start from this thread alone, so that every host starts them in one order.
            for name, weight in zip(some, pool.map(place, some), strict=True):
                weight = places[name].moved(read(name)) if weight is None else weight
                params[name] = places[name].quantised(weight) if name in unquantised else weight
    return params


def _pick(values: np.ndarray, wanted: list[np.ndarray]) -> np.ndarray:
    """The entries at the wanted indices along each axis, with zeros for -1. A view, where one will do."""
    for axis, indices in enumerate(wanted):
        values = values.swapaxes(0, axis)
        if indices[0] >= 0 and (np.diff(indices) == 1).all():
            values = values[indices[0] : indices[-1] + 1]
        else:
            values = values[np.maximum(indices, 0)]
            values[indices < 0] = 0
        values = values.swapaxes(0, axis)
    return values
