"""A JSON schema as a regex whose every match is valid. A keyword that cannot be kept to is refused.

outlines-core gives the regexes of plain numbers. Its own translation of whole schemas passes over keywords.
"""

import contextlib
import json
from typing import Any, NoReturn

from outlines_core.json_schema import BOOLEAN, INTEGER, NULL, NUMBER
from pydantic.json_schema import GenerateJsonSchema

from specjax.api.grammars import patterns
from specjax.api.grammars.alternatives import DEEPEST, KEYWORDS, RIVALS, TAGS, Alternatives, member, refuse
from specjax.utils.errors import SpecjaxError, explained
from specjax.utils.files import Json

# How deep a value nests that is left open, and one that is the whole answer. Each level multiplies states.
FREE_DEPTH, FREE_ANSWER_DEPTH = 2, 4
_COMMA, _COLON = ", ?", ": ?"
# Unicode's planes from 4 up hold no letters, and would add states to each character that is counted.
_CHARACTER = r'(?:[^"\\\x00-\x1F\x7F\x{40000}-\x{10FFFF}]|\\["\\/bfnrt])'


class _WithNumberedKeys(GenerateJsonSchema):
    """pydantic's own schema of `dict[int, ...]` allows any key, though the model does not."""

    def dict_schema(self, schema: Any) -> Json:
        found, keys = super().dict_schema(schema), schema.get("keys_schema", {})
        if keys.get("type") in ("int", "float"):
            found["propertyNames"] = {"pattern": regex_of(self.generate_inner(keys))}
        return found


def regex_of(schema: object) -> str:
    """`schema` is a dict, its JSON, or a pydantic model."""
    with explained("json_schema is not JSON", "give a dict", TypeError, ValueError, RecursionError):
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema(schema_generator=_WithNumberedKeys)
        root = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    with explained("json_schema is not a valid schema", "mend it"):
        root = _unwrapped(root)
        free = FREE_ANSWER_DEPTH if root == {"type": "object"} else FREE_DEPTH
        return _Translation(root).value(root, "#", free)


def _unwrapped(root: Any) -> Any:
    """The schema within OpenAI's `response_format`."""
    if not isinstance(root, dict):
        return root
    if root.get("type") == "json_schema":
        root = root.get("json_schema", {key: x for key, x in root.items() if key != "type"})
    if root.keys() - {"name", "description", "strict"} == {"schema"}:
        return root["schema"]
    return {"type": "object"} if root == {"type": "json_object"} else root


class _Impossible(SpecjaxError):
    """A part that allows no value. The whole may do without it."""


def _impossible(where: str, cause: str = "it allows no value") -> NoReturn:
    refuse(where, cause, "change that", _Impossible)


def _either(options: list[str], where: str) -> str:
    return f"(?:{'|'.join(options)})" if options else _impossible(where)


def _json(value: object) -> str:
    return patterns.literal(json.dumps(value, ensure_ascii=False))


def _kinds(rules: Json, free: int) -> list[str]:
    """With no `type`, those that the keywords are about."""
    implied = [kind for kind, keys in KEYWORDS.items() if keys & rules.keys()]
    anything = [kind for kind in KEYWORDS if free > 0 or kind not in ("object", "array")]
    kinds = rules.get("type", implied or anything)
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def _times(least: int, most: int | None) -> str:
    return f"{{{max(least, 0)},{'' if most is None else most}}}"


def _repeated(item: str, least: int, most: int | None) -> str:
    return f"(?:{item}(?:{_COMMA}{item}){_times(least - 1, most and most - 1)}){'' if least else '?'}"


