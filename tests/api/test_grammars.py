"""Schemas and regexes as automata: whatever they allow is valid, and what is valid is allowed."""

import datetime
import json
import re
from itertools import accumulate, compress, product

import jsonschema
import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.api.grammars import patterns
from specjax.api.grammars.automata import TokenBytes, automaton_of
from specjax.api.grammars.patterns import FORMATS
from specjax.api.grammars.schemas import regex_of
from specjax.core.processors import MOST_STATES, START

WORDS = [b'"}', b'",', b'{"', b'":', b"name", b"na", b"true", b"10", "é".encode(), b"\xa9\xc3", b'"]}']
TEXTS = [bytes([byte]) for byte in range(256)] + WORDS + [b"", b""]
VOCABULARY, END = TokenBytes(TEXTS), len(TEXTS) - 1


def table_of(regex, vocabulary=VOCABULARY, end=END):
    automaton = automaton_of(regex, vocabulary, (end,))
    return automaton.table.reshape(-1, automaton.stride)[:, automaton.classes]


def allows(table, text):
    return (
        min(accumulate([*text.encode(), END], lambda state, token: table[state, token], initial=START)) >= 0
    )


def random_texts(table, count=40):
    random, weights = (
        np.random.default_rng(0),
        np.array([30.0 if set(x) & set(b'"]},') or not x else 1 for x in TEXTS]),
    )
    for _ in range(count):
        state, tokens = START, []
        while tokens[-1:] != [END]:
            chances = weights * (table[state] >= 0)
            tokens.append(random.choice(len(TEXTS), p=chances / chances.sum()))
            state = table[state, tokens[-1]]
        yield b"".join(TEXTS[token] for token in tokens).decode()


PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        'a"ge': {"type": "integer", "minimum": -2, "exclusiveMaximum": 11},
    },
}
SCHEMAS = [
    (PERSON, [{}, {'a"ge': 10}, {"name": "é\n", 'a"ge': -2}]),
    (
        PERSON | {"required": ['a"ge', "other"], "additionalProperties": {"type": "null"}},
        [{'a"ge': 1, "other": None}],
    ),
    ({"enum": [1, 10, "a|b", None, [1]]}, [1, 10, "a|b", None, [1]]),
    ({"type": ["string", "null"], "enum": ["a", 3, None]}, ["a", None]),
    ({"type": "string", "pattern": r"^\S?@.[^a]\d$|^b$"}, ["x@yz1", "b"]),
    (
        {"$defs": {"p": PERSON}, "items": {"$ref": "#/$defs/p", "title": "t"}, "minItems": 1, "maxItems": 2},
        [[{}, {}]],
    ),
    (
        {
            "prefixItems": [
                {"type": "number", "minimum": 0},
                {"anyOf": [{"type": "boolean"}, {"format": "uuid"}]},
            ]
        },
        [[0.5, True]],
    ),
    ({"type": "number", "exclusiveMinimum": -0.25, "maximum": 1, "x-unit": "m"}, [-0.2, 0, 0.125, 1, 1.0]),
    ({"enum": ["a", "b"], "const": "a"}, ["a"]),
    ({"additionalProperties": {}}, [{}, {"a": [1, "b"], "c": {"d": None}}]),
]


@pytest.mark.parametrize(("schema", "examples"), SCHEMAS)
def test_a_schemas_automaton_gives_valid_values_and_takes_the_usual_ones(schema, examples):
    table = table_of(regex_of(schema))
    for text in random_texts(table):
        jsonschema.validate(json.loads(text), schema)
    for example in examples:
        for separators in (",", ":"), (", ", ": "):
            assert allows(table, json.dumps(example, ensure_ascii=False, separators=separators))


def test_bounded_numbers_are_just_those_within_the_bounds():
    random = np.random.default_rng(0)
    for _ in range(100):
        low, high = sorted(int(random.integers(-999, 1000)) / 10 ** int(random.integers(3)) for _ in "ab")
        keys = random.choice(["minimum", "exclusiveMinimum"]), random.choice(["maximum", "exclusiveMaximum"])
        bounds = list(zip(map(str, keys), (low, high + 2), strict=True))
        schema = dict(bounds[random.integers(2) :][: random.integers(1, 3)])
        schema["type"] = str(random.choice(["integer", "number"]))
        regex, is_valid = re.compile(regex_of(schema)), jsonschema.Draft202012Validator(schema).is_valid
        for near, step in product((low, high + 2, 0, 10, -100), (0, 0.001, -0.001, 0.1, -0.1, 1, -1, 5000)):
            value = round(near + step, 3)
            value = int(value) if value == int(value) else value
            assert bool(regex.fullmatch(str(value))) == is_valid(value), (schema, value)


