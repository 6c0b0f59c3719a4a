"""A JSON schema as alternatives, each a flat set of rules with no `$ref`, `allOf`, `anyOf` or `oneOf`."""

import json
import re
from itertools import product
from typing import Any, NoReturn

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from specjax.api.grammars.patterns import FORMATS
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

DEEPEST, MOST_STEPS = 32, 100_000
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "propertyNames"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": BOUNDS,
    "integer": BOUNDS,
    "boolean": set(),
    "null": set(),
}
# What `oneOf` leaves in an option's rules: the schemas that a value must fail, and the members that tell.
RIVALS, TAGS = "x-rivals", "x-tags"

_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_NOTES |= {"$schema", "$id", "$anchor", "$comment", "$defs", "definitions", "example"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength"}
_SUBSCHEMAS = {"items", "additionalProperties", "propertyNames"}
_FORMS: dict[str, tuple[str, tuple[type, ...]]] = {
    **dict.fromkeys(BOUNDS | _COUNTS, ("a number", (int, float))),
    **dict.fromkeys(_SUBSCHEMAS, ("a schema", (dict, bool))),
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), ("a list", (list,))),
    **dict.fromkeys(("properties", "discriminator"), ("a dict", (dict,))),
    **dict.fromkeys(("$ref", "pattern", "format"), ("text", (str,))),
    "type": ("a name or a list", (str, list)),
}


def refuse(where: str, cause: str, remedy: str, error: type[SpecjaxError] = SpecjaxError) -> NoReturn:
    raise error(f"json_schema, at {where!r:.80}: {cause}; {remedy}")


def member(rules: Json, name: str) -> Any:
    return rules.get("properties", {}).get(name, rules.get("additionalProperties", True))


class Alternatives:
    """Of the parts of one schema."""

    def __init__(self, root: Any) -> None:
        # An empty registry fetches nothing.
        self._validator, self._steps = Draft202012Validator(root, registry=Registry()), 0
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        inner = [x for key, x in root.items() if key != "$id"] if isinstance(root, dict) else []
        self._has_inner_id = bool(re.search(r'"\$id": "[^#]', json.dumps(inner)))

    def _step(self, where: str, depth: int = 0) -> None:
        self._steps += 1
        if depth > DEEPEST:
            refuse(where, f"it refers to itself, or nests more than {DEEPEST} deep", "spell out a few levels")
        if self._steps > MOST_STEPS:
            refuse(where, "its options combine in too many ways", "give a smaller one")

    def allows(self, schema: Any, value: object) -> bool:
        self._step("#")
        return self._validator.evolve(schema=schema).is_valid(value)

    def of(self, schema: Any, where: str, depth: int) -> list[Json]:
        self._step(where, depth)
        if isinstance(schema, bool):
            return [{}] if schema else []
        rules = _checked(schema, where)
        parts = [[{"enum": [rules.pop("const")]}]] if "const" in rules else []
        if "$ref" in rules:
            reference = rules.pop("$ref")
            parts.append(self.of(self._referred(reference, where), reference, depth + 1))
        if "discriminator" in rules:
            rules[TAGS] = [rules.pop("discriminator")["propertyName"]]
        parts += [self.of(each, f"{where}/allOf", depth + 1) for each in rules.pop("allOf", [])]
        for key in sorted(rules.keys() & {"anyOf", "oneOf"}):
            options, found = rules.pop(key), []
            for at, option in enumerate(options):
                rivals = {RIVALS: options[:at] + options[at + 1 :]} if key == "oneOf" else {}
                found += [_both(x, rivals, where) for x in self.of(option, f"{where}/{key}", depth + 1)]
            parts.append(found)
        found = []
        for chosen in product(*parts):
            found.append(rules)
            for each in chosen:
                self._step(where)
                found[-1] = _both(found[-1], each, where)
        return found

    def _referred(self, reference: str, where: str) -> object:
        if self._has_inner_id:
            refuse(where, "'$ref' is not supported where an inner schema has an '$id'", "leave the $id out")
        try:
            return self._resolver.lookup(reference).contents
        except Unresolvable:
            cause = f"the $ref {reference!r:.80} is outside the schema, or missing"
            refuse(where, cause, "put it under $defs")

    def listed(self, rules: Json) -> list[Any]:
        """Those of an `enum` that the other rules allow."""
        others = {key: x for key, x in rules.items() if key != "enum"}
        values = [x for x in rules["enum"] if self.allows(others, x)]
        return [x for x in values if not any(self.allows(rival, x) for rival in rules.get(RIVALS, []))]

    def excludes(self, rules: Json, rival: Any, where: str, depth: int) -> bool:
        """Is it sure that nothing which is written under `rules` is valid under `rival`?"""
        if "enum" in rules:
            return not any(self.allows(rival, x) for x in self.listed(rules))
        for kind, other in product(rules.get("type", KEYWORDS), self.of(rival, where, depth)):
            kinds = ["number", "integer"] if kind == "number" else [kind]
            is_listed = "enum" not in other or any(self.allows({"type": kind}, x) for x in other["enum"])
            may_meet = is_listed and _common_types(kinds, other.get("type", KEYWORDS))
            if may_meet and not (kind == "object" and self._differs_in_a_member(rules, other, where, depth)):
                return False
        return True

    def _differs_in_a_member(self, rules: Json, other: Json, where: str, depth: int) -> bool:
        required = [*rules.get("required", []), *rules.get(TAGS, [])]
        if rules.get("properties") and {*other.get("required", [])} - {*required, *rules["properties"]}:
            return True
        return any(
            all(
                self.excludes(each, member(other, name), where, depth + 1)
                for each in self.of(member(rules, name), where, depth + 1)
            )
            for name in (*required, *other.get("required", []))
        )


