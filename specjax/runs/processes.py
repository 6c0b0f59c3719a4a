"""With several hosts, process 0 alone reads and writes the run's folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from specjax.engine import hosts
from specjax.utils import files


@contextlib.contextmanager
def sole_writer(folder: Path, option: str = "--out") -> Iterator[None]:
    """Process 0 makes the folder and holds its lock. If it cannot, every process raises."""
    with contextlib.ExitStack() as held:
        hosts.on_first(lambda: held.enter_context(files.sole_writer(folder, option)))
        yield
