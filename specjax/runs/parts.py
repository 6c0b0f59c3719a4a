"""What a run knows a checkpoint or a user's part by: its settings, its revision and its dependencies."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import math
import re
import site
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, MethodType
from typing import Any

import jax
import numpy as np

from specjax.inputs.messages import essence, is_ids, messages_of
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.runs.provenance import PACKAGE
from specjax.utils.files import Json, digest

MOST_LISTED, MOST_NESTING = 16, 3  # of a setting; larger things count only in the revision
Leaf = str | int | float | np.generic | np.ndarray | jax.Array
_LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARY_FOLDERS = [Path(folder).resolve() for folder in _LIBRARIES] + [PACKAGE.resolve()]
_WRAPPED = "params", "inner", "model", "__wrapped__"  # all that counts of a library's object
_HOLDERS = CellType, MethodType, staticmethod, classmethod, property, functools.partial
_HELD = "cell_contents", "__func__", "__self__", "fget", "func", "args", "keywords"


def name_of(part: object) -> str:
    """For a part that was given with no name."""
    part = part.func if isinstance(part, functools.partial) else part
    return part.__name__ if inspect.isroutine(part) else type(part).__name__


def describe(part: object) -> Json:
    return {"kind": name_of(part), "settings": settings(part)}


def with_revision(part: object) -> Json:
    return describe(part) | {"revision": revision(part)}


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
        (jax.tree_util.keystr(path), _leaf_digest(leaf))
        for path, leaf in jax.tree.leaves_with_path(contents)
        if isinstance(leaf, Leaf)
    ]
    function = inspect.unwrap(part.func if isinstance(part, functools.partial) else part)  # type: ignore[arg-type]
    if inspect.isroutine(function):
        code = getattr(function, "__code__", None)
        return digest([function.__name__, _file_text(function), _instructions(code), held])
    # Our own classes count as the package's code does: a run goes on after an upgrade, and says so.
    libraries = "specjax", "abc", "typing"
    classes = [each for each in type(part).__mro__[:-1] if each.__module__.split(".")[0] not in libraries]
    return digest([[_file_text(each) or _members(each) for each in classes], held])


def _leaf_digest(leaf: Any) -> str:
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
        name: _instructions(member)
        for name, member in members.items()
        if isinstance(member, CodeType | int | float | tuple) and name != "__firstlineno__"
    }


def _instructions(code: object) -> Any:
    if not isinstance(code, CodeType):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else code
    return [code.co_code, code.co_names, list(map(_instructions, code.co_consts))]


def dependencies(part: object, score: object = None) -> str:
    """A checkpoint's tokenizer and generation config, or a part's code and the values that it holds.

    Importing the `score` does not count.
    """
    if isinstance(part, Checkpoint):
        return digest(part.companion_files())
    values, sources = list[object](), dict[Path, str]()
    for value in _held(part, {}):
        if isinstance(value, Leaf):
            values.append(_leaf_digest(value))
        elif _is_own(value):
            file = _file_of(value)
            if not _add_source(file, sources, score and name_of(score)) and inspect.isfunction(value):
                values.append(_instructions(value.__code__))  # it was defined in a notebook
    return digest([values, sorted(sources.values())])


def rendered_fields(prompts: Iterable[Any], template: object) -> list[tuple[int, int, str, Any]]:
    """The fields that `essence` leaves out of a message, such as `name`, if the chat template names them."""
    words = set(re.findall(r"\w+", str(template))) | {"reasoning"}  # which templates get under other names
    return [
        (number, turn, field, message[field])
        for number, prompt in enumerate(prompts)
        if not isinstance(prompt, str) and not is_ids(prompt)
        for turn, message in enumerate(messages_of(prompt))
        for field in sorted(words & message.keys() - messages_of(essence([message]))[0].keys())
    ]


def _held(value: Any, seen: dict[int, object]) -> Iterator[object]:
    """Itself, its classes, and all that is in its attributes, defaults, closure and notebook's globals."""
    if isinstance(value, jax.core.Tracer) or id(value) in seen:  # a tracer is left behind by debugging
        return
    yield value
    if isinstance(value, Leaf):
        return
    seen[id(value)] = value  # it is kept, or its id could be used again
    inside: list[object] = [type(value), *(getattr(value, "__dict__", {}).get(name) for name in _WRAPPED)]
    if isinstance(value, dict | list | tuple):
        inside += value.items() if isinstance(value, dict) else value
    elif inspect.isclass(value) and _is_own(value):
        members = {name: x for name, x in vars(value).items() if callable(x) or not name.startswith("__")}
        inside += value.__bases__, members
    elif _is_own(value):
        inside += value.__defaults__, value.__kwdefaults__, value.__closure__, _settings_read_by(value)
    elif _is_own(type(value)):
        inside += [object.__getstate__(value)]
    elif isinstance(value, _HOLDERS):
        with contextlib.suppress(ValueError):  # a closure's cell is not filled yet
            inside += [getattr(value, name, None) for name in _HELD]
    else:
        inside += [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, Leaf)]
    for each in inside:
        yield from _held(each, seen)


