"""Packed weights in a file of the cache, which a later process maps instead of packing them again.

Only a file system that maps files in huge pages will do, as small ones would slow every step down.
A process that may have run a user's code, which could change what is read, packs its own.
"""

import contextlib
import mmap
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from specjax.utils.errors import SpecjaxError
from specjax.utils.files import digest
from specjax.utils.paths import cache_folder, running_code, trim

SMALLEST_BYTES = 2**26  # less is packed in no time
DEFAULT_GB = 16
PUBLISH_AFTER_SECONDS = 30  # or at exit. Flushing so much holds up other files, and with them the first token
_HUGE_PAGE = 2**21
_UNTOUCHED = 10**18  # a finished file's time of modification, which any later write would change


class Block:
    """Memory for a model's panels. `identity` names all that they are made from, if that is known."""

    memory: UInt8[np.ndarray, " bytes"]

    def __init__(self, size: int, identity: object = None) -> None:
        self.is_filled, self._descriptor = False, -1
        may_keep = identity is not None and SMALLEST_BYTES <= size <= _budget() and hasattr(os, "O_TMPFILE")
        if may_keep and (code := running_code()):
            self._size = size + -size % _HUGE_PAGE
            with contextlib.suppress(OSError):  # it is only a cache
                self._path = cache_folder("weights") / digest([identity, code])[7:39]
                self.is_filled = self._open()
                if self.is_filled or self._create():
                    return
        block = np.empty(size + 64, np.uint8)  # NumPy asks for huge pages
        self.memory = block[-block.ctypes.data % 64 :]  # the alignment that JAX adopts

    def _map(self, descriptor: int, access: int, tried: int) -> bool:
        """Do the first `tried` bytes come in huge pages?"""
        mapping, before = mmap.mmap(descriptor, self._size, access=access), _bytes_in_huge_pages()
        mapping.madvise(mmap.MADV_HUGEPAGE)
        self.memory = np.frombuffer(mapping, np.uint8)
        self.memory[:tried:_HUGE_PAGE].max()
        return _bytes_in_huge_pages() - before >= 0.9 * tried

    def _open(self) -> bool:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            found = os.fstat(file.fileno())
            is_intact = (found.st_size, found.st_mtime_ns) == (self._size, _UNTOUCHED)
            if is_intact and self._map(file.fileno(), mmap.ACCESS_READ, self._size):
                _mark(file.fileno())
                return True
            self._path.unlink()
        return False

    def _create(self) -> bool:
        """The file has no name until it is whole, so a kill leaves nothing behind."""
        with open(os.open(self._path.parent, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b") as file:
            file.truncate(self._size)
            if not self._map(file.fileno(), mmap.ACCESS_WRITE, _HUGE_PAGE):
                return False
            if not _make_room(self._path.parent, self._size):
                return False
            os.posix_fallocate(file.fileno(), 0, self._size)  # or a full disk would be a bus error
            self._descriptor = os.dup(file.fileno())
        return True

    def keep(self) -> None:
        """Once it is filled. The disk catches up in the background."""
        if self._descriptor >= 0:
            threading.Thread(target=self._publish, name="specjax-weights", daemon=False).start()

    def _publish(self) -> None:
        threading.main_thread().join(PUBLISH_AFTER_SECONDS)
        with contextlib.suppress(OSError), open(self._descriptor, "rb") as file:
            os.fsync(file.fileno())
            _mark(file.fileno())
            # With a folder's descriptor, which goes unused, Python calls the form that follows the link.
            os.link(f"/proc/self/fd/{file.fileno()}", self._path.absolute(), src_dir_fd=file.fileno())


def _mark(descriptor: int) -> None:
    """It also renews the time of the last change, by which files are evicted."""
    os.utime(descriptor, ns=(_UNTOUCHED, _UNTOUCHED))


def _budget() -> float:
    asked = os.environ.get("SPECJAX_WEIGHTS_GB") or str(DEFAULT_GB)
    if not re.fullmatch(r"\d+(\.\d+)?", asked):
        raise SpecjaxError(f"SPECJAX_WEIGHTS_GB is {asked!r}; set it to a number, or to 0 to keep no weights")
    return float(asked) * 1e9


def _make_room(folder: Path, size: int) -> bool:
    """Evicts what was used longest ago. All of it stays within the budget, and a quarter of the free disk."""
    used = sum(path.stat().st_size for path in folder.iterdir())
    if size > (room := min(_budget(), (shutil.disk_usage(folder).free + used) / 4)):
        return False
    trim(folder, room - size)
    return True


def _bytes_in_huge_pages() -> int:
    found = re.search(r"FilePmdMapped:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return int(found[1]) * 1024 if found else 0
