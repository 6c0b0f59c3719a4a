"""The base of every config, and the types of its keys. A mistake becomes a one-line SpecjaxError."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, TypeVar

import pydantic
from ml_collections import ConfigDict
from pydantic import BeforeValidator, StrictBool

from specjax.inputs import config_files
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
        found = {}
        for name, field in cls.model_fields.items():
            kind = field.annotation
            found[name] = (
                kind.defaults() if isinstance(kind, type) and issubclass(kind, Config) else field.default
            )
        return found

    @classmethod
    def default_config(cls) -> ConfigDict:
        found = cls.defaults()
        sections = {key: ConfigDict(x, type_safe=False) for key, x in found.items() if isinstance(x, dict)}
        return _ConfigDict(found | sections, type_safe=False)

    @classmethod
    def read(cls, given: Mapping[str, Any], overrides: Mapping[str, Any], **context: object) -> Self:
        """The defaults as changed by `given`, and then by `overrides`, whose keys may have dots."""
        return cls.checked(config_files.resolve(cls.defaults(), given, overrides), **context)

    @classmethod
    def checked(cls, resolved: Mapping[str, Any], **context: object) -> Self:
        """Validators find `context` in their `info.context`, and may raise a SpecjaxError themselves."""
        try:
            return cls.model_validate(resolved, context=context)
        except pydantic.ValidationError as error:
            raise SpecjaxError(_explanation(error.errors()[0])) from None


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


Flag = StrictBool
Text = Annotated[str, check(values.text)]  # a path is taken too
Count = Annotated[int, whole(1)]
Positive = Annotated[float, number(1e-9, 1e9)]
Share = Annotated[float, number(0, 1)]
Maybe = Annotated[T | None, BeforeValidator(lambda x: None if values.is_none(x) else x)]  # or "none"
CountOrAll = Annotated[int | None, check(values.count_or_all)]
Listed = Annotated[tuple[T, ...], check(values.listed)]  # one value stands for a list of one
Renaming = Annotated[dict[str, str], check(values.renaming)]
MeshSizes = Annotated[Any, check(values.mesh_sizes)]  # the sizes are checked against the devices
