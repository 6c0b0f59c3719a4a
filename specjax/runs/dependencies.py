"""What a model or a user's part rests on beside itself. A run resumes only if that is unchanged too."""

import ast
import contextlib
import dis
import functools
import importlib.util
import inspect
import re
import site
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import jax

from specjax.inputs.messages import essence, is_ids, messages_of
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.runs import parts
from specjax.runs.provenance import PACKAGE
from specjax.utils.files import digest

_LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARY_FOLDERS = [Path(folder).resolve() for folder in _LIBRARIES] + [PACKAGE.resolve()]
_WRAPPED = "params", "inner", "model", "__wrapped__"  # all that counts of a library's object


def of_part(part: object, score: object = None) -> str:
    """A checkpoint's tokenizer and generation config, or the user's code and data that a part can reach.

    The `score` may be edited, so importing it does not count.
    """
    if isinstance(part, Checkpoint):
        return digest(part.companion_files())
    reach = _Reach(score and parts.name_of(score))
    reach.visit(part)
    return digest([reach.values, sorted(reach.sources.values())])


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


class _Reach:
    """Follows attributes, closures, the globals that functions read, and the imports of their files."""

    def __init__(self, ignored_import: object) -> None:
        self.values: list[object] = []
        self.sources: dict[Path, str] = {}
        self._ignored_import = ignored_import
        self._seen: dict[int, object] = {}  # they are kept, or their ids could be used again

    def visit(self, part: object) -> None:
        waiting = [part]
        while waiting:
            if isinstance(value := waiting.pop(), jax.core.Tracer):  # left behind while debugging
                continue
            if value is None or isinstance(value, str | int | float | Path | bytes):
                self.values.append(repr(value))
            elif isinstance(value, parts.Leaf):
                self.values.append(parts.leaf_digest(value))
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._inside(value)

    def _inside(self, value: Any) -> Iterator[object]:
        if isinstance(value, dict):
            yield from (*value, *value.values())
        elif type(value) in (list, tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif inspect.ismethod(value):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property | functools.cached_property):
            yield value.fget if isinstance(value, property) else value.func
        elif inspect.ismodule(value):
            self._add_source(getattr(value, "__file__", None))
        elif inspect.isfunction(value):
            yield from self._used_by(value)
        elif inspect.isclass(value):
            for kind in filter(_is_own_class, value.__mro__):
                self._add_source(_file_of(kind))
                yield {k: x for k, x in vars(kind).items() if not k.startswith("__") or inspect.isfunction(x)}
        else:
            yield type(value)
            attributes = getattr(value, "__dict__", {})
            if _is_own_class(type(value)) or isinstance(value, SimpleNamespace):
                yield attributes
            else:
                yield from (attributes[name] for name in _WRAPPED if name in attributes)
            yield from value if isinstance(value, tuple) else filter(_is_leaf, jax.tree.leaves(value))

    def _used_by(self, function: Any) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if _is_library(function.__globals__.get("__file__") or function.__code__.co_filename):
            return
        if not self._add_source(function.__code__.co_filename):  # it was defined in a notebook
            self.values.append(parts.instructions(function.__code__))
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not filled yet
                yield cell.cell_contents
        yield [function.__globals__.get(name) for name in _globals_read(function.__code__)]

    def _add_source(self, file: str | Path | None) -> bool:
        """With all that it imports, anywhere in it. Is it a file of the user's?"""
        if not file or not (path := Path(file).resolve()).is_file() or _is_library(path):
            return False
        if path not in self.sources:
            source = path.read_bytes()
            self.sources[path] = digest(source.replace(b"\r\n", b"\n"))
            with contextlib.suppress(SyntaxError, ValueError):  # it is compiled, or is being edited
                for node in ast.walk(ast.parse(source)):
                    for imported in self._imported(node, path):
                        self._add_source(imported)
        return True

    def _imported(self, node: ast.AST, importer: Path) -> Iterator[Path]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            package = importer.parents[node.level - 1] if node.level else None
            for alias in node.names:
                if alias.name != self._ignored_import:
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


def _globals_read(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_read(each)]
    return sorted({*names, *inner})


def _is_leaf(value: object) -> bool:
    return isinstance(value, parts.Leaf)


def _file_of(kind: type) -> str | None:
    return getattr(inspect.getmodule(kind), "__file__", None)


def _is_library(file: str | Path) -> bool:
    return any(map(Path(file).resolve().is_relative_to, _LIBRARY_FOLDERS))


def _is_own_class(kind: type) -> bool:
    """One from a notebook has no file, and nor has one that is written in C."""
    file = _file_of(kind)
    return not _is_library(file) if file else kind.__module__ == "__main__" or _has_methods(kind)


def _has_methods(kind: type) -> bool:
    return any(map(inspect.isfunction, vars(kind).values()))
