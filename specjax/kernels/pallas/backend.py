"""A backend whose kernels run on each device's own rows, heads and weights, and can give way to XLA."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax.experimental import pallas as pl
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols import PyTree
from specjax.kernels.cache import KeyValues
from specjax.kernels.devices import platform_of, row_axis
from specjax.kernels.operands import Activation, AttentionInputs, Experts, LayerStep, Matrix, Rotation
from specjax.kernels.pallas import checks, trials
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.attention import Tree, tree_of
from specjax.kernels.xla.backend import Backend
from specjax.kernels.xla.experts import GroupedMatmul, expert_axes, stack_axes
from specjax.kernels.xla.matrices import Weight, specs_of
from specjax.kernels.xla.training import Sequences, TrainingOperations

# More of any only repeats the same tiles, and a check may run when the weights have left little memory.
TRIAL_ROWS, TRIAL_SLOTS, TRIAL_EXPERTS, TRIAL_TOKENS, TRIAL_OUTPUTS = 4, 4096, 16, 1024, 2**15
TRIAL_LENGTH = 1024  # in training, where the XLA form takes memory for every pair of tokens
LOWEST = -1e29  # the peak of no scores. A masked score is lower still, and so has no weight
Stored = tuple[Float[Array, "B *kv_heads S _"], ...]  # keys and values
Entries = tuple[Float32[Array, "B N kv_heads D"], ...]  # new keys and values, or none


class AttentionOptions(NamedTuple):
    """What is fixed when the attention kernels are compiled."""

    window: int
    scale: float
    wraps: bool
    variant: int


@struct.dataclass
class Queries:
    """Arrays, or inside a kernel their references."""

    q: Float32[Array, "B N heads D"]
    rotation: Rotation | None
    start: Int[Array, " B"]
    count: Int[Array, " B"]
    tree: Tree | None
    sinks: Float32[Array, " heads"] | None


class Kernels(NamedTuple):
    """What each kind of chip brings. They take one device's arrays."""

    # With no new entries it only reads, and gives no caches back.
    store_and_attend: Callable[[Queries, Entries, Stored, AttentionOptions], tuple[Array, Stored]]
    commit: Callable[..., list[Array]]  # as `_move`
    matmul: Callable[..., list[Array]]  # through several matrices, with a residual or an activation
    grouped_matmul: Callable[..., list[Array]]  # for experts
    attend_to_passes: Callable[..., Array]  # as `xla.training.attend_to_passes`, with its gradient


def traced_mesh() -> Mesh:
    """Inside `on_each_device`, the mesh that a kernel is being traced for."""
    return cast(Mesh, jax.sharding.get_abstract_mesh())


def is_interpreted() -> bool:
    """A CPU runs kernels in Pallas' interpreter."""
    return platform_of(traced_mesh()) == "cpu"


def dot(left: Float[Array, "M K"], right: Float[Array, "_ _"], contracted: int = 1) -> Float32[Array, "M _"]:
    """Inside a kernel, left @ right.T, or left @ right with `contracted` 0."""
    precision = "highest" if right.dtype == jnp.float32 else "default"
    axes = ((1,), (contracted,)), ((), ())
    return jax.lax.dot_general(left.astype(right.dtype), right, axes, precision, jnp.float32)


