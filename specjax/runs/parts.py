"""What a manifest says of a user's part: a drafter, verifier, policy, model, loss, student or score."""

import functools
import hashlib
import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import jax
import numpy as np

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.utils.files import Json, digest

MOST_LISTED, MOST_NESTING = 16, 3  # of a setting; larger things count only in the revision
Leaf = str | int | float | np.generic | np.ndarray | jax.Array


def name_of(part: object) -> str:
    """For a part that was given with no name."""
    part = part.func if isinstance(part, functools.partial) else part
    return part.__name__ if inspect.isroutine(part) else type(part).__name__


def describe(part: object) -> Json:
    return {"kind": name_of(part), "settings": settings(part)}


def settings(part: object, depth: int = MOST_NESTING) -> Json:
    """Its public numbers, flags and text, by name. Those of a part that it wraps are named `inner.name`."""
    found: Json = {}
    for name, value in _attributes(part).items():
        if name.startswith("_") or (name == "params" and not _is_scalar(value)):
            continue
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) <= MOST_LISTED and all(map(_is_scalar, items)):
            plain = [_as_json(item) for item in items]
            found[name] = plain if items is value else plain[0]
        elif depth > 1 and not (inspect.ismodule(value) or inspect.isclass(value)):
            found |= {f"{name}.{key}": each for key, each in settings(value, depth - 1).items()}
    return found


def _is_scalar(value: object) -> bool:
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.ndim == 0 and getattr(value.dtype, "kind", "key") in "biuf"
    return isinstance(value, str | int | float)


def _as_json(scalar: Any) -> str | int | float:
    value = scalar.item() if hasattr(scalar, "item") else scalar
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _attributes(part: object) -> Mapping[str, Any]:
    if isinstance(part, functools.partial):
        return {"args": part.args} | part.keywords if part.args else part.keywords
    if inspect.isfunction(part):
        defaults = {x.name: x.default for x in inspect.signature(part).parameters.values()}
        return defaults | dict(inspect.getclosurevars(part).nonlocals)
    return getattr(part, "__dict__", {})


def revision(part: object) -> str:
    """A checkpoint's own. A part is known by its code, and the numbers, text and arrays that it holds."""
    if isinstance(part, Checkpoint):
        return part.revision()
    contents = {"params": getattr(part, "params", None), **_attributes(part)}
    held = [
        (jax.tree_util.keystr(path), leaf_digest(leaf))
        for path, leaf in jax.tree.leaves_with_path(contents)
        if isinstance(leaf, Leaf)
    ]
    function = inspect.unwrap(part.func if isinstance(part, functools.partial) else part)  # type: ignore[arg-type]
    if inspect.isroutine(function):
        code = getattr(function, "__code__", None)
        return digest([function.__name__, _file_text(function), instructions(code), held])
    # Our own classes count as the package's code does: a run goes on after an upgrade, and says so.
    libraries = "specjax", "abc", "typing"
    classes = [each for each in type(part).__mro__[:-1] if each.__module__.split(".")[0] not in libraries]
    return digest([[_file_text(each) or _members(each) for each in classes], held])


def leaf_digest(leaf: Any) -> str:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    # The bytes of an array of objects are their addresses.
    return hashlib.sha256(
        repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    ).hexdigest()


def _file_text(defined: Any) -> str | None:
    try:
        return Path(inspect.getfile(defined)).read_text(errors="replace")
    except (OSError, TypeError):  # defined in a notebook
        return None


def _members(kind: type) -> Json:
    members = {name: getattr(member, "__code__", member) for name, member in vars(kind).items()}
    return {
        name: instructions(member)
        for name, member in members.items()
        if isinstance(member, CodeType | int | float | tuple) and name != "__firstlineno__"
    }


def instructions(code: object) -> Any:
    if not isinstance(code, CodeType):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else code
    return [code.co_code, code.co_names, list(map(instructions, code.co_consts))]
