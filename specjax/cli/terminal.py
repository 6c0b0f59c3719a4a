"""Text on standard output, and thoughts, progress and notes on standard error."""

import logging
import os
import sys
import time
from typing import Self

from rich.console import Console
from rich.status import Status
from rich.text import Text

from specjax.utils.errors import SpecjaxError, harmless

COLOURS = {"accepted": 32, "resampled": 31, "bonus": 34}
LOG_SECONDS = 30
_LOG = logging.getLogger("specjax")


def painted(text: str, origin: str) -> str:
    return f"\x1b[{COLOURS[origin]}m{text}\x1b[0m" if origin in COLOURS else text


def _print(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # or Python tries the buffer again as it exits
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise SpecjaxError(
            f"standard output cannot be written ({error.strerror}); free some space, or send it elsewhere"
        ) from None


class Terminal(logging.Handler):
    """Shows the package's log as a spinner, if a person is watching. Warnings always get a line.

    Of several processes, only the first shows anything but its own errors.
    """

    process, has_peers = 0, False
    _mid_thought = False
    _next_line = -float("inf")  # when lasting progress may next be written to a file

    def __enter__(self) -> Self:
        self._console, self._mid_line = Console(stderr=True), False
        self._status: Status | None = None
        self._outer = _LOG.level, _LOG.propagate
        _LOG.addHandler(self)
        _LOG.setLevel(logging.INFO)
        _LOG.propagate = False  # Orbax gives the root logger a handler, which would repeat every line
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_spinner()
        _LOG.removeHandler(self)
        _LOG.setLevel(self._outer[0])
        _LOG.propagate = self._outer[1]

    def hide_native_output(self) -> None:
        """Keeps standard output for Python alone, as gloo reports every connection there."""
        self._stop_spinner()  # which would put the old stream back when it stopped
        sys.stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def emit(self, record: logging.LogRecord) -> None:
        # The hub draws its own bar under a download's line.
        if record.levelno >= logging.WARNING or getattr(record, "download", False):
            self.note(record.getMessage())
        elif getattr(record, "lasting", False) and not sys.stderr.isatty():
            if time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + LOG_SECONDS
                self.note(record.getMessage())
        else:
            self.progress(record.getMessage())

    def progress(self, message: str) -> None:
        self._stop_spinner()
        if sys.stderr.isatty() and not self._mid_line and not self._mid_thought and not self.process:
            self._status = self._console.status(Text(harmless(message)))
            self._status.start()

    def _stop_spinner(self) -> None:
        status, self._status = self._status, None
        if status is not None:
            status.stop()

    def think(self, text: str) -> None:
        if text and not self.process:
            self._stop_spinner()
            self._console.print(Text(harmless(text), "dim"), end="", soft_wrap=True)
            self._mid_thought = True

    def _end_thought(self) -> None:
        if self._mid_thought:
            self._mid_thought = False
            print(file=sys.stderr, flush=True)

    def write(self, text: str, origin: str = "plain") -> None:
        self._stop_spinner()
        self._end_thought()
        if not self.process:
            self._mid_line = False
            _print(painted(harmless(text), origin))
            self._mid_line = not text.endswith("\n")

    def end_line(self) -> None:
        self._end_thought()
        if self._mid_line:
            self.write("\n")

    def note(self, message: str, suffix: str = "") -> None:
        """One line on standard error. `suffix` is our own text, and may be coloured."""
        if not self.process:
            self._line(message, suffix)

    def error(self, message: str) -> None:
        self._line(f"specjax: error: {f'process {self.process}: ' if self.process else ''}{message}")

    def _line(self, message: str, suffix: str = "") -> None:
        self._stop_spinner()
        self.end_line()
        print(harmless(" ".join(message.splitlines())) + suffix, file=sys.stderr, flush=True)
