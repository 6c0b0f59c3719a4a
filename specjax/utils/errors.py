"""The one exception that means "the user can fix this"."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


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
