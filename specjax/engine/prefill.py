"""Prefills waiting prompts in rows beside a batch, and copies each into the row that it will decode in.

Every replica prefills its own prompts, all at the same time. A call takes a chunk's worth of tokens on each:
from one prompt, or from several short ones. A prompt that the prefix cache can serve, or wants, goes alone.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from specjax.core.state import State
from specjax.engine import memory
from specjax.engine.prefix_cache import LEAST_TOKENS, Prefix, shared_length
from specjax.engine.programs import for_prefill
from specjax.engine.request import Request, Shape, chunks_of, prefill_tokens, shape_of
from specjax.engine.runner import ModelRunner
from specjax.kernels.cache import SLOT_BLOCK

SHORT_PROMPTS = 4  # that share a replica's chunk
LEAST_SAVING = 2  # calls that prefilling them together must save, as it is one more program to compile


class Group(NamedTuple):
    rows: list[int | None]  # for each row that is prefilled, its row in the batch
    chunk: int
    capacity: int


def _admit_together(runner: ModelRunner, state: State, requests: Mapping[int, Request]) -> State:
    """Puts each request in its row of `state`, prefilled."""
    lengths = {row: len(prefill_tokens(request)) for row, request in requests.items()}
    for group in groups(lengths, shape_of(state), runner.replicas, runner.backend.prefill_chunk):
        members = [None if row is None else requests[row] for row in group.rows]
        pending = runner.new_prefill_state(members, group.capacity)
        chunks = chunks_of([prefill_tokens(request) for request in members], group.chunk)
        # A row leaves right after its last chunk, so that its drafter never has to cope with an empty one.
        leaving: dict[int, dict[int, int]] = {}
        for source, row in enumerate(group.rows):
            if row is not None:
                leaving.setdefault(math.ceil(lengths[row] / group.chunk), {})[source] = row
        state = runner.insert(state, pending, leaving.get(0, {}))
        for done, chunk in enumerate(chunks, 1):
            pending = runner.prefill(pending, chunk)
            state = runner.insert(state, pending, leaving.get(done, {}))
        runner.release(pending)
        del pending
    return state


def groups(lengths: Mapping[int, int], batch: Shape, replicas: int, chunk: int) -> Iterator[Group]:
    """`lengths` has the tokens to prefill for each row of the batch. Prompts of like length go together."""
    queues: list[list[int]] = [[] for _ in range(replicas)]
    for row in sorted(lengths, key=lengths.__getitem__):
        queues[row // (batch.rows // replicas)].append(row)

    share, capacity = chunk // SHORT_PROMPTS, short_prompts_shape(batch, replicas, chunk).capacity
    longest = (SHORT_PROMPTS - LEAST_SAVING) * share
    while True:
        short = [[row for row in queue[:SHORT_PROMPTS] if lengths[row] <= longest] for queue in queues]
        calls = max((math.ceil(lengths[row] / share) for rows in short for row in rows), default=0)
        if max(map(len, short)) - max(calls, 1) < LEAST_SAVING:
            break
        padded = [row for rows in short for row in [*rows, *[None] * (SHORT_PROMPTS - len(rows))]]
        yield Group(padded, share, capacity)
        queues = [queue[len(rows) :] for queue, rows in zip(queues, short, strict=True)]
    for together in zip_longest(*(queue[::-1] for queue in queues)):
        yield Group(list(together), chunk, batch.capacity)


def short_prompts_shape(batch: Shape, replicas: int, chunk: int) -> Shape:
    return Shape(SHORT_PROMPTS * replicas, min(math.ceil(chunk / SLOT_BLOCK) * SLOT_BLOCK, batch.capacity))


def bytes_beside(runner: ModelRunner, rows: int, capacity: int) -> int:
    """The most that each device holds for prefill, beside a batch of this shape."""
    shapes = [Shape(runner.replicas, capacity)] if rows > 1 else []
    if rows // runner.replicas > LEAST_SAVING:
        shapes += [short_prompts_shape(Shape(rows, capacity), runner.replicas, runner.backend.prefill_chunk)]
    return sum(memory.bytes_per_device(runner.layout(*shape)) for shape in shapes)


class Hit(NamedTuple):
    cached: int = 0  # tokens that were not prefilled again
    max_written: int = 0  # as `Prefix.max_written`


def admit(runner: ModelRunner, state: State, requests: Mapping[int, Request]) -> tuple[State, dict[int, Hit]]:
    """Puts each request in its row of `state`. One that uses the prefix cache is prefilled alone."""
    (rows, capacity), hits = shape_of(state), dict[int, Hit]()
    for row, request in requests.items() if runner.prefixes.budget else ():
        text, replica = prefill_tokens(request), row * runner.replicas // rows
        later = [x for at, x in requests.items() if at > row and at * runner.replicas // rows == replica]
        shared = [shared_length(text, prefill_tokens(other)) for other in later]
        shared += [len(text)] * (request.params.n > 1)  # they may still be in the queue
        source, cached = _best(runner, request, replica, capacity)
        if source or _snapshots(runner, request, replica, cached, shared):
            pending, hits[row] = prefilled(runner, request, replica, capacity, shared)
            state = runner.insert(state, pending, {replica: row})
            runner.release(pending)
    return _admit_together(runner, state, {row: x for row, x in requests.items() if row not in hits}), hits


def _pays(runner: ModelRunner, request: Request, spared: int) -> bool:
    """Replicas would otherwise prefill as many prompts at once."""
    length = len(request.prompt) - 1
    least = 1 if (request.params.n > 1) and spared == length else LEAST_TOKENS
    return spared >= max(least, length - length // runner.replicas)


def _best(runner: ModelRunner, request: Request, replica: int, capacity: int) -> tuple[Prefix | None, int]:
    source, length = runner.prefixes.find(
        prefill_tokens(request), replica, capacity, runner.backend.prefill_chunk
    )
    return (source, length) if _pays(runner, request, length) else (None, 0)


def _snapshots(
    runner: ModelRunner, request: Request, replica: int, cached: int, shared: Sequence[int]
) -> set[int]:
    """The lengths at which to keep a copy. `shared` has the tokens in common with each waiting prompt."""
    text, prefixes, chunk = prefill_tokens(request), runner.prefixes, runner.backend.prefill_chunk
    if prefixes.can_cut_back(len(text) + request.budget + 1, 1):
        # The finished row will be kept, which is too late only for those that wait beside it.
        return {len(text)} if any(x > cached and _pays(runner, request, x) for x in shared) else set()
    # For a chat's next turn, and for prompts that part from this one where others have.
    forks = [len(text), max([*shared, *(x for _, x in prefixes.shared_with(text, replica))], default=0)]
    lengths = {x // chunk * chunk for x in forks} | ({len(text)} if (request.params.n > 1) else set())
    return {x for x in lengths if x > cached and _pays(runner, request, x)}


def prefilled(
    runner: ModelRunner, request: Request, replica: int, capacity: int, shared: Sequence[int] = ()
) -> tuple[State, Hit]:
    """A state with a row on each replica. This replica's holds all of the prompt but its last token."""
    if not runner.prefixes.budget:
        return runner.prefilled([request], capacity), Hit()
    members = [request if each == replica else None for each in range(runner.replicas)]
    state, text = runner.new_prefill_state(members, capacity), prefill_tokens(request)
    source, cached = _best(runner, request, replica, capacity)
    snapshots, read = _snapshots(runner, request, replica, cached, shared), cached
    if source:
        is_whole = source.is_snapshot and cached == len(source.tokens)
        state = runner.resumed(state, source.state, [cached * bool(x) for x in members], is_whole)
        runner.prefixes.touch(source)
    hit = Hit(cached, source.max_written if source else 0)
    for end in sorted(snapshots | {len(text)}):
        for chunk in chunks_of(
            [text[:end] if x else [] for x in members], runner.backend.prefill_chunk, read
        ):
            state = runner.prefill(state, chunk)
        if (read := end) in snapshots:
            keep_row(runner, state, replica, text[:end], max(end, hit.max_written), is_snapshot=True)
    return state, hit


def keep_row(
    runner: ModelRunner, state: State, row: int, text: list[int], max_written: int, is_snapshot: bool = False
) -> None:
    """Keeps a copy, if there is room for one."""
    rows, capacity = shape_of(state)
    layout, replica = runner.layout(runner.replicas, capacity), row * runner.replicas // rows
    is_within_budget = memory.bytes_per_device(for_prefill(layout)) <= runner.prefixes.budget
    if is_within_budget and memory.has_room(
        (runner.params, state, layout, runner.prefixes.states), runner.mesh
    ):
        copy = runner.insert(
            runner.new_prefill_state([None] * runner.replicas, capacity), state, {row: replica}
        )
        keep(runner, copy, replica, text, max_written, is_snapshot)


def keep(
    runner: ModelRunner,
    state: State,
    replica: int,
    text: list[int],
    max_written: int,
    is_snapshot: bool = False,
) -> None:
    prefix = Prefix(for_prefill(state), replica, np.array(text), max_written, is_snapshot)
    for displaced in runner.prefixes.add(prefix):
        runner.release(displaced)
