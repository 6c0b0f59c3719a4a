"""The records of JSON and JSON Lines, read one at a time. Both are a run of values."""

import io
import json
import re
from typing import IO, Any

from specjax.inputs.fields import SURE_KEYS, UNIQUE_KEYS, Reading, Records, folded, is_turn, undecodable
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

MAX_NESTING = 64  # A wrapped batch-API request with text parts needs 8.
WINDOW = 2**20  # characters. A list that is longer is never held whole.

_WRAPPER_KEYS = {"data", "prompts", "questions", "items", "records", "rows", "examples"}
_NON_BLANK = re.compile(r"[^\s\ufeff]")
_JSON_OPENING = re.compile(r'(\[\s*)*(\{\s*("|\'\w+\':|$)|\[\s*("|\d+,|$))')
_SEVERAL_LINES = re.compile(r"\{[ \t]*\n|[^\n]*\[[ \t]*\n")
_REMEDY = "fix it, or put plain prompts in a .txt file"


def is_json(suffix: str, lines: list[str]) -> bool:
    """Tell JSON under another name, even broken JSON, from prose such as "[1, 2] is sorted. Why?"."""
    if suffix in (".json", ".jsonl", ".ndjson"):
        return True
    if suffix not in (".txt", ".text", ".md") and all(re.fullmatch(r'"([^"\\]|\\.)*+"', x) for x in lines):
        return True
    if 2 * sum(line.startswith('{"') and line.endswith(("}", "},")) for line in lines) >= len(lines):
        return True
    try:
        value, end = json.JSONDecoder().raw_decode(lines[0])
    except (ValueError, RecursionError):
        return bool(_JSON_OPENING.match(lines[0][:200]))
    return isinstance(value, list | dict) and lines[0][end:] in ("", ",")


