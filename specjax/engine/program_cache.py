"""Compiled programs are kept in memory and, unless the user has set up JAX's cache, in our folder on disk.

The least recently used go, to be compiled again. XLA maps memory for each kernel that it compiles for a CPU,
and aborts at Linux's limit on mappings. So before JAX compiles anything, the mappings are counted.
"""

import contextlib
import functools
import gc
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Compiled

from specjax.engine import hosts
from specjax.engine.transfer import Clock
from specjax.utils import machine
from specjax.utils.errors import brief
from specjax.utils.paths import cache_folder, trim

log = logging.getLogger(__name__)

MOST_PROGRAMS = 256
MOST_MAPPINGS = 32_000  # a loop takes up to 1,600. They also stand for its memory, where the limit is far off
COUNTING_SECONDS = 0.25  # between counts, each of which takes as long as a small compilation
_COMPILATION = "/jax/core/compile/backend_compile_duration"
_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
MOST_BYTES = 2**31
_settings = threading.RLock()  # JAX's are the whole process's


class ProgramCache:
    """The programs of the decoders that come from one `load`, which go when the last of those does."""

    def __init__(self) -> None:
        self.programs: dict[Hashable, Compiled] = {}
        self.last_used: dict[Hashable, float] = {}  # also of those that were let go
        with _LIMIT.lock:
            _LIMIT.caches.add(self)

    def get(self, key: Hashable, compile_it: Callable[[], Compiled], clock: Clock) -> Compiled:
        if (program := self.programs.get(key)) is None:
            with clock.stopped():
                _LIMIT.keep(MOST_PROGRAMS - 1)
                program = compile_it()
                if key not in self.last_used:  # hosts let programs go at different times
                    hosts.wait_for_all()
        self.last_used[key] = time.perf_counter()
        self.programs[key] = program
        return program


class _ProcessLimit:
    def __init__(self) -> None:
        self.caches, self.lock = weakref.WeakSet[ProgramCache](), threading.RLock()
        self._counted_at = -math.inf
        self._unreleased = 0  # mappings that were left when all that could go had gone

    def keep(self, most: int | None = None) -> int:
        """So many of the latest programs, or half of them. Gives how many that leaves."""
        with self.lock:
            held = [(cache, key) for cache in self.caches for key in list(cache.programs)]
            held.sort(key=lambda pair: pair[0].last_used[pair[1]], reverse=True)
            most = len(held) // 2 if most is None else most
            for cache, key in held[most:]:
                del cache.programs[key]
            return len(held[:most])

    def make_room(self, event: str, *_: object, **__: object) -> None:
        if event != _COMPILATION or time.monotonic() < self._counted_at + COUNTING_SECONDS:
            return
        with self.lock:
            limit, count = machine.most_mappings(), machine.mappings()
            most = min(MOST_MAPPINGS, limit // 2)
            # Mappings that are not ours to release must not cost every program at every compilation.
            if count > max(most, (self._unreleased + limit) // 2 if self._unreleased else 0):
                self._release(most * 3 // 4)
            self._counted_at = time.monotonic()

    def _release(self, wanted: int) -> None:
        """What `jax.jit` holds, as for scoring and training, can only go all at once."""
        gc.collect()  # decoders that nobody holds
        left = 1
        while (count := machine.mappings()) > wanted and left:
            left = self.keep()
            if machine.mappings() > wanted:
                jax.clear_caches()
                gc.collect()
        self._unreleased = count if count > wanted else 0


_LIMIT = _ProcessLimit()
jax.monitoring.register_scalar_listener(_LIMIT.make_room)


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
