"""What a record keeps beside a question that the question needs: its passage and its choices."""

import json
import re
from string import ascii_uppercase
from typing import Any

from specjax.inputs.fields import Fields, Reading, is_turn
from specjax.inputs.messages import optional_text, parsed

# Beside any other prompt, a passage or choices may be what the model is to write.
_SOURCES_FOR = {"question": ("passage", "article"), "instruction": ("instance_input",)}
# How their names start, and the letters that must be there. Two columns A and B may be two models' answers.
_CHOICE_COLUMNS = {"": "abcd", "option_": "ab", "choice_": "ab", "op": "abcd"}


def material_for(text: str, key: str, fields: Fields, reading: Reading) -> list[str]:
    """A data set may also keep, beside a finished prompt, what it was made from."""
    parts = {}
    for name in ("input", "context", *_SOURCES_FOR.get(key, ())):
        items = _items(fields.get(name))
        if name != key and (
            not any(map(is_turn, items)) if key == "question" else all(map(_is_plain, items))
        ):
            part = "\n\n".join(_written(item, name) for item in _items(fields.take(name)))
            is_source = key != "instruction" and part in text and (len(part) > 30 or "instruction" in fields)
            parts[name] = "" if is_source else part
    if key == "question":
        parts |= _choices(text, fields)
        reading.joined |= dict.fromkeys(name for name, part in parts.items() if part)
    return list(filter(None, parts.values()))


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (str, int, float)


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _written(value: object, name: str) -> str:
    return optional_text(
        value if _is_plain(value) else json.dumps(value, ensure_ascii=False, default=str), name
    )


def _choices(text: str, fields: Fields) -> dict[str, str]:
    """By their fields' names: each on a line after its label, unless the text already lists them so."""
    names, labels, choices = _labelled_choices(fields)
    if len(choices) < 2 or any(isinstance(x, list | dict) for x in choices):  # settings, or a log of answers
        return {}
    for name in names:
        fields.take(name)
    lines = [_written(choice, "a choice") for choice in choices]
    is_listed = "\n" in text and all(re.search(rf"[.):] ?{re.escape(x)}\s*$", text, re.M) for x in lines)
    if is_listed or not any(lines):
        return {}
    if len(labels) != len(lines) or None in labels:
        labels = [ascii_uppercase[n] if len(lines) <= 26 else n + 1 for n in range(len(lines))]
    pairs = list(zip(map(str, labels), lines, strict=True))
    has_labels = all(re.match(rf"\(?{re.escape(label)} ?[.):]", line, re.I) for label, line in pairs)
    return {", ".join(names): "\n".join(lines if has_labels else map(". ".join, pairs))}


def _labelled_choices(fields: Fields) -> tuple[list[str], list[Any], list[Any]]:
    """Their fields, their labels if any are given, and the choices: as in C-Eval, ARC, MedQA or MMLU."""
    if (key := fields.first(("choices", "options"))) is None:
        for start, needed in _CHOICE_COLUMNS.items():
            if all(start + letter in fields for letter in needed):
                labels = [x for x in ascii_uppercase[:10] if fields.get(start + x.lower()) is not None]
                names = [start + x.lower() for x in labels]
                return names, labels, list(map(fields.get, names))
        return [], [], []
    choices = parsed(fields.get(key))
    if isinstance(choices, dict) and isinstance(choices.get("text"), list):
        return [key], _items(choices.get("label")), choices["text"]
    if isinstance(choices, dict) and all(len(label) == 1 for label in choices):
        return [key], list(choices), list(choices.values())
    return [key], [], _items(choices)
