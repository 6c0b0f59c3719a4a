"""A JSON schema as a regex whose every match is valid. A keyword that cannot be kept to is refused.

Strings and numbers are spelt by outlines-core. Its own translation of whole schemas passes over keywords.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from outlines_core import json_schema as spelling

from specjax.api.grammars import patterns
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

DEEPEST, FREE_DEPTH, WIDEST_RANGE = 32, 2, 1000
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_NOTES |= {"$schema", "$id", "$comment", "$defs", "definitions"}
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
_FORMATS = ("date", "time", "date-time", "uuid")
_COMMA, _COLON = ", ?", ": ?"


def regex_of(schema: object) -> str:
    """`schema` is a dict, its JSON, or a pydantic model."""
    try:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        root = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise SpecjaxError(f"json_schema is not JSON ({brief(error)}); give a dict") from None
    try:
        return _Translation(root).value(root, "#", FREE_DEPTH)
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
        raise SpecjaxError(f"json_schema is not a valid schema ({brief(error)}); mend it") from None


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
        rules = {} if schema is True else {key: x for key, x in schema.items() if key not in _NOTES}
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
        listing = [key for key in ("enum", "const") if key in rules][:1]
        if others := rules.keys() - {"type", *(listing or (key for x in kinds for key in _KEYWORDS[x]))}:
            remedy = "use anyOf" if "oneOf" in others else "leave it out"
            _refuse(where, f"{min(others)!r:.80} is not supported here", remedy)
        if listing:
            values = rules["enum"] if "enum" in rules else [rules["const"]]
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
        later = [
            f"(?:{_COMMA}{x}){'' if name in required else '?'}"
            for name, x in zip(named, members, strict=True)
        ]
        openings = []
        for index, name in enumerate(named):  # any member up to the first required one may come first
            openings.append(members[index] + "".join(later[index + 1 :]))
            if name in required or sum(map(len, openings)) > patterns.LONGEST:
                return _either(openings, where)
        return _either([*openings, ""], where)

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
    if len(rules) > 1 and rules.keys() & {"pattern", "format"}:
        _refuse(where, f"{' and '.join(sorted(rules))} are not supported together", "give a pattern alone")
    if "pattern" in rules:
        return f'"(?:{patterns.within_string(rules["pattern"])})"'
    if rules.get("format", "date") not in _FORMATS:
        _refuse(where, f"the format {rules['format']!r:.80} is not supported", "give a pattern")
    return patterns.whole(spelling.build_regex_from_schema(json.dumps({"type": "string"} | rules)))


def _number(kind: str, rules: Json, where: str) -> str:
    bounds = {key: rules[key] for key in _BOUNDS & rules.keys()}
    regex = spelling.INTEGER if kind == "integer" else spelling.NUMBER
    if bounds in ({}, {"minimum": 0}):
        return regex.replace("(-)?", "", 1) if bounds else regex
    if kind == "integer":
        rounded = {"minimum": math.ceil, "exclusiveMinimum": lambda x: math.floor(x) + 1}
        rounded |= {"maximum": math.floor, "exclusiveMaximum": lambda x: math.ceil(x) - 1}
        lows, highs = (
            [rounded[key](x) for key, x in bounds.items() if key.endswith(end)] for end in ("nimum", "ximum")
        )
        if lows and highs and min(highs) - max(lows) <= WIDEST_RANGE:
            return _either([str(x) for x in range(max(lows), min(highs) + 1)], where)
        if not highs and max(lows) == 1:
            return "[1-9][0-9]*"
    remedy = (
        f"give minimum 0 alone, or for an integer minimum 1 alone or bounds at most {WIDEST_RANGE:,} apart"
    )
    return _refuse(where, "these bounds are not supported", remedy)
