"""A folder that appears whole, or not at all."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from specjax.utils import files


@contextlib.contextmanager
def written_whole(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, which takes the place of `folder` once it is filled."""
    partial, old = (folder.with_name(f".{folder.name}.{ending}") for ending in ("partial", "old"))
    with files.explained_writing(folder):
        for path in (partial, old):
            shutil.rmtree(path, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            yield partial
            if folder.exists():
                folder.rename(old)
            partial.rename(folder)
        finally:
            for path in (partial, old):
                shutil.rmtree(path, ignore_errors=True)
