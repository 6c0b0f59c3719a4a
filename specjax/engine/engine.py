"""A loop with its weights on a mesh: makes states, fills them with prompts, and runs them."""

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import zip_longest

import jax
import numpy as np
from jaxtyping import Array, Int

from specjax.core.extras import Extras
from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Span
from specjax.core.protocols.verifier import uses_context
from specjax.core.state import Params, Round, Rows, State
from specjax.engine import memory
from specjax.engine.controller import Controller
from specjax.engine.experience import Learner
from specjax.engine.prefixes import Prefixes
from specjax.engine.programs import Program, Programs
from specjax.engine.request import Request
from specjax.engine.rows import chunk_of, chunks_of, idle_rows, prefill_tokens, rows_of, shape_of, with_rules
from specjax.engine.sampling_work import GREEDY, Sampling, sampling_of
from specjax.engine.timing import Clock, Receiver, Report
from specjax.engine.transfer import Flat
from specjax.kernels.cache import SLOT_BLOCK
from specjax.kernels.devices import shares_host_memory
from specjax.kernels.protocols import Backend

SMALLEST_CAPACITY = 1024


class Engine:
    """A method that takes a state and gives one uses up the one that it took."""

    def __init__(
        self,
        loop: Loop,
        backend: Backend,
        context: int,
        cost_table: Callable[["Engine", int], PyTree] | None = None,
    ) -> None:
        """`cost_table` gives the policy's `params` for a number of rows."""
        self._loop, self.backend, self.mesh, self.context = loop, backend, backend.mesh, context
        self.replicas: int = self.mesh.shape["data"]
        # Where the device is the host's own cores, work beside a call only takes them from its threads.
        self.overlaps = not shares_host_memory(self.mesh)
        self.clock, self._receiver = Clock(), Receiver()
        self.turn = threading.RLock()  # held by the thread that uses this engine, or any copy of it
        self.follow_parts: Callable[[], None] = lambda: None  # takes up what was assigned to them since
        self._cost_table, self._costs = cost_table, dict[tuple[int, Sampling], PyTree]()
        self.sampling = GREEDY  # under which costs are measured
        self.costs_expire: dict[tuple[int, Sampling], float] = {}  # when, for those of a busy machine
        # A variant has its own loop to decode with, but may share the other programs.
        self._decoding = self._programs = self._reading = Programs(loop, backend, self.clock)
        self._with_extras: dict[Extras, Programs] = {}
        self._without_extras: Engine | None = None  # the one that it was fitted from
        self._prefix_bytes = 0
        self._spares: dict[int, State] = {}  # to prefill into, by their rows: fresh memory is slow to touch
        self.params = loop.params

    @property
    def loop(self) -> Loop:
        return self._loop

    @loop.setter
    def loop(self, loop: Loop) -> None:
        """For one that traces alike. Any other needs a `variant`."""
        self._loop = loop
        self._decoding = Programs(loop, self.backend, self.clock, like=self._decoding)
        self._programs = Programs(loop, self.backend, self.clock, like=self._programs)
        self._reading = self._programs
        self._with_extras = {}

    @property
    def params(self) -> Params:
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._params: Params = jax.tree.map(self._on_mesh, params)
        self._weights = Flat.of(self._params._replace(policy=None))
        self.prefixes = Prefixes(self.loop, self._prefix_bytes)  # what other weights have read is of no use
        self.learner = Learner(self.loop, self._programs.everywhere)

    def use(self, target: PyTree, drafter: PyTree) -> None:
        """Other weights of the same shapes need no other programs."""
        self.params = self.params._replace(target=target, drafter=drafter)

    def reuse_prefixes(self, gibibytes: float) -> None:
        """From now on, keeps so much of what it has read on each device, for later prompts."""
        self._prefix_bytes = int(gibibytes * 2**30)
        self.prefixes = Prefixes(self.loop, self._prefix_bytes)

    def apart(self) -> "Engine":
        """With the same programs, and an experience of its own that starts blank."""
        other = copy.copy(self)
        other.learner = Learner(self.loop, self._programs.everywhere)
        return other

    def variant(self, **changes: object) -> "Engine":
        """With other fields of the loop. Another `policy` gets no measured costs.

        It shares this one's clock and all that the changes leave alone. With another width, trace hook or
        three-argument verifier, it can run this one's states.
        """
        other = copy.copy(self)
        if not changes:
            return other
        other.loop = replace(self.loop, **changes)  # type: ignore[arg-type]
        other._costs, other.costs_expire = {}, {}
        other._cost_table = None if "policy" in changes else self._cost_table
        other._decoding = Programs(other.loop, self.backend, self.clock)
        parts = changes.keys() & Params._fields
        other.params = self.params._replace(**{part: getattr(other.loop.params, part) for part in parts})
        if not all(self._starts_alike(other, part) for part in parts):
            other._programs, other._reading, other._spares = other._decoding, other._decoding, {}
        return other

    def fitted_to(self, requests: Sequence[Request]) -> "Engine":
        """With the extras that they ask for, and their sampling's costs. It shares all else that it can."""
        extras = self.loop.extras.covering(*(request.extras for request in requests))
        sampling = self.sampling.union(*map(sampling_of, requests)) if self._cost_table else GREEDY
        if (extras, sampling) == (self.loop.extras, self.sampling):
            return self
        other = copy.copy(self)
        other.sampling = sampling
        if extras == self.loop.extras:
            return other
        other._loop, other._without_extras = replace(self.loop, extras=extras), self._without_extras or self
        if extras not in self._with_extras:
            self._with_extras[extras] = Programs(other.loop, self.backend, self.clock, like=self._decoding)
        other._decoding = other._programs = self._with_extras[extras]
        return other

    def forget_programs(self) -> None:
        """For parts that no longer trace as they did."""
        self._decoding = self._programs = self._reading = Programs(self.loop, self.backend, self.clock)
        self._with_extras, self._spares, self._costs, self.costs_expire = {}, {}, {}, {}

    def _starts_alike(self, other: "Engine", part: str) -> bool:
        """Do the programs that make and prefill a state serve for both engines' `part`?"""
        if all(type(getattr(each.loop, part)) is Controller for each in (self, other)):
            return True
        return part == "verifier" and not any(uses_context(each.loop.verifier) for each in (self, other))

    def prepare(self, rows: int) -> None:
        """For prompts that will decode in so many rows. Measuring costs counts as compilation."""
        if self._cost_table and (rows, self.sampling) not in self._costs:
            measured = copy.copy(self._without_extras or self)
            measured.sampling = self.sampling
            with self.clock.stopped():
                table = self._cost_table(measured, rows)
                self._costs[rows, self.sampling] = jax.tree.map(self._on_mesh, table)
        self.learner.expect(rows, self.costs_for(rows), self.clock)

    def costs_for(self, rows: int) -> PyTree:
        return self._costs.get((rows, self.sampling), self.params.policy)

    def for_call(self, requests: Sequence[Request]) -> "Engine":
        """With the parts' weights as they are now, which it keeps whatever is assigned to them later."""
        self.follow_parts()
        for key in [key for key, when in self.costs_expire.items() if when < time.monotonic()]:
            del self.costs_expire[key]
            self._costs.pop(key, None)
        return copy.copy(self).fitted_to(requests)

    @property
    def compile_seconds(self) -> float:
        return self.clock.compile_seconds

    def _on_mesh(self, weight: Array) -> Array | jax.ShapeDtypeStruct:
        if getattr(getattr(weight, "sharding", None), "mesh", None) == self.mesh:
            return weight
        everywhere = self._programs.everywhere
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
        """The state's shapes and shardings."""
        return self._decoding.layout(rows, capacity)

    def decode(self, state: State, params: Params, max_rounds: Int[Array, ""]) -> tuple[State, Round, Array]:
        """The loop itself, to be traced."""
        return self.loop.run(params, state, max_rounds)

    def lower_decode(self, rows: int, capacity: int) -> jax.stages.Lowered:
        state = replace(self.layout(rows, capacity), experience=self.learner.layout())
        return self._decoding.lower(self._decoding.decode, *self._decode_args(state))

    def lower_prefill(self, capacity: int) -> jax.stages.Lowered:
        """A batch prefills its newcomers beside it, in a row on each replica."""
        chunk = chunk_of([[0]] * self.replicas, 0, self.backend.prefill_chunk)
        state = _bare(self.layout(self.replicas, capacity))
        return self._reading.lower(self._reading.prefill, state, self._weights, chunk, self.learner.repaid)

    def bytes_in_use(self, state: State) -> int:
        """On each device while `state` decodes: weights, caches and the loop's temporaries."""
        state = replace(state, experience=self.learner.layout())
        analysis = self._decoding.compiled(self._decoding.decode, *self._decode_args(state)).memory_analysis()
        held = self.params, replace(state, experience=None)
        return memory.bytes_per_device(held) + getattr(analysis, "temp_size_in_bytes", 0)

    # States.

    def start(self, rows: Rows, beside: State | None = None) -> State:
        shape = shape_of(rows)
        held = self.params, self.layout(*shape), beside
        if self.prefixes.states and not memory.has_room((held, self.prefixes.states), self.mesh):
            self.prefixes.clear()
        memory.require_room_for_caches(held, self.mesh, *shape)
        return self._programs.call(self._programs.start, rows)

    def empty(self, rows: int, capacity: int, beside: State | None = None) -> State:
        return self.start(idle_rows(rows, capacity, self.loop.target.logit_width), beside)

    def restart(self, used: State, rows: Rows) -> State:
        """As `start`, in the memory of a state that is no longer needed."""
        return self._programs.call(self._programs.restart, _bare(used), rows)

    def insert(self, state: State, source: State, moves: Mapping[int, int]) -> State:
        """Copies rows of `source`, of any shape, to rows of `state` that are on the same replicas."""
        from_each, to_each = (shape_of(each).rows // self.replicas for each in (source, state))
        local: list[list[tuple[int, int]]] = [[] for _ in range(self.replicas)]
        for old, new in moves.items():
            assert old // from_each == new // to_each
            local[old // from_each].append((old % from_each, new % to_each))
        for together in zip_longest(*local, fillvalue=(0, -1)):
            state = self._programs.call(self._programs.insert, state, source, np.array(together, np.int32))
        return state

    def can_shrink(self, state: State, rows: int, capacity: int) -> bool:
        """Is there memory for the smaller state beside this one, and would its active rows lose nothing?"""
        if not memory.has_room((self.params, state, self.layout(rows, capacity)), self.mesh):
            return False
        if capacity == shape_of(state).capacity:
            return True
        smaller = idle_rows(shape_of(state).rows, capacity, self.loop.target.logit_width)
        return bool(self._programs.call(self._programs.fits, state, smaller))

    def retire(self, state: State, rows: list[int]) -> State:
        """Ends rows that only the host knows to be finished."""
        ended = np.isin(np.arange(shape_of(state).rows), rows)
        return self._programs.call(self._programs.retire, state, ended)

    def release(self, state: State) -> None:
        """Offers a state that is no longer needed, to prefill into."""
        self._spares[shape_of(state).rows] = state

    def drop_spares(self) -> None:
        """After a failure: a masked slot that is not finite would still spoil the next request."""
        self._spares.clear()
        self.prefixes.clear()

    # Prefill.

    def chunk(self, prompt: list[int], start: int) -> Span:
        return chunk_of([prompt], start, self.backend.prefill_chunk)

    def chunks(self, prompts: Sequence[list[int]]) -> Iterator[Span]:
        return chunks_of(prompts, self.backend.prefill_chunk)

    def staged(self, requests: Sequence[Request | None], capacity: int) -> State:
        """A row for each request that has read nothing yet, in a released state if one has the shape."""
        state = self._spares.pop(len(requests), None)
        if state is None or shape_of(state).capacity != capacity:
            del state  # before its successor is allocated
            state = self.empty(len(requests), capacity)
        return with_rules(
            self.restart(state, rows_of(requests, capacity, self.loop.target.logit_width)), requests
        )

    def _reading_call(self, program: Program, state: State, *arguments: PyTree) -> State:
        """Reading a prompt involves no processor, so one program serves for any extras."""
        return replace(self._reading.call(program, _bare(state), *arguments), steering=state.steering)

    def resumed(self, state: State, source: State, keep: Sequence[int], is_whole: bool) -> State:
        """A staged state with so many tokens, in each row, of what `source` has read, perhaps the whole."""
        state = self._reading_call(self._reading.resume, state, _bare(source))
        repaid = self.learner.repaid
        if (is_whole and repaid is None) or not jax.tree.leaves(state.drafter):
            return state
        arguments = self._weights, np.array(keep, np.int32), np.array(is_whole), repaid
        return self._reading_call(self._reading.cut_back, state, *arguments)

    def read(self, state: State, chunk: Span) -> State:
        state = self._reading_call(self._reading.prefill, state, self._weights, chunk, self.learner.repaid)
        return state if self.overlaps else jax.block_until_ready(state)  # a CPU's chunk would delay Ctrl-C

    def prefilled(self, request: Request, capacity: int) -> State:
        """A one-row state that has read all of the prompt but its last token."""
        chunks = self.chunks([prefill_tokens(request)])
        return jax.block_until_ready(functools.reduce(self.read, chunks, self.staged([request], capacity)))

    def prefilled_together(self, requests: Sequence[Request], rows: int, capacity: int) -> State:
        """As `prefilled`, for all the rows of a new state at once."""
        padded = [*requests, *[None] * (rows - len(requests))]
        state = with_rules(self.start(rows_of(padded, capacity, self.loop.target.logit_width)), padded)
        chunks = self.chunks([prefill_tokens(request) for request in padded])
        return jax.block_until_ready(functools.reduce(self.read, chunks, state))

    # Decoding.

    def _decode_args(self, state: State, max_rounds: int = 1, live: int = 0, costs: PyTree = None) -> tuple:
        costs = self.costs_for(shape_of(state).rows) if costs is None else jax.tree.map(self._on_mesh, costs)
        return state, self._weights, costs, np.array([max_rounds, live], np.int32)

    def _launch(self, args: tuple, in_background: bool) -> tuple[State, Future[Report]]:
        rows = shape_of(args[0]).rows
        args = replace(args[0], experience=self.learner.lend(rows)), *args[1:]
        program = self._decoding.compiled(self._decoding.decode, *args)
        launched = time.perf_counter()
        state, packed = program(*args)
        self.learner.take_back(rows, state.experience)
        return replace(state, experience=None), self._receiver.receive(packed, launched, in_background)

    def launch(self, state: State, max_rounds: int, live: int = 0) -> tuple[State, Future[Report]]:
        """Starts a call of the loop. It runs no round if fewer than `live` rows are active by its turn."""
        return self._launch(self._decode_args(state, max_rounds, live), self.overlaps)

    def run(self, state: State, max_rounds: int, costs: PyTree = None) -> tuple[State, Round, int]:
        """Runs a call to its end. Gives the trace on the host, and how many of its rounds happened."""
        state, future = self._launch(self._decode_args(state, max_rounds, 0, costs), False)
        return state, future.result().trace, future.result().rounds

    def wait(self) -> None:
        """Until the calls that were launched have ended."""
        self._receiver.wait()


def _bare(state: State) -> State:
    return replace(state, steering=None)
