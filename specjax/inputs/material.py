"""What a record keeps beside a question that the question needs: its passage and its choices."""

import json
import re
from string import ascii_uppercase
from typing import Any

from specjax.inputs.fields import Fields, is_turn
from specjax.inputs.messages import optional_text, parsed

_SOURCE_KEYS = "input", "context", "passage", "article"
# How their names start, and the letters that must be there. Two columns A and B may be two models' answers.
_CHOICE_COLUMNS = {"": "abcd", "option_": "ab", "choice_": "ab", "op": "abcd"}


def material_for(text: str, key: str, fields: Fields) -> list[str]:
    """A data set may also keep, beside a finished prompt, what it was made from."""
    parts = []
    for name in (*_SOURCE_KEYS, *["instance_input"] * (key == "instruction")):
        if name != key and not any(map(is_turn, _items(fields.get(name)))):
            part = "\n\n".join(_written(item, name) for item in _items(fields.take(name)))
            is_source = key != "instruction" and part in text and (len(part) > 30 or "instruction" in fields)
            parts += [part] if part and not is_source else []
    return parts + _choices(text, fields)


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _written(value: object, name: str) -> str:
    is_plain = value is None or type(value) in (str, int, float)
    return optional_text(value if is_plain else json.dumps(value, ensure_ascii=False, default=str), name)


def _choices(text: str, fields: Fields) -> list[str]:
    """Each on a line after its label, unless the text already lists them so."""
    labels, choices = _labelled_choices(fields)
    lines = [_written(choice, "a choice") for choice in _items(choices)]
    is_listed = "\n" in text and all(re.search(rf"[.):] ?{re.escape(x)}\s*$", text, re.M) for x in lines)
    if is_listed or not any(lines):
        return []
    if len(labels) != len(lines) or None in labels:
        labels = [ascii_uppercase[n] if len(lines) <= 26 else n + 1 for n in range(len(lines))]
    pairs = list(zip(map(str, labels), lines, strict=True))
    has_labels = all(re.match(rf"\(?{re.escape(label)} ?[.):]", line, re.I) for label, line in pairs)
    return ["\n".join(lines if has_labels or isinstance(choices, str) else map(". ".join, pairs))]


def _labelled_choices(fields: Fields) -> tuple[list[Any], Any]:
    """The labels, if any are given, and the choices: as in C-Eval, ARC, MedQA or MMLU."""
    if (key := fields.first(("choices", "options"))) is None:
        for start, needed in _CHOICE_COLUMNS.items():
            if all(start + letter in fields for letter in needed):
                found = {x: fields.take(start + x.lower()) for x in ascii_uppercase[:10]}
                return [x for x in found if found[x] is not None], [
                    x for x in found.values() if x is not None
                ]
        return [], []
    labels, choices = [], parsed(fields.get(key))
    if isinstance(choices, dict) and isinstance(choices.get("text"), list):
        labels, choices = _items(choices.get("label")), choices["text"]
    elif isinstance(choices, dict) and all(len(label) == 1 for label in choices):
        labels, choices = list(choices), list(choices.values())
    if any(isinstance(choice, list | dict) for choice in _items(choices)):  # settings, or a log of answers
        return [], []
    fields.take(key)
    return labels, choices
