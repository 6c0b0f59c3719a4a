"""Reads a compiled program's text, to see what its loops copy and what they send between devices."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import jax

from specjax.core.protocols import PyTree
from specjax.kernels.cache import KeyValues, Recurrent

_HEADER = re.compile(r"(?:ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%[\w.\-]+ = (.*?) ([a-z][a-z\-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]+\d*)\[([\d,]*)\]")
_WRITES = {"dynamic-update-slice", "scatter"}
# Of one that runs beside other work, the start lists operands too, and the end only results.
_COLLECTIVE = re.compile("(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-done)?")
_CONTROL = {"while", "conditional", "call"}
_FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "opt-barrier", "constant"}
_PASSES_ON = {"custom-call", *_FREE, *_CONTROL}


@dataclass(frozen=True)
class Instruction:
    operation: str
    results: tuple[tuple[str, tuple[int, ...]], ...]  # the type and shape of each
    mentions: tuple[str, ...]  # operands, and the computations that it calls
    text: str


@dataclass(frozen=True)
class Collective:
    operation: str
    size: int  # bytes of its results, on one device
    nested: bool  # in an inner loop or a branch, and so not run exactly once a round


@functools.lru_cache(maxsize=1)  # every question is about the same program
def _computations(program: jax.stages.Compiled) -> dict[str, list[Instruction]]:
    found: dict[str, list[Instruction]] = {}
    for line in (program.as_text() or "").splitlines():
        if header := _HEADER.match(line):
            current = found[header[1]] = []
        elif found and (parts := _INSTRUCTION.match(line)):
            arrays = _ARRAY.findall(parts[1])
            results = tuple((kind, tuple(map(int, re.findall(r"\d+", shape)))) for kind, shape in arrays)
            mentions = tuple(re.findall(r"%([\w.\-]+)", parts[3]))
            current.append(Instruction(parts[2], results, mentions, line.strip()))
    return found


def _in_loops(computations: dict[str, list[Instruction]]) -> Iterator[Instruction]:
    loops = [each for body in computations.values() for each in body if each.operation == "while"]
    if not loops:
        raise ValueError("no loop was found in the program's text")
    return _inside(computations, loops)


def _inside(computations: dict[str, list[Instruction]], callers: list[Instruction]) -> Iterator[Instruction]:
    """Each instruction once, without the insides of fusions."""
    pending = list(callers)
    visited: set[str] = set()
    while pending:
        for name in computations.keys() & set(pending.pop().mentions) - visited:
            visited.add(name)
            yield from computations[name]
            pending += [each for each in computations[name] if each.operation in _CONTROL]


def cache_copies(program: jax.stages.Compiled, layout: PyTree) -> list[str]:
    """Instructions inside loops that make a whole cache anew, in any type or order of axes."""
    layers = jax.tree.leaves(layout, is_leaf=lambda leaf: isinstance(leaf, KeyValues | Recurrent))
    shards = {c.keys.sharding.shard_shape(c.keys.shape) for c in layers if isinstance(c, KeyValues)}
    states = {c.state.sharding.shard_shape(c.state.shape) for c in layers if isinstance(c, Recurrent)}
    computations = _computations(program)

    def gives_a_cache(instruction: Instruction) -> bool:
        return any(
            len(shape) >= 3 and math.prod(shape) == math.prod(shard) and shard[-2] in shape
            for _, shape in instruction.results
            for shard in shards
        )

    def copies_a_state(instruction: Instruction) -> bool:
        """A commit changes all of a recurrent state, so arithmetic that gives one is no fault."""
        parts = [each for name in instruction.mentions for each in computations.get(name, ())]
        operations = {
            each.operation for each in (parts if instruction.operation == "fusion" else [instruction])
        }
        only_moves = bool(operations - _FREE) and operations - _FREE <= {"copy", "transpose"}
        return only_moves and any(_sides(shape) in map(_sides, states) for _, shape in instruction.results)

    def is_in_place(instruction: Instruction) -> bool:
        if instruction.operation == "copy-start":
            return "S(1)" in instruction.text  # to or from a TPU's on-chip memory
        if instruction.operation == "copy-done":
            return True  # judged at its start
        if instruction.operation != "fusion":
            return instruction.operation in _WRITES | _PASSES_ON
        parts = [each for name in instruction.mentions for each in computations.get(name, ())]
        return all(is_in_place(each) for each in parts if gives_a_cache(each))

    return [
        each.text[:200]
        for each in _in_loops(computations)
        if (gives_a_cache(each) and not is_in_place(each)) or copies_a_state(each)
    ]


def _sides(shape: tuple[int, ...]) -> list[int]:
    return sorted(side for side in shape if side > 1)


def collectives(program: jax.stages.Compiled) -> list[Collective]:
    """Those inside the outermost loop."""
    computations = _computations(program)

    def inside(caller: Instruction, nested: bool) -> Iterator[Collective]:
        for each in (each for name in caller.mentions for each in computations.get(name, ())):
            if kind := _COLLECTIVE.fullmatch(each.operation):
                yield Collective(kind[1], sum(_size(*result) for result in each.results), nested)
            elif each.operation in {"fusion", "async-start", *_CONTROL}:
                yield from inside(each, nested or each.operation in ("while", "conditional"))

    entry = list(computations.values())[-1]
    return [found for each in entry if each.operation == "while" for found in inside(each, False)]


def kernels_in_rounds(program: jax.stages.Compiled, widths: int) -> list[int]:
    """Kernels and copies for each width. Those in a branch or an inner loop count once."""
    computations = _computations(program)

    def count(loop: Instruction) -> int:
        return sum(each.operation not in _FREE | _CONTROL for each in _inside(computations, [loop]))

    rounds = [max((each for each in list(computations.values())[-1] if each.operation == "while"), key=count)]
    if widths > 1:  # each has a loop of its own
        body = (each for name in rounds[0].mentions for each in computations.get(name, ()))
        rounds = [each for each in body if each.operation == "while"]
    return list(map(count, rounds))


def _size(kind: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * int(re.sub(r"\D", "", kind) or 8) // 8


def serial_writes(program: jax.stages.Compiled) -> list[str]:
    """Scatters that the compiler has turned into loops."""
    loops = (each.text for each in _in_loops(_computations(program)) if each.operation == "while")
    return [text[:200] for text in loops if re.search(r'op_name="[^"]*(scatter|dynamic_update_slice)', text)]
