"""A transformer on a mesh, as the loop sees it: a flat dict of weights, and pure functions of it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32

from specjax.kernels import cpu, xla
from specjax.kernels.cache import KeyValues
from specjax.models.config import ModelConfig
from specjax.models.sharding import axis_sources, sharding
from specjax.models.transformer import Transformer
from specjax.protocols import Span

Weights = dict[str, Array]
LOADING_THREADS = 2


class LanguageModel:
    """Implements `protocols.Model`. Until `fill` is called, `params` holds shapes and shardings alone."""

    def __init__(
        self, config: ModelConfig, dtype: str, mesh: Mesh, ops: ModuleType = xla, split: bool = True
    ) -> None:
        self.config, self.dtype, self.ops = config, jnp.dtype(dtype), ops
        self.vocabulary, self.split = config.vocabulary, split
        self._platform = mesh.devices.flat[0].platform
        self._sources = axis_sources(config, mesh.shape["model"] if split else 1)
        sizes = {axis: len(sources) for axis, sources in self._sources.items()}
        self.logit_width, self._kv_heads = sizes["vocabulary"], sizes["kv_heads"] // config.head_dim

        self._graph, state = nnx.split(Transformer(config, sizes))
        self._structure = jax.tree.structure(state)
        self._axes = {
            ".".join(map(str, path)): blank.get_value().axes for path, blank in nnx.to_flat_state(state)
        }
        self.params: dict = {
            name: jax.ShapeDtypeStruct(
                tuple(sizes[axis] for axis in axes),
                self.dtype if len(axes) == 2 else jnp.float32,
                sharding=sharding(mesh, axes if split else ()),
            )
            for name, axes in self._axes.items()
        }

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint must hold: the shapes without padding."""
        sizes = {axis: len(sources) for axis, sources in axis_sources(self.config, 1).items()}
        return {name: tuple(sizes[axis] for axis in axes) for name, axes in self._axes.items()}

    def fill(self, read: Callable[[str], np.ndarray]) -> None:
        """Reads each shard straight to its device, so that no host holds more than a few at a time."""

        panels = {}
        if self.ops is cpu:  # that form has a layout of its own, and one device
            matrices = {name: blank for name, blank in self.params.items() if blank.ndim == 2}
            panels = dict(zip(matrices, cpu.allocate(list(matrices.values())), strict=True))

        def place(name: str) -> Array:
            blank = self.params[name]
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
            self.params = dict(zip(self.params, pool.map(place, self.params), strict=True))

    def _module(self, params: Weights) -> Transformer:
        return nnx.merge(
            self._graph, jax.tree.unflatten(self._structure, [params[name] for name in self._axes])
        )

    def init_cache(self, rows: int, capacity: int) -> list[KeyValues]:
        shape = self.ops.cache_shape(rows, self._kv_heads, capacity, self.config.head_dim, self._platform)
        # XLA's CPU backend would widen a bfloat16 cache, whole, at every write.
        empty = jnp.zeros(shape, jnp.float32 if self.ops is xla and self._platform == "cpu" else self.dtype)
        return [KeyValues(empty, empty, self.split) for _ in self.config.windows]

    def forward(
        self, params: Weights, cache: list[KeyValues], span: Span
    ) -> tuple[Float32[Array, "B N H"], list[KeyValues]]:
        return self._module(params)(self.ops, cache, span)

    def unembed(
        self, params: Weights, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        return self._module(params).unembed(self.ops, hidden, live)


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
