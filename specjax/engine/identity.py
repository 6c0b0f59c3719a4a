"""What a part is made of, to key its compiled programs and to notice what is assigned to it later.

A user's part is also traced on shapes alone, so that a fault in it shows at load, and by name.
"""

import dataclasses
import functools
import hashlib
import re
import traceback
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core.loop import Loop
from specjax.core.protocols import Part, PyTree, Span
from specjax.core.state import Params, Rows, State
from specjax.engine.request import idle_rows
from specjax.kernels.protocols import Backend
from specjax.models.network import Network
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import digest
from specjax.utils.user_code import is_own, is_own_module

_STATES = {"cache": "the target's cache"} | {x: f"the {x}'s state" for x in ("drafter", "verifier", "policy")}
_STATES["processors"] = "a processor's state"


def parts_of(loop: Loop) -> list[object]:
    return [loop.target, loop.drafter, loop.verifier, loop.policy, *loop.processors]


def _members(part: object, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """Its class, weights and other attributes, and those of the parts inside it."""
    yield path, type(part)
    for name, value in (getattr(part, "__dict__", {}) | {"params": getattr(part, "params", None)}).items():
        if isinstance(value, Part | Network) and id(value) not in within:
            yield from _members(value, f"{path}'s {name}", (*within, id(part)))
        else:
            yield f"{path}.{name}", value


def described(*parts: object) -> str:
    """Their classes and plain settings, in the same words in any process. Weights are left out.

    That is all that a built-in part's programs depend on. A user's part may read anything; see `check_own_parts`.
    """

    def spelt(value: object) -> str:
        if isinstance(value, tuple | list):
            return repr(list(map(spelt, value)))
        is_plain = isinstance(value, int | float | str | type | np.dtype) or dataclasses.is_dataclass(value)
        return repr(value if is_plain else type(value))

    found = (pair for part in parts for pair in _members(part, ""))
    return repr([(path, spelt(value)) for path, value in found if not path.endswith(".params")])


class Snapshot:
    """Which objects a loop's parts hold at one moment."""

    def __init__(self, loop: Loop) -> None:
        named = [(type(part).__name__, part) for part in parts_of(loop)]
        # Kept, or their ids could pass to other objects.
        self._held = [
            (path, jax.tree.flatten(value) if path.endswith(".params") else ([value], None))
            for name, part in named
            for path, value in _members(part, name)
        ]
        self.versions = [(path, set(enumerate(map(_version, xs))), tree) for path, (xs, tree) in self._held]

    def require_passed_on(self, before: "Snapshot") -> None:
        """A part may have taken its `params` from a part inside it, and would go on with the old ones."""
        old, new = (
            {
                x.removesuffix(".params"): {v for _, v in held}
                for x, held, tree in each.versions
                if tree is not None
            }
            for each in (before, self)
        )
        for path in old.keys() & new.keys():
            if (old[path] - new[path]) & new.get(path.rpartition("'s ")[0], set()):
                raise SpecjaxError(
                    f"the params of {path} have changed, and its own still hold the old ones; set those too"
                )


def _version(value: object) -> Hashable:
    """JAX's arrays cannot be written into, but NumPy's can."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return id(value), zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return id(value)


def require_arrays(params: Params) -> None:
    for part, weights in params._asdict().items():
        for leaf in jax.tree.leaves(weights):
            if not hasattr(leaf, "dtype") and not isinstance(leaf, int | float):
                raise SpecjaxError(
                    f"the {part}'s params hold a {type(leaf).__name__}; keep only arrays there"
                )


def check_own_parts(loop: Loop, params: Params, backend: Backend, capacity: int) -> str | None:
    """At the smallest batch. A larger one goes through the loop's own checks when it is compiled.

    Gives a hash of what was traced, with every value that a part closed over. None if all are built in.
    """
    if not any(map(is_own, parts_of(loop))):
        return None
    rows = idle_rows(backend.mesh.shape["data"], capacity, loop.target.logit_width)
    try_out = functools.partial(_try_out, loop, backend.prefill_chunk)
    with explained_faults():
        traced = jax.make_jaxpr(try_out)(params, rows)
    return digest([re.sub(r" at 0x\w+", "", str(traced)), list(map(_contents, traced.consts))])


def _contents(constant: jax.Array) -> str:
    if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
        return str(id(constant))
    if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).hexdigest()


def _try_out(loop: Loop, chunk_size: int, params: Params, rows: Rows) -> None:
    state, count = loop.init(rows), len(rows.length)
    for field, what in _STATES.items():
        for leaf in jax.tree.leaves(getattr(state, field)):
            if (shape := jnp.shape(leaf))[:1] != (count,):
                raise SpecjaxError(f"{what} has an array of shape {shape}; make each lead with rows")
    chunk = Span(jnp.zeros((count, chunk_size), jnp.int32), rows.length, rows.length)
    _require_same_shapes(state, loop.prefill(params, state, chunk), "prefill")
    choice = loop.choose(params, state)
    for width in loop.widths(count):
        _require_same_shapes(state, loop.round(params, state, width, choice)[0], "a round")


def _require_same_shapes(before: State, after: State, when: str) -> None:
    def shapes(part: PyTree) -> PyTree:
        return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", part)

    for field, what in _STATES.items():
        old, new = (shapes(getattr(state, field)) for state in (before, after))
        if jax.tree.flatten(old) != jax.tree.flatten(new):
            raise SpecjaxError(
                f"{what} is {brief(old)} at first and {brief(new)} after {when}; keep its shapes and types"
            )


@contextmanager
def explained_faults() -> Iterator[None]:
    """Names the last line of the user's that ran. The traceback stays, as the error's cause."""
    try:
        yield
    except SpecjaxError:
        raise
    except Exception as error:  # users' code can raise anything
        frames = traceback.walk_tb(error.__traceback__)
        lines = [
            f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}, line {line})"
            for frame, line in frames
            if is_own_module(frame.f_globals.get("__name__", ""))
        ]
        where = lines[-1] if lines else "what a part gave"
        raise SpecjaxError(f"{where} failed with {type(error).__name__}: {brief(error)}; mend it") from error
