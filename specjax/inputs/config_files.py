"""Reads an ml-collections config and its `--config.x=y` overrides into plain values with known keys."""

import ast
import hashlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from specjax.utils.errors import SpecjaxError, brief, suggestion

MAX_SOURCE_BYTES = 2**22
PREFIX = "--config."


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The other arguments, and what `--config.x=y` and `--config.x y` say."""
    others, overrides, words = [], {}, iter(argv)
    for word in words:
        if not word.startswith(PREFIX):
            others.append(word)
            continue
        key, equals, text = word.removeprefix(PREFIX).partition("=")
        if not equals and (text := next(words, "--")).startswith("--"):
            raise SpecjaxError(f"{word} has no value; write {word}=VALUE")
        overrides[key] = text
    return others, overrides


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SpecjaxError(f"there is no file {str(path)!r}; check the path")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise SpecjaxError(f"{str(path)!r} is over {MAX_SOURCE_BYTES:,} bytes; give a Python source file")
    source = path.read_bytes()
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


def _failure(source: str, error: Exception) -> SpecjaxError:
    if isinstance(error, SpecjaxError):
        return error
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
    where = f"line {lines[-1]}: " if lines else ""
    return SpecjaxError(f"{source!r}: {where}{type(error).__name__}: {brief(error)}; mend that file")


def names_code(name: str) -> bool:
    source, _, attribute = name.rpartition(":")
    is_module = all(part.isidentifier() for part in source.split(".")) and source not in ("toy", "random")
    return attribute.isidentifier() and (source.endswith(".py") or is_module) and not os.path.isdir(name)


def import_instance(name: str, kind: type, beside: Path) -> Any:
    """What `file.py:Name` or `module:Name` names, called if it is not a `kind` yet."""
    source, _, attribute = name.rpartition(":")
    try:
        if source.endswith(".py"):
            source = str(locate(source, beside))
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        if not hasattr(module, attribute):
            public = [k for k, v in vars(module).items() if k[0] != "_" and not isinstance(v, ModuleType)]
            raise SpecjaxError(f"{source!r} does not define {attribute}; {suggestion(attribute, public)}")
        found = getattr(module, attribute)
        found = found() if callable(found) and not isinstance(found, kind) else found
    except Exception as error:  # users' code can raise anything
        raise _failure(source, error) from None
    if not isinstance(found, kind):
        raise SpecjaxError(f"{name!r} gives a {type(found).__name__}; name a specjax.{kind.__name__}")
    return found


def locate(name: str, beside: Path) -> Path:
    """A relative path is tried from the working directory, and then from the config's folder."""
    path = Path(os.path.expanduser(name))
    return beside / path if not os.path.exists(path) and os.path.exists(beside / path) else path


def read_config(name: str) -> dict[str, Any]:
    """What `get_config()` gives. As in ml-collections, `file.py:text` passes it an argument."""
    source, colon, argument = name.partition(".py:")
    source = str(Path(os.path.expanduser(source + ".py" * bool(colon))))
    if not source.endswith(".py"):
        raise SpecjaxError(f"{name!r} is not a config; give a Python file that defines get_config()")
    try:
        module = _import_file(Path(source))
        if not hasattr(module, "get_config"):
            raise SpecjaxError(f"{source!r} has no get_config(); define one that returns a ConfigDict")
        config = module.get_config(*[argument] * bool(colon))
    except Exception as error:
        raise _failure(source, error) from None
    return as_dict(config)


def folder_and_values(config: Any) -> tuple[Path, dict[str, Any]]:
    """`config` is a config file's name, a ConfigDict or None."""
    if isinstance(config, str | os.PathLike):
        return Path(config).expanduser().parent, read_config(os.fspath(config))
    return Path(), {} if config is None else as_dict(config)


def as_dict(config: Any) -> dict[str, Any]:
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise SpecjaxError(f"the config is a {type(config).__name__}; give a ConfigDict")
    return dict(values)


def parse_value(text: str) -> Any:
    """A Python literal, `true`, `false`, `a,b` for a list, `a=1,b=2` for a dict, or else the text itself."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    if os.path.exists(text):
        return text
    if re.fullmatch(r"\w+=[^,=]+(,\s*\w+=[^,=]+)*", text):
        return {key: parse_value(value) for key, value in re.findall(r"(\w+)=([^,]+)", text)}
    if "," in text and text.strip(", "):
        return [parse_value(item.strip()) for item in text.strip("()[] ").split(",") if item.strip()]
    return {"true": True, "false": False}.get(text.lower(), text)


def resolve(defaults: Mapping[str, Any], given: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict:
    """`defaults` as changed by `given`, and then by `overrides`, whose keys have dots.

    A default that is a dict is a section, and admits only its own keys.
    """
    sections = {name for name, value in defaults.items() if isinstance(value, dict)}
    known = [key for name in defaults for key in _keys(name, defaults[name] if name in sections else None)]
    values = {name: dict(value) if name in sections else value for name, value in defaults.items()}
    for name, value in [*given.items(), *overrides.items()]:
        is_section = name in sections and isinstance(value, Mapping)
        for key, item in (
            {f"{name}.{k}": v for k, v in value.items()}.items() if is_section else [(name, value)]
        ):
            outer, dot, inner = str(key).partition(".")
            if dot and (key in known or (outer in known and defaults[outer] is None)):
                values[outer] = {**(values[outer] if isinstance(values[outer], Mapping) else {}), inner: item}
            elif key in known:
                values[key] = item
            else:
                inside = [name for name in known if name.endswith(f".{key}") or name.startswith(f"{key}.")]
                remedy = f"did you mean {inside[0]!r}?" if inside else suggestion(str(key), known)
                raise SpecjaxError(f"the config has no key {key!r}; {remedy}")
    return values


def _keys(name: str, section: Mapping[str, Any] | None) -> list[str]:
    return [f"{name}.{key}" for key in section] if section else [name]
