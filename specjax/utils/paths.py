"""Where compiled things are kept. All of it can be deleted at any time."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "specjax")
    folder = Path(os.environ.get("SPECJAX_CACHE") or default).expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
