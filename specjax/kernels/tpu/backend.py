"""A slot's heads lie end to end. In any other layout, the TPU's compiler transposes whole caches."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.cache import KeyValues
from specjax.kernels.xla.backend import XlaBackend, write_slots


@dataclass(frozen=True)
class TpuBackend(XlaBackend):
    attention_block = 512  # loops are cheap here

    def _empty(self, rows: int, kv_heads: int, capacity: int, dim: int, dtype: DTypeLike) -> KeyValues:
        empty = jnp.zeros((rows, capacity, kv_heads * dim), self._cache_dtype(dtype))
        return KeyValues(empty, empty, axes=("rows", None, self._head_axis))

    def _in_stored_order(self, entries: Float[Array, "B H S D"]) -> Float[Array, "B H S D"]:
        return entries

    def _by_head(self, stored: Float[Array, "B S _"], dim: int) -> Float[Array, "B H S D"]:
        return stored.reshape(*stored.shape[:2], -1, dim).swapaxes(1, 2)

    def _write(
        self, stored: Array, new: Float[Array, "B N _ D"], slots: Int[Array, "B N"], rising: bool
    ) -> Array:
        return jax.vmap(functools.partial(write_slots, rising=rising))(
            stored, new.reshape(*slots.shape, -1), slots
        )
