"""Schemas and regexes as automata: whatever they allow is valid, and what is valid is allowed."""

import json
import re
from itertools import accumulate

import jsonschema
import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.api.grammars import patterns
from specjax.api.grammars.automata import automaton_of
from specjax.api.grammars.schemas import regex_of
from specjax.api.grammars.spellings import Spellings
from specjax.core.grammars import START

WORDS = [b'"}', b'",', b'{"', b'":', b"name", b"na", b"true", b"10", "é".encode(), b"\xa9\xc3", b'"]}']
TEXTS = [bytes([byte]) for byte in range(256)] + WORDS + [b"", b""]
SPELLINGS, END = Spellings(TEXTS), len(TEXTS) - 1


def table_of(regex, spellings=SPELLINGS, end=END):
    automaton = automaton_of(regex, spellings, (end,))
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
    ({"type": "object"}, [{}, {"a": [1, "b"], "c": {"d": None}}]),
]


@pytest.mark.parametrize(("schema", "examples"), SCHEMAS)
def test_a_schemas_automaton_gives_valid_values_and_takes_the_usual_ones(schema, examples):
    table = table_of(regex_of(schema))
    for text in random_texts(table):
        jsonschema.validate(json.loads(text), schema)
    for example in examples:
        for separators in (",", ":"), (", ", ": "):
            assert allows(table, json.dumps(example, ensure_ascii=False, separators=separators))


@pytest.mark.parametrize("regex", ["a|ab", r"^\w+?(é|[\d,])*$", "(?i)a?b??"])
def test_a_regexs_automaton_takes_just_its_matches(regex):
    table = table_of(patterns.whole(regex))
    for text in ["", "a", "ab", "B", "aé1", "a,", "ab!", *random_texts(table, 10)]:
        assert allows(table, text) == bool(re.fullmatch(regex, text))


def test_no_token_leads_to_a_dead_end():
    table = table_of("ab|ac|xy", Spellings([b"a", b"b", b"x", b""]), 3)
    assert (table[START] >= 0).tolist() == [True, False, False, False]


def test_the_longest_token_within_the_forced_text_is_drafted():
    regex = regex_of({"properties": {"name": {"const": True}}, "required": ["name"]})
    table, forced = table_of(regex), automaton_of(regex, SPELLINGS, (END,)).forced - 1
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
        ({"type": "number", "maximum": 1}, "these bounds are not supported"),
        ({"oneOf": [{}, {}]}, "use anyOf"),
        ({"properties": {"a": {"$ref": "#"}}}, "refers to itself"),
        ({"$ref": "other.json"}, "outside the schema"),
        ({"$ref": "#/$defs/missing"}, "not a valid schema"),
        ({"type": "text"}, "no type 'text'"),
        ({"type": "string", "format": "email"}, "the format 'email'"),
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
        ("(?=a)", "does not compile"),
        ("a)(b", "closes a group"),
        ("a{9000}", "more than 8,192 states"),
        pytest.param("[ab]*a[ab]{40}", "more than 8,192 states", marks=pytest.mark.exhaustive),
    ],
)
def test_so_is_a_regex(regex, message):
    with pytest.raises(SpecjaxError, match=message):
        table_of(patterns.whole(regex))
