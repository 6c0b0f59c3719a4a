"""The base of every config, and the types of its keys. A mistake becomes a one-line SpecjaxError."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Self, TypeVar

import pydantic
from ml_collections import ConfigDict
from pydantic import BeforeValidator, StrictBool

from specjax.utils import values
from specjax.utils.errors import SpecjaxError, brief, suggestion

T = TypeVar("T")
_KEY = "<key>"  # a type does not know the key that it is used for
_REMEDIES = {"bool_type": "give True or False", "model_type": "give a dict of that section's keys"}


class _ConfigDict(ConfigDict):
    """A dict that is a key's value may have dots in its names, as in {"slack 0.5": part}."""

    def __setitem__(self, key: str, value: object) -> None:
        if isinstance(value, dict) and any("." in str(name) for name in value):
            value = ConfigDict(value, type_safe=False, allow_dotted_keys=True)
        super().__setitem__(key, value)


class Config(pydantic.BaseModel):
    """A key whose type is another `Config` is a section. `Literal` gives a choice among names."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, validate_default=True, arbitrary_types_allowed=True
    )

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """A section's are a dict."""
        found = {name: field.default for name, field in cls.model_fields.items()}
        kinds = {name: x.annotation for name, x in cls.model_fields.items() if isinstance(x.annotation, type)}
        return found | {name: kind.defaults() for name, kind in kinds.items() if issubclass(kind, Config)}

    @classmethod
    def default_config(cls) -> ConfigDict:
        found = cls.defaults()
        sections = {key: ConfigDict(x, type_safe=False) for key, x in found.items() if isinstance(x, dict)}
        return _ConfigDict(found | sections, type_safe=False)

    @classmethod
    def read(cls, given: Mapping[str, Any], overrides: Mapping[str, Any], **context: object) -> Self:
        """The defaults as changed by `given`, and then by `overrides`. Keys may have dots.

        Validators find `context` in their `info.context`, and may raise a SpecjaxError themselves.
        """
        merged = cls.defaults()
        sections = {name for name, value in merged.items() if isinstance(value, dict)}
        known = dict(_dotted(merged, sections))
        for key, value in [*_dotted(given, sections), *_dotted(overrides, sections)]:
            outer, dot, inner = key.partition(".")
            # A key whose default is None may be given a dict, an item at a time.
            if key not in known and not (outer in known and known[outer] is None):
                inside = [name for name in known if name.endswith(f".{key}") or name.startswith(f"{key}.")]
                remedy = f"did you mean {inside[0]!r}?" if inside else suggestion(key, known)
                raise SpecjaxError(f"the config has no key {key!r}; {remedy}")
            earlier = merged[outer] if isinstance(merged[outer], Mapping) else {}
            merged[outer] = {**earlier, inner: value} if dot else value
        try:
            return cls.model_validate(merged, context=context)
        except pydantic.ValidationError as error:
            raise SpecjaxError(_explanation(error.errors()[0])) from None


def _dotted(config: Mapping[str, Any], sections: set[str]) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if name in sections and isinstance(value, Mapping):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield str(name), value


def _explanation(error: Mapping[str, Any]) -> str:
    key = ".".join(name for name in error["loc"] if isinstance(name, str) and name != "[key]")
    if error["type"] == "value_error":
        return str(error["ctx"]["error"]).replace(_KEY, key, 1)
    remedy = _REMEDIES.get(error["type"], brief(ValueError(error["msg"])).lower())
    if error["type"] == "literal_error":
        remedy = suggestion(str(error["input"]), re.findall(r"'([^']*)'", error["ctx"]["expected"]))
    return f"{key} is {error['input']!r:.80}; {remedy}"


def default(value: object) -> Any:
    """A default as a user would write it, which the key's type then converts."""
    return value


def check(function: Callable[[str, Any], Any]) -> BeforeValidator:
    """A check in the style of `utils.values`: it takes the key and the value, and raises a SpecjaxError."""

    def validate(value: object) -> Any:
        try:
            return function(_KEY, value)
        except SpecjaxError as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validate)


def whole(least: int, most: float = math.inf) -> BeforeValidator:
    """As in `Annotated[int, whole(1, 16)]`."""
    return check(lambda key, value: values.checked_number(key, value, (True, least, most)))


def number(least: float, most: float) -> BeforeValidator:
    return check(lambda key, value: values.checked_number(key, value, (False, least, most)))


def _dict_like(example: str) -> BeforeValidator:
    def checked(key: str, value: object) -> object:
        if not isinstance(value, Mapping | None):
            raise SpecjaxError(f"{key} is {value!r:.80}; give a dict like {example}")
        return value

    return check(checked)


Flag = StrictBool
Text = Annotated[str, check(values.text)]  # a path is taken too
Count = Annotated[int, whole(1)]
Positive = Annotated[float, number(1e-9, 1e9)]
Share = Annotated[float, number(0, 1)]
Maybe = Annotated[T | None, BeforeValidator(lambda x: None if values.is_none(x) else x)]  # or "none"
CountOrAll = Annotated[Maybe[Count], BeforeValidator(lambda x: None if str(x).lower() == "all" else x)]
Listed = Annotated[tuple[T, ...], check(values.listed)]  # one value stands for a list of one
_NONE_AS_EMPTY = BeforeValidator(lambda x: x or {})
Renaming = Annotated[dict[Text, Text], _NONE_AS_EMPTY, _dict_like("{'writing': 'conversation'}")]
MeshSizes = Annotated[Any, _dict_like("{'data': 1, 'model': 4}")]  # checked later, against the devices
