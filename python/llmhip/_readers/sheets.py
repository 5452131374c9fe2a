"""Spreadsheets: Excel's .xlsx and .xls, and .ods. Each sheet that has the columns is a table.

A formula gives its saved value, and an error such as #N/A is empty. A merged cell counts only in its first
row.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from llmhip._base.errors import UserError
from llmhip._readers.compression import seekable
from llmhip._readers.delimited import HEADER_WITHIN_LINES
from llmhip._readers.own_splits import roles_of
from llmhip._records.records import ColumnChoice, MissingColumn, Records, find_columns, matching

_Rows = list[list[str]]


def read_sheets(
    stream: IO[bytes], name: str, columns: list[str], choose: ColumnChoice, note: Callable[[str], None]
) -> Records:
    lacks: list[MissingColumn] = []
    has_read = False
    for title, rows in _sheets(stream, name, note):
        where = f"{name}: sheet {title!r}"
        try:
            start = _find_header(rows, where, columns, choose)
        except MissingColumn as error:
            lacks.append(error)
            continue
        if any(map(any, rows[:start])):
            note(f"{where}: took row {start + 1} as the header, and skipped what is above it.")
        has_read = True
        for number, row in enumerate(rows[start + 1 :], start + 2):
            if any(map(str.strip, row)) and row != rows[start]:
                yield f"sheet {title!r}, row {number}", dict(zip(rows[start], row, strict=True))
    if lacks and not has_read:
        raise lacks[0]
    for lack in lacks:
        note(f"Skipped {lack.where}, which has other columns: {lack.listed}.")


def _sheets(stream: IO[bytes], name: str, note: Callable[[str], None]) -> Iterator[tuple[str, _Rows]]:
    """Those with anything in them, but for hidden ones and for a test or validation set."""
    try:
        with seekable(stream) as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        roles = roles_of([(Path(sheet.name), "table") for sheet in sheets], is_folder=True)
        for sheet, role in zip(sheets, roles, strict=True):
            if sheet.visible != SheetVisibleEnum.Visible:
                note(f"Skipped {name}: sheet {sheet.name!r}, which is hidden.")
            elif role != "train":
                note(f"Skipped {name}: sheet {sheet.name!r}, as it is not for training. Save it as a file.")
            elif rows := book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False):
                yield sheet.name, [list(map(_as_text, row)) for row in rows]
    except CalamineError as error:
        raise UserError(
            f"{name}: cannot be read as a spreadsheet ({error}). Save it again as .xlsx, with no password."
        ) from error


def _as_text(cell: Any) -> str:
    """A spreadsheet stores 3 as 3.0, and shows 15 digits of a number."""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)


def _find_header(rows: _Rows, where: str, columns: list[str], choose: ColumnChoice) -> int:
    """The first row that names the columns. A cell alone may be a title, so a wider row comes before it."""
    head = [[cell for cell in row if cell.strip()] for row in rows[:HEADER_WITHIN_LINES]]
    fitting = [
        index
        for index, names in enumerate(head)
        if choose(names) or all(matching(column, names) for column in columns)
    ]
    widest = max(range(len(head)), key=lambda index: len(head[index]))
    start = min(fitting, key=lambda index: len(head[index]) == 1, default=widest)
    find_columns(f"{where}, row {start + 1}", choose(head[start]) or columns, head[start])
    return start