@dataclass(frozen=True)
class PallasBackend(Backend, ABC):
    """The XLA form has the same layouts, so any one kernel can give way to it."""

    # Which tiling the kernels take: one by its number, unchecked; the best that passes its check; or none.
    variant: int | Literal["best", "xla"] = "best"
    tilings: ClassVar[Mapping[str, int]]  # how many there are to choose from, by the name of a trial
    training_dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float32")  # that `attend_to_passes` takes
    multiplies_full_weights = True  # or else XLA does, in dense layers

    @property
    @abstractmethod
    def kernels(self) -> Kernels: ...

    @property
    def is_emulated(self) -> bool:
        return self.on_cpu and self.variant != "xla"

    @property
    def training(self) -> TrainingOperations:
        return PallasTraining(self.mesh, backend=self.for_model(True))

    def _cache_dtype(self, dtype: DTypeLike) -> DTypeLike:
        return dtype

    def check_kernels(self, step: Callable[[], object]) -> None:
        if self.variant == "best":
            jax.eval_shape(step)

    @property
    def _checks(self) -> checks.Checks:
        return checks.checks_of(type(self), self.mesh.local_devices[0], self.mesh.is_multi_process)

    def findings(self) -> dict[str, object]:
        if self.variant != "best":
            return {}
        known = self._checks
        return {"passed": len(known.variants), "failed": known.failures, "tilings": known.tuner.timings}

    def variant_for(self, trial: Callable[..., trials.Trial], *case: object) -> int | None:
        """None if the XLA form must serve."""
        if self.variant != "best":
            return None if self.variant == "xla" else self.variant
        choices = 1 if self.is_emulated else self.tilings.get(trial.__name__, 1)
        return self._checks.variant_for(trial, case, choices)

    def on_each_device(
        self, kernel: Callable, arguments: tuple, results: PyTree, **static: object
    ) -> Callable:
        """On one device too, as it tells Pallas which chip to lower for."""
        kernel = functools.partial(kernel, **static)
        return jax.shard_map(kernel, mesh=self.mesh, in_specs=arguments, out_specs=results, check_vma=False)

    def shards(self, arrays: PyTree, spec: P, rows: int | None = None) -> PyTree:
        """The shapes that one device holds, with at most so many rows."""

        def shard(x: Array) -> jax.ShapeDtypeStruct:
            first, *rest = NamedSharding(self.mesh, spec).shard_shape(x.shape)
            return jax.ShapeDtypeStruct((min(first, rows or first), *rest), x.dtype)

        return jax.tree.map(shard, arrays)

    @property
    def _model_axis(self) -> str | None:
        return "model" if self.split else None

    def _specs(self, rows: int) -> tuple[P, P, P]:
        """Of an array by row, of one by row, node and head, and of a cache."""
        axis = row_axis(self.mesh, rows)
        return P(axis), P(axis, None, self._model_axis), P(axis, self._model_axis)

    def _trial_cache(self, cache: KeyValues, rows: int, slots: int) -> KeyValues:
        held = self.shards(cache.keys, self._specs(len(cache.keys))[2], rows)
        slots = held.shape[-2] if cache.wraps else min(held.shape[-2], slots)
        held = held.update(shape=(*held.shape[:-2], slots, held.shape[-1]))
        return KeyValues(held, held, ring=slots if cache.wraps else 0)

    def through_layers(
        self, apply: LayerStep, x: Float32[Array, "B N H"], layers: Sequence[PyTree]
    ) -> list[tuple[Float32[Array, "B N H"], PyTree]]:
        if not self.is_emulated:
            return super().through_layers(apply, x, layers)
        # An interpreted layer takes seconds to compile, so stacking the weights is the lesser cost.

        def step(x: Array, layer: PyTree) -> tuple[Array, PyTree]:
            result = apply(x, layer)
            return result[0], result

        _, stacked = jax.lax.scan(step, x, jax.tree.map(lambda *each: jnp.stack(each), *layers))
        return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(len(layers))]

    def _matmul(
        self,
        x: Float[Array, "B N K"],
        matrices: Sequence[Matrix],
        residual: Float32[Array, "B N O"] | None = None,
        activation: Activation | None = None,
    ) -> list[Float[Array, "B N _"]] | None:
        """None if the XLA form must serve."""
        weights, rows = [matrix.weight for matrix in matrices], row_axis(self.mesh, len(x))
        if not self.multiplies_full_weights and not any(isinstance(each, Quantised) for each in weights):
            return None
        outputs, inputs = (self._model_axis if matrices[0].model_axis == axis else None for axis in (0, 1))
        is_partial = inputs is not None and self.mesh.shape["model"] > 1
        specs, result = [specs_of(each, outputs, inputs) for each in weights], P(rows, None, outputs)
        held = jax.tree.map(
            lambda w, spec: self.shards(w, spec, TRIAL_OUTPUTS + len(w) % 128), weights, specs
        )
        *tokens, width = self.shards(x, P(rows, None, inputs)).shape
        # One check serves all counts of rows that get the same tiles. It leaves the last tile ragged.
        covering = min(max(pl.next_power_of_2(math.prod(tokens)), 16), TRIAL_TOKENS)
        case = covering - 1, width, tuple(held), activation
        variant = self.variant_for(trials.matmul, *case, residual is not None and not is_partial)
        if variant is None:
            return None

        def kernel(x: Array, weights: list[Weight], residual: Array | None) -> list[Array]:
            own = None if is_partial else residual
            results = self.kernels.matmul(x, weights, own, activation, variant)
            if not is_partial:
                return results
            return [jax.lax.psum(each, inputs) + (0 if residual is None else residual) for each in results]

        call = self.on_each_device(kernel, (P(rows, None, inputs), specs, result), result)
        return call(x, weights, residual)

    def linear(
        self, x: Float[Array, "B N K"], matrices: Sequence[Matrix], live: Bool[Array, "B N"]
    ) -> Sequence[Float32[Array, "B N _"]]:
        return self._matmul(x, matrices) or super().linear(x, matrices, live)

    def add_linear(
        self,
        residual: Float32[Array, "B N O"],
        x: Float[Array, "B N K"],
        matrix: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float32[Array, "B N O"]:
        found = self._matmul(x, [matrix], residual)
        return found[0] if found else super().add_linear(residual, x, matrix, live)

    def gated_linear(
        self,
        activation: Activation,
        x: Float[Array, "B N K"],
        gate: Matrix,
        up: Matrix,
        live: Bool[Array, "B N"],
    ) -> Float[Array, "B N O"]:
        found = self._matmul(x, [gate, up], activation=activation)
        return found[0] if found else super().gated_linear(activation, x, gate, up, live)

    def _attend(self, inputs: AttentionInputs, cache: KeyValues) -> tuple[Array, KeyValues]:
        q, new, rotation, start, count, window, branches, scale, sinks, from_base = inputs
        cache.require_room(q.shape[1], window, branches)
        rows, by_head, stored = self._specs(len(q))
        variant = self.variant_for(
            trials.attention,
            *self.shards((q, new), by_head, TRIAL_ROWS),
            self.shards(tuple(rotation or ()), rows, TRIAL_ROWS),
            self.shards(sinks, P(self._model_axis)),
            self._trial_cache(cache, TRIAL_ROWS, max(TRIAL_SLOTS, q.shape[1])),
            window,
            branches[1].shape[2] if branches else 0,
            from_base,
        )
        if variant is None:
            return super()._attend(inputs, cache)
        nodes = Queries(q, rotation, start, count, tree_of(branches, start, count, from_base), sinks)
        how = AttentionOptions(window, scale or q.shape[3] ** -0.5, cache.wraps, variant)
        of_nodes = Queries(by_head, *[rows] * 4, P(self._model_axis))  # type: ignore[arg-type, call-arg]
        specs = (of_nodes, by_head, stored), (by_head, stored)
        call = self.on_each_device(self.kernels.store_and_attend, *specs, how=how)
        mixed, updated = call(nodes, new, (cache.keys, cache.values))
        return mixed, replace(cache, keys=updated[0], values=updated[1]) if updated else cache

    def _move(
        self,
        caches: list[KeyValues],
        start: Int[Array, " B"],
        path: Int[Array, "B N"],
        count: Int[Array, " B"],
    ) -> list[KeyValues]:
        trial_cache, wraps = self._trial_cache(caches[0], 2, 256), caches[0].wraps
        if self.variant_for(trials.commit, trial_cache, len(caches), path.shape[1]) is None:
            return super()._move(caches, start, path, count)
        (rows, _, stored), (halves, structure) = self._specs(len(start)), jax.tree.flatten(caches)
        call = self.on_each_device(self.kernels.commit, (stored, rows, rows, rows), stored, wraps=wraps)
        return jax.tree.unflatten(structure, call(halves, start, path, count))

    def _grouped_matmul(self, experts: Experts, chosen: Int[Array, "B N top"]) -> GroupedMatmul:
        (rows, nodes, top), (over, inner) = chosen.shape, expert_axes(self.mesh, self.split, experts)
        stacks = [matrix.weight for matrix in experts[:3]]
        specs = [specs_of(each, *axes) for each, axes in zip(stacks, stack_axes(over, inner), strict=True)]
        held = jax.tree.map(lambda part, spec: self.shards(part, spec, TRIAL_EXPERTS), stacks, specs)
        tokens = nodes * rows // (self.mesh.shape["data"] if row_axis(self.mesh, rows) else 1)
        variant = self.variant_for(trials.experts, tokens, top, *held)
        if variant is None:
            return super()._grouped_matmul(experts, chosen)
        return functools.partial(self.kernels.grouped_matmul, variant=variant)


@dataclass(frozen=True)
class PallasTraining(TrainingOperations):
    """With a fused attention kernel. Matmuls stay with XLA: they are large, and need no fixed order."""

    backend: PallasBackend = field(kw_only=True)

    def _attend_to_passes(
        self,
        queries: Float32[Array, "B N kv_heads G D"],
        texts: Sequences,
        window: int,
        sinks: Float32[Array, "kv_heads G"] | None,
    ) -> Float32[Array, "B N kv_heads G D"]:
        rows, backend = row_axis(self.mesh, len(queries)), self.backend
        by_head = P(rows, None, "model")
        q, keys = backend.shards((queries, texts.passes[0][0]), by_head)
        (_, length, kv_heads, group, dim), dtype = q.shape, keys.dtype
        length = min(length, TRIAL_LENGTH)
        case = (
            q.update(shape=(1, length, kv_heads * group, dim)),
            keys.update(shape=(1, length, kv_heads, dim)),
            len(texts.passes),
            window,
            None if sinks is None else q.update(shape=(kv_heads * group,)),
        )
        is_taken = dtype in backend.training_dtypes
        if not is_taken or backend.variant_for(trials.training_attention, *case) is None:
            return super()._attend_to_passes(queries, texts, window, sinks)
        specs = by_head, Sequences(P(rows), texts.dtype, by_head), P("model")  # type: ignore[arg-type]

        def kernel(queries: Array, texts: Sequences, sinks: Array | None) -> Array:
            return backend.kernels.attend_to_passes(queries, texts, window, sinks)

        return backend.on_each_device(kernel, specs, by_head)(queries, texts, sinks)
