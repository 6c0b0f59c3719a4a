"""Decoding with the TPU kernels. Dense products stay with XLA, which streams weights through the MXU itself.

A slot's heads lie end to end. In any other layout, the TPU's compiler transposes whole caches.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import PyTree
from specjax.kernels.cache import KeyValues
from specjax.kernels.devices import chip_of
from specjax.kernels.pallas.backend import Nodes, PallasBackend, Reading, Stored
from specjax.kernels.tpu import attention, stock, store
from specjax.kernels.xla.backend import write_slots
from specjax.kernels.xla.operations import rotate

Chip = pltpu.ChipVersion
CHIPS = {
    "TPU v4": Chip.TPU_V4,
    **dict.fromkeys(("TPU v5 lite", "TPU v5e"), Chip.TPU_V5E),
    **dict.fromkeys(("TPU v5", "TPU v5p"), Chip.TPU_V5P),
    **dict.fromkeys(("TPU v6 lite", "TPU v6e"), Chip.TPU_V6E),
    "TPU7x": Chip.TPU_7X,
}


def described(mesh: Mesh) -> pltpu.TpuInfo | None:
    """One core of the mesh's chip, if the kernels are for it. The interpreter stands for a v5p."""
    chip = chip_of(mesh)
    if chip.platform == "cpu":
        return pltpu.get_tpu_info_for_chip(Chip.TPU_V5P, 2)
    version = CHIPS.get(chip.device_kind)
    return version and pltpu.get_tpu_info_for_chip(version, chip.num_cores or 1)


@dataclass(frozen=True)
class TpuBackend(PallasBackend):
    attention_block = 512  # loops are cheap here
    tilings: ClassVar = {"attention": len(attention.BLOCK_BYTES), "experts": len(stock.WEIGHT_BYTES)}
    training_dtypes = ("bfloat16",)  # splash multiplies float32 at lower precision

    @property
    def name(self) -> str:  # type: ignore[override]
        return "xla" if self.variant == "xla" else "tpu"

    @property
    def _chip(self) -> pltpu.TpuInfo:
        return described(self.mesh) or pltpu.get_tpu_info_for_chip(Chip.TPU_V4, 1)

    @property
    def ridge(self) -> int:
        """A token takes two operations for each weight, which is two bytes."""
        return round(self._chip.bf16_ops_per_second / self._chip.mem_bw_bytes_per_second)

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
        return jax.vmap(functools.partial(write_slots, rising=rising))(
            stored, new.reshape(*slots.shape, -1), slots
        )

    def _store_and_attend(
        self, nodes: Nodes, new: tuple[Float32[Array, "B N kv_heads D"], ...], stored: Stored, how: Reading
    ) -> tuple[Float[Array, "B N heads D"], Stored]:
        if new:
            entries = [x.reshape(*x.shape[:2], -1) for x in (rotate(new[0], nodes.rotation), new[1])]
            stored = tuple(
                store.store(stored, entries, nodes.start, nodes.count, how.wraps, self._chip, how.interpret)
            )
        return attention.attend(nodes, stored, how, self._chip), new and stored

    def _commit_paths(
        self, stored: list[Array], start: Array, path: Array, count: Array, wraps: bool
    ) -> list[Array]:
        return store.commit(stored, start, path, count, wraps, self._chip, self.on_cpu)

    def _multiply_runs(self, *arrays: PyTree, variant: int) -> list[Float32[Array, "M O"]]:
        return stock.grouped_products(*arrays, variant=variant, interpret=self.on_cpu)  # type: ignore[misc]

    def attend_to_passes(self, *arguments: PyTree) -> Float32[Array, "B N kv_heads G D"]:
        return stock.attend_to_passes(*arguments, interpret=self.on_cpu)  # type: ignore[misc]
