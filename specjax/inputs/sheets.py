"""The rows of an xlsx sheet as records, with each cell as the sheet shows it."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import coordinate_to_tuple, get_column_letter, range_boundaries
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape
from xlfmt import format_value

from specjax.inputs.fields import Reading, Records, Row, Unreadable, folded
from specjax.inputs.tables import NoHeader, under_header
from specjax.utils.errors import explained

# These two stand for the reader's own way of writing dates, which the file does not tell.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


def from_workbook(file: IO[bytes], workbook_xml: bytes, reading: Reading) -> Records:
    """The first sheet that has a header. Cells are text, as in CSV, and a formula is its saved value."""
    errors, is_stale = [], b'fullCalcOnLoad="1"' in workbook_xml
    with explained("it cannot be read as xlsx", "save it again"):
        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
            records = under_header(_rows(sheet, reading, is_stale), reading, may_end_early=True)
            try:
                first = next(records, None)
            except NoHeader as error:
                errors.append(error)
                continue
            if first:
                if len(book.worksheets) > 1:
                    reading.notes.append(f"read the sheet {sheet.title!r} alone, of {book.sheetnames!r:.200}")
                yield from itertools.chain([first], records)
                return
    if errors:
        raise errors[0]


def _rows(sheet: Any, reading: Reading, is_stale: bool) -> Iterator[Row]:
    """A cell that is merged over rows is in each. `is_stale`: a formula's 0 may only hold the name."""
    last_rows, unsaved, hidden = _survey(sheet, is_stale)
    if hidden:
        reading.notes.append(f"read {hidden} hidden row(s) of {sheet.title!r} too; delete any unwanted ones")
    sheet.reset_dimensions()  # some writers state them wrongly
    merged: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
    for number, cells in enumerate(sheet.iter_rows(), 1):
        texts = dict(enumerate(map(_shown, cells), 1))
        for column in unsaved.get(number, ()):
            cause = f"cell {get_column_letter(column)}{number} has a formula with no saved value"
            texts[column] = Unreadable(f"{cause}; recalculate the file in a spreadsheet program, and save it")
        is_empty = not any(texts.values())
        for column, text in texts.items():
            if (number, column) in last_rows and folded(text) not in reading.wanted:
                merged[column] = last_rows[number, column], text
        if not is_empty:
            texts |= {column: text for column, (last, text) in merged.items() if number <= last}
        yield f"row {number}", [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)]


def _survey(sheet: Any, is_stale: bool) -> tuple[dict[tuple[int, int], int], dict[int, list[int]], int]:
    """What openpyxl does not tell of a sheet that it streams.

    The last row of each merged cell, by its first row and column; the columns of formulas with no value, by
    their row; and the count of hidden rows.
    """
    last_rows, unsaved, hidden, row = {}, dict[int, list[int]](), 0, 0
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                left, top, _, bottom = range_boundaries(element.attrib["ref"])
                last_rows[top, left] = bottom
            elif element.tag.endswith("}row"):
                row = int(element.get("r", row + 1))
                hidden += element.get("hidden") in ("1", "true") and len(element) > 0
                for column, cell in enumerate(element, 1):
                    if cell.find("{*}f") is None:
                        continue
                    value = cell.findtext("{*}v")
                    is_text = value is not None and cell.get("t") == "str"
                    if not is_text and (not value or (is_stale and value == "0")):
                        name = cell.get("r")
                        unsaved.setdefault(row, []).append(coordinate_to_tuple(name)[1] if name else column)
                element.clear()
    return last_rows, unsaved, hidden


def _shown(cell: Any) -> str:
    if cell.data_type == "e":
        return Unreadable(f"cell {cell.coordinate} shows {cell.value!r:.20}; mend its formula")
    if isinstance(value := cell.value, str | None):
        return re.sub("\r\n?", "\n", unescape(value or ""))
    if type(value) in (int, float) and cell.number_format in ("General", "@"):
        return f"{value:.15g}" if type(value) is float else str(value)  # whatever the column's width
    value = to_excel(value) if isinstance(value, datetime.timedelta) else value
    return str(format_value(value, _LOCAL_DATES.get(cell.number_format, cell.number_format))).strip()
