"""Imports what a user names as `FILE.py:NAME` or `module:NAME`."""

import hashlib
import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from specjax.utils.errors import SpecjaxError, brief, suggestion

MAX_SOURCE_BYTES = 2**22
_LIBRARIES = ("specjax", "jax", "jaxlib", "flax", "numpy")
_imported: set[str] = set()


def may_have_run() -> bool:
    """Any code of the user's can patch anything, so only our own command can tell that none has."""
    command = sys.orig_argv[1:]
    script = Path(sysconfig.get_path("scripts"), "specjax").resolve()
    is_ours = command[:2] == ["-m", "specjax"] or any(Path(x).resolve() == script for x in command[:1])
    hooks = [sys.modules[name].__file__ for name in ("sitecustomize", "usercustomize") if name in sys.modules]
    is_hooked = any(Path(file or "").parent != Path(sysconfig.get_path("stdlib")) for file in hooks)
    return not is_ours or is_hooked or bool(_imported)


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SpecjaxError(f"there is no file {str(path)!r}; check the path")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise SpecjaxError(f"{str(path)!r} is over {MAX_SOURCE_BYTES:,} bytes; give a Python source file")
    source = path.read_bytes()
    _imported.add(str(path))
    name = f"_specjax_user_{hashlib.sha256(source + bytes(path.resolve())).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up
        module.__file__ = str(path)
        if str(path.resolve().parent) not in sys.path:
            sys.path.append(str(path.resolve().parent))  # for the file's neighbours
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def explained_failure(source: str, error: Exception) -> SpecjaxError:
    if isinstance(error, SpecjaxError):
        return error
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
    where = f"line {lines[-1]}: " if lines else ""
    return SpecjaxError(f"{source!r}: {where}{type(error).__name__}: {brief(error)}; mend that file")


def is_user_module(name: str) -> bool:
    """Not ours, Python's, or that of a library which tracing passes through."""
    return name.partition(".")[0] not in {*_LIBRARIES, *sys.stdlib_module_names}


def is_user_defined(part: object) -> bool:
    """Is it the user's, or built around something of theirs?"""
    inside = [getattr(part, name) for name in ("inner", "model") if hasattr(part, name)]
    return is_user_module(type(part).__module__) or any(map(is_user_defined, inside))


def names_code(name: str) -> bool:
    source, _, attribute = name.rpartition(":")
    is_module = all(part.isidentifier() for part in source.split(".")) and source not in ("toy", "random")
    return attribute.isidentifier() and (source.endswith(".py") or is_module) and not os.path.isdir(name)


def import_object(name: str, beside: Path) -> Any:
    """What `file.py:Name` or `module:Name` names."""
    source, _, attribute = name.rpartition(":")
    _imported.add(source)
    try:
        if source.endswith(".py"):
            source = str(locate(source, beside))
        module = import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        if not hasattr(module, attribute):
            public = [k for k, v in vars(module).items() if k[0] != "_" and not isinstance(v, ModuleType)]
            raise SpecjaxError(f"{source!r} does not define {attribute}; {suggestion(attribute, public)}")
        return getattr(module, attribute)
    except Exception as error:  # users' code can raise anything
        raise explained_failure(source, error) from None


def resolve(key: str, given: object, kind: Any, beside: Path = Path()) -> Any:
    """The instance of `kind` that `FILE.py:NAME` or `module:NAME` names. Any other value comes back as it is.

    `key` is the option's name, for errors. `kind` is a protocol's class, or `Callable` for a function.
    A class or a factory that is named is called with no arguments.
    """
    if isinstance(given, type):
        raise SpecjaxError(f"{key} is the class {given.__name__}; give an instance, {given.__name__}()")
    name = os.fspath(given) if isinstance(given, str | Path) else ""
    if name.endswith(".py") and not os.path.isdir(name):
        raise SpecjaxError(f"{key} is the file {name!r}; name the class or function too, as {name}:NAME")
    if not names_code(name):
        return given
    found = import_object(name, beside)
    try:
        if isinstance(found, type) or (callable(found) and not isinstance(found, kind)):
            found = found()
    except Exception as error:
        raise explained_failure(str(locate(name.rpartition(":")[0], beside)), error) from None
    if not isinstance(found, kind):
        wanted = "function" if kind is Callable else f"specjax.{kind.__name__}"
        raise SpecjaxError(f"{name!r} gives a {type(found).__name__}; name a {wanted}")
    return found


def locate(name: str, beside: Path) -> Path:
    """A relative path is tried from the working directory, and then from the config's folder."""
    path = Path(os.path.expanduser(name))
    return beside / path if not os.path.exists(path) and os.path.exists(beside / path) else path
