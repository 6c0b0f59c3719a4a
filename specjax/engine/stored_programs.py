"""The traced loop on disk, as JAX's own cache can only be asked once a program has been traced.

No key could cover what a user's code may patch, so only a process that has run none reads or writes these.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jax import export

from specjax.core.logprobs import Logprobs
from specjax.core.loop import Loop
from specjax.core.protocols import PyTree, Round
from specjax.core.state import State
from specjax.engine.identity import described, parts_of
from specjax.engine.transfer import Packed
from specjax.kernels.xla.backend import Backend
from specjax.utils import files
from specjax.utils.paths import cache_folder, running_code, trim
from specjax.utils.user_code import is_user_defined

SMALLEST_BYTES = 2**26  # of weights. Less is a toy, which is soon traced
MOST_BYTES = 2**29
Decode = Callable[..., tuple[State, Packed, PyTree]]


def file_name(loop: Loop, args: PyTree) -> str | None:
    """None if the program may depend on something that cannot be told."""
    parts = parts_of(loop)
    if (
        loop.trace_hook
        or loop.features.trace
        or any(map(is_user_defined, parts))
        or not (code := running_code("jax", "jaxlib", "flax"))
    ):
        return None
    settings = {key: x for key, x in jax.config.values.items() if not re.search("cache|log", key)}
    leaves, structure = jax.tree.flatten(args)  # which alone says how each matrix is quantised
    shapes = str(structure), [(x.shape, x.dtype) for x in leaves]
    traced = described(*parts), loop.width, loop.features, loop.lookup
    return files.digest([code, settings, traced, shapes])[7:39]


def traced_once(decode: Decode, loop: Loop, backend: Backend, args: PyTree) -> Decode:
    """`decode` for these arguments' shapes. It is only traced if no earlier process has done so."""
    is_toy = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args[1])) < SMALLEST_BYTES
    if is_toy or not (name := file_name(loop, args)):
        return decode
    try:
        content = zlib.decompress((cache_folder("traced") / name).read_bytes())  # which checks it too
    except (OSError, zlib.error):
        content = _exported(decode, backend, args)
        # It is only a cache, and is checked as it is read. A sync would wait behind the packed weights.
        with contextlib.suppress(OSError):
            (cache_folder("traced") / name).write_bytes(zlib.compress(content))
            trim(cache_folder("traced"), MOST_BYTES)
    layout, _, program = content.partition(b"\n")
    exported, (fields, others, kinds) = export.deserialize(bytearray(program)), json.loads(layout)
    trace = replace(Round(**fields), logprobs=fields["logprobs"] and Logprobs(*fields["logprobs"]))
    report = jax.tree.structure((trace, *others)), tuple((tuple(x), np.dtype(y)) for x, y in kinds)

    def stored_decode(*args: PyTree) -> tuple[State, Packed, PyTree]:
        state, buffers, learnt = exported.call(*jax.tree.leaves(args))
        learnt = jax.tree.unflatten(jax.tree.structure(args[1].policy), learnt) if learnt else None
        return jax.tree.unflatten(jax.tree.structure(args[0]), state), Packed(buffers, *report), learnt

    return stored_decode


def _exported(decode: Decode, backend: Backend, args: PyTree) -> bytes:
    """A line of JSON with the layout of the loop's report, and then the program, which takes bare arrays."""
    (leaves, structure), layout = jax.tree.flatten(args), list[object]()

    def on_leaves(*leaves: jax.Array) -> PyTree:
        state, report, learnt = decode(*jax.tree.unflatten(structure, leaves))
        trace, *others = report.structure.unflatten(range(len(report.leaves)))
        layout.extend([vars(trace), others, [(shape, dtype.name) for shape, dtype in report.leaves]])
        return jax.tree.leaves(state), report.buffers, jax.tree.leaves(learnt)

    # Only the source that traced it will read it, so no kernel needs a stable interface.
    unchecked = [export.DisabledSafetyCheck.custom_call(name) for name in backend.custom_calls]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    exported = export.export(jax.jit(on_leaves), disabled_checks=unchecked)(*shapes)
    return json.dumps(layout).encode() + b"\n" + exported.serialize()
