"""Prefill that goes on from what has been read before, and leaves what later prompts can go on from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from specjax.core.state import State
from specjax.engine import memory, prefill
from specjax.engine.engine import Engine
from specjax.engine.prefixes import LEAST_TOKENS, Prefix, shared_length
from specjax.engine.request import Request
from specjax.engine.rows import chunks_of, prefill_tokens, shape_of


class Hit(NamedTuple):
    cached: int = 0  # tokens that were not read again
    reached: int = 0  # as `Prefix.reached`


def admit(engine: Engine, state: State, requests: Mapping[int, Request]) -> tuple[State, dict[int, Hit]]:
    """As `prefill.admit`. Prompts that have something to take or to leave are read one at a time."""
    (rows, capacity), hits = shape_of(state), dict[int, Hit]()
    for row, request in requests.items() if engine.prefixes.budget else ():
        text, replica = prefill_tokens(request), row * engine.replicas // rows
        later = [x for at, x in requests.items() if at > row and at * engine.replicas // rows == replica]
        shared = [shared_length(text, prefill_tokens(other)) for other in later]
        shared += [len(text)] * request.has_twins  # they may still be in the queue
        source, cached = _best(engine, request, replica, capacity)
        if source or _snapshots(engine, request, replica, cached, shared):
            staged, hits[row] = prefilled(engine, request, replica, capacity, shared)
            state = engine.insert(state, staged, {replica: row})
            engine.release(staged)
    return prefill.admit(engine, state, {row: x for row, x in requests.items() if row not in hits}), hits


def _pays(engine: Engine, request: Request, spared: int) -> bool:
    """Replicas would otherwise read as many prompts at once."""
    length = len(request.prompt) - 1
    least = 1 if request.has_twins and spared == length else LEAST_TOKENS
    return spared >= max(least, length - length // engine.replicas)


def _best(engine: Engine, request: Request, replica: int, capacity: int) -> tuple[Prefix | None, int]:
    source, length = engine.prefixes.find(
        prefill_tokens(request), replica, capacity, engine.backend.prefill_chunk
    )
    return (source, length) if _pays(engine, request, length) else (None, 0)


def _snapshots(
    engine: Engine, request: Request, replica: int, cached: int, shared: Sequence[int]
) -> set[int]:
    """The lengths at which to keep a copy. `shared` has the tokens in common with each waiting prompt."""
    text, prefixes, chunk = prefill_tokens(request), engine.prefixes, engine.backend.prefill_chunk
    if prefixes.can_cut_back(len(text) + request.budget + 1, 1):
        # The finished row will be kept, which is too late only for those that wait beside it.
        return {len(text)} if any(x > cached and _pays(engine, request, x) for x in shared) else set()
    # For a chat's next turn, and for prompts that part from this one where others have.
    forks = [len(text), max([*shared, *(x for _, x in prefixes.shared_with(text, replica))], default=0)]
    lengths = {x // chunk * chunk for x in forks} | ({len(text)} if request.has_twins else set())
    return {x for x in lengths if x > cached and _pays(engine, request, x)}


def prefilled(
    engine: Engine, request: Request, replica: int, capacity: int, shared: Sequence[int] = ()
) -> tuple[State, Hit]:
    """A state with a row on each replica. This replica's has read all of the prompt but its last token."""
    if not engine.prefixes.budget:
        return engine.prefilled(request, capacity), Hit()
    members = [request if each == replica else None for each in range(engine.replicas)]
    state, text = engine.staged(members, capacity), prefill_tokens(request)
    source, cached = _best(engine, request, replica, capacity)
    snapshots, read = _snapshots(engine, request, replica, cached, shared), cached
    if source:
        is_whole = source.is_snapshot and cached == len(source.tokens)
        state = engine.resumed(state, source.state, [cached * bool(x) for x in members], is_whole)
        engine.prefixes.touch(source)
    hit = Hit(cached, source.reached if source else 0)
    for end in sorted(snapshots | {len(text)}):
        for chunk in chunks_of(
            [text[:end] if x else [] for x in members], engine.backend.prefill_chunk, read
        ):
            state = engine.read(state, chunk)
        if (read := end) in snapshots:
            keep_row(engine, state, replica, text[:end], max(end, hit.reached), is_snapshot=True)
    return state, hit


def keep_row(
    engine: Engine, state: State, row: int, text: list[int], reached: int, is_snapshot: bool = False
) -> None:
    """Keeps a copy, if there is room for one."""
    rows, capacity = shape_of(state)
    layout, replica = engine.layout(engine.replicas, capacity), row * engine.replicas // rows
    is_within_budget = memory.bytes_per_device(replace(layout, steering=None)) <= engine.prefixes.budget
    if is_within_budget and memory.has_room(
        (engine.params, state, layout, engine.prefixes.states), engine.mesh
    ):
        copy = engine.insert(engine.staged([None] * engine.replicas, capacity), state, {row: replica})
        keep(engine, copy, replica, text, reached, is_snapshot)


def keep(
    engine: Engine, state: State, replica: int, text: list[int], reached: int, is_snapshot: bool = False
) -> None:
    prefix = Prefix(replace(state, steering=None), replica, np.array(text), reached, is_snapshot)
    for displaced in engine.prefixes.add(prefix):
        engine.release(displaced)
