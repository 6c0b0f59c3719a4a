"""The one exception that means "the user can fix this", and the quoting of others' text."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator

# Control characters other than tab and newline, the marks that reorder text, and halves of surrogate pairs.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class SpecjaxError(Exception):
    """A mistake in what was asked for. The message is one line: the cause, then the remedy."""


class ContextError(SpecjaxError):
    """A prompt is too long for the model."""


class OutOfMemoryError(SpecjaxError):
    """Something does not fit on a device, and something smaller might."""


def brief(error: object) -> str:
    """A library's error, or a value, as one short line, to quote inside our own."""
    return " ".join(str(error).split())[:200] or type(error).__name__


@contextlib.contextmanager
def explained(cause: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns a library's error, of one of these kinds or else of any, into ours."""
    caught = kinds or (Exception,)
    try:
        yield
    except (SpecjaxError, MemoryError):
        raise
    except caught as error:
        raise SpecjaxError(f"{cause} ({brief(error)}); {remedy}") from None


def suggestion(given: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not known."""
    names = list(known)
    close = difflib.get_close_matches(given.lower(), names, 1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"


def harmless(text: str) -> str:
    """Spells out whatever a terminal, a page or a plot would obey."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
