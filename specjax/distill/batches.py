"""Examples, packed into rows and dealt out in an order that the seed and the position alone decide."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.core.protocols import Span
from specjax.engine.request import Request


class Example(NamedTuple):
    tokens: Sequence[int]  # a given text's are an array, which takes a tenth of a list's memory
    prompt_length: int  # the tokens after these are the answer

    @property
    def size(self) -> int:
        """The last token is predicted, but never read."""
        return len(self.tokens) - 1

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


Row = list[Example]


@struct.dataclass
class PackedSpan(Span):
    """Several texts in a row, each with positions from 0."""

    offsets: Int[Array, "B N"]

    @property
    def positions(self) -> Int[Array, "B N"]:
        return self.offsets


@struct.dataclass
class Packed:
    tokens: Int[Array, "B N"]
    positions: Int[Array, "B N"]
    trained: Bool[Array, "B N"]  # the token that follows is part of an answer
    features: Float[Array, "B N F"] | None = None  # the target's, if they were stored

    @property
    def span(self) -> PackedSpan:
        start = self.positions[:, 0]
        return PackedSpan(self.tokens, start, start + self.tokens.shape[1], self.positions)

    def counted(self, drafts: int, needs_features: bool) -> Bool[Array, "drafts B N"]:
        """Where each draft of a round is trained: its first must be in the same answer."""
        return jnp.stack(
            [
                self.trained & jnp.roll(self.trained, k, 1) & (self.positions >= k + needs_features)
                for k in range(drafts)
            ]
        )


class StoredFeatures(NamedTuple):
    read: Callable[[Example], Float[np.ndarray, "T-1 F"]]
    width: int
    dtype: np.dtype


def pack(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Indices for each row. The longest go first, each into the fullest row that takes it."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # free places and the row, in order
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        found = bisect.bisect_left(room, (sizes[index], 0))
        free, row = room.pop(found) if found < len(room) else (length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        bisect.insort(room, (free - sizes[index], row))
    return rows


def lay_out(rows: Sequence[Row], count: int, length: int, stored: StoredFeatures | None = None) -> Packed:
    """`count` rows, of which any past those given are empty."""
    tokens = np.zeros((count, length), np.int32)
    positions, trained = np.zeros_like(tokens), np.zeros_like(tokens, bool)
    features = np.zeros((count, length, stored.width), stored.dtype) if stored else None
    for row, examples in enumerate(rows):
        start = 0
        for example in examples:
            place = row, slice(start, start + example.size)
            tokens[place], positions[place] = example.tokens[:-1], range(example.size)
            trained[place] = positions[place] >= example.prompt_length - 1
            if stored and features is not None:
                features[place] = stored.read(example)
            start += example.size
    return Packed(tokens, positions, trained, features)  # type: ignore[arg-type]


class Position(NamedTuple):
    block: int = 0
    row: int = 0


class Stream:
    """Shuffled epochs without end, in blocks. A `Request` is answered when its block is reached."""

    def __init__(
        self,
        items: Sequence[Example | Request],
        length: int,
        seed: int,
        refresh: int,
        answer: Callable[[int, list[Request]], list[Example]],
    ) -> None:
        self.items, self._length, self._seed, self._answer = items, length, seed, answer
        self._is_on_policy = any(isinstance(item, Request) for item in items)
        self._blocks_in_epoch = math.ceil(len(items) / refresh) if self._is_on_policy else 1
        self._held: tuple[int, list[Row]] = -1, []

    def rows_in_epoch(self) -> int:
        """If every answer that is still to be written takes its whole budget."""
        sizes = [x.size if isinstance(x, Example) else len(x.prompt) + x.budget - 1 for x in self.items]
        return len(pack(sizes, self._length))

    def must_sample(self, position: Position, count: int) -> bool:
        """Would `take` have to get new answers?"""
        block, rows = self._held
        return self._is_on_policy and (position.block != block or position.row + count > len(rows))

    def _rows(self, block: int) -> list[Row]:
        if self._held[0] != block:
            epoch, part = divmod(block, self._blocks_in_epoch)
            order = _shuffled(len(self.items), self._seed, 0, epoch)
            items = [self.items[index] for index in np.array_split(order, self._blocks_in_epoch)[part]]
            requests = [item for item in items if isinstance(item, Request)]
            examples = [item for item in items if isinstance(item, Example)]
            examples += self._answer(block, requests) if requests else []
            rows = pack([example.size for example in examples], self._length)
            order = _shuffled(len(rows), self._seed, 1, block)
            self._held = block, [[examples[index] for index in rows[row]] for row in order]
        return self._held[1]

    def take(self, position: Position, count: int) -> tuple[list[Row], Position]:
        taken: list[Row] = []
        while len(taken) < count:
            rows = self._rows(position.block)
            end = position.row + count - len(taken)
            taken += rows[position.row : end]
            position = Position(position.block, end) if end < len(rows) else Position(position.block + 1)
        return taken, position


def _shuffled(count: int, *seed: int) -> np.ndarray:
    # NumPy keeps this generator's stream the same from release to release, and not default_rng's.
    return np.random.RandomState(seed).permutation(count)
