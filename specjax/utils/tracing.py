"""Runs programs from code that JAX may be tracing."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def untraced(work: Callable[[], T]) -> T:
    """On a thread of its own, because this one may be in the midst of tracing."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
