"""The records of JSON Lines and of JSON, one at a time.

`json` cannot read a list item by item. ijson can, but it rejects the NaN that Python writes, and turns half
a character into "?". So `json` decodes each item from a window that moves over the file.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from specjax.inputs.fields import SURE_KEYS, UNIQUE_KEYS, Reading, Records, folded, is_turn, undecodable
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

MAX_NESTING = 64  # A wrapped batch-API request with text parts needs 8.
WINDOW = 2**20  # characters

_WRAPPER_KEYS = {"data", "prompts", "questions", "items", "records", "rows", "examples"}
_BLANKS = re.compile(r"[\s\ufeff]*")
_TOO_DEEP = f"nested over {MAX_NESTING} deep; flatten the record"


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


def _invalid(error: Exception, where: str, remedy: str) -> SpecjaxError:
    cause = brief(getattr(error, "msg", error)).removesuffix(" at") + where
    return SpecjaxError(_TOO_DEEP if type(error) is RecursionError else f"invalid JSON ({cause}); {remedy}")


def from_line(line: str) -> Any:
    try:
        return _fault(value := _DECODER.decode(line)) or value
    except (ValueError, RecursionError) as error:
        remedy = "put each record on one line, or name a list of them .json, or plain prompts .txt"
        return _invalid(error, "", remedy)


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

    def _refusal(self, error: Exception) -> SpecjaxError:
        self._move_to(getattr(error, "pos", self._at))
        return _invalid(error, f" in line {self.line}", "fix it, or put plain prompts in a .txt file")

    def peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while True:
            self._move_to(_BLANKS.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._widen():
                return self._text[self._at : self._at + 1]

    def take(self, signs: str) -> str:
        if not (sign := self.peek()) or sign not in signs:
            raise self._refusal(ValueError(f"expecting one of {signs}"))
        self._at += 1
        return sign

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if len(self._text) - end > 2 or not self._widen():  # a number may go on
                    break
            except (ValueError, RecursionError) as error:
                is_cut = "Unterminated" in str(error) or len(self._text) - getattr(error, "pos", 0) < 16
                if not (is_cut and self._widen()):
                    raise self._refusal(error) from None
        written = self._text[self._at : end]
        self._move_to(end)
        return undecodable(written) or value

    def each(self, brackets: str) -> Iterator[None]:
        """Stops before each item or member."""
        self.take(brackets[0])
        sign = self.take(brackets[1]) if self.peek() == brackets[1] else ","
        while sign == ",":
            yield
            sign = self.take("," + brackets[1])

    def lazy_value(self) -> Any:
        """A list of records comes as an iterator, which must be used up before the window moves on."""
        return _lazy(self.value() for _ in self.each("[]")) if self.peek() == "[" else self.value()


def _lazy(items: Iterator[Any]) -> Records | list[Any]:
    """Token ids or messages are one prompt, and so stay a list."""
    first = list(itertools.islice(items, 1))
    if not first or type(first[0]) is int or is_turn(first[0]):
        return [*first, *items]
    return ((f"item {n}", _fault(item) or item) for n, item in enumerate(itertools.chain(first, items), 1))


def from_document(head: str, stream: IO[str], reading: Reading) -> Records:
    """A list of records, an object that wraps one, or records one after another, as jq writes them."""
    window = _Window(head, stream)
    while opening := window.peek():
        where = f"line {window.line}"
        if opening == "{":
            yield from _record_or_wrapped(window, where, reading)
        elif isinstance(value := window.lazy_value(), Iterator):
            yield from value
        elif value == []:
            raise SpecjaxError("the list of records is empty; add at least one")
        else:
            yield where, _fault(value) or value


def _record_or_wrapped(window: _Window, where: str, reading: Reading) -> Records:
    """Beside a prompt, a list with any name is one of the record's fields."""
    pairs, lists, is_record = list[tuple[str, Any]](), [], False
    prompt_keys = reading.wanted if reading.column else set(SURE_KEYS)
    for _ in window.each("{}"):
        key, _ = str(window.value()), window.take(":")
        is_record |= folded(key) in prompt_keys
        value = window.lazy_value() if not is_record and folded(key) in _WRAPPER_KEYS else window.value()
        if isinstance(value, Iterator):
            lists.append(key)
            yield from value
        else:
            pairs.append((key, value))
    may_wrap = len(pairs) == 1 and not is_record and isinstance(pairs[0][1], list)
    if lists and (is_record or lists[1:]):
        raise SpecjaxError(f"prompts lie both in {lists[0]!r} and beside it; make them one list")
    if lists:
        reading.leave_out(key for key, _ in pairs)
    elif may_wrap and isinstance(wrapped := _lazy(iter(pairs[0][1])), Iterator):
        yield from wrapped
    else:
        yield where, _fault(record := _object(pairs)) or record
