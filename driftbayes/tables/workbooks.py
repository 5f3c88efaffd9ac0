"""A workbook's sheets as rows of values, in which failed and uncalculated formulas show."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import openpyxl
from openpyxl.reader.excel import SHARED_STRINGS, ExcelReader, read_string_table
from openpyxl.utils.escape import unescape

from .values import UNCALCULATED

type Sheet = tuple[Iterator[Sequence[Any]], int | None]
"""Rows from the first on, and how many the sheet says that it has."""

_ERRORS = {"NA": "#N/A", "Div0": "#DIV/0!", "Name": "#NAME?", "GettingData": UNCALCULATED}


def visible_sheets(file: Any) -> Iterator[Sheet]:
    """Yield the sheets one by one, so that those after the table are never opened."""
    if not zipfile.is_zipfile(file) or "xl/workbook.xml" not in zipfile.ZipFile(file).namelist():
        yield from _whole_sheets(file)
        return
    # calamine is faster, but it fills out a sheet to its farthest cell, and does not show formulas.
    reader = _Reader(file, read_only=True, data_only=True, keep_links=False)
    reader.read()
    by_script = b'fullCalcOnLoad="1"' in reader.archive.read("xl/workbook.xml")
    for sheet in reader.wb.worksheets:
        if sheet.sheet_state == "visible":
            height = sheet.max_row
            sheet.reset_dimensions()
            yield _results(sheet, _formulas(file, sheet.title), (None, 0) if by_script else (None,)), height


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """Nest each ``x005F_`` in another: openpyxl drops one, which makes plain text look like an escape."""
        if (part := self.package.find(SHARED_STRINGS)) is not None:
            xml = self.archive.read(part.PartName[1:]).replace(b"x005F_", b"x005Fx005F__")
            self.shared_strings = read_string_table(io.BytesIO(xml))


def _formulas(file: Any, title: str) -> Iterator[tuple[int, Any]]:
    sheet = openpyxl.load_workbook(file, read_only=True, keep_links=False)[title]
    sheet.reset_dimensions()
    yield from enumerate(sheet.iter_rows())


def _results(sheet: Any, formulas: Iterator[tuple[int, Any]], stand_ins: Any) -> Iterator[list[Any]]:
    """Yield the saved values. Formulas are read only as far as a cell has what scripts save for a result."""
    for line, row in enumerate(sheet.iter_rows()):
        values = [unescape(cell.value) if isinstance(cell.value, str) else cell.value for cell in row]
        if any(cell.value in stand_ins and cell.data_type == "n" and hasattr(cell, "row") for cell in row):
            for at, cell in enumerate(next(cells for number, cells in formulas if number == line)):
                if cell.data_type == "f" and values[at] in stand_ins and row[at].data_type == "n":
                    values[at] = UNCALCULATED
        yield values


def _whole_sheets(file: Any) -> Iterator[Sheet]:
    """python-calamine keeps each cell's own type but blanks the errors, which fastexcel then supplies."""
    import fastexcel
    from python_calamine import CalamineWorkbook

    file.seek(0)
    content = file.read()
    book, as_text = CalamineWorkbook.from_filelike(io.BytesIO(content)), fastexcel.read_excel(content)
    for name in book.sheet_names:
        texts = as_text.load_sheet(name, header_row=None, dtypes="string")
        if texts.visible == "visible" and texts.width:
            sheet = book.get_sheet_by_name(name)
            rows: list[list[Any]] = sheet.to_python()
            table, failures = texts.to_arrow_with_errors()
            for row, shown in zip(rows, table.to_pylist(), strict=True):
                row[:] = [own if own != "" else text for own, text in zip(row, shown.values(), strict=True)]
            for failure in failures.errors if failures else ():
                if kind := re.search(r"Error\((\w+)\)", failure.detail):
                    line, column = failure.position
                    rows[line][column] = _ERRORS.get(kind[1], f"#{kind[1].upper()}!")
            above = (sheet.start or (0, 0))[0]
            yield iter([[]] * above + rows), above + len(rows)
