"""Where compiled things are kept. All of it can be deleted at any time."""

import functools
import hashlib
import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "specjax")
    folder = Path(os.environ.get("SPECJAX_CACHE") or default).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def source_digest() -> str:
    """Of the package as it was at the first call, which its import makes."""
    files = sorted(x for x in Path(__file__).parents[1].rglob("*") if x.suffix in (".py", ".h", ".cc"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


source_digest()  # a later edit must not pass for the code that is running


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
