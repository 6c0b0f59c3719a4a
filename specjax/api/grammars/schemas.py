"""A JSON schema as a regex whose every match is valid. A keyword that cannot be kept to is refused.

outlines-core spells plain strings and numbers. Its own translation of whole schemas passes over keywords.
"""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from outlines_core import json_schema as spelling

from specjax.api.grammars import numbers, patterns
from specjax.api.grammars.formats import FORMATS
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

DEEPEST, FREE_DEPTH = 32, 2
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions", "example"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": set(),
    "null": set(),
}
_TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool, "null": type(None)}
_COMMA, _COLON = ", ?", ": ?"


def regex_of(schema: object) -> str:
    """`schema` is a dict, its JSON, or a pydantic model."""
    try:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        root = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise SpecjaxError(f"json_schema is not JSON ({brief(error)}); give a dict") from None
    try:
        root = _unwrapped(root)
        return _Translation(root).value(root, "#", FREE_DEPTH)
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
        raise SpecjaxError(f"json_schema is not a valid schema ({brief(error)}); mend it") from None


def _unwrapped(root: Any) -> Any:
    """The schema within OpenAI's `response_format`."""
    if isinstance(root, dict) and root.keys() == {"type", "json_schema"}:
        root = root["json_schema"]
    is_named = isinstance(root, dict) and root.keys() - {"name", "description", "strict"} == {"schema"}
    return root["schema"] if is_named else root


def _is_note(key: str) -> bool:
    return key in _NOTES or key.startswith("x-")


def _refuse(where: str, cause: str, remedy: str = "leave that out") -> NoReturn:
    raise SpecjaxError(f"json_schema, at {where!r:.80}: {cause}; {remedy}")


def _either(options: list[str], where: str) -> str:
    return f"(?:{'|'.join(options)})" if options else _refuse(where, "it allows no value", "allow one")


def _json(value: object) -> str:
    return patterns.literal(json.dumps(value, ensure_ascii=False))


def _is_of(value: object, kind: str) -> bool:
    return type(value) in ((int, float) if kind == "number" else (_TYPES[kind],))


def _repeated(item: str, least: int, most: int | None) -> str:
    more = f"(?:{_COMMA}{item}){{{max(least - 1, 0):d},{'' if most is None else f'{most - 1:d}'}}}"
    return "" if most == 0 else f"(?:{item}{more}){'' if least else '?'}"


