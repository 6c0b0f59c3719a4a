"""A regex as an automaton over a model's tokens (after Willard and Louf, 2023)."""

import functools
import json
import subprocess
import sys

import numpy as np
from jaxtyping import Bool, Int

from specjax.api.grammars import over_bytes
from specjax.api.grammars.after_thought import MOST_ADDED, after_thought
from specjax.api.grammars.over_bytes import END
from specjax.api.grammars.spellings import Spellings
from specjax.core.grammars import FREE, MOST_STATES, START, TABLE_SIZES, Automaton
from specjax.engine.thoughts import Marks
from specjax.utils.errors import SpecjaxError, brief

_LONGEST_FORCED = 64  # bytes in which a forced token is looked for
_SMALLER = "give a smaller grammar, with lower bounds on lengths and repeats"
Moves = Int[np.ndarray, "S 257"]  # the next state after each byte, or -1; the last column is for the end


def _moves(regex: str, most_states: int) -> Moves:
    command, given = [sys.executable, "-P", over_bytes.__file__], json.dumps([regex, most_states - START])
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if done.returncode == 1 and "MemoryError" not in done.stderr:
        cause = brief(done.stderr.strip().rpartition("\n")[2])
        raise SpecjaxError(f"outlines-core failed on the grammar ({cause}); change it, or install that anew")
    if done.returncode:
        limits = f"{most_states:,} states, or {over_bytes.SECONDS} s to compile"
        raise SpecjaxError(f"the grammar takes more than {limits}; {_SMALLER}")
    if "error" in (found := json.loads(done.stdout)):
        remedy = "check its syntax, and use no look-around, backreference or \\b"
        raise SpecjaxError(f"the regex {regex!r:.80} matches nothing, or does not compile; {remedy}")
    moves = np.full((START + found["states"], END + 1), -1, np.int32)
    states, letters, following = np.array(found["edges"], int).reshape(-1, 3).T
    moves[START + states, letters] = START + following
    return moves


def _classes(moves: Moves, spellings: Spellings, ends: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """A token of each class, and each token's class. Tokens are told apart by a hash of all their moves."""
    random = np.random.default_rng(0).integers(2**64, size=(2, len(moves)), dtype=np.uint64) | np.uint64(1)
    hashes = np.zeros(len(spellings.lengths), np.uint64)
    for state, row in enumerate(moves[:, :END]):
        if firsts := [spellings.by_first_byte[byte] for byte in np.flatnonzero(row >= 0)]:
            tokens = np.concatenate(firsts)
            following = spellings.walk(moves, np.full(len(tokens), state), tokens)
            hashes[tokens] += random[0, state] * random[1, following] * (following >= 0)
    hashes[ends] = 1
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]


def _can_end(table: Int[np.ndarray, "S C"]) -> Bool[np.ndarray, " S"]:
    """A vocabulary that lacks some byte leaves dead ends."""
    sources: list[list[int]] = [[] for _ in table]
    for state, row in enumerate(table):
        for following in np.unique(row[row >= 0]):
            sources[following].append(state)
    found, waiting = np.zeros(len(table), bool), [FREE]
    while waiting:
        if not found[state := waiting.pop()]:
            found[state] = True
            waiting += sources[state]
    return found


def _forced(moves: Moves, spellings: Spellings, end: int) -> Int[np.ndarray, " S"]:
    """The longest token within the bytes that must come next, or -1."""
    only = np.where((moves >= 0).sum(1) == 1, moves.argmax(1), -1).tolist()
    tokens = np.where(np.equal(only, END), end, -1)
    for first in range(len(moves)):
        state, text = first, b""
        while 0 <= only[state] < END and len(text) < _LONGEST_FORCED:
            state, text = moves[state, only[state]], text + bytes([only[state]])
            tokens[first] = spellings.ids.get(text, tokens[first])
    return tokens


@functools.lru_cache(16)
def automaton_of(
    regex: str, spellings: Spellings, ends: tuple[int, ...], marks: Marks | None = None
) -> Automaton:
    """In NumPy arrays, with no padding. An end token is allowed just where the text so far matches."""
    moves = (
        after_thought(_moves(regex, MOST_STATES - MOST_ADDED), marks) if marks else _moves(regex, MOST_STATES)
    )
    samples, classes = _classes(moves, spellings, list(ends))
    if (entries := len(moves) * len(samples)) > TABLE_SIZES[-1]:
        raise SpecjaxError(
            f"the grammar's table has {entries:,} entries, over {TABLE_SIZES[-1]:,}; {_SMALLER}"
        )
    table = np.stack([spellings.walk(moves, np.full(len(samples), x), samples) for x in range(len(moves))])
    table[:, classes[ends[0]]], table[FREE] = np.where(moves[:, END] >= 0, FREE, -1), FREE
    if not (can_end := _can_end(table))[START]:
        raise SpecjaxError("the model's tokens can spell nothing that the grammar allows; change it")
    table = np.where(can_end[table], table, -1).astype(np.int16)
    fields = classes, np.array(len(samples)), table.ravel(), 1 + _forced(moves, spellings, ends[0])
    return Automaton(*fields)  # type: ignore[arg-type]
