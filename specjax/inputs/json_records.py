"""The records of JSON Lines and of JSON, one at a time.

`json` cannot read a part of a list, and ijson rejects the NaN that pandas writes, so a window moves over it.
"""

import itertools
import json
import re
from collections.abc import Generator, Iterable
from typing import IO, Any

from specjax.inputs.fields import SURE_KEYS, UNIQUE_KEYS, Reading, Records, folded, is_turn, undecodable
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

MAX_NESTING = 64  # A wrapped batch-API request with text parts needs 8.
WINDOW = 2**20  # characters

_WRAPPER_KEYS = {"data", "prompts", "questions", "items", "records", "rows", "examples"}
_BLANKS = re.compile(r"[\s\ufeff]*")
_REMEDY = "fix it, or put plain prompts in a .txt file"
_TOO_DEEP = f"nested over {MAX_NESTING} deep; flatten the record"
_LISTED = object()
# Gives the records that a value lists and then `_LISTED`, or else returns the value.
Unwrapping = Generator[tuple[str, Any], None, Any]


def _object(pairs: list[tuple[str, Any]]) -> Json | SpecjaxError:
    found = dict(pairs)
    for key, value in pairs:
        if value is not found[key] and value != found[key] and folded(key) in UNIQUE_KEYS:
            return SpecjaxError(f"{key!r} appears twice in one record; remove one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _fault(value: object, depth: int = 0) -> SpecjaxError | None:
    """Of a record that is well formed but cannot be used."""
    if not isinstance(value, list | dict):
        return value if isinstance(value, SpecjaxError) else None
    if depth == MAX_NESTING:
        return SpecjaxError(_TOO_DEEP)
    children = value.values() if isinstance(value, dict) else value
    return next(filter(None, (_fault(x, depth + 1) for x in children if type(x) not in (str, int))), None)


def from_lines(lines: Iterable[str]) -> Records:
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            try:
                value = undecodable(line) or _DECODER.decode(line)
            except RecursionError:
                value = SpecjaxError(_TOO_DEEP)
            except ValueError as error:
                remedy = "put each record on one line, or name a list of them .json, or plain prompts .txt"
                value = SpecjaxError(f"invalid JSON ({getattr(error, 'msg', brief(error))}); {remedy}")
            yield f"line {number}", _fault(value) or value


class _Window:
    """It moves on as values are taken from it."""

    def __init__(self, head: str, stream: IO[str]) -> None:
        self._text, self._at, self.line, self._stream = head, 0, 1, stream

    def _widen(self) -> bool:
        if more := self._stream.read(max(WINDOW, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, end), end

    def peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while True:
            self._move_to(_BLANKS.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._widen():
                return self._text[self._at : self._at + 1]

    def take(self, signs: str) -> str:
        if not (sign := self.peek()) or sign not in signs:
            raise SpecjaxError(f"invalid JSON (expecting one of {signs} in line {self.line}); {_REMEDY}")
        self._at += 1
        return sign

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if len(self._text) - end > 2 or not self._widen():  # a number may go on
                    break
            except RecursionError:
                raise SpecjaxError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (is_cut and self._widen()):
                    self._move_to(error.pos)
                    cause = f"{error.msg.removesuffix(' at')} in line {self.line}"
                    raise SpecjaxError(f"invalid JSON ({cause}); {_REMEDY}") from None
            except ValueError as error:  # a number of thousands of digits
                raise SpecjaxError(f"invalid JSON ({brief(error)}); {_REMEDY}") from None
        written = self._text[self._at : end]
        self._move_to(end)
        return undecodable(written) or value

    def each(self, brackets: str) -> Iterable[None]:
        """Stops before each item or member."""
        self.take(brackets[0])
        sign = self.take(brackets[1]) if self.peek() == brackets[1] else ","
        while sign == ",":
            yield
            sign = self.take("," + brackets[1])


def from_document(head: str, stream: IO[str], reading: Reading) -> Records:
    """A list of records, an object that wraps one, or records one after another, as jq writes them."""
    window = _Window(head, stream)
    while opening := window.peek():
        place = f"line {window.line}"
        if opening == "[":
            value = yield from _items(window)
        elif opening == "{":
            value = yield from _members(window, reading)
        else:
            value = window.value()
        if value == []:
            raise SpecjaxError("the list of records is empty; add at least one")
        if value is not _LISTED:
            yield place, _fault(value) or value


def _holds_records(items: list[Any]) -> bool:
    """Token ids or messages are one prompt."""
    return bool(items) and type(items[0]) is not int and not is_turn(items[0])


def _numbered(items: Iterable[Any]) -> Records:
    return ((f"item {number}", _fault(item) or item) for number, item in enumerate(items, 1))


def _items(window: _Window) -> Unwrapping:
    items = (window.value() for _ in window.each("[]"))
    if not _holds_records(first := list(itertools.islice(items, 1))):
        return [*first, *items]
    yield from _numbered(itertools.chain(first, items))
    return _LISTED


def _members(window: _Window, reading: Reading) -> Unwrapping:
    """Beside a prompt, a list with any name is one of the record's fields."""
    pairs, asking = list[tuple[str, Any]](), reading.wanted if reading.column else set(SURE_KEYS)
    is_record = False
    for _ in window.each("{}"):
        key, _ = str(window.value()), window.take(":")
        is_record |= folded(key) in asking
        may_wrap = not is_record and folded(key) in _WRAPPER_KEYS and window.peek() == "["
        pairs.append((key, (yield from _items(window)) if may_wrap else window.value()))
    if lists := [key for key, value in pairs if value is _LISTED]:
        if is_record or lists[1:]:
            raise SpecjaxError(f"prompts lie both in {lists[0]!r} and beside it; make them one list")
        reading.leave_out(key for key, _ in pairs if key not in lists)
        return _LISTED
    if len(pairs) == 1 and not is_record and isinstance(only := pairs[0][1], list) and _holds_records(only):
        yield from _numbered(only)
        return _LISTED
    return _object(pairs)
