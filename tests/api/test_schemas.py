"""Schemas as pydantic and people write them, and random ones: each is followed rightly, or refused."""

import enum
import json
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.api.grammars import patterns
from specjax.api.grammars.schemas import regex_of
from tests.api.test_grammars import allows, random_texts, table_of


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class BlackCat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class OtherCat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["white", "grey"] = "grey"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    barks: bool = True


Cat = Annotated[BlackCat | OtherCat, pydantic.Field(discriminator="coat")]
Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
ByFunction = Annotated[
    Annotated[BlackCat, pydantic.Tag("black")] | Annotated[int, pydantic.Tag("count")],
    pydantic.Discriminator(lambda x: x.get("coat") if isinstance(x, dict) else "count"),
]


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Pet, {"kind": "cat", "coat": "grey", "lives": 3}),
        (list[Pet | None], [{"kind": "puppy"}, None]),
        (ByFunction, {"kind": "cat", "coat": "black"}),
        (dict[Colour, bool], {"red": True, "blue": False}),
        (dict[int, bool], {"-12": True}),
        (dict[Annotated[float, pydantic.Field(gt=0, le=1)], bool], {"0.5": True}),
        (dict[Literal["a", "b"], bool], {"b": True}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], bool], {"ab": True}),
        (Annotated[Literal["ab", "abc"], pydantic.Field(max_length=2)], "ab"),
        (Annotated[str, pydantic.Field(pattern="^https://")], "https://example.org"),
        (Annotated[str, pydantic.Field(pattern=r"\]$")], "a [1]"),
        (Annotated[str, pydantic.Field(pattern=r'(?i)^c:\\+"\n$')], 'C:\\\\"\n'),
        (Annotated[float, pydantic.Field(gt=1e15, lt=1e15 + 1)], 1e15 + 0.5),
        (tuple[int, Colour], [1, "red"]),
    ],
)
def test_pydantic_takes_every_answer(kind, example):
    model = pydantic.create_model("Answer", value=(kind, ...))
    table = table_of(regex_of(model))
    for text in random_texts(table, 16):
        model.model_validate_json(text)
    assert allows(table, json.dumps({"value": example}))


def test_a_string_may_have_a_thousand_characters_in_any_script():
    table = table_of(regex_of({"type": "string", "maxLength": 1000}))
    text = "aéก한漢🙂\n!" * 125
    assert allows(table, json.dumps(text, ensure_ascii=False))
    assert not allows(table, json.dumps(text + "a", ensure_ascii=False))


def test_json_mode_gives_an_object_four_deep():
    table = table_of(regex_of({"type": "json_object"}))
    assert allows(table, json.dumps({"people": [{"name": "#1", "pets": ["cat"]}]}))
    assert not allows(table, "[]")


def tagged(name):
    return {"type": "object", "properties": {name: {"type": "null"}}, "required": [name]}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": ["a", "abc", 1], "maxLength": 2}, ["a", 1], ["abc"]),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, ["a", 1], [None]),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, 3]}]}, [1, 3], [2, 2.0]),
        ({"oneOf": [tagged("a"), tagged("b")]}, [{"a": None}, {"b": None}], [{"a": None, "b": None}]),
        ({"allOf": [tagged("a"), tagged("b")]}, [{"a": None, "b": None}], [{"a": None}]),
        ({"$ref": "#/$defs/a%20b", "maximum": 2, "$defs": {"a b": {"minimum": 1}}}, [1, 2], [0, 3]),
        ({"properties": {"a": False, "b": True}}, [{"b": 1}], [{"a": 1}]),
        ({"prefixItems": [{"const": 1}], "items": {"const": 2}, "maxItems": 2.0}, [[1, 2]], [[1, 2, 2], [2]]),
        ({"type": "json_schema", "name": "n", "schema": {"type": "null"}}, [None], [1]),
    ],
)
def test_keywords_hold_together(schema, valid, invalid):
    table = table_of(regex_of(schema))
    assert [x for x in valid + invalid if allows(table, json.dumps(x))] == valid


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "'oneOf' is not supported with options that"),
        ({"oneOf": [tagged("a")] * 2, "discriminator": {"propertyName": "a"}}, "may overlap"),
        ({"items": {"$id": "inner", "$ref": "#/$defs/a"}, "$defs": {"a": {}}}, "inner schema has an '$id'"),
        ({"enum": [[1]], "items": {"$ref": "other.json"}}, "not a valid schema"),
        ({"required": "name"}, "required is not a list"),
        ({"type": "integer", "format": "int32"}, "the format 'int32'"),
        ({"propertyNames": {"enum": [1, 2]}}, "propertyNames allows no text"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "'pattern' is given twice"),
        ({"allOf": [{"anyOf": [{"const": 1}, {"const": 2}]}] * 30}, "combine in too many ways"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(schema, message):
    with pytest.raises(SpecjaxError, match=re.escape(message)):
        regex_of(schema)


def test_an_anchor_that_cannot_be_dropped_is_refused():
    for pattern in "a^b", "a$b", r"^(\d+(\.|$)){4}", "(^a|b)+", "a(^b)":
        with pytest.raises(SpecjaxError, match="an anchor within"):
            patterns.whole(pattern)
    for pattern in "(?i)^a$|^b$", "(?:^|,)a(,|$)", "^(a|b)+$", "(^a$)|(?P<n>^b$)", "[$^]", "(a$)?":
        assert "$" not in patterns.whole(pattern).replace("[$^]", "")


NAMES, COUNTS = st.sampled_from("abc"), st.integers(0, 2)
TYPES = st.sampled_from(["object", "array", "string", "number", "integer", "boolean", "null"])
VALUES = st.sampled_from([0, 1, 1.0, 1.5, True, None, "", "a", "ab", [], [1], {}, {"a": 1}])
PLAIN = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True),
    "enum": st.lists(VALUES, min_size=1, max_size=4),
    "const": VALUES,
    "required": st.lists(NAMES, max_size=2, unique=True),
    "pattern": st.sampled_from(["^a", "b$", "^[^a]+$", r"a|\S"]),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), COUNTS),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), COUNTS),
}


def with_some(keywords):
    names = st.lists(st.sampled_from(list(keywords)), min_size=1, max_size=3, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: keywords[name] for name in chosen}))


def around(inner):
    nested = {"properties": st.dictionaries(NAMES, inner, min_size=1, max_size=2)}
    nested |= dict.fromkeys(("items", "additionalProperties", "propertyNames"), inner)
    nested |= dict.fromkeys(
        ("prefixItems", "allOf", "anyOf", "oneOf"), st.lists(inner, min_size=1, max_size=3)
    )
    return with_some(nested | {name: PLAIN[name] for name in ("type", "required", "minItems", "maxItems")})


LEAVES = st.booleans() | with_some(PLAIN) | with_some({x: PLAIN[x] for x in ("type", "const", "required")})


@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_whatever_a_random_schemas_grammar_allows_is_valid(count):
    @settings(derandomize=True, database=None, deadline=None, max_examples=count)
    @given(around(LEAVES | around(LEAVES)))
    def check(schema):
        try:
            table = table_of(regex_of(schema))
        except SpecjaxError as error:
            assert "not a valid schema" not in str(error) and "does not compile" not in str(error)
            assume(False)
        for text in random_texts(table, 10):
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))

    check()
