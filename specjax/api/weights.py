"""A target's weights in and out, under its checkpoint's names, and the drafts that follow them."""

import copy
import operator
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specjax.core.protocols import Model, Part, PyTree
from specjax.models.config import OUTPUT
from specjax.models.model import LanguageModel
from specjax.models.network import Network, Weights
from specjax.models.placement import copied
from specjax.utils.errors import SpecjaxError

T = TypeVar("T")


def _named(params: PyTree) -> dict[str, Any]:
    """A model of the user's own names each weight by its path."""
    leaves = jax.tree.leaves_with_path(params)
    named = {jax.tree_util.keystr(path, simple=True, separator=".") or "params": x for path, x in leaves}
    if len(named) < len(leaves):
        raise SpecjaxError("two of the target's params have one name, once dots join their paths; rename one")
    return named


def _checked(given: object, target: Model, is_whole: bool) -> dict[str, Any]:
    if isinstance(target, LanguageModel):
        expected = {key: (x, target.dtype) for each in target.published for key, x in each.shapes.items()}
    else:
        expected = {name: (np.shape(x), jnp.result_type(x)) for name, x in _named(target.params).items()}
    if not isinstance(given, Mapping):
        raise SpecjaxError(f"weights is a {type(given).__name__}; give a flat dict, like decoder.weights")
    for name, x in given.items():
        if name not in expected:
            remedy = (
                f"use the names in decoder.weights, such as {get_close_matches(str(name), expected, 1, 0)}"
            )
            if name == OUTPUT and isinstance(target, LanguageModel) and target.is_tied:
                remedy = "its embedding is its output layer too, so give that alone"
            raise SpecjaxError(f"the target has no weight {name!r:.200}; {remedy}")
        if not isinstance(x, np.ndarray | np.generic | jax.Array):
            raise SpecjaxError(f"the weight {name!r} is a {type(x).__name__}; give a NumPy or JAX array")
        shape, dtype = expected[name]
        if x.shape != shape:
            raise SpecjaxError(
                f"the weight {name!r} has shape {x.shape}; give {shape}, as decoder.weights has"
            )
        if x.dtype != dtype and not all(jnp.issubdtype(each, jnp.floating) for each in (x.dtype, dtype)):
            raise SpecjaxError(f"the weight {name!r} is {x.dtype}; give {dtype}, as decoder.weights has")
    if is_whole and (missing := expected.keys() - given.keys()):
        raise SpecjaxError(f"the weight {min(missing)!r} is missing; give all, as in decoder.weights | yours")
    return dict(given)


def read_out(target: Model, params: PyTree) -> Weights:
    """Copies, so that a step of training may donate them."""
    if not isinstance(target, LanguageModel):
        return jax.tree.map(copied, _named(params))
    layout = target.stored_layout()

    def read(name: str) -> Array:
        return copied(target.weight(name), layout[name].sharding)

    return {key: x for each in target.published for key, x in each.joined(read).items()}


def _split(target: LanguageModel, given: Mapping[str, Any]) -> Weights:
    return {name: x for each in target.published for name, x in each.split(given, target.weight).items()}


def read_in(target: Model, weights: object) -> PyTree:
    """All of them: in our names and the stored shapes, or as the `params` of a user's model. It is pure."""
    given = _checked(weights, target, is_whole=True)
    if isinstance(target, LanguageModel):
        return _split(target, given)
    leaves = [jnp.asarray(given[name], jnp.result_type(x)) for name, x in _named(target.params).items()]
    return jax.tree.unflatten(jax.tree.structure(target.params), leaves)


def _placed_like(old: Any, new: Any) -> Any:
    """Programs are compiled for a weight's type, weak or not, and for its sharding."""
    if jax.typeof(old).weak_type and not np.ndim(old):
        return new.item()
    return copied(new.astype(jnp.result_type(old)), getattr(old, "sharding", None))


def _is_weight(node: object) -> bool:
    """An array, or a quantised matrix, which is a tree of its own."""
    return hasattr(node, "dtype") and not isinstance(node, np.generic | nnx.Variable)


def _with(part: T, attributes: Mapping[str, object]) -> T:
    other = copy.copy(part)
    for name, value in attributes.items():
        try:
            object.__setattr__(other, name, value)  # it may be a frozen dataclass
        except AttributeError:
            raise SpecjaxError(f"{type(part).__name__}.{name} cannot be set; make it an attribute") from None
    return other


class Replacement:
    """Makes the successors of a target and of whatever borrows from it. The old ones stay as they are."""

    def __init__(self, target: Model, weights: object) -> None:
        given = _checked(weights, target, is_whole=False)
        if any(
            isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and x.is_deleted())
            for x in given.values()
        ):
            raise SpecjaxError("weights are traced or donated; call `using` outside jit, on a step's results")
        self._arrays: dict[int, tuple[object, object]] = {}  # old and new, by the id of the old
        self._changed: Weights = {}
        if isinstance(target, LanguageModel):
            self._changed = _split(target, {key: target.at_hand(x) for key, x in given.items()})
            self.target: Model = target.with_weights(self._changed)
        else:
            named = _named(target.params).items()
            leaves = [_placed_like(x, given[name]) if name in given else x for name, x in named]
            params = jax.tree.unflatten(jax.tree.structure(target.params), leaves)
            self.target = _with(target, {"params": params})
        self._parts: dict[int, Any] = {}
        self._record(target, self.target)

    def _record(self, old: Any, new: Any) -> None:
        self._parts[id(old)] = new
        after = dict(jax.tree.leaves_with_path(new.params, is_leaf=_is_weight))
        for path, before in jax.tree.leaves_with_path(old.params, is_leaf=_is_weight):
            if _is_weight(before) and path in after:
                self._arrays[id(before)] = before, after[path]

    def swapped(self, params: PyTree) -> PyTree:
        """With the successor of each array that has one."""
        old, structure = jax.tree.flatten(params, _is_weight)
        new = [self._arrays.get(id(x), (x, x))[1] for x in old]
        return params if all(map(operator.is_, old, new)) else jax.tree.unflatten(structure, new)

    def successor(self, part: T) -> T:
        """Of a network or a drafter. One that borrows nothing is its own."""
        if id(part) not in self._parts:
            self._parts[id(part)] = part  # parts may refer to each other
            if isinstance(part, Network):
                new = {x: self._changed[its] for x, its in part.borrowed.items() if its in self._changed}
                if new and part.target is getattr(self.target, "target", None):
                    other = part.with_weights(new)
                    other.params = self.swapped(other.params)
                    self._record(part, other)
                elif (params := self.swapped(part.params)) is not part.params:
                    self._record(part, _with(part, {"params": params}))
            elif isinstance(part, Part):
                held = vars(part)
                inner = {name: self.successor(x) for name, x in held.items() if isinstance(x, Part | Network)}
                inner |= {"params": self.swapped(held["params"])} if "params" in held else {}
                if any(x is not held[name] for name, x in inner.items()):
                    self._parts[id(part)] = _with(part, inner)
        return self._parts[id(part)]
