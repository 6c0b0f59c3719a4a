"""Decoding with the TPU kernels. Dense matmuls at full precision stay with XLA, which streams the weights.

A slot's heads lie end to end. In any other layout, the TPU's compiler transposes whole caches.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.cache import KeyValues
from specjax.kernels.pallas.backend import AttentionOptions, Entries, Kernels, PallasBackend, Queries, Stored
from specjax.kernels.tpu import attention, matmul, stock, store
from specjax.kernels.tpu.tiles import chip
from specjax.kernels.xla.backend import write_slots
from specjax.kernels.xla.operations import rotate


def _store_and_attend(
    nodes: Queries, new: Entries, stored: Stored, how: AttentionOptions
) -> tuple[Array, Stored]:
    if new:
        entries = [x.reshape(*x.shape[:2], -1) for x in (rotate(new[0], nodes.rotation), new[1])]
        stored = tuple(store.store(stored, entries, nodes.start, nodes.count, how.wraps))
    return attention.attend(nodes, stored, how), new and stored


@dataclass(frozen=True)
class TpuBackend(PallasBackend):
    attention_block = 512  # loops are cheap here
    tilings: ClassVar = {"attention": len(attention.BLOCK_BYTES)} | dict.fromkeys(
        ("matmul", "experts"), len(stock.WEIGHT_BYTES)
    )
    multiplies_full_weights = False
    training_dtypes = ("bfloat16",)  # splash multiplies float32 at lower precision

    @property
    def name(self) -> str:  # type: ignore[override]
        return "xla" if self.variant == "xla" else "tpu"

    @property
    def kernels(self) -> Kernels:
        return Kernels(
            _store_and_attend, store.commit, matmul.matmul, matmul.grouped_matmul, stock.attend_to_passes
        )

    @property
    def ridge(self) -> int:
        """A token takes two operations for each weight, which is two bytes."""
        core = chip(self.mesh)
        return round(core.bf16_ops_per_second / core.mem_bw_bytes_per_second)

    def _specs(self, rows: int) -> tuple[P, P, P]:
        by_row, by_head, _ = super()._specs(rows)
        return by_row, by_head, by_head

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
        write = jax.vmap(functools.partial(write_slots, rising=rising))
        return write(stored, new.reshape(*slots.shape, -1), slots)
