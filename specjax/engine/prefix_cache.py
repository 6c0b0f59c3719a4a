"""The prefix cache: earlier texts with their states, from which later prompts can go on.

A state whose parts can all be cut back serves for any prefix of its text. Any other serves only for the
whole of it, and is therefore taken during prefill, where prefilling again would have given the very same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from specjax.core.loop import Loop
from specjax.core.state import State
from specjax.engine.memory import bytes_per_device
from specjax.engine.request import shape_of

LEAST_TOKENS = 32  # fewer are prefilled again, which costs about as much as copying a cache
MOST_PREFIXES = 32


@dataclass(frozen=True, eq=False)
class Prefix:
    state: State  # with a row on each replica, of which one counts
    replica: int
    tokens: Int[np.ndarray, " T"]
    max_written: int  # the most tokens that its caches have stood for, in earlier texts too
    is_snapshot: bool  # it is just as prefill left it


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:length], second[:length]), True).argmax())


class PrefixCache:
    """Within so many GiB on each device. The least recently used goes first."""

    def __init__(self, loop: Loop, gibibytes: float) -> None:
        self._loop, self.budget, self._kept = loop, int(gibibytes * 2**30), list[Prefix]()

    @property
    def states(self) -> list[State]:
        return [prefix.state for prefix in self._kept]

    def clear(self) -> None:
        self._kept.clear()

    def can_cut_back(self, read: int, keep: int) -> bool:
        return all(part.can_cut_back(read, keep) for part in (self._loop.target, self._loop.drafter))

    def shared_with(self, text: list[int], replica: int) -> list[tuple[Prefix, int]]:
        tokens = np.array(text)
        return [(each, shared_length(each.tokens, tokens)) for each in self._kept if each.replica == replica]

    def find(self, text: list[int], replica: int, capacity: int, chunk: int) -> tuple[Prefix | None, int]:
        """The one that spares most of `text`, and how much."""

        def serves(prefix: Prefix, length: int) -> bool:
            if not prefix.is_snapshot or length < len(prefix.tokens):
                return self.can_cut_back(prefix.max_written, length)
            # A state of unknown make can grow but not shrink, and may depend on where the chunks begin.
            is_alike = shape_of(prefix.state).capacity <= capacity and (
                length == len(text) or not length % chunk
            )
            return is_alike or self.can_cut_back(prefix.max_written, length)

        found = [pair for pair in reversed(self.shared_with(text, replica)) if pair[1] and serves(*pair)]
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def touch(self, prefix: Prefix) -> None:
        self._kept.sort(key=lambda each: each is prefix)

    def wants(self, text: list[int], max_written: int, replica: int, has_siblings: bool) -> bool:
        """Would a finished text be of use?"""
        if not self.budget or (len(text) < LEAST_TOKENS and not has_siblings):
            return False
        is_there = any(
            length == len(text) and self.can_cut_back(prefix.max_written, length)
            for prefix, length in self.shared_with(text, replica)
        )
        return not is_there and self.can_cut_back(max_written, len(text))

    def add(self, new: Prefix) -> list[State]:
        """Gives the states that it displaces, or its own if that alone is past the budget."""
        if bytes_per_device(new.state) > self.budget:
            return [new.state]
        dropped = [
            prefix
            for prefix, length in self.shared_with(new.tokens.tolist(), new.replica)
            if length == len(prefix.tokens) and self.can_cut_back(new.max_written, 1)
        ]
        self._kept = [prefix for prefix in self._kept if prefix not in dropped] + [new]
        while len(self._kept) > MOST_PREFIXES or bytes_per_device(self.states) > self.budget:
            dropped.append(self._kept.pop(0))
        return [prefix.state for prefix in dropped]
