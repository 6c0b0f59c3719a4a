"""Reads an ml-collections config and its `--config.x=y` overrides into plain values with known keys."""

import ast
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.user_code import explained_failure, import_file

if TYPE_CHECKING:
    from ml_collections import ConfigDict

PREFIX = "--config."
ConfigSource: TypeAlias = "str | os.PathLike[str] | ConfigDict | Mapping[str, Any] | None"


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


def read_config(name: str) -> dict[str, Any]:
    """What `get_config()` gives. As in ml-collections, `file.py:text` passes it an argument."""
    source, colon, argument = name.partition(".py:")
    source = str(Path(os.path.expanduser(source + ".py" * bool(colon))))
    if not source.endswith(".py"):
        raise SpecjaxError(f"{name!r} is not a config; give a Python file that defines get_config()")
    try:
        module = import_file(Path(source))
        if not hasattr(module, "get_config"):
            raise SpecjaxError(f"{source!r} has no get_config(); define one that returns a ConfigDict")
        config = module.get_config(*[argument] * bool(colon))
    except Exception as error:
        raise explained_failure(source, error) from None
    return as_dict(config)


def folder_and_values(config: ConfigSource) -> tuple[Path, dict[str, Any]]:
    """`config` is a config file's name, a ConfigDict or None."""
    if isinstance(config, str | os.PathLike):
        return Path(config).expanduser().parent, read_config(os.fspath(config))
    return Path(), {} if config is None else as_dict(config)


def as_dict(config: object) -> dict[str, Any]:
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
    if os.path.exists(text) or re.search(r"\{[\w .\[\]-]+\}", text):  # a template over columns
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
