"""Many blocks over each packed text: where they are anchored, and what they attend to."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import Span
from specjax.core.trees import pick
from specjax.distill.batches import Packed, Row
from specjax.drafters.block.network import Heads, Sight
from specjax.kernels.protocols import Operations, Rotation
from specjax.kernels.xla.operations import product, rotate

CHUNK_SCORES = 2**26  # on each device


@struct.dataclass(kw_only=True)
class Anchored(Packed):
    anchors: Int[Array, "B A"]  # places in the row; -1 where it has too few
    following: Int[Array, "B N"]  # the token after each place

    def places(self, drafts: int) -> tuple[Int[Array, "B A drafts"], Bool[Array, "B A drafts"]]:
        """The place that each draft follows, and whether that is in its anchor's answer."""
        places = self.anchors.clip(0)[..., None] + jnp.arange(drafts)
        positions = at(self.positions, places)
        is_same_text = positions == positions[..., :1] + jnp.arange(drafts)
        return places, (self.anchors >= 0)[..., None] & is_same_text & at(self.trained, places)


def at(values: Array, places: Int[Array, "B A K"]) -> Array:
    return pick(values, places.reshape(len(places), -1)).reshape(*places.shape, *values.shape[2:])


def anchored(batch: Packed, rows: Sequence[Row], count: int, seeds: Sequence[Sequence[int]]) -> Anchored:
    """With up to `count` anchors in each row, drawn evenly from the places that an answer's token follows."""
    anchors = np.full((len(batch.tokens), count), -1, np.int32)
    following = np.zeros(batch.tokens.shape, np.int32)
    for index, (row, seed) in enumerate(zip(rows, seeds, strict=False)):
        drawn = np.random.RandomState(seed).permutation(np.flatnonzero(batch.trained[index]))[:count]
        tokens = [token for example in row for token in example.tokens[1:]]
        anchors[index, : len(drawn)], following[index, : len(tokens)] = np.sort(drawn), tokens
    return Anchored(**vars(batch), anchors=anchors, following=following)  # type: ignore[arg-type]


class Texts(NamedTuple):
    """Takes the place of a layer's cache."""

    keys: Float[Array, "B N kv_heads D"]  # rotated
    values: Float[Array, "B N kv_heads D"]
    anchors: Int[Array, "B A"]


def attend(
    ops: Operations,
    heads: tuple[Heads, Heads, Heads],
    rotation: Rotation | None,
    texts: Texts,
    span: Span,
    sight: Sight,
) -> tuple[Heads, Texts]:
    """The span has a row for each anchor. A block sees its own text before its anchor, and itself.

    Scores exist for a few anchors at a time, and are computed again for the gradient.
    """
    (rows, length, kv_heads, dim), size = texts.keys.shape, span.tokens.shape[1]
    slot, dtype = jnp.arange(size), texts.keys.dtype
    within = (slot <= slot[:, None]) | (not sight.causal)

    def one_block(each: tuple[Array, ...]) -> Float32[Array, "B size kv_heads G D"]:
        q, k, v, anchor, position = each
        age = anchor[:, None, None] - jnp.arange(length)
        seen = (age > 0) & (age <= position[:, None, None])
        if sight.window:
            seen &= age <= sight.window if sight.from_anchor else age + slot[:, None] < sight.window
        far = jnp.where(seen[:, None, :, None], product("bnhgd,bshd->bhngs", q, texts.keys), -1e30)
        near = jnp.where(within[:, None], product("bnhgd,bshd->bhngs", q, k.astype(dtype)), -1e30)
        peak = jax.lax.stop_gradient(jnp.maximum(*(x.max(-1, keepdims=True) for x in (far, near))))
        far, near = jnp.exp(far - peak), jnp.exp(near - peak)
        mixed = product("bhngs,bshd->bhngd", far, texts.values) + product(
            "bhngs,bshd->bhngd", near, v.astype(dtype)
        )
        return (mixed / (far.sum(-1, keepdims=True) + near.sum(-1, keepdims=True))).swapaxes(1, 2)

    q, k, v = heads
    queries = rotate(q, rotation).reshape(len(q), size, kv_heads, -1, dim) * dim**-0.5
    fields = queries, rotate(k, rotation), v, texts.anchors.ravel(), span.start
    blocks = tuple(x.reshape(rows, -1, *x.shape[1:]).swapaxes(0, 1) for x in fields)
    at_once = max(CHUNK_SCORES * ops.mesh.size // (rows * size * q.shape[2] * length), 1)
    if at_once >= len(blocks[0]):
        mixed = jax.vmap(one_block)(blocks)
    else:
        mixed = jax.lax.map(jax.checkpoint(one_block), blocks, batch_size=at_once)
    return mixed.swapaxes(0, 1).reshape(q.shape), texts
