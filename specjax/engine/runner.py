"""A loop with its weights on a mesh: makes states, prefills them, and runs them."""

import copy
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float32

from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Round, Span
from specjax.core.state import Params, Rows, State
from specjax.engine import memory
from specjax.engine.history import History
from specjax.engine.identity import cache_keys, require_arrays
from specjax.engine.prefix_cache import PrefixCache
from specjax.engine.programs import Program, Programs, Runtime, for_prefill
from specjax.engine.request import (
    Request,
    chunk_of,
    chunks_of,
    idle_rows,
    prefill_tokens,
    rows_of,
    shape_of,
    with_request_params,
)
from specjax.engine.transfer import Report
from specjax.kernels.cache import SLOT_BLOCK
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

SMALLEST_CAPACITY = 1024


class ModelRunner:
    """Its `params` are the one place from which programs get weights. They and its loop never change.

    A method that takes a state and gives one uses up the one that it took.
    """

    def __init__(
        self,
        loop: Loop,
        runtime: Runtime,
        context: int,
        prefix_cache: float = 0,
        cost_table: Callable[["ModelRunner", int], PyTree] | None = None,
        params: Params | None = None,
    ) -> None:
        """`prefix_cache` is in GiB. `cost_table` measures a `Controller`'s costs for a number of rows."""
        self.loop, self.runtime, self.context, self._cost_table = loop, runtime, context, cost_table
        self.backend, self.mesh, self.clock = runtime.backend, runtime.backend.mesh, runtime.clock
        self.measures_costs = cost_table is not None
        self.replicas: int = self.mesh.shape["data"]
        require_arrays(params := params or loop.initial_params())
        self.history = runtime.history
        reads_history = loop.drafter.reads_history or (loop.lookup == "history" and loop.policy)
        params = params._replace(history=History().answers() if reads_history else None)
        self.params: Params = jax.tree.map(self._on_mesh, params)
        self._prefill_weights = Params(*self.params[:2])
        keys = cache_keys(loop, self.params, self.backend, self.capacity_for(1))
        self.programs: Programs = Programs(loop, runtime, keys)
        self.costly_filters = frozenset[tuple[str, float]]()  # under which costs are measured
        self._released: dict[int, State] = {}  # to prefill into, by their rows: fresh memory is slow to touch
        self._start_afresh(prefix_cache)

    def _start_afresh(self, prefix_cache: float) -> None:
        """This is what it keeps from one request for the next."""
        self.prefixes = PrefixCache(self.loop, prefix_cache)
        self.learnt: dict[int, PyTree] = {}  # the policy's `params`, by the rows, on which its widths depend
        self.break_even: Float32[Array, ""] | None = None  # the policy's, for the next prompts

    def using(self, params: Params | None = None, prefix_cache: float = 0, **changes: Any) -> "ModelRunner":
        """Another, with other weights or fields of the loop, that has kept and learnt nothing."""
        if params is None and not changes:
            (other := copy.copy(self))._start_afresh(prefix_cache)
            return other
        loop, is_same_weights = replace(self.loop, **changes), params is None
        of_new_parts = {x: getattr(loop.initial_params(), x) for x in changes.keys() & Params._fields}
        params = (params or self.params)._replace(**of_new_parts)
        cost_table = None if "policy" in changes else self._cost_table
        other = ModelRunner(loop, self.runtime, self.context, prefix_cache, cost_table, params)
        if is_same_weights and not changes.keys() & {"target", "drafter"}:  # so it prefills alike
            other.programs.keys = other.programs.keys._replace(prefill=self.programs.keys.prefill)
            other._released = self._released
        return other

    def refreshed(self) -> "ModelRunner":
        """Another, for parts that have been given other weights or attributes.

        The controller keeps its history.
        """
        if self.loop.policy and self.loop.policy.max_gamma != self.loop.width:
            raise SpecjaxError("the policy's max_gamma has changed; call decoder.using(gamma=policy)")
        gibibytes = self.prefixes.budget / 2**30
        other = ModelRunner(self.loop, self.runtime, self.context, gibibytes, self._cost_table)
        if other.programs.keys == self.programs.keys and self.measures_costs:
            other.learnt = dict(self.learnt)
        return other

    def for_requests(self, requests: Sequence[Request]) -> "ModelRunner":
        """A view of this one, whose programs also have the features that these requests need."""
        view = copy.copy(self)
        view.loop = replace(self.loop, features=self.loop.features.covering(*(x.features for x in requests)))
        view.programs = Programs(view.loop, self.runtime, self.programs.keys)
        view.costly_filters = self.costly_filters.union(*(x.params.costly_filters() for x in requests))
        return view

    def prepare(self, rows: int) -> None:
        """For prompts that will decode in so many rows. Measuring costs counts as compilation."""
        if self._cost_table and self._costs(rows)[1] < time.monotonic():
            with self.clock.stopped():
                costs, expiry = self._cost_table(self, rows)
            self.runtime.costs[self._costs_key(rows)] = jax.tree.map(self._on_mesh, costs), expiry
        if (policy := self.loop.policy) and self.loop.drafter.defers_prefill:
            params, jitted = self.policy_params(rows), jax.jit(lambda params: policy.break_even(params, rows))
            key = "break_even", self.programs.keys.loop, rows
            self.break_even = self.programs.cached(key, lambda: jitted.lower(params))(params)

    def _costs_key(self, rows: int) -> tuple:
        return self.programs.keys.loop, rows, self.costly_filters

    def _costs(self, rows: int) -> tuple[PyTree, float]:
        return self.runtime.costs.get(self._costs_key(rows), (None, -math.inf))

    def policy_params(self, rows: int) -> PyTree:
        """With what it has learnt, and any measured costs."""
        params: PyTree = self.learnt.get(rows, self.params.policy)
        costs = self._costs(rows)[0]
        return params._replace(costs=costs) if self._cost_table and costs else params

    def with_history(self) -> Params:
        """Its `params`, with the answers so far in place of none."""
        if self.params.history is None or self._is_planning:
            return self.params
        return self.params._replace(history=self.history.on(self.programs.everywhere))

    def _on_mesh(self, weight: Array) -> Array | jax.ShapeDtypeStruct:
        if getattr(getattr(weight, "sharding", None), "mesh", None) == self.mesh:
            return weight
        everywhere = sharding(self.mesh, ())
        if self._is_planning:
            return jax.ShapeDtypeStruct(np.shape(weight), jax.typeof(weight).dtype, sharding=everywhere)
        return jax.device_put(weight, everywhere)

    @functools.cached_property
    def _is_planning(self) -> bool:
        """A target that is only shapes may be on devices that are not there, and can hold no array."""
        return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.loop.target.params))

    # Shapes, and the programs for them.

    def capacity_for(self, length: int) -> int:
        """Cache slots for a text of this length and one more round: a power of two, or the whole context."""
        needed, most = length + self.loop.widest + 1, self.context + self.loop.widest + 1
        doubled = max(SMALLEST_CAPACITY, 1 << (needed - 1).bit_length())
        return doubled if doubled < self.context else math.ceil(most / SLOT_BLOCK) * SLOT_BLOCK

    def rows_for(self, requests: int, batch_size: int) -> int:
        """Few requests get few rows, in powers of two. Every replica needs the same number."""
        return math.ceil(min(batch_size, 1 << (requests - 1).bit_length()) / self.replicas) * self.replicas

    def layout(self, rows: int, capacity: int) -> State:
        return self.programs.layout(rows, capacity)

    def lower_decode(self, rows: int, capacity: int) -> jax.stages.Lowered:
        return self.programs.lower(self.programs.decode, *self._decode_args(self.layout(rows, capacity)))

    def lower_prefill(self, capacity: int) -> jax.stages.Lowered:
        """A batch prefills its newcomers beside it, in a row on each replica."""
        chunk = chunk_of([[0]] * self.replicas, 0, self.backend.prefill_chunk)
        state, break_even = for_prefill(self.layout(self.replicas, capacity)), None
        if (policy := self.loop.policy) and self.loop.drafter.defers_prefill:
            shape = jax.eval_shape(
                lambda params: policy.break_even(params, self.replicas), self.params.policy
            )
            break_even = None if shape is None else shape.update(sharding=self.programs.everywhere)
        return self.programs.lower(self.programs.prefill, state, self._prefill_weights, chunk, break_even)

    def bytes_in_use(self, state: State) -> int:
        """On each device while `state` decodes: weights, caches and the loop's temporaries."""
        analysis = self.programs.compiled(self.programs.decode, *self._decode_args(state)).memory_analysis()
        return memory.bytes_per_device((self.params, state)) + getattr(analysis, "temp_size_in_bytes", 0)

    # States.

    def start(self, rows: Rows, beside: State | None = None) -> State:
        shape = shape_of(rows)
        held = self.params, self.layout(*shape), beside
        if self.prefixes.states and not memory.has_room((held, self.prefixes.states), self.mesh):
            self.prefixes.clear()
        memory.require_room_for_caches(held, self.mesh, *shape)
        return self.programs.call(self.programs.start, rows)

    def empty(self, rows: int, capacity: int, beside: State | None = None) -> State:
        return self.start(idle_rows(rows, capacity, self.loop.target.logit_width), beside)

    def restart(self, used: State, rows: Rows) -> State:
        """As `start`, in the memory of a state that is no longer needed."""
        return self.programs.call(self.programs.restart, for_prefill(used), rows)

    def insert(self, state: State, source: State, moves: Mapping[int, int]) -> State:
        """Copies rows of `source`, of any shape, to rows of `state` that are on the same replicas."""
        from_each, to_each = (shape_of(each).rows // self.replicas for each in (source, state))
        local: list[list[tuple[int, int]]] = [[] for _ in range(self.replicas)]
        for old, new in moves.items():
            assert old // from_each == new // to_each
            local[old // from_each].append((old % from_each, new % to_each))
        for together in zip_longest(*local, fillvalue=(0, -1)):
            state = self.programs.call(self.programs.insert, state, source, np.array(together, np.int32))
        return state

    def can_shrink(self, state: State, rows: int, capacity: int) -> bool:
        """Is there memory for the smaller state beside this one, and would its active rows lose nothing?"""
        if not memory.has_room((self.params, state, self.layout(rows, capacity)), self.mesh):
            return False
        if capacity == shape_of(state).capacity:
            return True
        smaller = idle_rows(shape_of(state).rows, capacity, self.loop.target.logit_width)
        return bool(self.programs.call(self.programs.fits, state, smaller))

    def retire(self, state: State, rows: list[int]) -> State:
        """Ends rows that only the host knows to be finished."""
        ended = np.isin(np.arange(shape_of(state).rows), rows)
        return self.programs.call(self.programs.retire, state, ended)

    def release(self, state: State) -> None:
        """Offers a state that is no longer needed, to prefill into."""
        self._released[shape_of(state).rows] = for_prefill(state)

    def drop_caches(self) -> None:
        """After a failure: a masked slot that is not finite would still spoil the next request."""
        self._released.clear()
        self.prefixes.clear()

    # Prefill.

    def new_prefill_state(self, requests: Sequence[Request | None], capacity: int) -> State:
        """A row for each request that is yet to be prefilled, in a released state if one has the shape."""
        state = self._released.pop(len(requests), None)
        if state is None or shape_of(state).capacity != capacity:
            del state  # before its successor is allocated
            state = self.empty(len(requests), capacity)
        return with_request_params(
            self.restart(state, rows_of(requests, capacity, self.loop.target.logit_width)), requests
        )

    def _prefill_call(self, program: Program, state: State, *arguments: PyTree) -> State:
        done = self.programs.call(program, for_prefill(state), *arguments)
        return replace(state, rows=done.rows, cache=done.cache, drafter=done.drafter)

    def resumed(self, state: State, source: State, keep: Sequence[int], is_whole: bool) -> State:
        """A pending state with so many tokens, in each row, of what `source` holds, perhaps the whole."""
        state = self._prefill_call(self.programs.resume, state, for_prefill(source))
        if (is_whole and self.break_even is None) or not jax.tree.leaves(state.drafter):
            return state
        arguments = self._prefill_weights, np.array(keep, np.int32), np.array(is_whole), self.break_even
        return self._prefill_call(self.programs.cut_back, state, *arguments)

    def prefill(self, state: State, chunk: Span) -> State:
        state = self._prefill_call(
            self.programs.prefill, state, self._prefill_weights, chunk, self.break_even
        )
        # Left to queue up, a CPU's chunks would delay Ctrl-C.
        return state if self.runtime.overlaps else jax.block_until_ready(state)

    def prefilled(self, requests: Sequence[Request | None], capacity: int) -> State:
        """A row for each, with all of its prompt prefilled but the last token."""
        chunks = chunks_of([prefill_tokens(request) for request in requests], self.backend.prefill_chunk)
        return jax.block_until_ready(
            functools.reduce(self.prefill, chunks, self.new_prefill_state(requests, capacity))
        )

    # Decoding.

    def _decode_args(self, state: State, max_rounds: int = 1, live: int = 0, costs: PyTree = None) -> tuple:
        of_policy = self.policy_params(shape_of(state).rows)
        if costs is not None:
            of_policy = of_policy._replace(costs=jax.tree.map(self._on_mesh, costs))
        return state, self.with_history()._replace(policy=of_policy), np.array([max_rounds, live], np.int32)

    def launch(
        self, state: State, max_rounds: int, live: int = 0, costs: PyTree = None
    ) -> tuple[State, Future[Report]]:
        """Starts a call of the loop. It runs no round if fewer than `live` rows are active by its turn."""
        args, rows = self._decode_args(state, max_rounds, live, costs), shape_of(state).rows
        program = self.programs.compiled(self.programs.decode, *args)
        launched = time.perf_counter()
        state, packed, learnt = program(*args)
        if learnt is not None and costs is None:
            self.learnt[rows] = learnt
        return state, self.runtime.receiver.receive(packed, launched, self.runtime.overlaps)

    def run(self, state: State, max_rounds: int, costs: PyTree = None) -> tuple[State, Round, int]:
        """Runs a call to its end. Gives the trace on the host, and how many of its rounds happened.

        With `costs`, it is a trial under those, from which the controller learns nothing.
        """
        state, report = self.launch(state, max_rounds, 0, costs)
        return state, report.result().trace, report.result().rounds
