"""The model's operations in plain JAX: for accelerators, meshes and gradients.

Activations are float32 throughout, and are rounded to the weights' type only to enter a product.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.kernels.cache import Branches, KeyValues, Rotation
from specjax.kernels.quantised import Quantised

# Attention reads the cache this many slots at a time. The smallest cache is one block, and so needs no loop,
# whose every turn is a round trip to the host on a GPU. On a TPU, loops are cheap.
BLOCK, TPU_BLOCK = 1024, 512


def product(pattern: str, x: Array, stored: Array) -> Array:
    # Accelerators multiply float32 at lower precision unless asked not to.
    precision = "highest" if stored.dtype == jnp.float32 else None
    return jnp.einsum(
        pattern, x.astype(stored.dtype), stored, precision=precision, preferred_element_type=jnp.float32
    )


def embed(table: Array, ids: Int[Array, "B N"], width: int) -> Float32[Array, "B N K"]:
    """Rows of a matrix, which are `width` long."""
    # On a CPU, XLA would otherwise widen the whole table to float32 ahead of the loop.
    table, ids = jax.lax.optimization_barrier((table, ids))
    return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)


def _through(x: Float32[Array, "B N K"], matrix: Array | Quantised) -> Float32[Array, "B N O"]:
    if not isinstance(matrix, Quantised):
        return product("bnk,ok->bno", x, matrix)
    # Or XLA would widen the codes ahead of the loop, and read the wide copy in it.
    held, x = jax.lax.optimization_barrier((matrix, x))
    weights, scales = held.widened(x.shape[2]), held.scales
    if scales.shape[1] == 1:
        return _through(x, weights) * scales[:, 0]
    return _through(x, (weights.reshape(*scales.shape, -1) * scales[..., None]).reshape(weights.shape))


def linear(
    x: Float32[Array, "B N K"], matrices: Sequence[Array], widths: Sequence[int], live: Bool[Array, "B N"]
) -> Sequence[Float32[Array, "B N _"]]:
    """x through [out, in] matrices, which have `widths` outputs. Dead nodes may give anything."""

    def products(x: Array) -> list[Array]:
        return [_through(x, matrix) for matrix in matrices]

    def as_two_rows(x: Array) -> list[Array]:
        return [out[:, :1] for out in products(jnp.pad(x, ((0, 0), (0, 1), (0, 0))))]

    if x.shape[1] > 1:
        return products(x)
    # On a CPU, XLA's one-row bfloat16 product is several times slower than its two-row one.
    return jax.lax.platform_dependent(x, cpu=as_two_rows, default=products)


def normalise(
    x: Float32[Array, "... K"], scale: Float32[Array, " K"], bias: Float32[Array, " K"] | None, epsilon: float
) -> Float32[Array, "... K"]:
    """RMS normalisation, or layer normalisation when there is a bias."""
    if bias is not None:
        return normalise(x - x.mean(-1, keepdims=True), scale, None, epsilon) + bias
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale


def activate(x: Float32[Array, "... K"], gain: Float32[Array, "... K"] | None) -> Float32[Array, "... K"]:
    """silu(x) * gain, or with no gain the tanh form of GELU."""
    return jax.nn.gelu(x, approximate=True) if gain is None else jax.nn.silu(x) * gain


def rotate(x: Float32[Array, "B N H D"], rotation: Rotation) -> Float32[Array, "B N H D"]:
    cos, sin = (part[:, :, None] for part in rotation)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def cache_shape(rows: int, kv_heads: int, capacity: int, dim: int, platform: str) -> tuple[int, ...]:
    """On a TPU a slot's heads lie end to end. In the wrong layout for a chip, XLA transposes whole caches."""
    return (rows, capacity, kv_heads * dim) if platform == "tpu" else (rows, kv_heads, capacity, dim)


