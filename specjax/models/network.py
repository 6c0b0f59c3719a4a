"""An NNX module on a mesh, as a flat dict of weights: their shapes, their shardings and their loading."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from specjax.kernels import cpu, xla
from specjax.kernels.cache import KeyValues
from specjax.models.config import ModelConfig
from specjax.models.sharding import axis_sources, sharding

Weights = dict[str, Array]
LOADING_THREADS = 2


class Network(ABC):
    """Until `fill` is called, `params` holds shapes and shardings alone."""

    def __init__(
        self, config: ModelConfig, dtype: str, mesh: Mesh, ops: ModuleType = xla, split: bool = True
    ) -> None:
        self.config, self.dtype, self.mesh, self.ops = config, jnp.dtype(dtype), mesh, ops
        self.vocabulary, self.split = config.vocabulary, split
        self._platform = mesh.devices.flat[0].platform
        self._sources = axis_sources(config, mesh.shape["model"] if split else 1)
        sizes = {axis: len(sources) for axis, sources in self._sources.items()}
        self.logit_width, self._kv_heads = sizes["vocabulary"], sizes["kv_heads"] // config.head_dim

        self._graph, state = nnx.split(self._build(sizes))
        self._structure = jax.tree.structure(state)
        self._axes = {
            ".".join(map(str, path)): blank.get_value().axes for path, blank in nnx.to_flat_state(state)
        }
        self._blanks = {
            name: jax.ShapeDtypeStruct(
                tuple(sizes[axis] for axis in axes),
                self.dtype if len(axes) == 2 else jnp.float32,
                sharding=sharding(mesh, axes if split else ()),
            )
            for name, axes in self._axes.items()
        }
        self.params: dict = dict(self._blanks)

    @abstractmethod
    def _build(self, sizes: Mapping[str, int]) -> nnx.Module: ...

    def using(self, ops: ModuleType) -> Self:
        """The same weights under other operations, which must take them in the same layout."""
        other = copy.copy(self)
        other.ops = ops
        return other

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint must hold: the shapes without padding."""
        return {name: blank.shape for name, blank in self.stored_layout().items()}

    def stored_layout(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Float32 weights in the stored shapes. An axis that the mesh would need padded stays whole."""
        sizes = {axis: len(sources) for axis, sources in axis_sources(self.config, 1).items()}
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
        for name, blank in self._blanks.items():
            weight = stored[name].astype(blank.dtype)
            for index, axis in enumerate(self._axes[name]):
                if len(sources := self._sources[axis]) != weight.shape[index]:
                    sources = np.where(sources < 0, weight.shape[index], sources)
                    weight = jnp.take(weight, sources, index, mode="fill", fill_value=0)
            params[name] = jax.lax.with_sharding_constraint(weight, blank.sharding)
        return params

    def fill(self, read: Callable[[str], np.ndarray]) -> None:
        """Reads each shard straight to its device, so that no host holds more than a few at a time."""

        panels = {}
        if self.ops is cpu:  # that form has a layout of its own, and one device
            matrices = {name: blank for name, blank in self._blanks.items() if blank.ndim == 2}
            panels = dict(zip(matrices, cpu.allocate(list(matrices.values())), strict=True))

        def place(name: str) -> Array:
            blank = self._blanks[name]
            if name in panels:
                cpu.arrange(read(name), panels[name])
                return jax.device_put(panels[name], sharding(blank.sharding.mesh, ()), may_alias=True)

            def shard(index: Any) -> np.ndarray:
                wanted = [
                    self._sources[axis][part] for axis, part in zip(self._axes[name], index, strict=True)
                ]
                # Always a copy, or a CPU device would go on reading the file, which may be replaced.
                return np.array(_pick(read(name), wanted), blank.dtype, order="C")

            return jax.make_array_from_callback(blank.shape, blank.sharding, shard).block_until_ready()

        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            self.params = dict(zip(self._axes, pool.map(place, self._axes), strict=True))

    def module(self, params: Weights) -> Any:
        return nnx.merge(
            self._graph, jax.tree.unflatten(self._structure, [params[name] for name in self._axes])
        )

    def init_cache(self, rows: int, capacity: int) -> list[KeyValues]:
        shape = self.ops.cache_shape(rows, self._kv_heads, capacity, self.config.head_dim, self._platform)
        # XLA's CPU backend would widen a bfloat16 cache, whole, at every write.
        empty = jnp.zeros(shape, jnp.float32 if self.ops is xla and self._platform == "cpu" else self.dtype)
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
