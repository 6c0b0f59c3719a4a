"""What every protocol builds on: parts, and the spans of tokens that they are given."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

PyTree = Any  # arrays in any nesting that JAX can flatten
Metrics = dict[str, Shaped[Array, "*rows"]]  # a part's own numbers: one for each row, or one for all
# A tree's first slot, and which slots from there on lead to each node, its own included.
Branches = tuple[Int[Array, " B"], Bool[Array, "B N M"]]


class Part:
    """A target, drafter, verifier, policy or processor. Its methods are pure, and JAX traces them."""

    #: How weights are handed in. They go into the decoder's `params`, and reach the methods as an argument.
    params: PyTree = None


@struct.dataclass(kw_only=True)
class LayerCache:
    """Each kind of layer has its own. `axes` names its arrays' leading axes, for sharding."""

    axes: tuple[str | None, ...] = struct.field(pytree_node=False, default=("rows",))


@struct.dataclass
class Span:
    """Consecutive tokens of each row: the first `count` are real, and the first sits at position `start`."""

    tokens: Int[Array, "B N"]
    start: Int[Array, " B"]
    count: Int[Array, " B"]

    @property
    def positions(self) -> Int[Array, "B N"]:
        """Of each token in its text."""
        return self.start[:, None] + jnp.arange(self.tokens.shape[1])

    @property
    def live(self) -> Bool[Array, "B N"]:
        """Which tokens are real."""
        return jnp.arange(self.tokens.shape[1]) < self.count[:, None]

    @property
    def live_outputs(self) -> Bool[Array, "B N"]:
        """For which tokens a layer has to go on, once it has written its cache."""
        return self.live

    @property
    def branches(self) -> Branches | None:
        """For a tree: its root's slot, and each node's mask of ancestors from there."""
        return None

    def write(
        self, table: Shaped[Array, "B S *F"], values: Shaped[Array, "B N *F"]
    ) -> Shaped[Array, "B S *F"]:
        """Puts the real tokens' values in their slots."""
        slots = jnp.where(self.live, self.start[:, None], table.shape[1]) + jnp.arange(self.tokens.shape[1])

        def write_row(row: Array, at: Array, new: Array) -> Array:
            return row.at[at].set(
                new.astype(row.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
            )

        return jax.vmap(write_row)(table, slots, values)


@struct.dataclass
class PrefillSpan(Span):
    """It is read for the caches and the taps alone, so the last layer's output may be left out."""

    needs_output: Bool[Array, ""] | bool = True  # of the layer that is given it

    @property
    def live_outputs(self) -> Bool[Array, "B N"]:
        return self.live & self.needs_output


@struct.dataclass
class TreeSpan(Span):
    """Nodes in the slots from `start`. Of the slots from `base`, each sees its ancestors' and its own."""

    base: Int[Array, " B"]
    ancestor_mask: Bool[Array, "B N M"]
    depths: Int[Array, "B N"]  # each node's position less `base`, which a mask alone need not tell

    @property
    def positions(self) -> Int[Array, "B N"]:
        return self.base[:, None] + self.depths

    @property
    def branches(self) -> Branches:
        return self.base, self.ancestor_mask
