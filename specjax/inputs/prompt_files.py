"""A file's prompts, or its documents to train on. docs/data.md has the formats and the shapes."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from specjax.inputs import shapes
from specjax.inputs.fields import Reading
from specjax.inputs.records import read_records
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

OnError = Literal["raise", "skip"]
OFFER = '(or skip such records: on_error="skip", --on-error skip)'
# These are half of a short chat. JSON never has a bare control character, so one can stand for each.
_SHORT_FORMS = {b'{"role":"user","content":': b"\1", b'{"role":"assistant","content":': b"\2"}


class FilePrompt:
    """It is kept as UTF-8, as Python's dicts and strings can take several times the file's size."""

    __slots__ = ("_packed",)

    def __init__(
        self,
        prompt: shapes.Content,
        where: str,
        category: str | None = None,
        follow_ups: tuple[str, ...] = (),
        answer: object = None,
    ) -> None:
        parts = [where, category, follow_ups, answer], prompt
        lines = (json.dumps(part, ensure_ascii=False, separators=(",", ":"), default=str) for part in parts)
        self._packed = "\n".join(lines).encode(errors="surrogatepass")
        for long, short in _SHORT_FORMS.items():
            self._packed = self._packed.replace(long, short)

    def _about(self, index: int) -> Any:
        return _unpacked(self._packed[: self._packed.index(b"\n")])[index]

    @property
    def prompt(self) -> Any:
        return _unpacked(self._packed[self._packed.index(b"\n") + 1 :])

    @property
    def where(self) -> str:
        """Its place in the file, such as "line 12" or "item 3"."""
        return self._about(0)

    @property
    def category(self) -> str | None:
        return self._about(1)

    @property
    def follow_ups(self) -> tuple[str, ...]:
        """The user's later turns, each of which waits for an answer."""
        return tuple(self._about(2))

    @property
    def answer(self) -> Any:
        """The right one, for a scoring function."""
        return self._about(3)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FilePrompt) and self._packed == other._packed

    def __repr__(self) -> str:
        return f"FilePrompt{self.prompt, self.where, self.category, self.follow_ups, self.answer}"


def _unpacked(packed: bytes) -> Any:
    for long, short in _SHORT_FORMS.items():
        packed = packed.replace(short, long)
    return json.loads(packed)


def read_prompts(
    path: str | Path, column: str | None = None, on_error: OnError = "raise"
) -> list[FilePrompt]:
    """Every prompt in the file, in order. `column` is the name of theirs, or a template over columns."""
    return _read(path, shapes.as_prompt, Reading(column), on_error)


def read_documents(
    path: str | Path, column: str | None = None, answer_column: str | None = None, on_error: OnError = "raise"
) -> list[FilePrompt]:
    """Here a chat keeps its answers."""
    return _read(path, shapes.as_document, Reading(column, answer_column), on_error)


def _read(
    path: str | Path, shape: Callable[[object, Reading], shapes.Shaped], reading: Reading, on_error: OnError
) -> list[FilePrompt]:
    name, found, skipped, first_error = repr(str(path)), [], 0, ""
    try:
        for place, record in read_records(Path(path).expanduser(), reading):
            try:
                if isinstance(record, SpecjaxError):
                    raise record
                prompt, *about = shape(record, reading)
                found.append(FilePrompt(prompt, place, *about))  # type: ignore[arg-type]
            except SpecjaxError as error:
                skipped, first_error = skipped + 1, first_error or f"{place}: {error}"
            if skipped and on_error != "skip" and (found or skipped > 100):
                break
        if not found:  # so skipping would not help
            raise SpecjaxError(
                first_error or "the file is empty, or only a header; write one prompt per line"
            )
        if skipped and on_error != "skip":
            raise SpecjaxError(f"{first_error} {OFFER}")
    except SpecjaxError as error:
        cause = first_error if first_error and not found and on_error != "skip" else error
        raise SpecjaxError(f"{name}: {cause}") from None
    if skipped:
        log.warning(
            "%s: skipped %d of %d records. The first: %s", name, skipped, skipped + len(found), first_error
        )
    if joined := ", ".join(reading.joined):
        reading.notes.append(f"joined {joined} to the question; for that alone, give it as `column`")
    if reading.left_out:
        names = ", ".join(f"{field!r:.40}" for field in list(reading.left_out)[:20])
        more = f" and {len(reading.left_out) - 20} more" * (len(reading.left_out) > 20)
        reading.notes.append(f"left out the field(s) {names}{more}; a template as `column` can use them")
    for note in reading.notes:
        log.warning("%s: %s", name, note)
    return found
