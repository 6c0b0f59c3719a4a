"""The rows of CSV, TSV, xlsx and Parquet as records."""

import contextlib
import csv
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

from specjax.inputs.fields import PROMPT_KEYS, Reading, Records, folded, undecodable
from specjax.utils.errors import SpecjaxError, brief

HEADER_ROWS = 20  # the header is among so many rows that are not empty
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}  # the likeliest first
_NAME = re.compile(r'[ "]*([\w#()/-]+ ?){0,3}+[ "]*')  # of a column: at most three words

Row = tuple[str, list[str] | SpecjaxError]  # its place, and its cells


def has_header(lines: list[str]) -> bool:
    """Is a text with any other name a table? Spreadsheets save one with tabs as .txt."""
    for (at, line), sign in itertools.product(enumerate(lines), DELIMITERS[".tsv"]):
        cells = line.split(sign)
        if len(cells) < 2 or {folded(cell.strip(' "')) for cell in cells}.isdisjoint(PROMPT_KEYS):
            continue
        if at == 0 and (sign == "\t" or re.fullmatch(r'[\w",;]+', line.strip())):
            return True
        # Prose can hold such a word between commas too, so the lines below must bear it out.
        below = [len(row) == len(cells) for row in csv.reader(lines[at + 1 :], delimiter=sign)]
        if 2 * sum(below) > len(below) and (sign == "\t" or all(map(_NAME.fullmatch, cells))):
            return True
    return [*map(folded, lines[:1])] == ["prompt"]


def from_delimited(lines: Iterator[str], suffix: str, reading: Reading) -> Records:
    csv.field_size_limit(2**31 - 1)  # the file's size is the limit
    head, filled = [], 0
    while filled < HEADER_ROWS and (line := next(lines, None)) is not None:
        head.append(line)
        filled += bool(line.strip(",;| \t\n"))
    if not filled:
        return iter(())
    signs, widths = DELIMITERS.get(suffix, DELIMITERS[".tsv"]), {}
    for sign, is_spaced in itertools.product(signs, (False, True)):
        rows = [row for row in csv.reader(head, delimiter=sign, skipinitialspace=is_spaced) if _filled(row)]
        if (at := _header_at(rows, reading)) is not None:
            widths[sign, is_spaced] = _filled(rows[at]), not any(x.startswith(" ") for x in rows[at][1:])
    sign, is_spaced = max(widths, key=widths.__getitem__, default=(signs[0], False))
    return _under_header(_delimited(itertools.chain(head, lines), sign, is_spaced), reading)


def _delimited(lines: Iterator[str], sign: str, is_spaced: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=sign, skipinitialspace=is_spaced, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            remedy = 'put the cell in quotes, and write a quote inside it as ""'
            problem = SpecjaxError(f"its quotes do not pair up ({brief(error)}); {remedy}")
            if reader.line_num > line:  # the next row's start is unknown
                raise SpecjaxError(f"line {line}: {problem}") from None
            yield f"line {line}", problem
        else:
            yield f"line {line}", undecodable("".join(cells)) or cells


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_at(rows: list[list[str]], reading: Reading) -> int | None:
    """The first row that names a wanted column. One with a single cell may be a title, if a wider follows."""
    wanted = reading.wanted
    found = [at for at, row in enumerate(rows) if wanted & {*map(folded, row)}]
    # Rows as wide as it above it would be data, under a header of other names.
    found = [at for at in found if sum(_filled(x) >= max(_filled(rows[at]), 2) for x in rows[:at]) == 0]
    return max(found, key=lambda at: _filled(rows[at]) > 1, default=None)


class _NoHeader(SpecjaxError):
    pass


def _under_header(rows: Iterator[Row], reading: Reading, may_end_early: bool = False) -> Records:
    rows = (row for row in rows if isinstance(row[1], SpecjaxError) or _filled(row[1]))
    if not (head := list(itertools.islice(rows, HEADER_ROWS))):
        return
    first = [[] if isinstance(cells, SpecjaxError) else cells for _, cells in head]
    if (at := _header_at(first, reading)) is None:
        if isinstance(head[0][1], SpecjaxError):
            raise SpecjaxError(f"{head[0][0]}: {head[0][1]}")
        wanted = "the prompt's column" if reading.column is None else repr(reading.column)
        raise _NoHeader(
            f"no header names {wanted}, and {head[0][0]} has {first[0]!r:.120}; "
            "head that column 'prompt', give its name as `column`, or remove the rows above the header"
        )
    if at:
        reading.notes.append(f"left out {at} row(s) above the header in {head[at][0]}")
    header = first[at][: max(n for n, name in enumerate(first[at], 1) if name.strip())]
    names = [name.strip() or f"column {n}" for n, name in enumerate(header, 1)]
    # With a space added, a name that is repeated is still seen to be so.
    names = [name + " " * names[:n].count(name) for n, name in enumerate(names)]
    for place, cells in itertools.chain(head[at + 1 :], rows):
        if isinstance(cells, SpecjaxError):
            yield place, cells
        elif _filled(cells[len(names) :]) or (len(cells) < len(names) and not may_end_early):
            remedy = "name every column, and put quotes round a cell that holds the delimiter or a new line"
            yield place, SpecjaxError(f"it has {len(cells)} cell(s), and the header {len(names)}; {remedy}")
        elif cells != first[at]:  # as in files that were joined
            yield (
                place,
                {name: cell or None for name, cell in itertools.zip_longest(names, cells[: len(names)])},
            )


@contextlib.contextmanager
def _explained(kind: str) -> Iterator[None]:
    try:
        yield
    except (SpecjaxError, MemoryError):
        raise
    except Exception as error:  # these libraries raise many kinds
        raise SpecjaxError(f"it cannot be read as {kind} ({brief(error)}); save it again") from None


def from_workbook(file: IO[bytes], reading: Reading) -> Records:
    """The first sheet that has a header. Cells are text, as in CSV, and a formula is its saved value."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    def rows(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # some writers state them wrongly
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if failed := [cell.value for cell in cells if cell.data_type == "e"]:
                yield f"row {number}", SpecjaxError(f"a cell shows {failed[0]!r:.20}; mend its formula")
            else:
                texts = ("" if cell.value is None else unescape(str(cell.value)) for cell in cells)
                yield f"row {number}", [re.sub("\r\n?", "\n", text) for text in texts]

    errors = []
    with _explained("xlsx"):
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
            try:
                first = next(records := _under_header(rows(sheet), reading, may_end_early=True), None)
            except _NoHeader as error:
                errors.append(error)
                continue
            if first:
                if len(book.worksheets) > 1:
                    reading.notes.append(f"read the sheet {sheet.title!r} alone, of {book.sheetnames!r:.200}")
                yield from itertools.chain([first], records)
                return
    if errors:
        raise errors[0]


def from_parquet(file: IO[bytes], check_size: Callable[[int], None]) -> Records:
    import pyarrow.parquet

    number = size = 0
    with _explained("Parquet"):
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(256, use_threads=False):
            check_size(size := size + batch.nbytes)
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: object) -> object:
    """Parquet gives each object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
