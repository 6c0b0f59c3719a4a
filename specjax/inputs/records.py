"""The one reader of records: text, JSON, JSON Lines, CSV, TSV, xlsx and Parquet, compressed or not."""

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from specjax.inputs import json_records, tables
from specjax.inputs.fields import PROMPT_KEYS, Reading, Records, folded, undecodable
from specjax.utils.errors import SpecjaxError, explained

MAX_FILE_BYTES = 2**30  # once unpacked. The whole ShareGPT dump is about two thirds of this.

_PACKED = {".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip"}
_OTHER_FORMATS = {".arrow", ".feather", ".xls", ".ods", ".numbers", ".yaml", ".yml", ".toml", ".xml", ".tar"}
_JSON, _PLAIN = (".json", ".jsonl", ".ndjson"), (".txt", ".text", ".md")
# A whole line: an object or its start, an opening bracket, or a list of texts or of token ids.
_JSON_LINE = re.compile(r"""(?=[{[])[\[\s]*+(\{\s*["'][^"']*["']\s*:.*[][{},]|\{|".*"\]|\d[][\d, ]*\]|)""")
_NAME = re.compile(r'"?([\w#()/-]++ ?){0,3}+"?')  # of a column: at most three words
_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
_DAMAGE = OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
_HEAD = 2**16  # characters that are looked at first


def read_records(path: Path, reading: Reading) -> Records:
    try:
        size, file = path.stat().st_size, path.open("rb")
    except OSError as error:
        raise SpecjaxError(f"cannot be read ({error.strerror}); give the path of a file") from None
    with file, explained("it is damaged or cut short", "get it again", *_DAMAGE):
        _check_size(size)
        yield from _records(file, path.name, reading)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise SpecjaxError(f"the file holds over {MAX_FILE_BYTES:,} bytes; split it")


class _Bounded(io.RawIOBase):
    """A pipe or a compressed file does not tell its size."""

    def __init__(self, stream: IO[bytes] | io.BufferedIOBase) -> None:
        self._stream, self._count = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._stream.read(len(buffer))
        buffer[: len(piece)], self._count = piece, self._count + len(piece)
        _check_size(self._count)
        return len(piece)


def _unpacked(stream: "io.BufferedReader[_Bounded]") -> "io.BufferedReader[_Bounded]":
    """By its first bytes, as a download's name may say otherwise."""
    magic = stream.peek(10)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(_Bounded(pyarrow.CompressedInputStream(stream, "zstd")))
    for pattern, opener in (b"\x1f\x8b", gzip.open), (rb"BZh\d1AY", bz2.open), (b"\xfd7zXZ", lzma.open):
        if re.match(pattern, magic):
            return io.BufferedReader(_Bounded(opener(stream)))
    return stream


def _records(file: IO[bytes], name: str, reading: Reading, may_be_archive: bool = True) -> Records:
    suffix = next((x for x in reversed(Path(name.lower()).suffixes) if x not in _PACKED), "")
    stream = _unpacked(stored := io.BufferedReader(_Bounded(file)))
    magic = stream.peek(4)[:4]
    if magic in (b"PAR1", b"PK\3\4") and suffix not in _OTHER_FORMATS:  # these are read from their end
        whole = file if stream is stored and file.seekable() else io.BytesIO(stream.read())
        if magic == b"PAR1":
            return tables.from_parquet(whole, _check_size)
        archive = zipfile.ZipFile(whole)
        _check_size(sum(member.file_size for member in archive.infolist()))
        names = [x for x in archive.namelist() if not x.endswith("/") and not x.startswith("__MACOSX/")]
        if "xl/workbook.xml" in names:
            from specjax.inputs import sheets  # slow to import

            return sheets.from_workbook(whole, archive.read("xl/workbook.xml"), reading)
        if len(names) != 1 or not may_be_archive:
            raise SpecjaxError(f"it is an archive of {len(names)} file(s); unpack it, and give one of them")
        with explained("the archive cannot be opened", "unpack it", RuntimeError):  # such as for a password
            member = archive.open(names[0])
        return _records(member, names[0], reading, may_be_archive=False)
    if suffix in _OTHER_FORMATS or suffix in (".xlsx", ".parquet"):
        cause = f"{suffix} files are not read" if suffix in _OTHER_FORMATS else f"it is no {suffix} file"
        raise SpecjaxError(f"{cause}; save it as JSON Lines, CSV, xlsx or Parquet")
    # Bytes that are no text come through as surrogates, so that the error can name their record.
    encoding = json.detect_encoding(magic) if magic.startswith(_MARKS) else "utf-8-sig"
    return _text_records(io.TextIOWrapper(stream, encoding, "surrogateescape"), suffix, reading)


def _text_records(text: IO[str], suffix: str, reading: Reading) -> Records:
    if "\0" in (head := text.read(_HEAD)):
        raise SpecjaxError("it has a NUL, as binary data and unmarked UTF-16 do; save it as UTF-8 text")
    first = [*filter(None, map(str.strip, head.lstrip("\ufeff").split("\n")))][: tables.HEADER_ROWS]
    if suffix not in (*_JSON, *tables.DELIMITERS):
        suffix = _format_of(first, suffix in _PLAIN, reading)
    if suffix in _JSON and not _is_json_lines(first, suffix != ".json" and len(head) == _HEAD):
        return json_records.from_document(head, text, reading)
    # Joining files with cat leaves byte-order marks at the start of inner lines too.
    lines = (line.lstrip("\ufeff") for line in itertools.chain(io.StringIO(head + text.readline()), text))
    if suffix in tables.DELIMITERS:
        return tables.from_delimited(lines, suffix, reading)
    read = json_records.from_line if suffix in _JSON else str
    return ((f"line {n}", undecodable(x) or read(x)) for n, x in enumerate(map(str.strip, lines), 1) if x)


def _format_of(first: list[str], is_named_plain: bool, reading: Reading) -> str:
    """A pipe has no suffix, so its first lines must tell. Prose can pass for a table, so none is guessed."""
    if any(_JSON_LINE.fullmatch(x) for at, x in enumerate(first[:2]) if at == 0 or x.startswith('{"')):
        if is_named_plain:
            raise SpecjaxError("it looks like JSON; name it .json or .jsonl")
        return ".json"
    if reading.column:
        return ".tsv"
    for line, sign in itertools.product(first[:1], tables.DELIMITERS[".tsv"]):
        cells = line.split(sign)  # prose has a space after its commas, and no name starts with one
        names = {folded(cell.strip('"')) for cell in cells}
        if all(map(_NAME.fullmatch, cells)) and names & ({*PROMPT_KEYS} if cells[1:] else {"prompt"}):
            remedy = "name the file .csv, or give `column`"
            raise SpecjaxError(f"{line!r:.80} looks like a table's header; {remedy}")
    if len(first) > 1 and all("\t" in line for line in first):
        reading.notes.append("each line is read whole, with its tabs; if it is a table, name its column")
    return ".txt"


def _is_json_lines(first: list[str], may_be_long: bool) -> bool:
    """`datasets` saves JSON Lines as .json, and jq spreads a record of a .jsonl over lines."""
    if len(first) < 2:
        return may_be_long and not "".join(first).startswith("[")
    return first[0][-1] not in "[{,:" and first[1][0] not in "]},"