class _Scanner:
    """A window on a text, which moves on as values are taken from it."""

    def __init__(self, head: str, stream: IO[str]) -> None:
        self.text, self.at, self.line, self._stream = head, 0, 1, stream
        self._decode = json.JSONDecoder(object_pairs_hook=self._object).raw_decode
        self._twice: list[str] = []

    def _object(self, pairs: list[tuple[str, Any]]) -> Json:
        if len(found := dict(pairs)) < len(pairs):
            self._twice += [key for key, value in pairs if found[key] != value and folded(key) in UNIQUE_KEYS]
        return found

    def widen(self) -> bool:
        if more := self._stream.read(max(WINDOW, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def move_to(self, end: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, end), end

    def peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while not (found := _NON_BLANK.search(self.text, self.at)):
            self.move_to(len(self.text))
            if not self.widen():
                return ""
        self.move_to(found.start())
        return found[0]

    def take(self, signs: str) -> str:
        if not (sign := self.peek()) or sign not in signs:
            raise SpecjaxError(f"line {self.line}: invalid JSON (expecting one of {signs}); {_REMEDY}")
        self.at += 1
        return sign

    def skip_line(self) -> None:
        while (end := self.text.find("\n", self.at)) < 0:
            self.at = len(self.text)
            if not self.widen():
                return
        self.move_to(end)

    def value(self, may_widen: bool = True) -> Any:
        """A value that is well formed but cannot be used comes as its error."""
        self.peek()
        while True:
            self._twice = []
            try:
                value, end = self._decode(self.text, self.at)
                if len(self.text) - end > 2 or not self.widen():  # a number may go on
                    break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if is_cut and not may_widen and len(self.text) - self.at >= WINDOW:
                    raise BufferError from None
                if not (is_cut and self.widen()):
                    line = self.line + self.text.count("\n", self.at, error.pos)
                    cause = f"{error.msg.removesuffix(' at')} in line {line}"
                    raise SpecjaxError(f"invalid JSON ({cause}); {_REMEDY}") from None
            except RecursionError:
                raise SpecjaxError(f"nested over {MAX_NESTING} deep; flatten the record") from None
            except ValueError as error:  # a number of thousands of digits
                raise SpecjaxError(f"invalid JSON ({brief(error)}); {_REMEDY}") from None
        written = self.text[self.at : end]
        self.move_to(end)
        if written.count("[") + written.count("{") > MAX_NESTING and _is_deeper(value, MAX_NESTING):
            return SpecjaxError(f"nested over {MAX_NESTING} deep; flatten the record")
        if self._twice:
            return SpecjaxError(f"{self._twice[0]!r} appears twice in one record; remove one")
        return undecodable(written) or value

    def items(self) -> Records:
        """Of the list that starts here."""
        number = 0
        self.take("[")
        while number == 0 or self.take(",]") == ",":
            number += 1
            try:
                yield f"item {number}", self.value()
            except SpecjaxError as error:
                raise SpecjaxError(f"item {number}: {error}") from None


def _is_deeper(value: object, depth: int) -> bool:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return children is not None and (depth == 0 or any(_is_deeper(child, depth - 1) for child in children))


def from_json(head: str, stream: IO[str], reading: Reading) -> Records:
    """Only a lone value can hold many records."""
    scanner, is_first = _Scanner(head, stream), True
    while opening := scanner.peek():
        place = f"line {scanner.line}"
        try:
            try:
                value = scanner.value(may_widen=not is_first)
            except BufferError:
                if (long := _long_list(scanner, reading)) is not None:
                    break
                value = scanner.value()
        except SpecjaxError as error:
            if (is_first and opening == "[") or _SEVERAL_LINES.match(scanner.text, scanner.at):
                raise SpecjaxError(f"{place}: {error}") from None  # the next record's start is unknown
            scanner.skip_line()
            value = error
        items = _listed(value, reading) if is_first and not scanner.peek() else None
        if items == []:
            raise SpecjaxError("the list of records is empty; add at least one")
        yield from ((f"item {n}", item) for n, item in enumerate(items, 1)) if items else [(place, value)]
        is_first = False
    else:
        return
    yield from long


def _is_one_prompt(value: object) -> bool:
    return not isinstance(value, list) or (bool(value) and (type(value[0]) is int or is_turn(value[0])))


def _listed(value: Any, reading: Reading) -> list[Any] | None:
    """The records of a list or of an object that wraps one; None when the value is itself a record."""
    if isinstance(value, dict) and (key := _wrapped(value, reading)) is not None:
        reading.leave_out(name for name in value if name != key)
        return value[key]
    return None if _is_one_prompt(value) else value


def _wrapped(value: Json, reading: Reading) -> str | None:
    if {*map(folded, value)} & (reading.wanted if reading.column else set(SURE_KEYS)):
        return None
    # Beside other fields, a list with any other name may be only a record's tags or choices.
    keys = [key for key in value if folded(key) in _WRAPPER_KEYS or len(value) == 1]
    keys = [key for key in keys if not _is_one_prompt(value[key])]
    return keys[0] if len(keys) == 1 else None


def _long_list(scanner: _Scanner, reading: Reading) -> Records | None:
    """As `_listed`, from what the window shows of a value that goes past it."""
    ahead, members = _Scanner(scanner.text[scanner.at :], io.StringIO()), dict[str, Any]()
    try:
        sign = ahead.take("{") if ahead.peek() == "{" else ""
        while sign:
            key, _ = str(ahead.value()), ahead.take(":")
            try:
                members[key] = ahead.value()
            except SpecjaxError:  # this is the long one
                if _wrapped(members | {key: []}, reading) != key:
                    return None
                break
            ahead.take(",")
        start, _ = ahead.at, ahead.take("[")
        if _is_one_prompt([ahead.value()]):
            return None
    except SpecjaxError:
        return None
    scanner.move_to(scanner.at + start)
    reading.leave_out(members)

    def records() -> Records:
        yield from scanner.items()
        while sign and scanner.take(",}") == ",":
            reading.leave_out([str(scanner.value())])
            scanner.take(":")
            scanner.value()
        if scanner.peek():
            raise SpecjaxError(f"line {scanner.line}: more follows the list of records; make it one list")

    return records()
