"""Where compiled things are kept. All of it can be deleted at any time."""

import contextlib
import functools
import hashlib
import importlib.util
import os
from pathlib import Path

from specjax.utils import user_code

_BLOCK = 4096  # the least that a file takes


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "specjax")
    folder = Path(os.environ.get("SPECJAX_CACHE") or default).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def trim(folder: Path, most_bytes: float) -> None:
    """Deletes the files that were used longest ago, until the others fit."""
    files = []
    for path in folder.glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):  # other processes share the folder
            if path.is_file():
                found = path.stat()
                files.append((max(found.st_atime_ns, found.st_ctime_ns), max(found.st_size, _BLOCK), path))
    for _, size, path in sorted(files, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            path.unlink(missing_ok=True)


@functools.cache
def source_digest() -> str:
    """Of the package as it was at the first call, which its import makes."""
    files = sorted(x for x in Path(__file__).parents[1].rglob("*") if x.suffix in (".py", ".h", ".cc"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


source_digest()  # a later edit must not pass for the code that is running


def running_code(*libraries: str) -> list[object] | None:
    """Names our code and the libraries', for a cache of what they make. None if other code may run."""
    if user_code.may_have_run() or source_digest.__wrapped__() != source_digest():
        return None
    specs = filter(None, map(importlib.util.find_spec, libraries))
    files = sorted(x for spec in specs for x in Path(spec.origin or "").parent.rglob("*.py"))
    return [source_digest(), [(str(path), path.stat().st_ctime_ns) for path in files]]


def _checksum(path: Path) -> bytes:
    parts = sorted(path.iterdir()) if path.is_dir() else [path]
    return (
        hashlib.sha256(b"".join(hashlib.sha256(x.read_bytes()).digest() for x in parts)).hexdigest().encode()
    )


def seal(path: Path) -> None:
    """Records what a cached file or folder holds. The caller holds its lock."""
    path.with_suffix(".sha256").write_bytes(_checksum(path))


def is_intact(path: Path) -> bool:
    try:
        return path.with_suffix(".sha256").read_bytes() == _checksum(path)
    except OSError:
        return False
