"""The rows of CSV, TSV and Parquet as records."""

import csv
import itertools
from collections.abc import Callable, Iterator
from typing import IO

from specjax.inputs.fields import Reading, Records, Row, folded, undecodable
from specjax.utils.errors import SpecjaxError, brief, explained

HEADER_ROWS = 20  # the header is among so many rows that are not empty
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".tab": "\t,;|"}  # the likeliest first


def from_delimited(lines: Iterator[str], suffix: str, reading: Reading) -> Records:
    csv.field_size_limit(2**31 - 1)  # the file's size is the limit
    head, filled = [], 0
    while filled < HEADER_ROWS and (line := next(lines, None)) is not None:
        head.append(line)
        filled += bool(line.strip(",;| \t\n"))
    if not filled:
        return iter(())
    signs, widths = DELIMITERS[suffix], {}
    for sign, is_spaced in itertools.product(signs, (False, True)):
        rows = [row for row in csv.reader(head, delimiter=sign, skipinitialspace=is_spaced) if _filled(row)]
        if (at := _header_at(rows, reading)) is not None:
            widths[sign, is_spaced] = _filled(rows[at]), not any(x.startswith(" ") for x in rows[at][1:])
    sign, is_spaced = max(widths, key=widths.__getitem__, default=(signs[0], False))
    return under_header(_delimited(itertools.chain(head, lines), sign, is_spaced, reading), reading)


def _delimited(lines: Iterator[str], sign: str, is_spaced: bool, reading: Reading) -> Iterator[Row]:
    lines, as_written = itertools.tee(lines)
    reader, is_noted = csv.reader(lines, delimiter=sign, skipinitialspace=is_spaced, strict=True), False
    remedy = 'put the cell in quotes, and write a quote inside it as ""'
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = SpecjaxError(f"its quotes do not pair up ({brief(error)}); {remedy}")
            if reader.line_num > line:  # the next row's start is unknown
                raise SpecjaxError(f"line {line}: {problem}") from None
            next(as_written)
            yield f"line {line}", problem
            continue
        written = [x for x in itertools.islice(as_written, reader.line_num + 1 - line) if x.strip()]
        if written[1:] and all(x.count(sign) == len(cells) - 1 for x in written) and written[-1][0] != sign:
            doubt = f"line {line}: a quote joins {len(written)} lines that each look like a row"
            # Many a TSV is written with no quoting at all, and its cells seldom hold tabs.
            if sign == "\t" and len(cells) > 1:
                raise SpecjaxError(f"{doubt}; if they are, {remedy}, and if not, save the file as CSV")
            if not is_noted and (sign == "\t" or min(len(cells), len(written) - 1) > 1):
                reading.notes.append(f"{doubt}; if they are, {remedy}")
                is_noted = True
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


class NoHeader(SpecjaxError):
    """Another sheet may have one."""


def under_header(rows: Iterator[Row], reading: Reading, may_end_early: bool = False) -> Records:
    rows = (row for row in rows if isinstance(row[1], SpecjaxError) or _filled(row[1]))
    if not (head := list(itertools.islice(rows, HEADER_ROWS))):
        return
    first = [[] if isinstance(cells, SpecjaxError) else cells for _, cells in head]
    if (at := _header_at(first, reading)) is None:
        if isinstance(head[0][1], SpecjaxError):
            raise SpecjaxError(f"{head[0][0]}: {head[0][1]}")
        wanted = "the prompt's column" if reading.column is None else repr(reading.column)
        raise NoHeader(
            f"no header names {wanted}, and {head[0][0]} has {first[0]!r:.120}; "
            "head that column 'prompt', give its name as `column`, or remove the rows above the header"
        )
    if at:
        reading.notes.append(f"left out {at} row(s) above the header in {head[at][0]}")
    header = first[at][: max(n for n, name in enumerate(first[at], 1) if name.strip())]
    names = [name.strip() or f"column {n}" for n, name in enumerate(header, 1)]
    # With a space added, a name that is repeated is still seen to be so.
    names = [name + " " * names[:n].count(name) for n, name in enumerate(names)]
    for where, cells in itertools.chain(head[at + 1 :], rows):
        if isinstance(cells, SpecjaxError):
            yield where, cells
        elif _filled(cells[len(names) :]) or (len(cells) < len(names) and not may_end_early):
            remedy = "name every column, and put quotes round a cell that holds the delimiter or a new line"
            yield where, SpecjaxError(f"it has {len(cells)} cell(s), and the header {len(names)}; {remedy}")
        elif cells != first[at]:  # as in files that were joined
            pairs = itertools.zip_longest(names, cells[: len(names)])
            yield where, {name: cell or None for name, cell in pairs}


def from_parquet(file: IO[bytes], check_size: Callable[[int], None]) -> Records:
    import pyarrow.parquet

    number = size = 0
    with explained("it cannot be read as Parquet", "save it again"):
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
