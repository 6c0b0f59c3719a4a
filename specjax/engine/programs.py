"""The programs of one loop: what each does to a state, how that is sharded, and their compilation."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.config import trace_context  # the settings by which `jax.jit` keys its own programs
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.loop import Loop
from specjax.core.protocols import LayerCache, PyTree, Span
from specjax.core.state import Rows, State
from specjax.engine import compile_cache, stored_programs
from specjax.engine.controller import is_worth_reading
from specjax.engine.program_cache import Shelf
from specjax.engine.rows import idle_rows, shape_of
from specjax.engine.timing import Clock
from specjax.engine.transfer import Flat, Packed
from specjax.kernels.devices import lowered_for
from specjax.kernels.protocols import Backend
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

Program = Callable[..., PyTree]  # one of the methods below, which takes a state or its rows first


class Programs:
    """Each is compiled for the shapes of the states that it takes, and kept as `program_cache` allows."""

    def __init__(self, loop: Loop, backend: Backend, clock: Clock, like: "Programs | None" = None) -> None:
        """They share all that is compiled with `like`, whose loop must trace alike but for its extras."""
        self._loop, self._backend, self._mesh, self._clock = loop, backend, backend.mesh, clock
        self.everywhere = sharding(self._mesh, ())
        self._compiled: Shelf = like._compiled if like else Shelf()
        self.layout = functools.cache(self._layout)

    def _idle(self, rows: int, capacity: int) -> Rows:
        return idle_rows(rows, capacity, self._loop.target.logit_width)

    def _layout(self, rows: int, capacity: int) -> State:
        row_axis = "rows" if rows % self._mesh.shape["data"] == 0 else None

        def place(owner: str, leaf: PyTree, axes: tuple[str | None, ...] = ("rows",)) -> PyTree:
            if isinstance(leaf, LayerCache):
                return jax.tree.map(lambda array: place(owner, array, leaf.axes), leaf)
            if leaf.shape[:1] != (rows,):
                what = {"cache": "target's cache", "steering": "processor's state"}.get(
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
        if program in (self.prefill, self.resume, self.cut_back):
            state = replace(state, steering=None)
        if program == self.decode:
            state = replace(state, experience=jax.tree.map(lambda _: self.everywhere, args[0].experience))
        results = {self.decode: (state, self.everywhere), self.fits: self.everywhere}.get(program, state)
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
        key = program.__name__, *shapes, *chunks, self._loop.extras, trace_context()

        def compile_it() -> jax.stages.Compiled:
            log.info("Compiling %s for %d row(s) of %d tokens", program.__name__, *shapes[0])
            with compile_cache.turned_on():
                body = program
                if program == self.decode and self._backend.custom_calls:
                    body = stored_programs.traced_once(program, self._loop, self._backend, args)
                return self.lower(program, *args, body=body).compile()

        return self._compiled.get(key, compile_it, self._clock)

    def call(self, program: Program, *args: PyTree) -> PyTree:
        return self.compiled(program, *args)(*args)

    def decode(
        self, state: State, weights: Flat, costs: PyTree, bounds: Int[Array, "2"]
    ) -> tuple[State, Packed]:
        """`bounds` are the most rounds, and how many rows must be active for any to run."""
        max_rounds = jnp.where(state.rows.active.sum() >= bounds[1], bounds[0], 0)
        state, trace, rounds = self._loop.run(weights.nested()._replace(policy=costs), state, max_rounds)
        report = trace, rounds, state.rows.active, state.rows.length
        return state, Packed.of(lax.with_sharding_constraint(report, self.everywhere))

    def prefill(self, state: State, weights: Flat, chunk: Span, repaid: Float32[Array, ""] | None) -> State:
        """With `repaid`, the controller's, the draft reads only prompts that are worth it."""
        with_draft = None if repaid is None else is_worth_reading(repaid, state.rows)
        return self._loop.prefill(weights.nested(), state, chunk, with_draft)

    def start(self, rows: Rows) -> State:
        return self._loop.init(rows)

    def restart(self, used: State, rows: Rows) -> State:
        return self._loop.restart(used, rows)

    def resume(self, state: State, source: State) -> State:
        """`state` has read nothing, and takes over all that `source`, of any capacity, has read."""
        cache, drafter = jax.tree.map(
            _in_low_corner, (source.cache, source.drafter), (state.cache, state.drafter)
        )
        return replace(state, cache=cache, drafter=drafter)

    def cut_back(
        self,
        state: State,
        weights: Flat,
        keep: Int[Array, " B"],
        is_whole: Bool[Array, ""],
        repaid: Float32[Array, ""] | None,
    ) -> State:
        """To so many tokens. The target's later slots are simply written over."""
        params, drafter = weights.nested(), self._loop.drafter
        active = keep > 0
        if repaid is not None:  # a draft that was spared the source's prompt is behind even in the whole
            active &= is_worth_reading(repaid, state.rows) & (~is_whole | (state.drafter.read < keep))
        context = self._loop.context(params, replace(state.rows, length=keep, active=active))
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
            taken = jax.tree.map(_in_low_corner, taken, self.start(self._idle(replicas, capacity)))
        return locally(put, in_specs=(specs, PartitionSpec("data"), specs))(state, moves, taken)

    def fits(self, state: State, smaller: Rows) -> Bool[Array, ""]:
        """Would the active rows lose nothing, if they were cut to the capacity of `smaller`?

        The target's cache is addressed by position. Of any other state, only its growth is known. So it
        must start alike at both capacities, and growing it back must give just what is there now.
        """

        def is_kept(now: Array, large: Array, small: Array) -> Bool[Array, " B"]:
            restored = _in_low_corner(_in_low_corner(now, small), large)
            return _rows_equal(restored, now) & _rows_equal(_in_low_corner(large, small), small)

        states = state, self.start(self._idle(*shape_of(state))), self.start(smaller)
        kept = jax.tree.map(is_kept, *((each.drafter, each.policy, each.verifier) for each in states))
        return jnp.array([rows | ~state.rows.active for rows in jax.tree.leaves(kept)], bool).all()


def _in_low_corner(old: Array, new: Array) -> Array:
    """`new`, with as much of `old` as it has room for."""
    shared = old[tuple(slice(size) for size in new.shape)]
    return lax.dynamic_update_slice(new, shared, (0,) * new.ndim)


def _rows_equal(first: Array, second: Array) -> Bool[Array, " B"]:
    both_nan = (first != first) & (second != second)
    return ((first == second) | both_nan).all(tuple(range(1, first.ndim)))
