"""Lets SIGTERM wait while there is work to save. At any other time it acts as it always does."""

import contextlib
import signal
import threading
from collections.abc import Iterator

requested = threading.Event()
_has_unsaved_work = threading.Event()


class Terminated(SystemExit):
    """Raised once the work is saved. It exits as SIGTERM would."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Only the main thread can listen, so on any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def on_signal(number: int, frame: object) -> None:
        requested.set()
        if not _has_unsaved_work.is_set():
            signal.signal(number, earlier)
            signal.raise_signal(number)

    requested.clear()
    earlier = signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The code inside watches `requested`, and saves before it leaves. Inside another, it adds nothing."""
    if _has_unsaved_work.is_set():
        yield
        return
    _has_unsaved_work.set()
    try:
        yield
    finally:
        _has_unsaved_work.clear()
    if requested.is_set():
        raise Terminated
