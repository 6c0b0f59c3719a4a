"""The one exception that means "the user can fix this"."""


class SpecjaxError(Exception):
    """A mistake in what was asked for. The message is one line: the cause, then the remedy."""


def brief(error: BaseException) -> str:
    """A library's error as one short line, to quote inside our own."""
    return " ".join(str(error).split())[:200] or type(error).__name__
