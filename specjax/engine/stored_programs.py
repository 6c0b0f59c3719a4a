"""The traced loop on disk, as JAX's own cache can only be asked once a program has been traced.

No key could cover what a user's code may patch, so only a process that has run none reads or writes these.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from types import FunctionType

import jax
import numpy as np
from jax import export

from specjax.core.logprobs import Logprobs
from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Round
from specjax.core.state import State
from specjax.engine.transfer import Packed
from specjax.kernels.protocols import Backend
from specjax.models.network import Network
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.paths import cache_folder, running_code, trim

SMALLEST_BYTES = 2**26  # of weights. Less is a toy, which is soon traced
MOST_BYTES = 2**29
_NODES: dict[str, Callable] = {"dict": dict, "Round": Round, "Logprobs": Logprobs}
Decode = Callable[..., tuple[State, Packed, PyTree]]


class _UnknownError(Exception):
    """Something has an effect on the program that cannot be told, such as a user's code."""


def _described(value: object) -> object:
    """All that tracing could read from a part, in words that are the same in every process."""
    if isinstance(value, bool | int | float | str | np.generic | np.dtype | jax.sharding.Mesh | None):
        return repr(value)
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, value.dtype, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    if isinstance(value, dict | list | tuple):
        return [type(value), *map(_described, value.items() if isinstance(value, dict) else value)]
    kind = value if isinstance(value, FunctionType) else type(value)
    if not kind.__module__.startswith("specjax.") or getattr(value, "__closure__", None):
        raise _UnknownError
    # A network's private members follow from its public ones.
    ignored = "params$|_" if isinstance(value, Network) else "params$"
    members = {name: member for name, member in vars(value).items() if not re.match(ignored, name)}
    return kind.__module__, kind.__qualname__, _described(members)


def _spelt(node: PyTree) -> PyTree:
    """A part of the loop's report, as JSON."""
    if node is None or isinstance(node, int):
        return node
    fields = node if isinstance(node, dict) else node._asdict() if isinstance(node, Logprobs) else vars(node)
    return type(node).__name__, {name: _spelt(field) for name, field in fields.items()}


def _read(node: PyTree) -> PyTree:
    if not isinstance(node, list):
        return node
    return _NODES[node[0]](**{name: _read(field) for name, field in node[1].items()})


def _name(loop: Loop, backend: Backend, leaves: list[jax.ShapeDtypeStruct]) -> str:
    settings = {key: x for key, x in jax.config.values.items() if not re.search("cache|log", key)}
    if (code := running_code("jax", "jaxlib", "flax")) is None:
        raise _UnknownError
    shapes = [(x.shape, x.dtype) for x in leaves]
    return files.digest([code, settings, _described((loop, backend)), shapes])[7:39]


def traced_once(decode: Decode, loop: Loop, backend: Backend, args: PyTree) -> Decode:
    """`decode` for these arguments' shapes. It is only traced if no earlier process has done so."""
    leaves, structure = jax.tree.flatten(args)
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    if sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args[1])) < SMALLEST_BYTES:
        return decode
    try:
        name = _name(loop, backend, leaves)
        path = cache_folder("traced") / name
    except (_UnknownError, OSError):
        return decode

    def trace() -> bytes:
        reports = []

        def on_leaves(*leaves: jax.Array) -> PyTree:
            state, report, learnt = decode(*jax.tree.unflatten(structure, leaves))
            nest = report.structure.unflatten(range(len(report.leaves)))
            reports.append([list(map(_spelt, nest)), [(shape, dtype.name) for shape, dtype in report.leaves]])
            return jax.tree.leaves(state), report.buffers, jax.tree.leaves(learnt)

        # Only the source that traced it will read it, so no kernel needs a stable interface.
        unchecked = [export.DisabledSafetyCheck.custom_call(name) for name in backend.custom_calls]
        exported = export.export(jax.jit(on_leaves), disabled_checks=unchecked)(*leaves)
        return json.dumps(reports[0]).encode() + b"\n" + exported.serialize()

    stored = b""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
    if stored[:32] != hashlib.sha256(content := stored[32:]).digest():
        content = trace()
        with contextlib.suppress(OSError, SpecjaxError):  # it is only a cache
            files.write_atomically(path, hashlib.sha256(content).digest() + content)
            trim(path.parent, MOST_BYTES)
    layout, _, serialised = content.partition(b"\n")
    exported, (nest, kinds) = export.deserialize(bytearray(serialised)), json.loads(layout)
    report = jax.tree.structure(tuple(map(_read, nest))), tuple((tuple(x), np.dtype(y)) for x, y in kinds)

    def stored_decode(*args: PyTree) -> tuple[State, Packed, PyTree]:
        state, buffers, learnt = exported.call(*jax.tree.leaves(args))
        state = jax.tree.unflatten(jax.tree.structure(args[0]), state)
        return (
            state,
            Packed(buffers, *report),
            jax.tree.unflatten(jax.tree.structure(args[2]), learnt) if learnt else None,
        )

    return stored_decode
