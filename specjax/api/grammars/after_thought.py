"""Puts a free thought before a grammar. A strict `Thought` finds the answer in the same place."""

import numpy as np
from jaxtyping import Int

from specjax.core.grammars import FREE, START
from specjax.engine.thoughts import FIRST_LETTER, HARMONY, MOST_BREAKS, Marks, as_bytes
from specjax.utils.errors import SpecjaxError

MOST_ADDED = 256  # states
_FINAL_HEADERS = [f"<|channel|>final{x}<|message|>" for x in ("", " <|constrain|>json", " <|constrain|>JSON")]


def after_thought(answer: Int[np.ndarray, "S 257"], marks: Marks) -> Int[np.ndarray, "_ 257"]:
    """No end is allowed inside the thought, so a text that has ended has an answer that matches."""
    rows = list(answer.copy())

    def new_state(like: int = -1) -> int:
        rows.append(rows[max(like, FREE)].copy())  # which has no moves yet
        return len(rows) - 1

    def add_path(state: int, mark: str, end: int) -> None:
        """A text that leaves it half way goes on as it would have without it."""
        *letters, last = as_bytes(marks.spelt(mark))
        for letter in letters:
            if rows[state][letter] < len(answer):
                rows[state][letter] = new_state(rows[state][letter])
            state = rows[state][letter]
        rows[state][last] = end

    opening, closing = marks.style[0], as_bytes(marks.spelt(marks.style[1]))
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
    for state, letter, after in zip(thinking, closing, following, strict=True):
        rows[state][:FIRST_LETTER] = thinking[0]
        rows[state][closing[0]], rows[state][letter] = following[0], after

    for letter in as_bytes(marks.spelt(marks.begun)):
        if (first := rows[first][letter]) < 0:
            raise SpecjaxError(
                f"the prompt ends in {marks.begun!r:.80}, which no grammar can follow; cut that"
            )
    moves, order = np.stack(rows), np.arange(len(rows))
    order[[START, first]] = first, START
    return np.where(moves >= 0, order[moves], -1)[order]
