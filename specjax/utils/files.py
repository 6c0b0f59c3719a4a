"""Writing that survives a kill, and reading that forgives editors."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specjax.utils.errors import SpecjaxError, brief, explained

MAX_RECORD_BYTES = 2**26  # of a JSON file or of one line: an answer of a million tokens needs a third
LOCK = ".lock"
_UNREADABLE = OSError, ValueError, RecursionError
Json = dict[str, Any]  # an object of a manifest, a config or a file of records


@contextlib.contextmanager
def explained_writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "check the path, its permissions and the free space"
        raise SpecjaxError(f"{str(path)!r} cannot be written ({error.strerror}); {remedy}") from None


@contextlib.contextmanager
def sole_writer(folder: Path, option: str = "--out") -> Iterator[None]:
    """The system lifts the lock when its holder dies."""
    with explained_writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(folder / LOCK, timeout=0).acquire()
        except Timeout:
            remedy = f"wait for it, or choose another {option}"
            raise SpecjaxError(f"another process is writing to {str(folder)!r}; {remedy}") from None
    with held:
        yield


def _write(path: Path, content: str | bytes, mode: str) -> None:
    with path.open(mode) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with explained_writing(path):
        try:
            _write(partial, content, "wb")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(without_nan(value), indent=1) + "\n")


def without_nan(value: object) -> Any:
    """JSON has no word for it."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def digest(value: object) -> str:
    return f"sha256:{hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()}"


def digest_of_lists(lists: Iterable[Iterable[object]]) -> str:
    """As `digest`, with one item in memory at a time."""
    hashed = hashlib.sha256(b"[")
    for outer, items in enumerate(lists):
        hashed.update(b", [" if outer else b"[")
        for inner, item in enumerate(items):
            hashed.update(b", " * bool(inner) + json.dumps(item, sort_keys=True, default=repr).encode())
        hashed.update(b"]")
    hashed.update(b"]")
    return f"sha256:{hashed.hexdigest()}"


def as_line(record: Json) -> str:
    return json.dumps(without_nan(record), separators=(",", ":")) + "\n"


def append_record(path: Path, record: Json) -> None:
    with explained_writing(path):
        _write(path, as_line(record), "ab")


def _parse(raw: bytes) -> Json:
    if len(raw) > MAX_RECORD_BYTES:
        raise ValueError(f"it is over {MAX_RECORD_BYTES:,} bytes")
    if not isinstance(record := json.loads(raw), dict):
        raise ValueError("it is not a JSON object")
    return {key.strip().lower(): value for key, value in record.items()}


def read_json(path: Path) -> Json:
    with explained(f"{str(path)!r} cannot be read", "restore it", *_UNREADABLE), path.open("rb") as file:
        return _parse(file.read(MAX_RECORD_BYTES + 1))


def read_records(path: Path) -> Iterator[tuple[int, Json]]:
    """The objects of a JSON Lines file, by line number. A last line that a kill cut short is left out."""
    number = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), b""), 1):
                if line.strip(b"\xef\xbb\xbf \t\r\n") and not _is_torn(line):
                    yield number, _parse(line)
    except FileNotFoundError:
        return
    except _UNREADABLE as error:
        cause = f"{str(path)!r}: line {number} cannot be read ({brief(error)})"
        raise SpecjaxError(f"{cause}; mend or delete that line, and save the file as UTF-8") from None


def _is_torn(line: bytes) -> bool:
    if line.endswith(b"\n") or len(line) > MAX_RECORD_BYTES:
        return False
    try:
        json.loads(line)
    except ValueError as error:
        return not str(error).startswith("Extra data")
    return False


def mend_ending(path: Path) -> None:
    """Readies a JSON Lines file for appending, whatever state its last writer left it in."""
    if not path.exists():
        return
    with explained_writing(path), path.open("r+b") as file:
        file.seek(max(0, path.stat().st_size - MAX_RECORD_BYTES))
        last = file.read().rpartition(b"\n")[2]
        if _is_torn(last):
            file.truncate(file.tell() - len(last))
        else:
            file.write(b"\n")


def require_format(path: Path, ours: Json) -> Json:
    """A JSON file whose `format` and `version` this release can read."""
    found, name = read_json(path), repr(str(path))
    if found.get("format") != ours["format"] or type(version := found.get("format_version")) is not int:
        raise SpecjaxError(f"{name} does not describe a {ours['format']} folder; choose another folder")
    if version > ours["format_version"]:
        raise SpecjaxError(f"{name} is in format {version}; upgrade specjax to read it")
    return found
