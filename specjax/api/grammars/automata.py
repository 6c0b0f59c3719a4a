"""A regex as an automaton over a model's tokens (after Willard and Louf, 2023)."""

import functools
import json
import subprocess
import sys

import numpy as np
from jaxtyping import Bool, Int
from transformers import PreTrainedTokenizerBase

from specjax.api.grammars import over_bytes
from specjax.api.grammars.over_bytes import END
from specjax.core.processors import FREE, MOST_STATES, START, TABLE_SIZES, Automaton
from specjax.engine.thoughts import FIRST_STAND_IN, HARMONY, MOST_BREAKS, Marks, StandIns, as_bytes
from specjax.models.checkpoints.tokenization import token_bytes
from specjax.utils.errors import SpecjaxError, brief

_THOUGHT_STATES = 256  # the most that a thought adds
_FINAL_HEADERS = [f"<|channel|>final{x}<|message|>" for x in ("", " <|constrain|>json", " <|constrain|>JSON")]
_LONGEST_FORCED = 64  # bytes in which a forced token is looked for
_SMALLER = "give a smaller grammar, with lower bounds on lengths and repeats"
Moves = Int[np.ndarray, "S 257"]  # the next state after each byte, or -1; the last column is for the end


class TokenBytes:
    """A vocabulary, laid out for walks through an automaton. A special token has no bytes, or a stand-in."""

    def __init__(self, texts: list[bytes]) -> None:
        self.lengths = np.array([len(text) for text in texts])
        self.starts = self.lengths.cumsum() - self.lengths
        self.bytes = np.frombuffer(b"".join(texts) + b"\0", np.uint8)
        self.ids = {text: token for token, text in enumerate(texts) if text}
        first = np.where(self.lengths > 0, self.bytes[self.starts].astype(int), -1)
        self.by_first_byte = [np.flatnonzero(first == byte) for byte in range(256)]

    def walk(self, moves: Moves, states: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Where each token leads from its state, or -1."""
        states = np.where(self.lengths[tokens] > 0, states, -1)
        going, step = np.flatnonzero(states >= 0), 0
        while len(going):
            states[going] = moves[states[going], self.bytes[self.starts[tokens[going]] + step]]
            step += 1
            going = going[(states[going] >= 0) & (self.lengths[tokens[going]] > step)]
        return states


@functools.lru_cache(4)
def token_bytes_of(tokenizer: PreTrainedTokenizerBase, vocabulary: int, stand_ins: StandIns) -> TokenBytes:
    """`stand_ins` are those of `Marks`."""
    texts = {token: text for token, text in token_bytes(tokenizer).items() if max(text) < FIRST_STAND_IN}
    texts |= {token: as_bytes(stand_in) for token, _, stand_in in stand_ins}
    return TokenBytes([texts.get(token, b"") for token in range(vocabulary)])


def _moves(regex: str, most_states: int) -> Moves:
    command, given = [sys.executable, "-P", over_bytes.__file__], json.dumps([regex, most_states - START])
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    if done.returncode == over_bytes.INVALID:
        remedy = "check its syntax, and use no look-around, backreference or \\b"
        raise SpecjaxError(f"the regex {regex!r:.80} matches nothing, or does not compile; {remedy}")
    if done.returncode == 1 and "MemoryError" not in done.stderr:
        cause = brief(done.stderr.strip().rpartition("\n")[2])
        raise SpecjaxError(f"outlines-core failed on the grammar ({cause}); change it, or install that anew")
    if done.returncode:
        limits = f"{most_states:,} states, or {over_bytes.SECONDS} s to compile"
        raise SpecjaxError(f"the grammar takes more than {limits}; {_SMALLER}")
    count, edges = json.loads(done.stdout)
    moves = np.full((START + count, END + 1), -1, np.int32)
    states, byte, following = np.array(edges, int).reshape(-1, 3).T
    moves[START + states, byte] = START + following
    return moves


def _after_thought(answer: Moves, marks: Marks) -> Moves:
    """Puts a free thought before the grammar. A strict `Thought` finds the answer in the same place.

    No end is allowed inside the thought, so a text that has ended has an answer that matches.
    """
    rows = list(answer.copy())

    def new_state(like: int = -1) -> int:
        rows.append(rows[max(like, FREE)].copy())  # which has no moves yet
        return len(rows) - 1

    def add_path(state: int, mark: str, end: int) -> None:
        """A text that leaves it half way goes on as it would have without it."""
        *leading, last = as_bytes(marks.with_stand_ins(mark))
        for byte in leading:
            if rows[state][byte] < len(answer):
                rows[state][byte] = new_state(rows[state][byte])
            state = rows[state][byte]
        rows[state][last] = end

    opening, closing = marks.style[0], as_bytes(marks.with_stand_ins(marks.style[1]))
    first, thinking = new_state(START), [new_state() for _ in closing]  # by the bytes of `closing` so far
    add_path(first, opening, thinking[0])
    if marks.style == HARMONY:
        closed, header = new_state(), new_state()
        add_path(header, opening, thinking[0])
        for state in first, closed:
            add_path(state, "<|start|>assistant", header)
        for final in _FINAL_HEADERS:
            add_path(first, final, START)
            add_path(header, final, START)
    else:
        closed = START
        for _ in range(MOST_BREAKS):
            add_path(earlier := new_state(START), "\n", closed)
            closed = earlier
    following = [*thinking[1:], closed]
    for state, byte, after in zip(thinking, closing, following, strict=True):
        rows[state][:FIRST_STAND_IN] = thinking[0]
        rows[state][closing[0]], rows[state][byte] = following[0], after

    for byte in as_bytes(marks.with_stand_ins(marks.begun)):
        if (first := rows[first][byte]) < 0:
            cause = f"the prompt ends in {marks.begun!r:.80}, which no grammar can follow"
            raise SpecjaxError(f"{cause}; cut that")
    moves, order = np.stack(rows), np.arange(len(rows))
    order[[START, first]] = first, START
    return np.where(moves >= 0, order[moves], -1)[order]


def _classes(moves: Moves, vocabulary: TokenBytes, ends: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """A token of each class, and each token's class. Tokens are told apart by a hash of all their moves."""
    random = np.random.default_rng(0).integers(2**64, size=(2, len(moves)), dtype=np.uint64) | np.uint64(1)
    hashes = np.zeros(len(vocabulary.lengths), np.uint64)
    for state, row in enumerate(moves[:, :END]):
        if firsts := [vocabulary.by_first_byte[byte] for byte in np.flatnonzero(row >= 0)]:
            tokens = np.concatenate(firsts)
            following = vocabulary.walk(moves, np.full(len(tokens), state), tokens)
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


def _forced(moves: Moves, vocabulary: TokenBytes, end: int) -> Int[np.ndarray, " S"]:
    """The longest token within the bytes that must come next, or -1."""
    only = np.where((moves >= 0).sum(1) == 1, moves.argmax(1), -1).tolist()
    tokens = np.where(np.equal(only, END), end, -1)
    for first in range(len(moves)):
        state, text = first, b""
        while 0 <= only[state] < END and len(text) < _LONGEST_FORCED:
            state, text = moves[state, only[state]], text + bytes([only[state]])
            tokens[first] = vocabulary.ids.get(text, tokens[first])
    return tokens


@functools.lru_cache(16)
def automaton_of(
    regex: str, vocabulary: TokenBytes, ends: tuple[int, ...], marks: Marks | None = None
) -> Automaton:
    """In NumPy arrays, with no padding. An end token is allowed just where the text so far matches."""
    moves = _moves(regex, MOST_STATES - _THOUGHT_STATES * bool(marks))
    moves = _after_thought(moves, marks) if marks else moves
    samples, classes = _classes(moves, vocabulary, list(ends))
    if (entries := len(moves) * len(samples)) > TABLE_SIZES[-1]:
        cause = f"the grammar's table has {entries:,} entries, over {TABLE_SIZES[-1]:,}"
        raise SpecjaxError(f"{cause}; {_SMALLER}")
    table = np.stack([vocabulary.walk(moves, np.full(len(samples), x), samples) for x in range(len(moves))])
    table[:, classes[ends[0]]], table[FREE] = np.where(moves[:, END] >= 0, FREE, -1), FREE
    if not (can_end := _can_end(table))[START]:
        raise SpecjaxError("the model's tokens can spell nothing that the grammar allows; change it")
    table = np.where(can_end[table], table, -1).astype(np.int16)
    fields = classes, np.array(len(samples)), table.ravel(), 1 + _forced(moves, vocabulary, ends[0])
    return Automaton(*fields)  # type: ignore[arg-type]
