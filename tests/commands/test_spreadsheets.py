"""`llmhip prepare` on Excel's files."""

import datetime
import zipfile

import openpyxl
import pytest

from tests.support.preparing import documents, prepare, write


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "old" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(name)


def test_cells_are_read_as_they_were_typed():
    cells = ["two\nlines, é", 3, 0.1 + 0.2, 123456789012, "007", datetime.date(2024, 1, 2)]
    rows = [
        ["Text"],
        [],
        [None, "id", "Text"],
        *([None, 1, cell] for cell in cells),
        [],
        [None, "id", "Text"],
    ]
    save("a.xlsx", notes=rows)
    assert "sheet 'notes': took row 3 as the header" in prepare("a.xlsx")
    assert documents() == ["two\nlines, é", "3", "0.3", "123456789012", "007", "2024-01-02"]


def test_an_open_document_is_read_too():
    cells = ('value-type="string"><text:p>text</text:p', 'value-type="float" office:value="3"')
    row = "<table:table-row><table:table-cell office:{}></table:table-cell></table:table-row>"
    table = f'<table:table table:name="s">{"".join(map(row.format, cells))}</table:table>'
    with zipfile.ZipFile("a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f"<office:document-content>{table}</office:document-content>")
    prepare("a.ods")
    assert documents() == ["3"]


def test_each_sheet_is_read_or_named():
    tables = {title: [["text"], [title]] for title in ("May", "old", "June", "test")}
    save("a.xlsx", about=[["Made by", "us"]], **tables)
    summary = prepare(".")
    assert documents() == ["May", "June"]
    for title in ("about", "old", "test"):
        assert f"Skipped a.xlsx: sheet {title!r}" in summary


def test_a_fault_is_named_by_sheet_and_row():
    save("a.xlsx", s=[["title", "body"], ["a", "b"]])
    assert "a.xlsx: sheet 's', row 1 has no column 'text'; it has 'title', 'body'" in prepare(
        "a.xlsx", status=1
    )
    save("a.xlsx", s=[["text1", "text2", "score"], ["a", "b", 1], ["c", "d", "#DIV/0!"]])
    assert "a.xlsx: sheet 's', row 3 has no score" in prepare("a.xlsx", "--task", "pair-score", status=1)
    write({"a.xlsx": "text\na\n"})
    assert "a.xlsx: cannot be read as a spreadsheet" in prepare("a.xlsx", status=1)
