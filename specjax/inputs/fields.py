"""The names that a record's fields go by, and what the readers of every format share."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from specjax.utils.errors import SpecjaxError, brief, suggestion
from specjax.utils.files import Json

# Each record after its location in the file, such as "line 3". One that cannot be read comes as its error.
Records = Iterator[tuple[str, Any]]
Row = tuple[str, list[str] | SpecjaxError]  # of a table: its location, and its cells

# These always hold the prompt. The others may be something else, such as the name of a list of records.
SURE_KEYS = ("turns", "messages", "conversations", "prompt", "question", "instruction")
PROMPT_KEYS = (*SURE_KEYS, "conversation", "problem", "query", "text", "input", "inputs", "input_ids")
ANSWER_KEYS = ("answer", "output", "response", "completion", "solution", "chosen", "target", "targets")
UNIQUE_KEYS = {*PROMPT_KEYS, "role", "content", "system", "context"}

_SLOT = re.compile(r"\{\{|\}\}|\\n|\{([^{}]+)\}")
_NO_TEXT = re.compile("[\0\udc80-\udcff]")


class Unreadable(str):
    """Stands for a cell that has no value, and says why. It is a fault only if the cell is read."""


@dataclass
class Reading:
    """What is asked of one file, and what was found to be left out of it."""

    column: str | None = None  # a name or a template
    answer_column: str | None = None
    unused: Container[str] = ()  # fields that are known to be no part of a prompt
    left_out: dict[str, None] = field(default_factory=dict)  # the names of fields, in order
    joined: dict[str, None] = field(default_factory=dict)  # and of those that were joined to a question
    notes: list[str] = field(default_factory=list)

    @property
    def wanted(self) -> set[str]:
        """A table's header is the row that has one of these."""
        if self.column is None:
            return set(PROMPT_KEYS)
        slots = filter(None, _SLOT.findall(self.column))
        return {folded(name) for slot in (self.column, *slots) for name in (slot, *_path(slot)[:1])}

    def leave_out(self, names: Iterable[str]) -> None:
        if len(self.left_out) < 1000:
            self.left_out.update(dict.fromkeys(name for name in names if name not in self.unused))


def folded(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def undecodable(text: str) -> SpecjaxError | None:
    if (text.isascii() and "\0" not in text) or not _NO_TEXT.search(text):
        return None
    return SpecjaxError("not UTF-8 text, or it has a NUL; save the file as UTF-8")


def is_turn(value: object) -> bool:
    keys = {folded(key) for key in value} if isinstance(value, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys or {"role", "tool_calls"} <= keys


class Fields(dict[str, Any]):
    """A record by its fields' folded names. It knows which of them were never taken."""

    def __init__(self, record: Json) -> None:
        self.unused: dict[str, str] = {}  # their names as written, by the folded ones
        self.add(record)

    def add(self, record: Json) -> None:
        for name, value in record.items():
            if (key := folded(name)) in UNIQUE_KEYS and self.peek(key) is not None:
                raise SpecjaxError(f"{key!r} appears twice in one record; remove one")
            key = key if self.get(key) is None else f"{name} "
            # Tables fill the cells that a row does not use with null or NaN.
            self[key] = value = None if isinstance(value, float) and value != value else value
            if value not in (None, "", [], {}):
                self.unused[key] = name

    def first(self, *keys: str) -> str | None:
        return next((key for key in keys if self.get(key) is not None), None)

    def peek(self, key: str) -> Any:
        if isinstance(value := self.get(key), Unreadable):
            raise SpecjaxError(value)
        return value

    def take(self, *keys: str) -> Any:
        """The first of these that is filled."""
        self.unused.pop(key := self.first(*keys) or keys[0], None)
        return self.peek(key)

    def chosen(self, column: str) -> Any:
        """A column's value, or the text of a template over columns."""
        if folded(column) in self or not any(_SLOT.findall(column)):
            return self._at(column)
        values = {slot: _in_words(self._at(slot), slot) for slot in _SLOT.findall(column) if slot}
        signs = {"{{": "{", "}}": "}", "\\n": "\n"}
        text = _SLOT.sub(lambda found: values[found[1]] if found[1] else signs[found[0]], column)
        return text if any(map(str.strip, values.values())) else None

    def _at(self, name: str) -> Any:
        """As in `choices`, `choices[0]` or `choices.text`."""
        key, *steps = [name] if folded(name) in self else _path(name) or [name]
        if folded(key) not in self:
            raise SpecjaxError(f"there is no column {name!r:.80}; {brief(suggestion(key, self))}")
        value = self.take(folded(key))
        for step in steps:
            if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            elif isinstance(value, dict) and step in value:
                value = value[step]
            else:
                raise SpecjaxError(f"there is nothing at {name!r:.80}; mend the record or the column's name")
        return value


def _path(name: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", name)


def _in_words(value: object, name: str) -> str:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict | bytes) for item in items):
        raise SpecjaxError(f"{name!r:.80} is not text; name a part of it, as in {{name.part}} or {{name[0]}}")
    return "\n".join("" if item is None else str(item) for item in items)
