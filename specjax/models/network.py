"""An NNX module on a mesh, as a flat dict of weights with their shapes and shardings."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specjax.kernels.cache import WIDEST_ROUND, Cache
from specjax.kernels.quantised import Scheme
from specjax.kernels.quantiser import SCHEMES
from specjax.kernels.xla.backend import Backend
from specjax.models import placement
from specjax.models.checkpoints.naming import Published
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.layers.linear import AbstractWeight, Sizes
from specjax.models.matrices import Coded, Streamed
from specjax.models.precision import bits_for
from specjax.models.sharding import axis_sources, sharding

Weights = dict[str, Array]
Module = TypeVar("Module", bound=nnx.Module)


class WeightFormat(NamedTuple):
    """What is done to a model's weights as they load, to make it cheaper."""

    bits: int = 0  # of most matrices, as `bits_for` decides; 0 leaves them as they are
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
        is_quantised = bool(weight_format.bits or config.quantisation)
        sources = axis_sources(
            config, ways.get("model", 1), weight_format.vocabulary, ways.get("expert", 1), is_quantised
        )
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
            )
            for name, weight in self._described.items()
        }
        storage = config.quantisation
        self._choose_schemes({name: storage.scheme_of(name) if storage else None for name in self._places})
        self.params: dict = placement.shapes(self._places, self.stacked)

    def _scheme_for(self, name: str, stored: Scheme | None) -> Scheme | None:
        """A matrix keeps the scheme that it comes in, unless fewer bits are asked for."""
        if not (asked := self.weight_format.bits):
            return stored
        layer = re.match(r"layers\.(\d+)\.", name)
        bits = bits_for(asked, name, int(layer[1]) if layer else None, len(self.config.layers))
        return stored if stored and stored.bits <= bits else SCHEMES[bits]

    def _choose_schemes(self, stored: Mapping[str, Scheme | None]) -> None:
        self._places = self._places | {
            name: replace(self._places[name], scheme=self._scheme_for(name, scheme))
            for name, scheme in stored.items()
            if self._described[name].role == "matrix"
        }
        self.stacked = self._stacked_names()

    def rounded(self, name: str, stored: np.ndarray | Coded) -> np.ndarray:
        """What `weight` would give once that is loaded. It is a vector, or a matrix that may be quantised."""
        if len(stored.shape) < 2 or not (scheme := self._scheme_for(name, getattr(stored, "scheme", None))):
            return np.asarray(stored)
        codes = Streamed(stored, stored.shape[-2], scheme, self.dtype, self.backend).whole()
        return codes.dequantised(stored.shape[-1]).astype(self.dtype)

    def widened_layout(self, name: str) -> jax.ShapeDtypeStruct:
        """Of a weight in `params`, were it not quantised."""
        return self._places[name].abstract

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
        if self.config.quantisation:
            names = [name for name in self._places if self._described[name].role == "matrix"]
            self._choose_schemes({name: getattr(read(name), "scheme", None) for name in names})
            self.params = placement.shapes(self._places, self.stacked)
        self.backend.check_kernels(self._plain_step)  # while the device's memory is still free
        self.params = placement.load(self._places, self.stacked, read, self.backend, self.identity)

    def at_hand(self, weight: Any) -> Any:
        """A lone CPU device's memory is the host's, where NumPy needs no copy, and compiles nothing."""
        return np.asarray(weight) if self.backend.on_cpu and self.mesh.size == 1 else weight

    def _held(self, name: str) -> Any:
        for stack, names in self.stacked.items():
            if name in names:
                index = names.index(name)
                return jax.tree.map(lambda part: np.asarray(part)[index], self.params[stack])  # noqa: B023
        return self.params[name]

    def weight(self, name: str) -> Any:
        """In its stored shape, and widened if it is quantised. It may share memory with `params`."""
        place, held = self._places[name], self._held(name)
        if place.is_matrix:
            held = self.backend.unpack(held, place.abstract.shape).astype(self.dtype, copy=False)
        return place.unpadded(held)

    def with_weights(self, new: Mapping[str, Any]) -> Self:
        """Another, with these in place of its own. They have our names and the stored shapes."""
        new = {name: self.at_hand(x) for name, x in new.items() if name in self._places}
        other = copy.copy(self)
        other._choose_schemes(dict.fromkeys(new))
        whole = {stack: names for stack, names in other.stacked.items() if new.keys() >= set(names)}
        placed = placement.load({x: other._places[x] for x in new}, whole, new.__getitem__, self.backend)
        for stack, names in other.stacked.items():
            if names == self.stacked.get(stack) and new.keys().isdisjoint(names):
                placed[stack] = self.params[stack]
            elif stack not in whole:  # the other layers keep their codes
                layers = [placed.pop(x) if x in new else self._held(x) for x in names]
                stacks = jax.tree.map(lambda *parts: np.stack(parts), *layers)
                placed[stack] = jax.device_put(stacks, sharding(self.mesh, ()))
        other.params = {name: x for name, x in self.params.items() if name not in self.stacked} | placed
        other.replaced = self.replaced.union(new)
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
