"""Compiles the C++ kernels on first use, and caches the library. It does without JAX, to start sooner."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from filelock import FileLock

from specjax.utils import machine
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.paths import cache_folder, is_intact, seal, trim

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-std=c++17", "-ffp-contract=off", "-fPIC", "-shared", "-pthread", "-DNDEBUG", "-w")
MAX_THREADS = 1024
MOST_BYTES = 2**26  # of all the builds that are kept


def _processor() -> str:
    """What a native build depends on, so that machines can share a cache folder."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else [platform.processor()]
    wanted = {line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))}
    return "\n".join([platform.machine(), *platform.libc_ver(), *sorted(wanted or lines)])


def thread_count() -> int:
    asked = os.environ.get("SPECJAX_THREADS")
    if not asked:
        return machine.cores()
    if not asked.isdecimal() or not 1 <= int(asked) <= MAX_THREADS:
        raise SpecjaxError(f"SPECJAX_THREADS is {asked!r}; set it to a number from 1 to {MAX_THREADS}")
    return int(asked)


def _compile(source: str, flags: list[str], library: Path) -> None:
    compiler = (
        shlex.split(os.environ.get("CXX", "")) or list(filter(shutil.which, ["c++", "g++", "clang++"]))[:1]
    )
    if not compiler or not shutil.which(compiler[0]):
        raise OSError("no C++ compiler was found; install g++ or clang++, or set CXX")
    log.info("Compiling the CPU kernels (once)")
    headers = Path(importlib.util.find_spec("jaxlib").origin).with_name("include")  # type: ignore[union-attr,arg-type]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        command = [*compiler, *flags, "-I", headers, SOURCES / source, "-o", built]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise OSError(f"{compiler[0]} failed: {done.stderr}")
        built.replace(library)


def open_library(source: str) -> ctypes.CDLL:
    """Built for this source, compiler, processor and jaxlib. One process builds while others wait."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = [*FLAGS, *shlex.split(os.environ.get("SPECJAX_CXXFLAGS", native))]
    sources = [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])]
    inputs = source, sources, flags, os.environ.get("CXX"), _processor(), importlib.metadata.version("jaxlib")
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    library = cache_folder("kernels") / f"{digest[:24]}.so"
    with FileLock(library.with_suffix(".lock")):
        if is_intact(library):  # opening one that was cut short would kill the process
            with contextlib.suppress(OSError):  # built against another machine's C++ library
                return ctypes.CDLL(str(library))
        _compile(source, flags, library)
        seal(library)
        trim(library.parent, MOST_BYTES)
        return ctypes.CDLL(str(library))


def is_wanted() -> bool:
    """As far as can be told before JAX is imported."""
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return not has_accelerator and (os.environ.get("SPECJAX_KERNELS") or "auto") == "auto"


@functools.cache
def in_background() -> threading.Thread:
    """Builds both libraries. `packing` and `load` wait for theirs, and report any failure."""

    def build() -> None:
        with contextlib.suppress(OSError, ValueError):
            for source in ("packing.cc", "bindings.cc"):
                open_library(source)

    (thread := threading.Thread(target=build, name="specjax-kernels", daemon=True)).start()
    return thread


def _opened(source: str) -> ctypes.CDLL | None:
    """Or says in one line why it cannot be."""
    try:
        return open_library(source)
    except OSError as error:
        log.warning("Using XLA, which is slower than the CPU kernels: %s", brief(error))
        return None


@functools.cache
def packing() -> ctypes.CDLL | None:
    """All that loading weights needs."""
    return _opened("packing.cc")


@functools.cache
def load() -> ctypes.CDLL | None:
    """The kernels, with their threads started."""
    threads = thread_count()
    if library := _opened("bindings.cc"):
        library.specjax_start(threads)
    return library
