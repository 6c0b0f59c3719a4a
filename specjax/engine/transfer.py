"""Forms in which many arrays are cheap to pass to a program, and to fetch from one."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Shaped

from specjax.core.protocols import PyTree


@struct.dataclass
class Flat:
    """A PyTree that is flattened once. JAX would sort a dict's names again in every call."""

    leaves: list[Array]
    structure: PyTreeDef = struct.field(pytree_node=False)

    @classmethod
    def of(cls, arrays: PyTree) -> Self:
        return cls(*jax.tree.flatten(arrays))

    def nested(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)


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
