"""Reads a compiled program's HLO text, to see what its loops copy and what they send between devices."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax

from specjax.core.protocols import PyTree
from specjax.kernels.cache import KeyValues, Recurrent
from specjax.kernels.quantised import Quantised

_HEADER = re.compile(r"(?:ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%[\w.\-]+ = (.*?) ([a-z][a-z\-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]+\d*)\[([\d,]*)\]")
_WRITES = {"dynamic-update-slice", "scatter"}
# Of one that runs beside other work, the start lists operands too, and the end only results.
_COLLECTIVE = re.compile("(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-done)?")
_CONTROL = {"while", "conditional", "call"}
_FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "opt-barrier", "constant"}
_PASSES_ON = {"custom-call", *_FREE, *_CONTROL}


@dataclass(eq=False)
class Instruction:
    operation: str
    results: tuple[tuple[str, tuple[int, ...]], ...]  # the type and shape of each
    body: list["Instruction"]  # of the computations that it calls
    text: str


class Collective(NamedTuple):
    operation: str
    size: int  # bytes of its results, on one device
    nested: bool  # in an inner loop or a branch, and so not run exactly once a round


@functools.lru_cache(maxsize=1)  # every question is about the same program
def _computations(program: jax.stages.Compiled) -> dict[str, list[Instruction]]:
    """HLO lists a computation before its callers, and so the entry last."""
    found: dict[str, list[Instruction]] = {}
    for line in (program.as_text() or "").splitlines():
        if header := _HEADER.match(line):
            current = found[header[1]] = []
        elif found and (parts := _INSTRUCTION.match(line)):
            arrays = _ARRAY.findall(parts[1])
            results = tuple((kind, tuple(map(int, re.findall(r"\d+", shape)))) for kind, shape in arrays)
            body = [each for name in re.findall(r"%([\w.\-]+)", parts[3]) for each in found.get(name, ())]
            current.append(Instruction(parts[2], results, body, line.strip()))
    return found


def _loops(instructions: Iterable[Instruction]) -> list[Instruction]:
    return [each for each in instructions if each.operation == "while"]


def _outermost_loops(program: jax.stages.Compiled) -> list[Instruction]:
    return _loops(list(_computations(program).values())[-1])


def _in_loops(program: jax.stages.Compiled) -> list[Instruction]:
    if not (loops := _loops(each for body in _computations(program).values() for each in body)):
        raise ValueError("no loop was found in the program's text")
    return _inside(loops)


def _inside(callers: list[Instruction]) -> list[Instruction]:
    """Each instruction once, without the insides of fusions."""
    found = [each for caller in callers if caller.operation in _CONTROL for each in caller.body]
    return list(dict.fromkeys(found + _inside(found))) if found else []


def cache_copies(program: jax.stages.Compiled, layout: PyTree) -> list[str]:
    """Instructions inside loops that make a whole cache anew, in any type or order of axes."""
    layers = jax.tree.leaves(layout, is_leaf=lambda leaf: isinstance(leaf, KeyValues | Recurrent))
    shards = {c.keys.sharding.shard_shape(c.keys.shape) for c in layers if isinstance(c, KeyValues)}
    states = {c.state.sharding.shard_shape(c.state.shape) for c in layers if isinstance(c, Recurrent)}

    def gives_a_cache(instruction: Instruction) -> bool:
        return any(
            len(shape) >= 3 and math.prod(shape) == math.prod(shard) and shard[-2] in shape
            for _, shape in instruction.results
            for shard in shards
        )

    def copies_a_state(instruction: Instruction) -> bool:
        """A commit changes all of a recurrent state, so arithmetic that gives one is no fault."""
        parts = instruction.body if instruction.operation == "fusion" else [instruction]
        only_moves = set() < {each.operation for each in parts} - _FREE <= {"copy", "transpose"}
        return only_moves and any(_sides(shape) in map(_sides, states) for _, shape in instruction.results)

    def is_in_place(instruction: Instruction) -> bool:
        if instruction.operation == "copy-start":
            return "S(1)" in instruction.text  # to or from a TPU's on-chip memory
        if instruction.operation == "copy-done":
            return True  # judged at its start
        if instruction.operation != "fusion":
            return instruction.operation in _WRITES | _PASSES_ON
        return all(is_in_place(each) for each in instruction.body if gives_a_cache(each))

    found = (x for x in _in_loops(program) if (gives_a_cache(x) and not is_in_place(x)) or copies_a_state(x))
    return [each.text[:200] for each in found]


def widened_matrices(program: jax.stages.Compiled, params: PyTree) -> list[str]:
    """Kernels, in a loop or ahead of it, that read a quantised matrix and write a number for each code."""
    sizes = set()  # in bytes and in weights, of each matrix, stack and expert
    for each in jax.tree.leaves(params, is_leaf=lambda leaf: isinstance(leaf, Quantised)):
        if isinstance(each, Quantised):
            shard = each.codes.sharding.shard_shape(each.codes.shape)
            sizes |= {(n, n * 8 // each.scheme.bits) for n in map(math.prod, (shard, shard[-2:]))}

    def widens(kernel: Instruction) -> bool:
        read = {math.prod(shape) for x in kernel.body for kind, shape in x.results if kind == "u8"}
        return any(
            size in read and math.prod(shape) == count and _size(kind, shape) > size
            for kind, shape in kernel.results
            for size, count in sizes
        )

    entry = list(_computations(program).values())[-1]
    return [x.text[:200] for x in entry + _inside(entry) if x.operation == "fusion" and widens(x)]


def _sides(shape: tuple[int, ...]) -> list[int]:
    return sorted(side for side in shape if side > 1)


def collectives(program: jax.stages.Compiled) -> list[Collective]:
    """Those inside the outermost loop."""

    def inside(caller: Instruction, nested: bool) -> Iterator[Collective]:
        for each in caller.body:
            if kind := _COLLECTIVE.fullmatch(each.operation):
                yield Collective(kind[1], sum(_size(*result) for result in each.results), nested)
            elif each.operation in {"fusion", "async-start", *_CONTROL}:
                yield from inside(each, nested or each.operation in ("while", "conditional"))

    return [found for loop in _outermost_loops(program) for found in inside(loop, False)]


def kernels_in_rounds(program: jax.stages.Compiled, widths: int) -> list[int]:
    """Kernels and copies for each width. Those in a branch or an inner loop count once."""

    def count(loop: Instruction) -> int:
        return sum(each.operation not in _FREE | _CONTROL for each in _inside([loop]))

    loop = max(_outermost_loops(program), key=count)
    return list(map(count, _loops(loop.body) if widths > 1 else [loop]))  # each width has a loop of its own


def _size(kind: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * int(re.sub(r"\D", "", kind) or 8) // 8


def serial_writes(program: jax.stages.Compiled) -> list[str]:
    """Scatters that the compiler has turned into loops."""
    loops = (each.text for each in _loops(_in_loops(program)))
    return [text[:200] for text in loops if re.search(r'op_name="[^"]*(scatter|dynamic_update_slice)', text)]