def _write(
    stored: Float[Array, "B *H S _"], new: Float32[Array, "B N H D"], slots: Int[Array, "B N"]
) -> Float[Array, "B *H S _"]:
    def write(table: Array, entries: Array, at: Array) -> Array:
        return table.at[at].set(
            entries.astype(table.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
        )

    if stored.ndim == 3:
        return jax.vmap(write)(stored, new.reshape(*slots.shape, -1), slots)
    return jax.vmap(jax.vmap(write, in_axes=(0, 1, None)))(stored, new, slots)


def _store(
    cache: KeyValues, k: Array, v: Array, start: Int[Array, " B"], count: Int[Array, " B"]
) -> KeyValues:
    node = jnp.arange(k.shape[1])
    targets = jnp.where(node < count[:, None], start[:, None], cache.keys.shape[-2]) + node
    return KeyValues(_write(cache.keys, k, targets), _write(cache.values, v, targets), cache.split)


def attend(
    q: Float32[Array, "B N heads D"],
    k: Float32[Array, "B N kv_heads D"],
    v: Float32[Array, "B N kv_heads D"],
    rotation: Rotation | None,
    cache: KeyValues,
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    window: int,
    branches: Branches | None = None,
) -> tuple[Float32[Array, "B N heads D"], KeyValues]:
    """Stores each row's first `count` keys and values from slot `start`, then attends causally.

    A node sees the last `window` slots up to its own, or all of them when `window` is 0. In a tree, slots
    of other branches do not count.
    """
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    cache = _store(cache, k, v, start, count)
    queries = q.reshape(*k.shape[:3], -1, k.shape[3])
    return _read(queries, cache, start, count, window, branches).reshape(q.shape), cache


def keep(
    cache: KeyValues, start: Int[Array, " B"], path: Int[Array, "B N"], count: Int[Array, " B"]
) -> KeyValues:
    """Moves the first `count` nodes of `path`, in a tree that was stored from `start`, to a chain's slots."""

    def entries(stored: Array) -> Array:
        take = jax.vmap(lambda row, at: jnp.take(row, at, -2, mode="clip"))(stored, start[:, None] + path)
        return take if stored.ndim == 3 else take.swapaxes(1, 2)

    return _store(cache, entries(cache.keys), entries(cache.values), start, count)


def _ages(slot: Int[Array, " S"], own: Int[Array, "B N"], branches: Branches | None) -> Int[Array, "B N S"]:
    """How many tokens before each node a slot comes. Negative if the node cannot see it."""
    if branches is None:
        return own[..., None] - slot
    base, ancestor_mask = branches
    offset, depth = slot - base[:, None, None], ancestor_mask.sum(-1, keepdims=True)
    in_tree = jnp.where(ancestor_mask, depth - ancestor_mask.cumsum(-1), -1)[..., None]
    at_slots = jnp.where(offset[:, :, None] == jnp.arange(ancestor_mask.shape[2])[:, None], in_tree, -1).max(
        2
    )
    return jnp.where(offset < 0, depth - 1 - offset, at_slots)


def _read(
    queries: Float32[Array, "B N kv_heads G D"],
    cache: KeyValues,
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    window: int,
    branches: Branches | None,
) -> Float32[Array, "B N kv_heads G D"]:
    """Attends to those blocks of the cache that some live node can see."""
    (rows, nodes, kv_heads, _, dim), capacity = queries.shape, cache.keys.shape[-2]
    for_tpu = cache.keys.ndim == 3
    slots, size = start[:, None] + jnp.arange(nodes), min(TPU_BLOCK if for_tpu else BLOCK, capacity)

    def block_of(stored: Array, first: Array) -> Array:
        block = jax.lax.dynamic_slice_in_dim(stored, first, size, stored.ndim - 2)
        return block.reshape(rows, size, kv_heads, dim).swapaxes(1, 2) if for_tpu else block

    def read_block(block: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """A step of the online softmax (Milakov and Gimelshein, 2018)."""
        peak, total, mixed = carry
        first = jnp.minimum(block * size, capacity - size)  # the last block may overlap the one before
        keys, values = block_of(cache.keys, first), block_of(cache.values, first)
        slot = first + jnp.arange(size)
        age = _ages(slot, slots, branches)[:, None, :, None]
        visible = (slot >= block * size) & (age >= 0) & (age < (window or capacity))
        scores = jnp.where(visible, product("bnhgd,bhsd->bhngs", queries, keys) * dim**-0.5, -1e30)
        higher = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
        weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        total = total * fade + weights.sum(-1, keepdims=True)
        return higher, total, mixed * fade + product("bhngs,bhsd->bhngd", weights, values)

    mixed = jnp.zeros_like(queries).swapaxes(1, 2)
    carry = mixed[..., :1] - 1e29, mixed[..., :1], mixed
    if capacity == size:
        _, total, mixed = read_block(0, carry)
    elif nodes > capacity - size:  # a whole text at once: fixed bounds make the loop differentiable
        _, total, mixed = jax.lax.fori_loop(0, -(-capacity // size), read_block, carry)
    else:
        root = start if branches is None else branches[0]
        oldest = jnp.where(count > 0, jnp.maximum(root - window + 1, 0), capacity).min() if window else 0
        newest = jnp.where(count > 0, start + count - 1, -1).max()
        _, total, mixed = jax.lax.fori_loop(oldest // size, newest // size + 1, read_block, carry)
    return (mixed / jnp.maximum(total, 1e-9)).swapaxes(1, 2)
