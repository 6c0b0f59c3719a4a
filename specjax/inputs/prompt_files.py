"""The prompts of a file or a built-in set, or documents to train on. See docs/guides/prompts.md."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from specjax.inputs import shapes
from specjax.inputs.fields import Reading
from specjax.inputs.records import read_records
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.user_code import locate

log = logging.getLogger(__name__)

OnError = Literal["raise", "skip"]
_Shape = Callable[[object, Reading], dict[str, Any]]
OFFER = '(or skip such records: on_error="skip", --on-error skip)'
# These are half of a short chat. JSON never has a bare control character, so one can stand for each.
_SHORT_FORMS = {b'{"role":"user","content":': b"\1", b'{"role":"assistant","content":': b"\2"}
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)
T = TypeVar("T")
BUILT_IN = {f"builtin:{path.stem}": path for path in sorted(Path(__file__).parent.glob("prompts/*.jsonl"))}


def _packed_field(index: int, convert: Callable[[Any], Any] = lambda value: value) -> Any:
    def unpack(self: "FilePrompt") -> Any:
        line = self._packed.split(b"\n")[index]
        for long, short in _SHORT_FORMS.items():
            line = line.replace(short, long)
        return convert(json.loads(line))

    return property(unpack)


class FilePrompt:
    """It is kept as lines of JSON in UTF-8, as Python's dicts and strings take several times the memory."""

    __slots__ = ("_packed",)
    prompt: Any = _packed_field(0)
    where: str = _packed_field(1)  # such as "line 12" or "item 3"
    category: str | None = _packed_field(2)
    follow_ups: tuple[str, ...] = _packed_field(3, tuple)  # the user's later turns
    answer: Any = _packed_field(4)  # the right one, for a scoring function

    def __init__(
        self,
        prompt: shapes.Content,
        where: str,
        category: str | None = None,
        follow_ups: tuple[str, ...] = (),
        answer: object = None,
    ) -> None:
        lines = map(_ENCODER.encode, (prompt, where, category, follow_ups, answer))
        self._packed = "\n".join(lines).encode(errors="surrogatepass")
        for long, short in _SHORT_FORMS.items():
            self._packed = self._packed.replace(long, short)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FilePrompt) and self._packed == other._packed

    def __repr__(self) -> str:
        return f"FilePrompt{self.prompt, self.where, self.category, self.follow_ups, self.answer}"


def read_prompts(
    path: str | Path, column: str | None = None, on_error: OnError = "raise", unused: Container[str] = ()
) -> list[FilePrompt]:
    """Every prompt in the file, in order. `column` is the name of theirs, or a template over columns."""
    return _read(path, shapes.as_prompt, Reading(column, unused=unused), on_error)


def read_documents(
    path: str | Path, column: str | None = None, answer_column: str | None = None, on_error: OnError = "raise"
) -> list[FilePrompt]:
    """Here a chat keeps its answers."""
    return _read(path, shapes.as_document, Reading(column, answer_column), on_error)


def _read(path: str | Path, shape: _Shape, reading: Reading, on_error: OnError) -> list[FilePrompt]:
    name, found, skipped, first_error = repr(str(path)), [], 0, ""
    try:
        for where, record in read_records(Path(path).expanduser(), reading):
            try:
                if isinstance(record, SpecjaxError):
                    raise record
                found.append(FilePrompt(where=where, **shape(record, reading)))
            except SpecjaxError as error:
                skipped, first_error = skipped + 1, first_error or f"{where}: {error}"
            if skipped and on_error != "skip" and (found or skipped > 100):
                break
    except SpecjaxError as error:
        cause = first_error if first_error and not found and on_error != "skip" else error
        raise SpecjaxError(f"{name}: {cause}") from None
    if not found:  # so skipping would not help
        empty = "the file is empty, or only a header; write one prompt per line"
        raise SpecjaxError(f"{name}: {first_error or empty}")
    if skipped and on_error != "skip":
        raise SpecjaxError(f"{name}: {first_error} {OFFER}")
    if skipped:
        reading.notes.append(f"skipped {skipped} of {skipped + len(found)} records. The first: {first_error}")
    if joined := ", ".join(reading.joined):
        reading.notes.append(f"joined {joined} to the question; for that alone, give it as `column`")
    if reading.left_out:
        names = ", ".join(f"{field!r:.40}" for field in list(reading.left_out)[:20])
        more = f" and {len(reading.left_out) - 20} more" * (len(reading.left_out) > 20)
        reading.notes.append(f"left out the field(s) {names}{more}; a template as `column` can use them")
    for note in reading.notes:
        log.warning("%s: %s", name, note)
    return found


def evenly_spaced(rows: Sequence[T], most: int | None) -> list[T]:
    count = min(most or len(rows), len(rows))
    return [rows[len(rows) * i // count] for i in range(count)]


def read_set(name: str, beside: Path, column: str | None, on_error: OnError) -> list[FilePrompt]:
    """A built-in set, or a file that a config in the folder `beside` names."""
    if name.startswith("builtin:") and name not in BUILT_IN:
        raise SpecjaxError(f"there is no prompt set {name!r}; {suggestion(name, BUILT_IN)}")
    return read_prompts(BUILT_IN.get(name) or locate(name, beside), column, on_error)


def by_category(
    name: str, rows: list[FilePrompt], rename: Mapping[str, str], categories: Sequence[str] | None = None
) -> dict[str, list[tuple[int, FilePrompt]]]:
    """A set's prompts, with their numbers."""
    groups, unused = defaultdict(list), set(rename)
    for number, row in enumerate(rows, 1):
        category = row.category or "uncategorised"
        groups[rename.get(category, category)].append((number, row))
        unused.discard(category)
    if unused:
        log.warning("%r has no category %r to rename", name, min(unused))
    for wanted in categories or ():
        if wanted not in groups:
            raise SpecjaxError(f"{name!r} has no category {wanted!r}; {suggestion(wanted, groups):.300}")
    return {category: groups[category] for category in categories or groups}
