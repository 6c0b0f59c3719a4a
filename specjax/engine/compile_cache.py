"""JAX's cache of compiled programs, in our folder unless the user has set up their own."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from specjax.utils.errors import brief
from specjax.utils.paths import cache_folder, trim

log = logging.getLogger(__name__)

_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
MOST_BYTES = 2**31
_settings = threading.RLock()  # JAX's are the whole process's


def drop_damaged(folder: Path) -> None:
    """JAX never replaces an entry that a kill or a full disk cut short. Each is tried once after a change."""
    stamp, next_stamp = folder / ".checked", folder / ".checking"
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    next_stamp.touch()
    for path in folder.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # other processes share the folder
            if path.stat().st_ctime_ns >= checked:
                try:
                    is_whole = bool(decompress_executable(path.read_bytes()))
                except Exception:  # each decompressor has its own kind
                    is_whole = False
                if not is_whole:
                    path.unlink()
    with contextlib.suppress(FileNotFoundError):
        next_stamp.replace(stamp)


@functools.cache  # so that it warns once
def _warn(cause: str) -> None:
    log.warning("Compiled programs will not be kept (%s); set SPECJAX_CACHE", cause)


def turn_on() -> bool:
    """Says whether it did. Of several hosts only the first would write, and the others could hang on GPUs."""
    if jax.config.values[_FOLDER] is not None or jax.process_count() > 1:
        return False
    try:
        drop_damaged(folder := cache_folder("programs"))
        trim(folder, MOST_BYTES)
    except OSError as error:
        _warn(brief(error))
        return False
    _configure(str(folder), 0)
    return True


@contextlib.contextmanager
def turned_on() -> Iterator[None]:
    """For what is compiled inside alone, as the rest of the process is the user's."""
    with _settings:
        least_seconds, is_ours = jax.config.values[_LEAST_SECONDS], turn_on()
        try:
            yield
        finally:
            if is_ours:
                _configure(None, least_seconds)


def _configure(folder: str | None, least_seconds: float) -> None:
    jax.config.update(_FOLDER, folder)
    jax.config.update(_LEAST_SECONDS, least_seconds)
    compilation_cache.reset_cache()
