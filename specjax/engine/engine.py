"""The loop's compiled programs, and the device state that they pass on to each other."""

import copy
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from specjax.core.loop import Loop, Params, Round, Rows, State
from specjax.core.protocols import LayerCache, PyTree, Span
from specjax.core.sampling import Settings
from specjax.engine import hosts, memory
from specjax.engine.request import Request
from specjax.kernels.cache import SLOT_BLOCK
from specjax.kernels.protocols import Backend
from specjax.models.sharding import sharding
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

SMALLEST_CAPACITY = 1024


@dataclass
class _Shared:
    """What does not depend on the verifier or the width."""

    programs: dict[tuple, jax.stages.Compiled] = field(default_factory=dict)
    compile_seconds: float = 0.0
    spare: State | None = None  # a one-row state to prefill into: fresh memory is slow to touch


class Engine:
    """Each program is compiled once for each number of rows and capacity, and the time is kept apart."""

    def __init__(
        self,
        loop: Loop,
        backend: Backend,
        context: int,
        cost_table: Callable[["Engine", int], PyTree] | None = None,
    ) -> None:
        """`cost_table` gives the policy's `params` for a number of rows."""
        self._cost_table, self._costs = cost_table, dict[int, PyTree]()
        self.loop, self.backend, self.mesh, self.context = loop, backend, backend.mesh, context
        self._everywhere = sharding(self.mesh, ())
        self.params = jax.tree.map(self._on_mesh, loop.params)
        self._chunk = backend.prefill_chunk
        self._shared = _Shared()
        self._loops: dict[tuple, jax.stages.Compiled] = {}

    def use(self, target: PyTree, drafter: PyTree) -> None:
        """Other weights of the same shapes need no other programs."""
        self.params = jax.tree.map(self._on_mesh, self.params._replace(target=target, drafter=drafter))

    def prepare(self, rows: int) -> None:
        """Gets the policy its costs. Measuring them needs caches of its own, and counts as compilation."""
        if self._cost_table and rows not in self._costs:
            started = self.clock()
            self._costs[rows] = jax.tree.map(self._on_mesh, self._cost_table(self, rows))
            self._shared.compile_seconds += self.clock() - started

    def variant(self, **changes: Any) -> "Engine":
        """With another `verifier`, `width`, `trace_hook` or `policy`, which keeps to its typical costs.

        It shares this one's clock, and can run its states.
        """
        other = copy.copy(self)
        other.loop, other._loops, other._costs = replace(self.loop, **changes), {}, {}
        other._cost_table = None if "policy" in changes else self._cost_table
        return other

    @property
    def compile_seconds(self) -> float:
        return self._shared.compile_seconds

    def _on_mesh(self, weight: Any) -> Any:
        placed = getattr(getattr(weight, "sharding", None), "mesh", None) == self.mesh
        if placed:
            return weight
        if self._is_planning:
            return jax.ShapeDtypeStruct(np.shape(weight), jax.typeof(weight).dtype, sharding=self._everywhere)
        return jax.device_put(weight, self._everywhere)

    @property
    def _is_planning(self) -> bool:
        """A target that is only shapes may be on devices that are not there, and can hold no array."""
        return any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.loop.target.params))

    def capacity_for(self, length: int) -> int:
        """Cache slots for a text of this length and one more round: a power of two, or the whole context."""
        needed, most = length + self.loop.width + 1, self.context + self.loop.width + 1
        doubled = max(SMALLEST_CAPACITY, 1 << (needed - 1).bit_length())
        return doubled if doubled < self.context else math.ceil(most / SLOT_BLOCK) * SLOT_BLOCK

    def rows_for(self, requests: int, batch_size: int) -> int:
        """Few requests get few rows, in powers of two. Every device along `data` needs the same number."""
        data = self.mesh.shape["data"]
        return math.ceil(min(batch_size, 1 << (requests - 1).bit_length()) / data) * data

    def _idle_rows(self, rows: int, capacity: int) -> Rows:
        return idle_rows(rows, capacity, self.loop.target.logit_width)

    def _row_of(self, request: Request, capacity: int) -> Rows:
        row: Any = self._idle_rows(1, capacity)
        row.tokens[0, : len(request.prompt)] = request.prompt
        row.length[0], row.limit[0] = len(request.prompt), len(request.prompt) + request.budget
        row.active[0], row.seed[0] = True, request.seed
        row.is_end[0, list(request.end_tokens)] = row.seen[0, request.prompt] = True
        settings: dict[str, Any] = {
            name: np.array([request.settings[name]], blank.dtype)
            for name, blank in vars(row.settings).items()
        }
        return replace(row, settings=Settings(**settings))

    def layout(self, rows: int, capacity: int) -> State:
        """The state's shapes and shardings."""
        row_axis = "rows" if rows % self.mesh.shape["data"] == 0 else None

        def place(leaf: Any, axes: tuple[str | None, ...] = ("rows",)) -> Any:
            if isinstance(leaf, LayerCache):
                return jax.tree.map(lambda array: place(array, leaf.axes), leaf)
            if leaf.shape[:1] != (rows,):
                raise SpecjaxError(
                    f"the drafter's state has an array of shape {leaf.shape}; make each lead with rows"
                )
            return jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=sharding(self.mesh, (row_axis, *axes[1:]))
            )

        shapes = jax.eval_shape(self.loop.init, self._idle_rows(rows, capacity))
        return jax.tree.map(place, shapes, is_leaf=lambda leaf: isinstance(leaf, LayerCache))

    def lower(
        self, function: Callable, shape: tuple[int, int], *args: PyTree, donate: bool = True, extras: int = 0
    ) -> jax.stages.Lowered:
        """`function(state, ...)` gives a state of `shape`, and then `extras` that every host reads."""
        state = jax.tree.map(lambda leaf: leaf.sharding, self.layout(*shape))
        results = (state, *[self._everywhere] * extras) if extras else state
        inputs = jax.tree.map(lambda leaf: getattr(leaf, "sharding", self._everywhere), args)
        jitted = jax.jit(
            function,
            in_shardings=inputs,
            out_shardings=results,
            donate_argnums=(0,) * donate,
            keep_unused=True,
            compiler_options=self.backend.loop_compiler_options if function == self.decode else None,
        )
        return jitted.lower(*args)

    def lower_decode(self, rows: int, capacity: int) -> jax.stages.Lowered:
        shape = rows, capacity
        return self.lower(self.decode, shape, self.layout(*shape), self.params, np.int32(1), extras=2)

    def lower_prefill(self, capacity: int) -> jax.stages.Lowered:
        return self.lower(
            self.prefill, (1, capacity), self.layout(1, capacity), self.params, self.chunk([0], 0)
        )

    def _call(self, function: Callable, shape: tuple[int, int], *args: PyTree, **options: Any) -> Any:
        key = (function.__name__, shape, _shape(args[0]))
        programs = self._loops if function == self.decode else self._shared.programs
        if key not in programs:
            log.info("Compiling %s for %d row(s) of %d tokens", function.__name__.lstrip("_"), *shape)
            started = time.perf_counter()
            programs[key] = self.lower(function, shape, *args, **options).compile()
            hosts.wait_for_all()
            self._shared.compile_seconds += time.perf_counter() - started
        return programs[key](*args)

    def _allocate(self, function: Callable, *args: PyTree, beside: State | None = None) -> State:
        """Runs a program that makes a new state, shaped like its last argument."""
        shape = _shape(args[-1])
        memory.require_room_for_caches((self.params, self.layout(*shape), beside), self.mesh, *shape)
        return self._call(function, shape, *args, donate=False)

    def bytes_in_use(self, state: State) -> int:
        """On each device while `state` decodes: weights, caches and the loop's temporaries."""
        analysis: Any = self._loops["decode", _shape(state), _shape(state)].memory_analysis()
        return memory.bytes_per_device((self.params, state)) + getattr(analysis, "temp_size_in_bytes", 0)

    def clock(self) -> float:
        """Seconds on a clock that stands still during compilation."""
        return time.perf_counter() - self.compile_seconds

    def start(self, rows: Rows) -> State:
        return self._allocate(self.loop.init, rows)

    def empty(self, rows: int, capacity: int) -> State:
        return self.start(self._idle_rows(rows, capacity))

    def grow(self, state: State, capacity: int) -> State:
        blank = self._idle_rows(_shape(state)[0], capacity)
        return self._allocate(self._grow, state, blank, beside=state)

    def begin(self, used: State, rows: Rows) -> State:
        """As `start`, in the memory of a state that is no longer needed."""
        return self._call(self._begin, _shape(used), used, rows)

    def prefilled(self, request: Request, capacity: int) -> State:
        """A one-row state that has read all of the prompt but its last token."""
        state, self._shared.spare = self._shared.spare, None
        if state is None or _shape(state) != (1, capacity):
            state = self.empty(1, capacity)
        state = self.begin(state, self._row_of(request, capacity))
        return functools.reduce(self._read, self.chunks([request.prompt[:-1]]), state)

    def prefilled_together(self, requests: Sequence[Request], rows: int, capacity: int) -> State:
        """As `prefilled`, for all the rows of a new state at once."""
        each = [self._row_of(request, capacity) for request in requests]
        joined = jax.tree.map(
            lambda *parts: np.concatenate(parts), *each, self._idle_rows(rows - len(each), capacity)
        )
        prompts = [request.prompt[:-1] for request in requests] + [[]] * (rows - len(each))
        return functools.reduce(self._read, self.chunks(prompts), self.start(joined))

    def chunks(self, prompts: Sequence[list[int]]) -> Iterator[Span]:
        for start in range(0, max(map(len, prompts)), self._chunk):
            yield jax.tree.map(lambda *parts: np.concatenate(parts), *(self.chunk(x, start) for x in prompts))

    def _read(self, state: State, chunk: Span) -> State:
        # Waiting for each chunk keeps Ctrl-C prompt.
        return jax.block_until_ready(self._call(self.prefill, _shape(state), state, self.params, chunk))

    def chunk(self, prompt: list[int], start: int) -> Span:
        tokens = prompt[start : start + self._chunk]
        padded = tokens + [0] * (self._chunk - len(tokens))
        return Span(*(np.array([value], np.int32) for value in (padded, start, len(tokens))))  # type: ignore[arg-type]

    def admit(self, state: State, row: int, request: Request) -> State:
        single = self.prefilled(request, _shape(state)[1])
        state = self._call(self._insert, _shape(state), state, single, np.int32(row))
        self.release(single)
        return jax.block_until_ready(state)

    def retire(self, state: State, rows: list[int]) -> State:
        """Ends rows that only the host knows to be finished."""
        for row in rows:
            state = self._call(self._retire, _shape(state), state, np.int32(row))
        return state

    def release(self, state: State) -> None:
        """Offers a state that is no longer needed for reuse."""
        if _shape(state)[0] == 1:
            self._shared.spare = state

    def drop_spare(self) -> None:
        """After a failure: a masked slot that is not finite would still spoil the next request."""
        self._shared.spare = None

    def run(self, state: State, max_rounds: int, costs: PyTree = None) -> tuple[State, Round, int]:
        costs = costs or self._costs.get(_shape(state)[0], self.params.policy)
        params = self.params._replace(policy=jax.tree.map(self._on_mesh, costs))
        state, *report = self._call(self.decode, _shape(state), state, params, np.int32(max_rounds), extras=2)
        trace, rounds = jax.device_get(report)
        return state, trace, int(rounds)

    # The programs themselves.

    def decode(self, state: State, params: Params, max_rounds: jax.Array) -> tuple[State, Round, jax.Array]:
        return self.loop.run(params, state, max_rounds)

    def prefill(self, state: State, params: Params, chunk: Span) -> State:
        return self.loop.prefill(params, state, chunk)

    def _begin(self, used: State, rows: Rows) -> State:
        return self.loop.restart(used, rows)

    def _insert(self, state: State, single: State, row: jax.Array) -> State:
        return jax.tree.map(
            lambda all_, one: jax.lax.dynamic_update_slice_in_dim(all_, one, row, 0), state, single
        )

    def _retire(self, state: State, row: jax.Array) -> State:
        return replace(state, rows=replace(state.rows, active=state.rows.active.at[row].set(False)))

    def _grow(self, state: State, blank: Rows) -> State:
        def copy_in(old: jax.Array, larger: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice(larger, old, (0,) * old.ndim)

        return jax.tree.map(copy_in, state, self.loop.init(blank))


def idle_rows(rows: int, capacity: int, logit_width: int) -> Rows:
    """Idle rows, as NumPy arrays that the host can fill in."""

    def full(value: Any, dtype: Any, *shape: int) -> Any:
        return np.full((rows, *shape), value, dtype)

    return Rows(
        tokens=full(0, np.int32, capacity),
        length=full(1, np.int32),
        limit=full(1, np.int32),
        active=full(False, bool),
        seed=full(0, np.uint32, 2),
        settings=Settings(full(0, "f"), full(0, np.int32), full(1, "f"), full(0, "f"), full(1, "f")),
        is_end=full(False, bool, logit_width),
        seen=full(False, bool, logit_width),
    )


def _shape(state: State | Rows) -> tuple[int, int]:
    rows, capacity = (state.rows if isinstance(state, State) else state).tokens.shape
    return rows, capacity
