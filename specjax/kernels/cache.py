"""The caches of attention layers and of recurrent ones, which every backend updates in place."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Float32

from specjax.core.protocols import Branches, LayerCache, PyTree
from specjax.utils.errors import SpecjaxError

WIDEST_ROUND = 65  # nodes. A longer chain is a chunk of a prompt
SLOT_BLOCK = 32  # capacities are multiples of this: the CPU form interleaves the keys of neighbouring slots
RING_BLOCK = 64  # and rings of this, so that no block that a kernel reads at once wraps round


@struct.dataclass
class KeyValues(LayerCache):
    """The backend chooses the order of the axes. Slots are always the last but one.

    A sliding layer's cache grows with the text up to `ring` slots, and then holds slot s at s % ring. A
    smaller one has never wrapped, so it is the low corner of any larger one, as the engine expects.
    """

    keys: Float[Array, "B *kv_heads S _"]
    values: Float[Array, "B *kv_heads S _"]
    ring: int = struct.field(pytree_node=False, default=0)

    @property
    def wraps(self) -> bool:
        return self.keys.shape[-2] == self.ring

    def require_room(self, nodes: int, window: int, branches: Branches | None) -> None:
        """A pass stores before it reads, and must not write over what its first node sees."""
        extent, room = max(nodes, branches[1].shape[2] if branches else 0), self.ring - (window or self.ring)
        if self.wraps and extent > room:
            raise SpecjaxError(
                f"a pass of {extent} tokens does not fit beside the window in a sliding layer's cache; "
                f"read or draft at most {room} at once"
            )


class Pending(NamedTuple):
    """What a pass keeps of each node, so that any path can be committed with no state for each node."""

    inputs: tuple[Float32[Array, "B N _ _"], ...]  # q, k and v, before the convolution
    keys: Float32[Array, "B N key_heads Dk"]
    updates: Float32[Array, "B N heads Dv"]
    log_decays: Float32[Array, "B N heads"]


@struct.dataclass
class Recurrent(LayerCache):
    """A gated delta rule's, after the committed tokens."""

    state: Float32[Array, "B heads Dk Dv"]
    recent: tuple[Float32[Array, "B _ lags _"], ...]  # the last inputs of q, k and v, oldest first
    pending: PyTree = None  # between a pass and its commit: a `Pending`, or the backend's own

    def with_room_for(self, nodes: int) -> Self:
        """Of a stack, [rows, layers, ...]: a blank `pending`, which a loop over its layers fills in."""
        rows, layers, heads = self.state.shape[:3]
        q, k, v = (jnp.zeros((rows, layers, nodes, x.shape[2], x.shape[4]), x.dtype) for x in self.recent)
        log_decays = jnp.zeros((rows, layers, nodes, heads), jnp.float32)
        return replace(self, pending=Pending((q, k, v), k, v, log_decays))

    def cleared(self) -> Self:
        return jax.tree.map(jnp.zeros_like, replace(self, pending=None))


Cache = KeyValues | Recurrent | None  # None for a layer that reads another's
