"""A transformer on a mesh, as the loop sees it: a flat dict of weights, and pure functions of it."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32

from specjax.kernels import xla
from specjax.kernels.cache import KeyValues
from specjax.models.config import ModelConfig
from specjax.models.sharding import axis_sources, sharding
from specjax.models.transformer import Transformer
from specjax.protocols import Span

Weights = dict[str, Array]
ReadBlock = Callable[[str, tuple[slice, ...]], np.ndarray]  # a weight's name and a part of it, to its values
LOADING_THREADS = 2


class LanguageModel:
    """Implements `protocols.Model`. Until `fill` is called, `params` holds shapes and shardings alone."""

    def __init__(
        self, config: ModelConfig, dtype: str, mesh: Mesh, ops: ModuleType = xla, split: bool = True
    ) -> None:
        self.config, self.dtype, self.ops = config, jnp.dtype(dtype), ops
        self.vocabulary, self.split = config.vocabulary, split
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

    def fill(self, read: ReadBlock) -> None:
        """Reads each shard straight to its device, so that no host holds more than a few at a time."""

        def place(name: str) -> Array:
            blank = self.params[name]

            def shard(index: tuple[slice, ...]) -> np.ndarray:
                wanted = [
                    self._sources[axis][part] for axis, part in zip(self._axes[name], index, strict=True)
                ]
                return _pick(functools.partial(read, name), wanted).astype(blank.dtype, copy=False)

            if self.ops is xla or blank.ndim == 1:
                return jax.make_array_from_callback(blank.shape, blank.sharding, shard).block_until_ready()
            # The CPU form has a layout of its own, and one device.
            arranged = self.ops.arrange(shard((slice(None), slice(None))))
            return jax.device_put(arranged, sharding(blank.sharding.mesh, ()), may_alias=True)

        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            self.params = dict(zip(self.params, pool.map(place, self.params), strict=True))

    def _module(self, params: Weights) -> Transformer:
        return nnx.merge(self._graph, self._structure.unflatten([params[name] for name in self._axes]))

    def init_cache(self, rows: int, capacity: int) -> list[KeyValues]:
        empty = jnp.zeros((rows, self._kv_heads, capacity, self.config.head_dim), self.dtype)
        return [KeyValues(empty, empty, self.split) for _ in self.config.windows]

    def forward(
        self, params: Weights, cache: list[KeyValues], span: Span
    ) -> tuple[Float32[Array, "B N H"], list[KeyValues]]:
        return self._module(params)(self.ops, cache, span)

    def unembed(
        self, params: Weights, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        return self._module(params).unembed(self.ops, hidden, live)


def _pick(read: Callable[[tuple[slice, ...]], np.ndarray], wanted: list[np.ndarray]) -> np.ndarray:
    """The entries at the wanted indices along each axis, with zeros for -1. Reads only their bounding box."""
    real = [indices[indices >= 0] for indices in wanted]
    if not all(map(len, real)):
        return np.zeros([len(indices) for indices in wanted], np.float32)
    box = tuple(slice(int(indices.min()), int(indices.max()) + 1) for indices in real)
    block = read(box)
    for axis, (indices, part) in enumerate(zip(wanted, box, strict=True)):
        if not np.array_equal(indices, np.arange(part.start, part.stop)):
            block = np.take(block, indices - part.start, axis, mode="clip")
            block.swapaxes(0, axis)[indices < 0] = 0
    return block
