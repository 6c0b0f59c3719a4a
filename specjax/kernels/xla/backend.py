"""Decoding in plain JAX. The other backends start from this one, and are tested against it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import RING_BLOCK, Cache, KeyValues, Recurrent
from specjax.kernels.devices import platform_of, row_axis
from specjax.kernels.operands import AttentionInputs, DeltaInputs, DeltaWeights, Packer
from specjax.kernels.quantised import Quantised
from specjax.kernels.quantiser import quantise_from_host
from specjax.kernels.xla import delta
from specjax.kernels.xla.attention import attend_in_blocks, tree_of
from specjax.kernels.xla.operations import Operations, rotate
from specjax.kernels.xla.training import TrainingOperations

# With loops and branches inside it, a whole call is one CUDA graph, and the host reads no condition back.
ONE_GRAPH: dict[str, str | int | bool] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,"
    "DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 1,
}


@dataclass(frozen=True)
class Backend(Operations):
    """Decoding on one mesh. A KV cache is [rows, heads, slots, D]."""

    graphs: Literal["one", "some", "none"] = "one"  # CUDA graphs in a call. With "some", XLA chooses them

    name = "xla"
    draft_weights = "full"  # the fastest format for a draft
    is_bit_exact = False  # does a node get the same logits in any chain, tree and batch?
    attention_block = 1024  # the smallest cache is one block, and so needs no loop

    @property
    def prefill_chunk(self) -> int:
        """Prompt tokens of a row in one call."""
        return 128 if self.on_cpu else 512

    @property
    def ridge(self) -> int:
        """Tokens that a pass can read before arithmetic, and not memory, sets its pace."""
        return 12 if self.on_cpu else 256

    @property
    def is_emulated(self) -> bool:
        """Then its speed says nothing of the chip's."""
        return False

    @property
    def loop_compiler_options(self) -> dict[str, str | int | bool]:
        if platform_of(self.mesh) != "gpu":
            return {}
        if self.graphs == "none":
            return {"xla_gpu_enable_command_buffer": ""}
        return ONE_GRAPH if self.graphs == "one" and self.mesh.size == 1 else {}

    @property
    def custom_calls(self) -> Sequence[str]:
        """Its own, registered, if a program that another process traced can call them."""
        return ()

    @property
    def training(self) -> TrainingOperations:
        return TrainingOperations(self.mesh)

    @property
    def unpacked(self) -> "Backend":
        """The fastest backend for this mesh whose weights training can read."""
        return self

    def for_model(self, split: bool) -> Self:
        """For a model that is split over the mesh, or copied to each device."""
        return replace(self, split=split)

    def check_kernels(self, step: Callable[[], object]) -> None:
        """Checks and tunes the kernels that tracing `step` needs. Any other waits until it is first traced.

        One that does not work here gives way to XLA, with a warning.
        """

    def findings(self) -> dict[str, object]:
        """What checking and tuning have found in this process."""
        return {}

    def quantise(self, matrix: Float[np.ndarray, "O K"], bits: int) -> Quantised:
        """Rows on the host, as they load."""
        return quantise_from_host(matrix, bits)

    def packers(
        self, matrices: Mapping[str, jax.ShapeDtypeStruct | Quantised], identity: object = None
    ) -> Mapping[str, Packer]:
        """For those matrices that it holds in a layout of its own. Any thread may call each, once.

        It may keep them on disk under `identity`, which names what they are read from.
        """
        return {}

    def unpack(self, held: PyTree, shape: tuple[int, ...]) -> Float[Array | np.ndarray, "*E O K"]:
        """A matrix of that shape, from the form in which it is held."""
        return held.dequantised(shape[-1]) if isinstance(held, Quantised) else held

    def buffer_dtype(self, dtype: DTypeLike) -> np.dtype:
        """For an array of activations that XLA updates in place."""
        # On a CPU, XLA would widen a bfloat16 one, whole, for every update.
        return jnp.dtype(jnp.float32 if self.on_cpu else dtype)

    def init_cache(
        self, rows: int, kv_heads: int, capacity: int, dim: int, dtype: DTypeLike, window: int = 0
    ) -> KeyValues:
        """With a window, it holds no more than that and a `prefill_chunk`."""
        ring = window and -(-(window + self.prefill_chunk) // RING_BLOCK) * RING_BLOCK
        return replace(self._empty(rows, kv_heads, min(capacity, ring or capacity), dim, dtype), ring=ring)

    def init_recurrent(
        self, rows: int, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int
    ) -> Recurrent:
        keys, values = (rows, key_heads, taps - 1, key_dim), (rows, value_heads, taps - 1, value_dim)
        recent = tuple(jnp.zeros(shape, jnp.float32) for shape in (keys, keys, values))
        state = jnp.zeros((rows, value_heads, key_dim, value_dim), jnp.float32)
        return Recurrent(state, recent, axes=("rows", self._head_axis))

    def _empty(self, rows: int, kv_heads: int, capacity: int, dim: int, dtype: DTypeLike) -> KeyValues:
        empty = jnp.zeros((rows, kv_heads, capacity, dim), self._cache_dtype(dtype))
        return KeyValues(empty, empty, axes=("rows", self._head_axis))

    @property
    def _head_axis(self) -> str | None:
        return "kv_heads" if self.split else None

    def _cache_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return self.buffer_dtype(dtype)

    def _in_stored_order(self, entries: Float[Array, "B H S D"]) -> Float[Array, "B H S D"]:
        """A GPU's compiler would keep the values transposed for attention, and copy them in each round."""
        if self.on_cpu:
            return entries
        constrained = functools.partial(with_layout_constraint, layouts=Layout((0, 1, 2, 3)))
        if jax.sharding.get_abstract_mesh().manual_axes:
            return constrained(entries)
        # On each device's own part: the partitioner would gather the whole for a constraint.
        spec = PartitionSpec(row_axis(self.mesh, len(entries)), "model" if self.split else None)
        return jax.shard_map(constrained, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False)(
            entries
        )

    def _by_head(self, stored: Float[Array, "B *H S _"], dim: int) -> Float[Array, "B H S D"]:
        return self._in_stored_order(stored)

    def _write(
        self, stored: Array, new: Float[Array, "B N _ D"], slots: Int[Array, "B N"], rising: bool
    ) -> Array:
        write = functools.partial(write_slots, rising=rising)
        return self._in_stored_order(jax.vmap(jax.vmap(write, in_axes=(0, 1, None)))(stored, new, slots))

    def _store(
        self, cache: KeyValues, k: Array, v: Array, start: Int[Array, " B"], count: Int[Array, " B"]
    ) -> KeyValues:
        node = jnp.arange(k.shape[1])
        slots = (start[:, None] + node) % cache.ring if cache.wraps else start[:, None] + node
        slots = jnp.where(node < count[:, None], slots, cache.keys.shape[-2] + node)
        write = functools.partial(self._write, slots=slots, rising=not cache.wraps)
        return replace(cache, keys=write(cache.keys, k), values=write(cache.values, v))

    def _attend(self, inputs: AttentionInputs, cache: KeyValues) -> tuple[Array, KeyValues]:
        q, new, rotation, start, count, window, branches, scale, sinks, from_base = inputs
        (rows, nodes, _, dim), by_head = q.shape, functools.partial(self._by_head, dim=q.shape[3])
        cache.require_room(nodes, window, branches)
        if new:
            cache = self._store(cache, rotate(new[0], rotation), new[1], start, count)
        kv_heads = cache.keys.size // (rows * cache.keys.shape[-2] * dim)
        queries = rotate(q, rotation).reshape(rows, nodes, kv_heads, -1, dim)
        tree = tree_of(branches, start, count, from_base)
        how = window, tree, scale or dim**-0.5, sinks, self.attention_block, by_head
        return attend_in_blocks(queries, cache, start, count, *how).reshape(q.shape), cache

    def delta_rule(
        self, new: DeltaInputs, weights: DeltaWeights, cache: PyTree, count: Array, branches: Branches | None
    ) -> tuple[Float32[Array, "B N heads Dv"], Recurrent]:
        cache = replace(cache, state=self._in_stored_order(cache.state))
        return delta.verify(new[:3], new.a, new.b, weights, cache, count, branches)

    def commit(
        self,
        caches: Sequence[Cache],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
        is_chain: bool = False,
    ) -> list[Cache]:
        """The caches as if, of the nodes from `start`, only the first `count` of `path` had been read."""
        done, alike = list(caches), dict[tuple, dict[int, KeyValues]]()
        for index, cache in enumerate(caches):
            if isinstance(cache, Recurrent):
                done[index] = self._commit_state(cache, path, count)
            elif cache is not None and not is_chain:  # a chain's keys and values are in place already
                alike.setdefault((cache.keys.shape, cache.wraps), {})[index] = cache
        for some in alike.values():
            for index, cache in zip(some, self._move(list(some.values()), start, path, count), strict=True):
                done[index] = cache
        return done

    def _commit_state(self, cache: Recurrent, path: Int[Array, "B N"], count: Int[Array, " B"]) -> Recurrent:
        cache = delta.commit(cache, path, count)
        return replace(cache, state=self._in_stored_order(cache.state))

    def _move(
        self,
        caches: list[KeyValues],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
    ) -> list[KeyValues]:
        """A path's entries to a chain's slots, in caches of one shape."""
        slots = start[:, None] + path
        slots = slots % caches[0].ring if caches[0].wraps else slots

        def entries(stored: Array) -> Array:
            taken = jax.vmap(lambda row, at: jnp.take(row, at, -2, mode="clip"))(stored, slots)
            return self._by_head(taken, taken.shape[-1]).swapaxes(1, 2)

        return [self._store(each, entries(each.keys), entries(each.values), start, count) for each in caches]


def write_slots(
    table: Float[Array, "S _"], entries: Float[Array, "N _"], slots: Int[Array, " N"], rising: bool
) -> Array:
    return table.at[slots].set(
        entries.astype(table.dtype), mode="drop", unique_indices=True, indices_are_sorted=rising
    )
