"""What weights on disk are known by: a hash of every byte, which is kept until a file changes."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.paths import cache_folder, trim

log = logging.getLogger(__name__)

SETTLING_SECONDS = 2  # on the coarsest file systems, a second write so soon leaves a file's times alone
_READ_BYTES, _CACHE_BYTES = 2**22, 2**22


def version_of(path: Path) -> tuple[object, ...]:
    """Any write changes it, as no program can set a file's ctime back."""
    found = path.stat()
    return path.resolve(), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def last_change(paths: Sequence[Path]) -> float:
    """Of the files, or of the links that lead to them."""
    return max(max(path.stat().st_ctime, path.lstat().st_ctime) for path in paths)


def fingerprint(config: object, paths: Sequence[Path]) -> str:
    """Of a model's config.json, as it was read, and its weight files."""
    name = files.digest([repr(config), *map(version_of, paths)]).removeprefix("sha256:")[:32] + ".json"
    with contextlib.suppress(OSError, SpecjaxError, KeyError):
        return files.read_json(cache_folder("fingerprints") / name)["fingerprint"]
    log.info("Hashing the weights in %s", paths[0].parent)
    has_settled = time.time() - last_change(paths) > SETTLING_SECONDS
    hashed = hashlib.sha256(repr(config).encode())
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(_READ_BYTES):
                hashed.update(block)
    found = f"sha256:{hashed.hexdigest()}"
    if has_settled:
        with contextlib.suppress(OSError, SpecjaxError):  # it is only a cache
            files.write_json(cache_folder("fingerprints") / name, {"fingerprint": found})
            trim(cache_folder("fingerprints"), _CACHE_BYTES)
    return found
