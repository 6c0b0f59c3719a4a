"""Reads an ml-collections config and its `--config.x=y` overrides into plain values."""

import ast
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from specjax.utils.errors import SpecjaxError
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


def folder_and_values(config: ConfigSource) -> tuple[Path, dict[str, Any]]:
    """`config` is a config file's name, a ConfigDict or None."""
    folder, found = Path(), {} if config is None else config
    if isinstance(config, str | os.PathLike):
        folder, found = Path(config).expanduser().parent, _run_config_file(os.fspath(config))
    if not isinstance(values := found.to_dict() if hasattr(found, "to_dict") else found, Mapping):
        raise SpecjaxError(f"the config is a {type(found).__name__}; give a ConfigDict")
    return folder, dict(values)


def _run_config_file(name: str) -> Any:
    """What `get_config()` gives. As in ml-collections, `file.py:text` passes it an argument."""
    source, colon, argument = name.partition(".py:")
    source = str(Path(os.path.expanduser(source + ".py" * bool(colon))))
    if not source.endswith(".py"):
        raise SpecjaxError(f"{name!r} is not a config; give a Python file that defines get_config()")
    try:
        if not hasattr(module := import_file(Path(source)), "get_config"):
            raise SpecjaxError(f"{source!r} has no get_config(); define one that returns a ConfigDict")
        return module.get_config(argument) if colon else module.get_config()
    except Exception as error:
        raise explained_failure(source, error) from None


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
