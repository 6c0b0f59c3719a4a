"""The programs of one loop: what each does to a state, how that is sharded, and their compilation.

They hold no weights. Each call is given them.
"""

import functools
import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.config import trace_context  # the settings by which `jax.jit` keys its own programs
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.loop import Loop
from specjax.core.protocols import LayerCache, PyTree, Span
from specjax.core.state import Params, Rows, State
from specjax.engine import program_cache, stored_programs
from specjax.engine.history import History
from specjax.engine.identity import CacheKeys
from specjax.engine.program_cache import ProgramCache
from specjax.engine.request import idle_rows, shape_of
from specjax.engine.transfer import Clock, Packed, Receiver
from specjax.kernels.devices import lowered_for, shares_host_memory
from specjax.kernels.xla.backend import Backend
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

Program = Callable[..., PyTree]  # one of the methods below, which takes a state or its rows first


class Runtime:
    """What the decoders that come from one `load` share."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.programs = backend, ProgramCache()
        self.layouts: dict[Hashable, State] = {}
        self.costs: dict[Hashable, tuple[PyTree, float]] = {}  # measured ones, and when they expire
        self.clock, self.receiver, self.history = Clock(), Receiver(), History()
        self.lock = threading.RLock()  # threads take turns
        # Where the device is the host's own cores, work beside a call only takes them from its threads.
        self.overlaps = not shares_host_memory(backend.mesh)


class Programs:
    """Each is compiled for the shapes of the states that it takes, and kept in the runtime's cache."""

    def __init__(self, loop: Loop, runtime: Runtime, keys: CacheKeys) -> None:
        self._loop, self._runtime, self.keys = loop, runtime, keys
        self._backend, self._mesh = runtime.backend, runtime.backend.mesh
        self.everywhere = sharding(self._mesh, ())

    def layout(self, rows: int, capacity: int) -> State:
        """A state's shapes and shardings."""
        if (key := (self.keys.loop, self._loop.features, rows, capacity)) not in self._runtime.layouts:
            self._runtime.layouts[key] = self._layout(rows, capacity)
        return self._runtime.layouts[key]

    def _idle(self, rows: int, capacity: int) -> Rows:
        return idle_rows(rows, capacity, self._loop.target.logit_width)

    def _layout(self, rows: int, capacity: int) -> State:
        row_axis = "rows" if rows % self._mesh.shape["data"] == 0 else None

        def place(owner: str, leaf: PyTree, axes: tuple[str | None, ...] = ("rows",)) -> PyTree:
            if isinstance(leaf, LayerCache):
                return jax.tree.map(lambda array: place(owner, array, leaf.axes), leaf)
            if leaf.shape[:1] != (rows,):
                what = {"cache": "target's cache", "processors": "processor's state"}.get(
                    owner, f"{owner}'s state"
                )
                raise SpecjaxError(f"the {what} has an array of shape {leaf.shape}; make each lead with rows")
            spread = sharding(self._mesh, (row_axis, *axes[1:]))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=spread)

        return jax.tree.map_with_path(
            lambda path, leaf: place(path[0].name, leaf),
            jax.eval_shape(self._loop.init, self._idle(rows, capacity)),
            is_leaf=lambda leaf: isinstance(leaf, LayerCache),
        )

    def lower(self, program: Program, *args: PyTree, body: Program | None = None) -> jax.stages.Lowered:
        """A program that gives a state gives it in the memory of the one that it took first."""
        state = jax.tree.map(lambda leaf: leaf.sharding, self.layout(*shape_of(args[0])))
        state = for_prefill(state) if self._prefills(program) else state
        results = {self.decode: (state, *[self.everywhere] * 2), self.fits: self.everywhere}.get(
            program, state
        )
        jitted = jax.jit(
            body or program,
            in_shardings=jax.tree.map(lambda leaf: getattr(leaf, "sharding", self.everywhere), args),
            out_shardings=results,
            donate_argnums=() if program in (self.start, self.fits) else (0,),
            keep_unused=True,
            compiler_options=self._backend.loop_compiler_options if program == self.decode else None,
        )
        return lowered_for(self._mesh, jitted, *args)

    def compiled(self, program: Program, *args: PyTree) -> jax.stages.Compiled:
        shapes = [shape_of(arg) for arg in args if isinstance(arg, State | Rows)]
        chunks = [arg.tokens.shape for arg in args if isinstance(arg, Span)]
        parts = self.keys.prefill if self._prefills(program) else (self.keys.loop, self._loop.features)
        others = self._loop.trace_hook if program == self.decode else args[-1] is None  # no `break_even`

        def lower() -> jax.stages.Lowered:
            log.info("Compiling %s for %d row(s) of %d tokens", program.__name__, *shapes[0])
            body = program
            if program == self.decode and self._backend.custom_calls:
                body = stored_programs.traced_once(program, self._loop, self._backend, args)
            return self.lower(program, *args, body=body)

        return self.cached((program.__name__, *shapes, *chunks, parts, others), lower)

    def cached(self, key: tuple, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        def compile_it() -> jax.stages.Compiled:
            with program_cache.turned_on():
                return lower().compile()

        return self._runtime.programs.get((*key, trace_context()), compile_it, self._runtime.clock)

    def _prefills(self, program: Program) -> bool:
        return program in (self.prefill, self.resume, self.cut_back)

    def call(self, program: Program, *args: PyTree) -> PyTree:
        return self.compiled(program, *args)(*args)

    def decode(self, state: State, params: Params, bounds: Int[Array, "2"]) -> tuple[State, Packed, PyTree]:
        """`bounds` are the most rounds, and how many rows must be active for any to run.

        Also gives the policy's new `params`, if it learns.
        """
        max_rounds = jnp.where(state.rows.active.sum() >= bounds[1], bounds[0], 0)
        state, trace, rounds, learnt, _ = self._loop.run(params, state, max_rounds)
        report = lax.with_sharding_constraint(
            (trace, rounds, state.rows.active, state.rows.length), self.everywhere
        )
        return state, Packed.of(report), learnt if self._loop.policy and self._loop.policy.learns else None

    def prefill(
        self, state: State, params: Params, chunk: Span, break_even: Float32[Array, ""] | None
    ) -> State:
        return self._loop.prefill(params, state, chunk, break_even)

    def start(self, rows: Rows) -> State:
        return self._loop.init(rows)

    def restart(self, used: State, rows: Rows) -> State:
        """As `start`, in the memory of a state that is no longer needed."""
        return replace(self._loop.init(rows), cache=self._loop.target.reset(used.cache))

    def resume(self, state: State, source: State) -> State:
        """`state` is new, and takes over the caches of `source`, of any capacity."""
        cache, drafter = jax.tree.map(
            _copy_into_prefix, (source.cache, source.drafter), (state.cache, state.drafter)
        )
        return replace(state, cache=cache, drafter=drafter)

    def cut_back(
        self,
        state: State,
        params: Params,
        keep: Int[Array, " B"],
        is_whole: Bool[Array, ""],
        break_even: Float32[Array, ""] | None,
    ) -> State:
        """To so many tokens. The target's later slots are simply written over."""
        drafter = self._loop.drafter
        active = keep > 0
        if break_even is not None:  # a draft that was spared the source's prompt is behind even in the whole
            active &= state.rows.draft_prefill_pays(break_even) & (~is_whole | (state.drafter.read < keep))
        context = self._loop.context(
            params, replace(state, rows=replace(state.rows, length=keep, active=active))
        )
        return replace(
            state, drafter=drafter.catch_up(params.drafter, drafter.cut_back(state.drafter, keep), context)
        )

    def retire(self, state: State, ended: Bool[Array, " B"]) -> State:
        return replace(state, rows=replace(state.rows, active=state.rows.active & ~ended))

    def insert(self, state: State, source: State, moves: Int[Array, "replicas 2"]) -> State:
        """Each replica copies one of its rows of `source` over one of its own, or none for a move of -1."""
        replicas, capacity = len(moves), shape_of(state).capacity

        def take(arrays: State, move: Array) -> State:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, move[0, 0], 1), arrays)

        def put(arrays: State, move: Array, taken: State) -> State:
            def put_row(old: Array, new: Array) -> Array:
                if replicas > 1:
                    new = jnp.where(move[0, 1] >= 0, new, lax.dynamic_slice_in_dim(old, move[0, 1], 1))
                return lax.dynamic_update_slice_in_dim(old, new, move[0, 1], 0)

            return jax.tree.map(put_row, arrays, taken)

        # Left to the partitioner, a slice along `data` would gather every cache onto every device.
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, self.layout(*shape_of(state)))
        locally = functools.partial(jax.shard_map, mesh=self._mesh, out_specs=specs, check_vma=False)
        taken = locally(take, in_specs=(specs, PartitionSpec("data")))(source, moves)
        if shape_of(source).capacity != capacity:
            taken = jax.tree.map(_copy_into_prefix, taken, self.start(self._idle(replicas, capacity)))
        return locally(put, in_specs=(specs, PartitionSpec("data"), specs))(state, moves, taken)

    def fits(self, state: State, smaller: Rows) -> Bool[Array, ""]:
        """Would the active rows lose nothing, if they were cut to the capacity of `smaller`?

        The target's cache is addressed by position. Of any other state, only its growth is known. So it
        must start alike at both capacities, and growing it back must give just what is there now.
        """

        def is_kept(now: Array, large: Array, small: Array) -> Bool[Array, " B"]:
            restored = _copy_into_prefix(_copy_into_prefix(now, small), large)
            return _rows_equal(restored, now) & _rows_equal(_copy_into_prefix(large, small), small)

        states = state, self.start(self._idle(*shape_of(state))), self.start(smaller)
        kept = jax.tree.map(is_kept, *((each.drafter, each.policy, each.verifier) for each in states))
        return jnp.array([rows | ~state.rows.active for rows in jax.tree.leaves(kept)], bool).all()


def for_prefill(state: State) -> State:
    """Without the parts that prefill leaves alone, so that one program serves for any of those."""
    return State(state.rows, state.cache, state.drafter)


def _copy_into_prefix(old: Array, new: Array) -> Array:
    """`new`, with as much of `old` as it has room for."""
    shared = old[tuple(slice(size) for size in new.shape)]
    return lax.dynamic_update_slice(new, shared, (0,) * new.ndim)


def _rows_equal(first: Array, second: Array) -> Bool[Array, " B"]:
    both_nan = (first != first) & (second != second)
    return ((first == second) | both_nan).all(tuple(range(1, first.ndim)))