def _some_of(members: list[str], is_required: list[bool]) -> str:
    """At least one, in order. Halving keeps many optional members from making a quadratic regex."""
    if not (half := len(members) // 2):
        return members[0]
    pairs = zip(members[half:], is_required[half:], strict=True)
    later = "".join(f"(?:{_COMMA}{x}){'' if is_needed else '?'}" for x, is_needed in pairs)
    regex = _some_of(members[:half], is_required[:half]) + later
    return regex if any(is_required[:half]) else f"(?:{regex}|{_some_of(members[half:], is_required[half:])})"


class _Translation:
    def __init__(self, root: Any) -> None:
        self._alternatives, self._work = Alternatives(root), 0

    def value(self, schema: Any, where: str, free: int, depth: int = 0) -> str:
        """A value that the schema leaves open nests at most `free` deep."""
        options: list[str] = []
        failures = []
        for rules in self._alternatives.of(schema, where, depth):
            if "enum" in rules:
                options += map(_json, self._alternatives.listed(rules))
                continue
            for kind in _kinds(rules, free):
                try:
                    told_apart = self._told_apart(kind, rules, where, depth)
                    options.append(self._of_type(kind, told_apart, where, free, depth + 1))
                except _Impossible as error:
                    failures.append(error)
                if sum(map(len, options)) > patterns.LONGEST or self._work > DEEPEST * patterns.LONGEST:
                    cause = f"it makes a regex of over {patterns.LONGEST:,} characters"
                    refuse(where, cause, "give a smaller one")
        if failures and not options:
            raise failures[0]
        self._work += sum(map(len, options))
        return _either(options, where)

    def _told_apart(self, kind: str, rules: Json, where: str, depth: int) -> Json:
        """An option of `oneOf` always writes its constants, though they may have defaults."""
        if not rules.get(RIVALS):
            return rules
        members = rules.get("properties", {}).items()
        constants = [name for name, x in members if isinstance(x, dict) and "const" in x]
        rules = rules | {"type": [kind], TAGS: [*rules.get(TAGS, []), *constants]}
        if not all(self._alternatives.excludes(rules, rival, where, depth) for rival in rules[RIVALS]):
            refuse(where, "'oneOf' is not supported with options that may overlap", "use anyOf")
        return rules

    def _of_type(self, kind: str, rules: Json, where: str, free: int, depth: int) -> str:
        if kind == "object":
            return rf"\{{{self._members(rules, where, free, depth)}\}}"
        if kind == "array":
            return rf"\[{self._items(rules, where, free, depth)}\]"
        own = {key: rules[key] for key in KEYWORDS[kind] & rules.keys()}
        if kind == "string":
            return _string(own, where)
        return {"boolean": BOOLEAN, "null": NULL}.get(kind) or _number(own, kind == "integer", where)

    def _members(self, rules: Json, where: str, free: int, depth: int) -> str:
        """In the schema's order. Others than those it names come only if it names none."""
        required = [*rules.get("required", []), *rules.get(TAGS, [])]
        keys = {"allOf": [{"type": "string"}, rules.get("propertyNames", True)]}
        names = list(dict.fromkeys([*rules.get("properties", {}), *required]))
        if not rules.get("properties"):
            sorts = self._alternatives.of(keys, where, depth)
            if all("enum" in each for each in sorts):  # so each can come once
                if not (listed := [name for each in sorts for name in self._alternatives.listed(each)]):
                    refuse(where, "propertyNames allows no text", "give names as strings")
                names = list(dict.fromkeys(listed + names))
            elif not names:
                with contextlib.suppress(_Impossible):
                    key = self.value(keys, f"{where}/propertyNames", 0, depth)
                    value = self.value(member(rules, ""), f"{where}/additionalProperties", free - 1, depth)
                    return _repeated(key + _COLON + value, 0, None)
        members = {}
        for name in names:
            with contextlib.suppress(*[_Impossible] * (name not in required)):
                if not self._alternatives.allows(keys, name):
                    _impossible(where, f"propertyNames forbids {name!r:.80}")
                members[name] = self.value(member(rules, name), f"{where}/properties/{name}", free, depth)
        if not members:
            return ""
        regex = _some_of([_json(x) + _COLON + members[x] for x in members], [x in required for x in members])
        return f"(?:{regex}){'' if required else '?'}"

    def _items(self, rules: Json, where: str, free: int, depth: int) -> str:
        """A tuple is written whole, and goes on only if the schema says how, or that it must."""
        least, most = rules.get("minItems", 0), rules.get("maxItems")
        if most is not None and least > most:
            _impossible(where, "minItems and maxItems allow no such array")
        first: list[str] = []
        try:
            for each in rules.get("prefixItems", [])[:most]:
                first.append(self.value(each, f"{where}/prefixItems", free, depth))
            if len(first) != most and (not first or "items" in rules or least > len(first)):
                item = self.value(rules.get("items", True), f"{where}/items", free - 1, depth)
                if not first:
                    return _repeated(item, least, most)
                first[-1] += f"(?:{_COMMA}{item}){_times(least - len(first), most and most - len(first))}"
        except _Impossible:
            if len(first) < least:
                raise
        return _COMMA.join(first)


def _string(rules: Json, where: str) -> str:
    if "pattern" in rules:
        if len(rules) > 1:
            refuse(where, f"{' and '.join(sorted(rules))} are not supported together", "give a pattern alone")
        return f'"(?:{patterns.within_string(rules["pattern"])})"'
    least, most = rules.get("minLength", 0), rules.get("maxLength")
    if "format" not in rules:
        if most is not None and most < least:
            _impossible(where, "minLength and maxLength allow no such string")
        return f'"{_CHARACTER}{_times(least, most)}"'
    regex, shortest, longest = patterns.FORMATS[rules["format"]]
    if least > shortest or (most is not None and most < longest):
        refuse(where, f"this format takes {shortest} to {longest} characters", "allow those")
    return f'"{regex}"'


def _number(bounds: Json, is_integer: bool, where: str) -> str:
    regex = INTEGER if is_integer else NUMBER
    if bounds in ({}, {"minimum": 0}):
        return regex.replace("(-)?", "", 1) if bounds else regex
    if not (options := patterns.numbers_within(bounds, is_integer)):
        keys = " and ".join(sorted(bounds))
        _impossible(where, f"it allows no value of at most {patterns.DIGITS} digits by its {keys}")
    return _either(options, where)