def _some_of(members: list[str], is_required: list[bool]) -> str:
    """At least one, in order. Halving keeps many optional members from making a quadratic regex."""
    if not (half := len(members) // 2):
        return members[0]
    pairs = zip(members[half:], is_required[half:], strict=True)
    later = "".join(f"(?:{_COMMA}{x}){'' if is_needed else '?'}" for x, is_needed in pairs)
    regex = _some_of(members[:half], is_required[:half]) + later
    return regex if any(is_required[:half]) else f"(?:{regex}|{_some_of(members[half:], is_required[half:])})"


class _Translation:
    def __init__(self, root: Json) -> None:
        self._root, self._depth, self._work = root, 0, 0

    def value(self, schema: Any, where: str, free: int) -> str:
        """A value that the schema leaves open nests at most `free` deep."""
        self._depth += 1
        if self._depth > DEEPEST:
            _refuse(
                where, f"it refers to itself, or nests more than {DEEPEST} deep", "spell out a few levels"
            )
        if schema is not True and not isinstance(schema, Mapping):
            _refuse(where, f"{schema!r:.80} is not a schema", "give a dict")
        rules = {} if schema is True else {key: x for key, x in schema.items() if not _is_note(key)}
        regex = self._of_rules(rules, where, free)
        self._depth, self._work = self._depth - 1, self._work + len(regex)
        if len(regex) > patterns.LONGEST or self._work > DEEPEST * patterns.LONGEST:
            _refuse(where, f"it makes a regex of over {patterns.LONGEST:,} characters", "give a smaller one")
        return regex

    def _of_rules(self, rules: Json, where: str, free: int) -> str:
        if rules.keys() == {"$ref"}:
            return self.value(self._referred(rules["$ref"], where), rules["$ref"], free)
        if rules.keys() == {"allOf"} and len(rules["allOf"]) == 1:
            return self.value(rules["allOf"][0], f"{where}/allOf", free)
        if rules.keys() in ({"anyOf"}, {"oneOf", "discriminator"}):
            key = "anyOf" if "anyOf" in rules else "oneOf"
            return _either([self.value(each, f"{where}/{key}", free) for each in rules[key]], where)

        implied = [kind for kind, keys in _KEYWORDS.items() if keys & rules.keys()][:1]
        anything = [
            kind for kind in _KEYWORDS if kind != "integer" and (free > 0 or kind not in ("object", "array"))
        ]
        kinds = rules.get("type", implied or anything)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if unknown := [kind for kind in kinds if kind not in _KEYWORDS]:
            _refuse(where, f"there is no type {unknown[0]!r:.80}", f"choose from {', '.join(_KEYWORDS)}")
        listing = [key for key in ("enum", "const") if key in rules]
        if others := rules.keys() - {"type", *(listing or (key for x in kinds for key in _KEYWORDS[x]))}:
            remedy = "use anyOf" if "oneOf" in others else "leave it out"
            _refuse(where, f"{min(others)!r:.80} is not supported here", remedy)
        if listing:
            values = rules["enum"] if "enum" in rules else [rules["const"]]
            values = [x for x in values if _json(x) == _json(rules.get("const", x))]
            return _either([_json(x) for x in values if any(_is_of(x, kind) for kind in kinds)], where)
        return _either([self._of_type(kind, rules, where, free) for kind in kinds], where)

    def _referred(self, reference: str, where: str) -> object:
        first, *steps = reference.split("/")
        if first != "#":
            _refuse(where, f"{reference!r:.80} is outside the schema", "put it under $defs")
        found = self._root
        for step in steps:
            found = found[step.replace("~1", "/").replace("~0", "~")]
        return found

    def _of_type(self, kind: str, rules: Json, where: str, free: int) -> str:
        if kind == "object":
            return rf"\{{{self._members(rules, where, free)}\}}"
        if kind == "array":
            return rf"\[{self._items(rules, where, free)}\]"
        if kind == "string":
            return _string({key: rules[key] for key in _KEYWORDS[kind] & rules.keys()}, where)
        return {"boolean": spelling.BOOLEAN, "null": spelling.NULL}.get(kind) or _number(kind, rules, where)

    def _members(self, rules: Json, where: str, free: int) -> str:
        """In the schema's order. Others than those it names come only if it names none."""
        required, others = rules.get("required", []), rules.get("additionalProperties", True)
        named = rules.get("properties", {})
        named = named | {name: others for name in required if name not in named}
        if not named and others is not False:
            value = self.value(others, f"{where}/additionalProperties", free - 1)
            return _repeated(spelling.STRING + _COLON + value, 0, None)
        members = [_json(x) + _COLON + self.value(named[x], f"{where}/properties/{x}", free) for x in named]
        if not members:
            return ""
        is_required = [name in required for name in named]
        return f"(?:{_some_of(members, is_required)}){'' if any(is_required) else '?'}"

    def _items(self, rules: Json, where: str, free: int) -> str:
        least, most = rules.get("minItems", 0), rules.get("maxItems")
        count = len(rules["prefixItems"]) if "prefixItems" in rules else least
        if count < least or (most is not None and count > most):
            _refuse(where, "minItems and maxItems allow no such array", "change them")
        if "prefixItems" in rules:
            return _COMMA.join(
                self.value(each, f"{where}/prefixItems", free) for each in rules["prefixItems"]
            )
        return _repeated(self.value(rules.get("items", True), f"{where}/items", free - 1), least, most)


def _string(rules: Json, where: str) -> str:
    if "pattern" in rules:
        if len(rules) > 1:
            _refuse(
                where, f"{' and '.join(sorted(rules))} are not supported together", "give a pattern alone"
            )
        return f'"(?:{patterns.within_string(rules["pattern"])})"'
    least, most = rules.get("minLength", 0), rules.get("maxLength")
    if "format" not in rules:
        if most is not None and most < least:
            _refuse(where, "minLength and maxLength allow no such string", "change them")
        repeats = f"{least:d}," if most is None else f"{least:d},{most:d}"
        return f'"{spelling.STRING_INNER}{{{repeats}}}"'
    if (known := FORMATS.get(rules["format"])) is None:
        _refuse(where, f"the format {rules['format']!r:.80} is not supported", "give a pattern")
    if least > known.shortest or (most is not None and most < known.longest):
        _refuse(where, f"this format takes {known.shortest} to {known.longest} characters", "allow those")
    return f'"{known.regex}"'


def _number(kind: str, rules: Json, where: str) -> str:
    bounds = {key: rules[key] for key in _BOUNDS & rules.keys()}
    if wrong := [key for key, x in bounds.items() if not _is_of(x, "number")]:
        _refuse(where, f"{min(wrong)} is not a number", "give one")
    regex = spelling.INTEGER if kind == "integer" else spelling.NUMBER
    if bounds in ({}, {"minimum": 0}):
        return regex.replace("(-)?", "", 1) if bounds else regex
    return _either(numbers.within(bounds, kind == "integer"), where)
