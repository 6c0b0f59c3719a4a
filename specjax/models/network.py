"""An NNX module on a mesh, as a flat dict of weights with their shapes and shardings."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specjax.kernels.cache import WIDEST_ROUND, Cache
from specjax.kernels.xla.backend import Backend
from specjax.models import placement
from specjax.models.checkpoints.naming import Published
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.linear import AbstractWeight, Sizes
from specjax.models.sharding import axis_sources, sharding

Weights = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)


class WeightFormat(NamedTuple):
    """What is done to a model's weights as they load, to make it cheaper."""

    bits: int = 0  # of every matrix but the embeddings; 0 leaves them as they are
    vocabulary: int | None = None  # the output layer keeps the first so many tokens


AS_STORED = WeightFormat()


class Network(ABC, Generic[Module]):
    """Until `load_weights` is called, `params` holds shapes and shardings alone."""

    # Where its weights come from. No program depends on these.
    ORIGIN = "identity", "published", "target", "borrowed", "replaced"
    identity: object = None  # of the files that it is about to load, if their packed form may be kept
    published: Sequence[Published] = ()  # a target's tensors
    target: object = None  # the checkpoint that it was loaded as, or for
    borrowed: Mapping[str, str] = {}  # a draft's weights that are the target's, with their names there
    replaced = frozenset[str]()  # those that are not the files'

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        backend: Backend,
        split: bool = True,
        weight_format: WeightFormat = AS_STORED,
    ) -> None:
        self.dtype, self.mesh = jnp.dtype(dtype), backend.mesh
        self.backend, self.buffer_dtype = backend.for_model(split), backend.buffer_dtype(dtype)
        self.vocabulary, self.split, self.weight_format = config.vocabulary, split, weight_format
        self._lay_out(config)

    def _lay_out(self, config: ModelConfig) -> None:
        self.config, split, weight_format = config, self.split, self.weight_format
        ways = self.mesh.shape if split else {}
        sources = axis_sources(config, ways.get("model", 1), weight_format.vocabulary, ways.get("expert", 1))
        self._sizes = sizes = {axis: len(indices) for axis, indices in sources.items()}

        weights, self._structure = jax.tree.flatten_with_path(self._build(sizes))
        self._described: dict[str, AbstractWeight] = {
            jax.tree_util.keystr(path[:-1], simple=True, separator="."): weight for path, weight in weights
        }
        self._places = {
            name: placement.Placement(
                [sources[axis] for axis in weight.axes],
                jnp.dtype(jnp.float32) if weight.role == "vector" else self.dtype,
                sharding(self.mesh, weight.axes if split else ()),
                weight.role != "vector",
                weight_format.bits if weight.role == "matrix" else 0,
            )
            for name, weight in self._described.items()
        }
        self.stacked = self._stacked_names()
        self.params: dict = placement.shapes(self._places, self.stacked)

    def _stacked_names(self) -> dict[str, list[str]]:
        """Those of `params` that are stacks, [layers, ...], each with the names of its layers' weights."""
        return {}

    @property
    def logit_width(self) -> int:
        return self._sizes["vocabulary"]

    @abstractmethod
    def _build(self, sizes: Sizes) -> Module: ...

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint must hold: the shapes without padding."""
        return {name: abstract.shape for name, abstract in self.stored_layout().items()}

    def stored_layout(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Float32 weights in the stored shapes. An axis that the mesh would need padded stays whole."""
        sizes = {
            axis: len(x) for axis, x in axis_sources(self.config, 1, self.weight_format.vocabulary).items()
        }
        even = {axis for axis in sizes if self.split and self._sizes[axis] == sizes[axis]}
        return {
            name: jax.ShapeDtypeStruct(
                tuple(sizes[axis] for axis in weight.axes),
                jnp.float32,
                sharding=sharding(self.mesh, [axis if axis in even else None for axis in weight.axes]),
            )
            for name, weight in self._described.items()
        }

    def padded(self, stored: Weights) -> Weights:
        """`params` from weights in the stored shapes. Gradients pass back, and those of copies add up."""
        return {name: place.padded(stored[name]) for name, place in self._places.items()}

    def load_weights(self, read: Callable[[str], np.ndarray]) -> None:
        self.backend.check_kernels(self._plain_step)  # while the device's memory is still free
        self.params = placement.load(self._places, self.stacked, read, self.backend, self.identity)

    def at_hand(self, weight: Any) -> Any:
        """A lone CPU device's memory is the host's, where NumPy needs no copy, and compiles nothing."""
        return np.asarray(weight) if self.backend.on_cpu and self.mesh.size == 1 else weight

    def weight(self, name: str) -> Any:
        """In its stored shape, and widened if it is quantised. It may share memory with `params`."""
        stack = next((stack for stack, names in self.stacked.items() if name in names), None)
        held = np.asarray(self.params[stack])[self.stacked[stack].index(name)] if stack else self.params[name]
        if (place := self._places[name]).is_matrix:
            held = self.backend.unpack(held, place.abstract.shape, place.bits)
        return place.unpadded(held)

    def with_weights(self, new: Mapping[str, Any]) -> Self:
        """Another, with these in place of its own. They have our names and the stored shapes."""
        new = {name: self.at_hand(x) for name, x in new.items() if name in self._places}
        stacked = {stack: names for stack, names in self.stacked.items() if not new.keys().isdisjoint(names)}
        wanted = set(new).union(*stacked.values())
        places = {name: place for name, place in self._places.items() if name in wanted}
        placed = placement.load(
            places, stacked, lambda x: new[x] if x in new else self.weight(x), self.backend
        )
        other = copy.copy(self)
        other.params, other.replaced = self.params | placed, self.replaced.union(new)
        return other

    def _plain_step(self) -> object:
        """To be traced. A small network needs none."""
        return None

    def module(self, params: Weights) -> Module:
        """Weights that its caller will not use may be left out."""
        params = params | {
            names[0]: params[stack] for stack, names in self.stacked.items() if stack in params
        }
        leaves = [params.get(name) for name in self._described]
        return jax.tree.unflatten(self._structure, leaves)

    @property
    def is_recurrent(self) -> bool:
        """Then `commit` must follow every `forward`, and a tree must be read whole."""
        return any(layer.is_recurrent for layer in self.config.layers)

    def can_cut_back(self, read: int, keep: int) -> bool:
        """Can a cache that has stood for `read` tokens, and never for more, go on from the first `keep`?"""
        if self.is_recurrent and keep != read:
            return False
        # A sliding layer holds a chunk more than its window, and drafts that were rejected took some of that.
        lost = read + WIDEST_ROUND - self.backend.prefill_chunk
        return all(lost <= max(keep, layer.window) for layer in self.config.layers if layer.window)

    def init_cache(self, rows: int, capacity: int) -> list[Cache]:
        empty = {x: self._layer_cache(x, rows, capacity) for x in dict.fromkeys(self.config.layers)}
        return [empty[layer] for layer in self.config.layers]

    def _layer_cache(self, layer: LayerConfig, rows: int, capacity: int) -> Cache:
        if layer.keys_from is not None:
            return None
        if layer.is_recurrent and (delta := self.config.recurrence):
            heads = self._sizes["key_heads"] // delta.key_dim, self._sizes["gates"]
            return self.backend.init_recurrent(rows, *heads, delta.key_dim, delta.value_dim, delta.taps)
        dim = layer.head_dim or self.config.head_dim
        kv_heads = self._sizes[layer.axis("kv_heads")] // dim
        return self.backend.init_cache(rows, kv_heads, capacity, dim, self.dtype, layer.window)
