"""An NNX module on a mesh, as a flat dict of weights: their shapes, their shardings and their loading."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from specjax.kernels.cache import KeyValues
from specjax.kernels.cpu import backend as cpu
from specjax.kernels.quantised import quantise
from specjax.kernels.xla import backend as xla
from specjax.models.config import ModelConfig
from specjax.models.sharding import axis_sources, sharding

Weights = dict[str, Array]
LOADING_THREADS = 2


class WeightFormat(NamedTuple):
    """What is done to a model's weights as they load, to make it cheaper."""

    bits: int = 0  # of every matrix but the embeddings; 0 leaves them as they are
    vocabulary: int | None = None  # the output layer keeps the first so many tokens


AS_STORED = WeightFormat()
_quantise = functools.partial(jax.jit, quantise, static_argnums=1)


class Network(ABC):
    """Until `load_weights` is called, `params` holds shapes and shardings alone."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        mesh: Mesh,
        ops: ModuleType = xla,
        split: bool = True,
        weight_format: WeightFormat = AS_STORED,
    ) -> None:
        self.config, self.dtype, self.mesh, self.ops = config, jnp.dtype(dtype), mesh, ops
        self.vocabulary, self.split, self.weight_format = config.vocabulary, split, weight_format
        self._platform = mesh.devices.flat[0].platform
        self._sources = axis_sources(config, mesh.shape["model"] if split else 1, weight_format.vocabulary)
        # For an array that XLA writes in place. On a CPU it would widen a bfloat16 one, whole, every time.
        self.buffer_dtype = jnp.dtype(jnp.float32) if self._platform == "cpu" else self.dtype
        sizes = {axis: len(sources) for axis, sources in self._sources.items()}
        self.logit_width, self._kv_heads = sizes["vocabulary"], sizes["kv_heads"] // config.head_dim

        self._graph, state = nnx.split(self._build(sizes))
        self._structure = jax.tree.structure(state)
        self._axes = {
            ".".join(map(str, path)): abstract.get_value().axes for path, abstract in nnx.to_flat_state(state)
        }
        self._abstract = {
            name: jax.ShapeDtypeStruct(
                tuple(sizes[axis] for axis in axes),
                self.dtype if len(axes) == 2 else jnp.float32,
                sharding=sharding(mesh, axes if split else ()),
            )
            for name, axes in self._axes.items()
        }
        self.params: dict = {
            name: self._quantised(name, abstract) for name, abstract in self._abstract.items()
        }

    def _bits(self, name: str) -> int:
        return self.weight_format.bits if len(self._axes[name]) == 2 and not name.startswith("embed_") else 0

    def _quantised(self, name: str, abstract: jax.ShapeDtypeStruct) -> Any:
        if not self._bits(name):
            return abstract
        shapes = jax.eval_shape(_quantise(), abstract, self._bits(name))
        by_row = sharding(self.mesh, self._axes[name][:1] if self.split else ())
        is_even = shapes.codes.shape[1] % self.mesh.shape["model"] == 0
        where = abstract.sharding if is_even else by_row
        return shapes.replace(
            codes=shapes.codes.update(sharding=where), scales=shapes.scales.update(sharding=by_row)
        )

    @abstractmethod
    def _build(self, sizes: Mapping[str, int]) -> nnx.Module: ...

    def using(self, ops: ModuleType) -> Self:
        """The same weights under other operations, which must take them in the same layout."""
        other = copy.copy(self)
        other.ops = ops
        return other

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint must hold: the shapes without padding."""
        return {name: abstract.shape for name, abstract in self.stored_layout().items()}

    def stored_layout(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Float32 weights in the stored shapes. An axis that the mesh would need padded stays whole."""
        sizes = {
            axis: len(x) for axis, x in axis_sources(self.config, 1, self.weight_format.vocabulary).items()
        }
        even = {axis for axis in sizes if self.split and len(self._sources[axis]) == sizes[axis]}
        return {
            name: jax.ShapeDtypeStruct(
                tuple(sizes[axis] for axis in axes),
                jnp.float32,
                sharding=sharding(self.mesh, [axis if axis in even else None for axis in axes]),
            )
            for name, axes in self._axes.items()
        }

    def padded(self, stored: Weights) -> Weights:
        """`params` from weights in the stored shapes. Gradients pass back, and those of copies add up."""
        params = {}
        for name, abstract in self._abstract.items():
            weight = stored[name].astype(abstract.dtype)
            for index, axis in enumerate(self._axes[name]):
                if len(sources := self._sources[axis]) != weight.shape[index]:
                    sources = np.where(sources < 0, weight.shape[index], sources)
                    weight = jnp.take(weight, sources, index, mode="fill", fill_value=0)
            params[name] = jax.lax.with_sharding_constraint(weight, abstract.sharding)
        return params

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        """Reads each shard straight to its device, so that no host holds more than a few at a time."""

        panels = {}
        if self.ops is cpu:  # that form has a layout of its own, and one device
            matrices = {name: abstract for name, abstract in self._abstract.items() if abstract.ndim == 2}
            rooms = cpu.allocate(list(matrices.values()), list(map(self._bits, matrices)))
            panels = dict(zip(matrices, rooms, strict=True))

        def place(name: str) -> Array:
            abstract = self._abstract[name]
            if name in panels:
                cpu.arrange(read(name)[: abstract.shape[0]], panels[name], self._bits(name))
                return jax.device_put(panels[name], sharding(abstract.sharding.mesh, ()), may_alias=True)

            def shard(index: Any) -> np.ndarray:
                wanted = [
                    self._sources[axis][part] for axis, part in zip(self._axes[name], index, strict=True)
                ]
                # Always a copy, or a CPU device would go on reading the file, which may be replaced.
                return np.array(_pick(read(name), wanted), abstract.dtype, order="C")

            return jax.make_array_from_callback(abstract.shape, abstract.sharding, shard).block_until_ready()

        def formed(name: str, weight: Array) -> Any:
            if name in panels or not self._bits(name):
                return weight
            where = jax.tree.map(lambda part: part.sharding, self.params[name])
            return _quantise(out_shardings=where)(weight, self._bits(name))

        # Programs start from this thread alone, so that every host starts them in one order.
        names, params = list(self._axes), dict[str, Any]()
        at_once = 8 if self.weight_format.bits and not panels else len(names)
        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            for some in (names[first : first + at_once] for first in range(0, len(names), at_once)):
                params |= {name: formed(name, x) for name, x in zip(some, pool.map(place, some), strict=True)}
        self.params = params

    def module(self, params: Weights) -> Any:
        return nnx.merge(
            self._graph, jax.tree.unflatten(self._structure, [params[name] for name in self._axes])
        )

    def init_cache(self, rows: int, capacity: int) -> list[KeyValues]:
        shape = self.ops.cache_shape(rows, self._kv_heads, capacity, self.config.head_dim, self._platform)
        empty = jnp.zeros(shape, self.buffer_dtype if self.ops is xla else self.dtype)
        return [KeyValues(empty, empty, self.split) for _ in self.config.windows]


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
