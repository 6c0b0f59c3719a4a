"""A config's targets, drafts, verifiers and gammas, by the names that results give them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator, ValidationInfo

from specjax.core.protocols import Drafter, Model, Policy, Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.runs.parts import name_of
from specjax.study.cells import AUTO, PLAIN
from specjax.utils import user_code
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.values import checked_gamma, listed, text

Name = str | int  # a fixed gamma is its own name
_RESERVED = {"verifier": (PLAIN, AUTO, *VERIFIERS), "gamma": (PLAIN, AUTO), "draft": (PLAIN,), "target": ()}


def _verifier(name: object) -> str:
    if (name := text("verifier", name)) not in (*VERIFIERS, AUTO):
        raise SpecjaxError(f"verifier is {name!r}; {suggestion(name, [AUTO, *VERIFIERS, 'FILE.py:NAME'])}")
    return name


_KINDS: dict[str, tuple[Any, Callable[[Any], Name]]] = {  # a user's part, and the check of any other value
    "target": (Model, lambda name: text("target", name)),
    "draft": (Drafter, lambda name: PLAIN if name is None else text("draft", name)),
    "verifier": (Verifier, _verifier),
    "gamma": (Policy, checked_gamma),
}


def _part(key: str, item: object, folder: Path) -> tuple[Name, Any]:
    """Its name if it is given none, and the part: an object, or what `specjax.load` knows by name."""
    kind, built_in = _KINDS[key]
    if isinstance(item, type):
        raise SpecjaxError(f"{key} is the class {item.__name__}; give an instance, {item.__name__}()")
    if isinstance(item, kind):
        return name_of(item), item
    if isinstance(item, str | Path):
        if (name := str(item)).endswith(".py"):
            raise SpecjaxError(f"{key} is the file {name!r}; name the class in it too, as {name}:NAME")
        if user_code.names_code(name):
            return name, user_code.import_instance(name, kind, folder)
    return built_in(item), built_in(item)


def _by_name(value: object, info: ValidationInfo) -> dict[Name, Any]:
    key, folder = info.field_name or "", (info.context or {})["folder"]
    parts: dict[Name, Any] = {}
    if isinstance(value, Mapping):
        for name in listed(key, list(value)):
            parts[name] = _part(key, value[name], folder)[1]
            if (
                not isinstance(name, str)
                or not name.strip()
                or (name in _RESERVED[key] and parts[name] != name)
            ):
                raise SpecjaxError(f"{key} has a part named {name!r:.80}; give it a name of its own, as text")
        return parts
    for item in listed(key, value):
        name, part = _part(key, item, folder)
        if part is item and not isinstance(part, str | int):  # objects of one class are numbered
            twins = sum(name_of(other) == name for other in parts.values())
            name = f"{name} {twins + 1}" if twins else name
        parts[name] = part
    return parts


BY_NAME = BeforeValidator(_by_name)
