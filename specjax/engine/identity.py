"""What a part is made of, to key its compiled programs and to notice what is assigned to it later.

A user's part is also traced on shapes alone, so that a fault in it shows at load, and by name.
"""

import dataclasses
import functools
import hashlib
import re
import traceback
import uuid
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core.loop import Loop
from specjax.core.protocols import Part, PyTree, Span
from specjax.core.state import Params, Rows, State
from specjax.engine.request import idle_rows
from specjax.kernels.xla.backend import Backend
from specjax.models.network import Network
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import digest
from specjax.utils.user_code import is_user_defined, is_user_module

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
        elif not (
            isinstance(part, Network) and name.startswith(("_", *Network.ORIGIN))
        ):  # "_" follow from the rest
            yield f"{path}.{name}", value


def described(*parts: object) -> list[tuple[str, str]]:
    """Their classes and settings, in the same words in any process. Weights are left out.

    That is all that a built-in part's programs depend on. A user's part may also read anything else.
    """

    def spelt(value: object) -> str:
        if isinstance(value, tuple | list | dict):
            return repr(list(map(spelt, value.items() if isinstance(value, dict) else value)))
        if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer):
            return _contents(value)
        is_plain = isinstance(value, int | float | str | type | np.dtype) or dataclasses.is_dataclass(value)
        return repr(value if is_plain else type(value))

    found = (pair for part in parts for pair in _members(part, type(part).__name__))
    return [(path, spelt(value)) for path, value in found if not path.endswith(".params")]


class CacheKeys(NamedTuple):
    """Digests of all that programs depend on, beside the shape of their state and the loop's features."""

    loop: str
    prefill: str  # only the target and the drafter take part in it


def cache_keys(loop: Loop, params: Params, backend: Backend, capacity: int) -> CacheKeys:
    """A user's parts are traced for this, at the smallest batch, and so checked."""
    shapes = jax.tree.map(lambda x: f"{x.shape}{x.dtype}{x.weak_type}{x.sharding.spec}", params)
    parts, jaxpr_hash = parts_of(loop), None
    before = described(*parts[:2]), described(*parts[2:])
    if any(map(is_user_defined, parts)):
        rows = idle_rows(backend.mesh.shape["data"], capacity, loop.target.logit_width)
        with explained_faults():
            traced = jax.make_jaxpr(functools.partial(_try_out, loop, backend.prefill_chunk))(params, rows)
        jaxpr_hash = digest([re.sub(r" at 0x\w+", "", str(traced)), list(_closed_over(traced))])
    # An attribute that tracing itself changes, such as a tally, is no setting.
    after = set(described(*parts))
    models, others = ([pair for pair in some if pair in after] for some in before)
    prefill = digest([models, repr(shapes[:2]), jaxpr_hash])
    return CacheKeys(digest([prefill, others, repr(shapes[2:]), loop.width, loop.lookup]), prefill)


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
    """JAX's arrays cannot be written into, but NumPy's can, and a property may make them anew."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return (
            value.shape,
            value.dtype,
            zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data),
        )
    return id(value)


def require_arrays(params: Params) -> None:
    for part, weights in params._asdict().items():
        for leaf in jax.tree.leaves(weights):
            if not hasattr(leaf, "dtype") and not isinstance(leaf, int | float):
                raise SpecjaxError(
                    f"the {part}'s params hold a {type(leaf).__name__}; keep only arrays there"
                )


def _closed_over(jaxpr: Any) -> Iterator[str]:
    """What its text does not show, in inner `jit`s and loops too. A callback may do anything."""
    yield from map(_contents, getattr(jaxpr, "consts", ()))
    for equation in jaxpr.eqns:
        yield from [uuid.uuid4().hex] if "callback" in equation.params else ()
        yield from (_contents(x.val) for x in equation.invars if np.ndim(getattr(x, "val", 0)))
        for inner in jax.tree.leaves(equation.params):
            yield from _closed_over(inner) if hasattr(inner, "eqns") else ()


def _contents(constant: Any) -> str:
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
    choice, drafter = loop.choose(params, state), loop.drafter
    for width in loop.widths(count):
        after, record = loop.round(params, state, width, choice)
        _require_same_shapes(state, after, "a round")
        learnt = (
            loop.policy.learn(params.policy, record) if loop.policy and loop.policy.learns else params.policy
        )
        if _shapes(learnt) != _shapes(params.policy):
            raise SpecjaxError("the policy's `learn` changes the shapes or types of its params; keep them")
    loop.target.reset(state.cache)
    if loop.policy:
        loop.policy.break_even(params.policy, count)
    if drafter.can_cut_back(2, 1):
        drafter.catch_up(
            params.drafter, drafter.cut_back(state.drafter, rows.length), loop.context(params, state)
        )


def _shapes(part: PyTree) -> tuple[list[str], Any]:
    return jax.tree.flatten(jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", part))


def _require_same_shapes(before: State, after: State, when: str) -> None:
    for field, what in _STATES.items():
        shapes = [_shapes(getattr(state, field)) for state in (before, after)]
        if shapes[0] != shapes[1]:
            old, new = (jax.tree.unflatten(structure, leaves) for leaves, structure in shapes)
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
            if is_user_module(frame.f_globals.get("__name__", ""))
        ]
        where = lines[-1] if lines else "what a part gave"
        raise SpecjaxError(f"{where} failed with {type(error).__name__}: {brief(error)}; mend it") from error