def _settings_read_by(function: Any) -> dict[str, object]:
    """The globals that it names, if it is a notebook's. A list there is taken for a tally, and left out."""
    if _file_of(function):
        return {}
    codes, names = [function.__code__], set[str]()
    while codes:
        names.update((code := codes.pop()).co_names)
        codes += [each for each in code.co_consts if inspect.iscode(each)]
    found = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    return {name: value for name, value in found.items() if not isinstance(value, list)}


def _add_source(file: str | Path | None, sources: dict[Path, str], ignored: object) -> bool:
    """With all that it imports, anywhere in it, but the name `ignored`. Is it a file of the user's?"""
    if not file or not (path := Path(file).resolve()).is_file() or _is_library(path):
        return False
    if path not in sources:
        sources[path] = digest((source := path.read_bytes()).replace(b"\r\n", b"\n"))
        with contextlib.suppress(SyntaxError, ValueError):  # it is compiled, or is being edited
            for node in ast.walk(ast.parse(source)):
                for imported in _imported(node, path, ignored):
                    _add_source(imported, sources, ignored)
    return True


def _imported(node: ast.AST, importer: Path, ignored: object) -> Iterator[Path]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from _module_files(alias.name.split("."))
    elif isinstance(node, ast.ImportFrom):
        package = importer.parents[node.level - 1] if node.level else None
        for alias in node.names:
            if alias.name != ignored:
                yield from _module_files([*(node.module or "").split("."), alias.name], package)


def _module_files(names: list[str], package: Path | None = None) -> Iterator[Path]:
    """Those that importing a dotted name may run. It imports nothing."""
    folders: Iterable[str | Path] = [package] if package else []
    if package is None:
        with contextlib.suppress(ValueError):  # a module that has no spec, such as __main__
            if spec := importlib.util.find_spec(names[0]):
                yield Path(spec.origin or "")
                folders, names = spec.submodule_search_locations or (), names[1:]
    for path in map(Path, folders):
        for name in filter(None, names):
            path = path / name
            yield from (path / "__init__.py", path.with_name(f"{name}.py"))


def _file_of(defined: object) -> str | None:
    if inspect.isfunction(defined):
        return defined.__globals__.get("__file__")
    return getattr(inspect.getmodule(defined), "__file__", None)


def _is_library(file: str | Path) -> bool:
    return any(map(Path(file).resolve().is_relative_to, _LIBRARY_FOLDERS))


def _is_own(value: object) -> bool:
    """Is it a function or a class of the user's? One from a notebook has no file, nor has one in C."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return False
    if file := _file_of(value):
        return not _is_library(file)
    return value.__module__ == "__main__" or any(map(inspect.isfunction, [value, *vars(value).values()]))