def _checked(schema: object, where: str) -> Json:
    if not isinstance(schema, dict):
        refuse(where, f"{schema!r:.80} is not a schema", "give a dict")
    rules = {key: x for key, x in schema.items() if key not in _NOTES and not key.startswith("x-")}
    if rules.get("uniqueItems") is False:
        del rules["uniqueItems"]
    for key, value in rules.items():
        if key not in _FORMS and key != "const":
            refuse(where, f"{key!r:.80} is not supported", "leave it out")
        if key in _FORMS and type(value) not in _FORMS[key][1]:
            refuse(where, f"{key} is not {_FORMS[key][0]}", "write it as in JSON Schema 2020-12")
        if key in _COUNTS and (value < 0 or value % 1):
            refuse(where, f"{key} is {value}", "give a whole number from 0 up")
    if not all(isinstance(name, str) for name in rules.get("required", [])):
        refuse(where, "required is not a list of names", "put each in quotes")
    if "format" in rules and rules["format"] not in FORMATS:
        refuse(where, f"the format {rules['format']!r:.80} is not supported", "give a pattern or bounds")
    if isinstance(rules.get("type"), str):
        rules["type"] = [rules["type"]]
    if unknown := [kind for kind in rules.get("type", []) if kind not in KEYWORDS]:
        refuse(where, f"there is no type {unknown[0]!r:.80}", f"choose from {', '.join(KEYWORDS)}")
    return {key: int(x) if key in _COUNTS else x for key, x in rules.items()}


def _common_types(first: Any, second: Any) -> list[str]:
    both = [{*kinds, *["integer"] * ("number" in kinds)} for kinds in (first, second)]
    return [kind for kind in KEYWORDS if kind in both[0] & both[1]]


def _both(first: Json, second: Json, where: str) -> Json:
    """The rules for what both allow."""
    rules = first | second
    for key in sorted(first.keys() & second.keys() - {"properties"}):
        one, other = first[key], second[key]
        if key in ("required", RIVALS, TAGS):
            rules[key] = one + other
        elif key in BOUNDS | _COUNTS:
            rules[key] = max(one, other) if "min" in key.lower() else min(one, other)
        elif key in _SUBSCHEMAS:
            rules[key] = _all_of(one, other)
        elif key == "type":
            rules[key] = _common_types(one, other)
        elif key == "enum":
            rules[key] = list(filter(Draft202012Validator({"enum": other}).is_valid, one))
        elif json.dumps(one) != json.dumps(other):
            refuse(where, f"{key!r} is given twice for one value, which is not supported", "give it once")
    if "prefixItems" in rules:
        rests = [x.get("items", True) for x in (first, second) if "prefixItems" not in x]
        rules["prefixItems"] = [_all_of(each, *rests) for each in rules["prefixItems"]]
    if "properties" in rules:
        names = first.get("properties", {}) | second.get("properties", {})
        rules["properties"] = {name: _all_of(member(first, name), member(second, name)) for name in names}
    return rules


def _all_of(*schemas: Any) -> Any:
    binding = [each for each in schemas if each is not True]
    return binding[0] if len(binding) == 1 else {"allOf": binding}
