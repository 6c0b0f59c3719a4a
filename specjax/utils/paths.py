"""Where compiled things are kept. All of it can be deleted at any time."""

import hashlib
import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "specjax")
    folder = Path(os.environ.get("SPECJAX_CACHE") or default).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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
