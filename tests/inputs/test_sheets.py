"""A sheet is read as it is shown."""

import datetime
import zipfile

import openpyxl
import pytest

from specjax import SpecjaxError
from specjax.inputs.prompt_files import read_prompts
from tests.inputs.test_prompt_files import prompts_of


def sheet_of(*rows):
    sheet = openpyxl.Workbook().active
    for row in rows:
        sheet.append(row)
    return sheet


@pytest.fixture
def saved(tmp_path):
    def save(sheet, changes=()):
        sheet.parent.save(tmp_path / "first.xlsx")
        with (
            zipfile.ZipFile(tmp_path / "first.xlsx") as old,
            zipfile.ZipFile(tmp_path / "p.xlsx", "w") as new,
        ):
            for name in old.namelist():
                content = old.read(name).decode().replace(" />", "/>").replace("<v></v>", "<v/>")
                for before, after in changes:
                    content = content.replace(before, after)
                new.writestr(name, content)
        return tmp_path / "p.xlsx"

    return save


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.05, "0%", "5%"),
        (1234.5, '"$"#,##0.00_)', "$1,234.50"),
        (7, "000", "007"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 1, 31), "mm-dd-yy", "2026-01-31"),
        (datetime.date(2026, 1, 31), "d mmm yyyy", "31 Jan 2026"),
        (datetime.time(21, 5), "h:mm AM/PM", "9:05 PM"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
    ],
)
def test_a_number_or_a_date_has_its_cells_format(saved, value, form, shown):
    sheet = sheet_of(["x"], [value])
    sheet["A2"].number_format = form
    assert prompts_of(read_prompts(saved(sheet), "Is it {x}?")) == [f"Is it {shown}?"]


def test_a_cell_that_is_merged_over_rows_is_in_each(saved):
    sheet = sheet_of(["Title"], ["question", "context"], ["Who?", "Al."], ["Why?"], [], ["How?"])
    sheet.merge_cells("A1:B1")
    sheet.merge_cells("B3:B5")
    assert prompts_of(read_prompts(saved(sheet))) == ["Who?\n\nAl.", "Why?\n\nAl.", "How?"]


def test_a_formula_is_its_saved_value_and_no_placeholder(saved):
    sheet, zero = sheet_of(["prompt"], ["a"], ["=A2"], ["b"]), ("<v/>", "<v>0</v>")
    with pytest.raises(SpecjaxError, match="cell A3 has a formula with no saved value"):
        read_prompts(saved(sheet, [zero]))  # as XlsxWriter saves it
    assert prompts_of(read_prompts(saved(sheet, [zero, ('fullCalcOnLoad="1"', "")]))) == ["a", "0", "b"]
    assert prompts_of(read_prompts(saved(sheet, [('r="A3"', 'r="A3" t="str"')]))) == ["a", "b"]


@pytest.mark.parametrize("cell", ["=LEN(A2)", "#N/A"])
def test_only_a_cell_that_is_read_can_be_a_fault(saved, cell):
    path = saved(sheet_of(["prompt", "gap", "length"], ["a", None, cell], ["b", None, cell]))
    assert prompts_of(read_prompts(path)) == prompts_of(read_prompts(path, "prompt")) == ["a", "b"]
    with pytest.raises(SpecjaxError, match="row 2: cell C2"):
        read_prompts(path, "{prompt} {length}")


def test_hidden_rows_are_pointed_out(saved, caplog):
    sheet = sheet_of(["prompt"], ["a"], ["b"])
    sheet.row_dimensions[2].hidden = True
    assert prompts_of(read_prompts(saved(sheet))) == ["a", "b"]
    assert "read 1 hidden row" in caplog.text