def test_any_optional_members_may_be_left_out():
    for required in "", "a", "c", "be":
        regex = regex_of({"properties": {x: {"const": 0} for x in "abcde"}, "required": list(required)})
        for chosen in product((0, 1), repeat=5):
            value = dict.fromkeys(compress("abcde", chosen), 0)
            assert bool(re.fullmatch(regex, json.dumps(value))) == (value.keys() >= set(required))
    many = {f"field_{n}": {"type": ["string", "null"]} for n in range(40)}
    assert allows(table_of(regex_of({"properties": many})), '{"field_7": null, "field_39": "a"}')


def test_formats_give_valid_values():
    readers = {"date": datetime.date, "time": datetime.time, "date-time": datetime.datetime}
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    table = table_of(regex_of({"prefixItems": [{"format": name} for name in FORMATS]}))
    for text in random_texts(table):
        for (name, (_, shortest, longest)), value in zip(FORMATS.items(), json.loads(text), strict=True):
            jsonschema.validate(value, {"format": name}, format_checker=checker)
            assert shortest <= len(value) <= longest
            assert name not in readers or readers[name].fromisoformat(value)
    days = ["2024-02-29", "2000-02-29", "2023-12-31", "1900-02-29", "2023-02-29", "2023-04-31"]
    assert [x for x in days if re.fullmatch(FORMATS["date"][0], x)] == days[:3]


def test_a_schema_may_come_in_openais_wrapping():
    named = {"name": "person", "strict": True, "schema": PERSON}
    assert regex_of(named) == regex_of({"type": "json_schema", "json_schema": named}) == regex_of(PERSON)


@pytest.mark.parametrize("regex", ["a|ab", r"^\w+?(é|[\d,])*$", "(?i)a?b??"])
def test_a_regexs_automaton_takes_just_its_matches(regex):
    table = table_of(patterns.whole(regex))
    for text in ["", "a", "ab", "B", "aé1", "a,", "ab!", *random_texts(table, 10)]:
        assert allows(table, text) == bool(re.fullmatch(regex, text))


def test_no_token_leads_to_a_dead_end():
    table = table_of("ab|ac|xy", TokenBytes([b"a", b"b", b"x", b""]), 3)
    assert (table[START] >= 0).tolist() == [True, False, False, False]


def test_the_longest_token_within_the_forced_text_is_drafted():
    regex = regex_of({"properties": {"name": {"const": True}}, "required": ["name"]})
    table, forced = table_of(regex), automaton_of(regex, VOCABULARY, (END,)).forced - 1
    state, drafted = START, []
    while forced[state] >= 0:
        drafted.append(TEXTS[forced[state]])
        state = table[state, forced[state]]
    assert drafted == [b'{"', b"name", b'":']


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            {"properties": {"a": {"type": "array", "uniqueItems": True}}},
            "'#/properties/a': 'uniqueItems' is not",
        ),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "allows no value"),
        ({"minimum": 0, "exclusiveMinimum": True}, "exclusiveMinimum is not a number"),
        ({"format": "date", "maxLength": 8}, "takes 10 to 10 characters"),
        ({"oneOf": [{}, {}]}, "use anyOf"),
        ({"properties": {"a": {"$ref": "#"}}}, "refers to itself"),
        ({"$ref": "other.json"}, "outside the schema"),
        ({"$ref": "#/$defs/missing"}, "or missing"),
        ({"type": "text"}, "no type 'text'"),
        ({"type": "string", "format": "regex"}, "the format 'regex'"),
        ({"items": {}, "minItems": 3, "maxItems": 2}, "allow no such array"),
        ({"enum": []}, "allows no value"),
        ("{", "is not JSON"),
        (
            {
                "$ref": "#/$defs/25",
                "$defs": {"0": {}}
                | {str(n + 1): {"anyOf": [{"$ref": f"#/$defs/{n}"}] * 9} for n in range(25)},
            },
            "nests more than",
        ),
        (
            {
                "$ref": "#/$defs/9",
                "$defs": {"0": {}}
                | {str(n + 1): {"anyOf": [{"$ref": f"#/$defs/{n}"}] * 9} for n in range(9)},
            },
            "give a smaller one",
        ),
    ],
)
def test_a_schema_that_cannot_be_kept_to_is_refused(schema, message):
    with pytest.raises(SpecjaxError, match=re.escape(message)):
        regex_of(schema)


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        ("(?=a)", "no look-around"),
        ("a{2,1}", "does not compile"),
        ("a)(b", "closes a group"),
        ("a{33000}", f"more than {MOST_STATES:,} states"),
        pytest.param("[ab]*a[ab]{40}", "takes more than", marks=pytest.mark.exhaustive),
    ],
)
def test_so_is_a_regex(regex, message):
    with pytest.raises(SpecjaxError, match=message):
        table_of(patterns.whole(regex))
