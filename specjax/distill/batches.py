"""Examples, packed into rows and dealt out in an order that the seed and the position alone decide."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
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
FeatureReader = Callable[[Example], Float[np.ndarray, "T-1 F"]]


class BatchShape(NamedTuple):
    accumulation: int  # microbatches in a step
    rows: int  # of each
    length: int


@struct.dataclass
class PackedSpan(Span):
    """Several sequences in a row, each with positions from 0."""

    offsets: Int[Array, "B N"]

    @property
    def positions(self) -> Int[Array, "B N"]:
        return self.offsets


@struct.dataclass
class PackedBatch:
    tokens: Int[Array, "B N"]
    labels: Int[Array, "B N"]  # the token that follows
    positions: Int[Array, "B N"]
    trained: Bool[Array, "B N"]  # the label is part of an answer
    features: Float[Array, "B N F"] | None = None  # the target's, if they were stored
    anchors: Int[Array, "B A"] | None = None  # where a block draft's blocks start; -1 where a row has too few

    @property
    def span(self) -> PackedSpan:
        start = self.positions[:, 0]
        return PackedSpan(self.tokens, start, start + self.tokens.shape[1], self.positions)

    def counted(self, depth: int, needs_features: bool) -> Bool[Array, "B N depth"]:
        """Where each draft of a round is trained: its first must be in the same answer."""
        starts_in_answer = jnp.stack([jnp.roll(self.trained, k, 1) for k in range(depth)], -1)
        starts_in_sequence = self.positions[..., None] >= jnp.arange(depth) + needs_features
        return self.trained[..., None] & starts_in_answer & starts_in_sequence


def pack(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Indices for each row. The longest go first, each into the fullest row that takes it."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # free slots and the row, in order
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        found = bisect.bisect_left(gaps, (sizes[index], 0))
        free, row = gaps.pop(found) if found < len(gaps) else (length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        bisect.insort(gaps, (free - sizes[index], row))
    return rows


def side_by_side(
    rows: Sequence[Row], shape: tuple[int, ...], dtype: DTypeLike, values_of: Callable[[Example], Any]
) -> Any:
    """An array with each row's values one after another, and then zeros."""
    array = np.zeros(shape, dtype)
    for row, examples in zip(array, rows, strict=False):
        for each, end in zip(examples, np.cumsum([each.size for each in examples]), strict=True):
            row[end - each.size : end] = values_of(each)
    return array


def lay_out(rows: Sequence[Row], count: int, length: int) -> PackedBatch:
    """`count` rows, of which any past those given are empty."""
    filled = functools.partial(side_by_side, rows, (count, length))
    return PackedBatch(
        tokens=filled(np.int32, lambda each: each.tokens[:-1]),
        labels=filled(np.int32, lambda each: each.tokens[1:]),
        positions=filled(np.int32, lambda each: np.arange(each.size)),
        trained=filled(bool, lambda each: np.arange(each.size) >= each.prompt_length - 1),
    )


class StreamPosition(NamedTuple):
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

    def must_sample(self, position: StreamPosition, count: int) -> bool:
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

    def take(self, position: StreamPosition, count: int) -> tuple[list[Row], StreamPosition]:
        taken: list[Row] = []
        while len(taken) < count:
            rows = self._rows(position.block)
            end = position.row + count - len(taken)
            taken += rows[position.row : end]
            position = position._replace(row=end) if end < len(rows) else StreamPosition(position.block + 1)
        return taken, position


def _shuffled(count: int, *seed: int) -> np.ndarray:
    # NumPy keeps this generator's stream the same from release to release, and not default_rng's.
    return np.random.RandomState(seed).permutation(count)
