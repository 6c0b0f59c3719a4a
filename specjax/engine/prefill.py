"""Prefills waiting prompts in rows beside a batch, and copies each into the row that it will decode in.

Every replica prefills its own prompts, all at the same time. A call takes a chunk's worth of tokens on each:
from one prompt, or from several short ones.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

from specjax.core.state import State
from specjax.engine import memory
from specjax.engine.request import Request
from specjax.engine.rows import Shape, chunks_of, prefill_tokens, shape_of
from specjax.engine.runner import ModelRunner
from specjax.kernels.cache import SLOT_BLOCK

SHORT_PROMPTS = 4  # that share a replica's chunk
LEAST_SAVING = 2  # calls that prefilling them together must save, as it is one more program to compile


class Group(NamedTuple):
    rows: list[int | None]  # for each row that is prefilled, its row in the batch
    chunk: int
    capacity: int


def admit(runner: ModelRunner, state: State, requests: Mapping[int, Request]) -> State:
    """Puts each request in its row of `state`, prefilled."""
    lengths = {row: len(prefill_tokens(request)) for row, request in requests.items()}
    for group in groups(lengths, shape_of(state), runner.replicas, runner.backend.prefill_chunk):
        members = [None if row is None else requests[row] for row in group.rows]
        pending = runner.pending(members, group.capacity)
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
