"""Drafts as trees. Node 0 is the root, and a parent comes before its children."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int, Shaped

from specjax.core.sampling import argmax


def ancestry(parents: Int[Array, "B W"]) -> Bool[Array, "B N N"]:
    """[b, i, j]: node j lies on the way from the root to node i, both included."""
    node = jnp.arange(parents.shape[1] + 1)
    reaches = (jnp.pad(parents, ((0, 0), (1, 0)))[..., None] == node) | (node[:, None] == node)
    for _ in range((len(node) - 2).bit_length()):  # each turn doubles the distance
        reaches = (reaches[..., None] & reaches[:, None]).any(2)
    return reaches


def path_to(last: Int[Array, " B"], ancestor_mask: Bool[Array, "B N N"]) -> Int[Array, "B N"]:
    """The nodes from the root to `last`, and then zeros."""
    node, on_path = jnp.arange(ancestor_mask.shape[1]), pick(ancestor_mask, last[:, None])
    is_at_depth = on_path & (ancestor_mask.sum(-1)[:, None] - 1 == node[:, None])
    return jnp.where(is_at_depth, node, 0).max(-1)


def likeliest_nodes(
    probs: Float32[Array, "B depth K"], parents: Int[Array, "B depth K"], width: int
) -> tuple[Int[Array, "B W"], Float32[Array, "B W"], Int[Array, "B W"]]:
    """Their places, path probabilities and `Draft.parents`. Places count through the depths, the root's < 0.

    No child is likelier than its parent, and a tie goes to the earlier, so parents come first.
    """
    probs, chosen = jax.lax.top_k(probs.reshape(len(probs), -1), width)
    is_parent = pick(parents.reshape(len(probs), -1), chosen)[..., None] == chosen[:, None]
    return chosen, probs, argmax(jnp.pad(is_parent, ((0, 0), (0, 0), (1, 0))).astype(jnp.float32))


def pick(values: Shaped[Array, "B M *rest"], indices: Int[Array, "B N"]) -> Shaped[Array, "B N *rest"]:
    indices = indices.reshape(*indices.shape, *[1] * (values.ndim - 2))
    return jnp.take_along_axis(values, indices, 1, mode="clip")
