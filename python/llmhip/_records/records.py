"""Picks the text out of a record: a table's row, or a JSON object."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from llmhip._base.decoding import has_surrogate
from llmhip._base.errors import UserError
from llmhip._records.cells import UNREAD, ClassId, is_blank
from llmhip._records.settings import Settings

Record = dict[str, Any] | str  # a bare string is its own text
Records = Iterator[tuple[str, Record]]  # each with its place, as in "line 3"
# From a table's columns to those of its chats or pairs, the telling ones first; none if it is text.
ColumnChoice = Callable[[Iterable[str]], list[str]]
# From the columns of a table that is stored by column to those that are to be fetched.
Selection = Callable[[list[str]], list[str]]

MAX_RECORD_CHARACTERS = 16_000_000

_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_ESCAPE_OR_COLUMN = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]+\})")
_LISTED_COLUMNS = 12


def listed(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:_LISTED_COLUMNS]) + ", ..." * (len(shown) > _LISTED_COLUMNS) or "none"


class MissingColumn(UserError):
    def __init__(self, where: str, column: str, names: Iterable[str]) -> None:
        self.where, self.names = where, list(names)
        self.listed = listed(self.names)
        super().__init__(
            f"{where} has no column {column!r}; it has {self.listed}. "
            "Choose with --column or --template, or read the whole file with --format text."
        )


class TooLong(UserError):
    def __init__(self, where: str, limit: int = 0) -> None:
        super().__init__(
            f"{where} starts a record of more than {limit or MAX_RECORD_CHARACTERS:,} characters. Look for a "
            "quote that is never closed, split the record, or save a table as JSON Lines and a long text as "
            ".txt, which have no limit."
        )


def matching(column: str, names: Iterable[str]) -> list[str]:
    """The names spelled exactly so, else those that differ only in letter case or spacing."""
    names = list(names)
    return [name for name in names if name == column] or [
        name for name in names if name.casefold().split() == column.casefold().split()
    ]


@lru_cache(64)  # the records of a file mostly have the same keys
def sole_match(column: str, names: tuple[str, ...]) -> str | None:
    found = matching(column, names)
    return found[0] if len(found) == 1 else None


def find_column(where: str, column: str, names: Iterable[str]) -> str:
    found = matching(column, names)
    if not found:
        raise MissingColumn(where, column, names)
    if len(found) > 1:
        raise UserError(
            f"{where} has several columns like {column!r}: {', '.join(map(repr, found))}. "
            "Rename all but one, or give --column a spelling that only one has."
        )
    return found[0]


def find_columns(where: str, columns: list[str], header: list[str]) -> set[str]:
    return {find_column(where, column, header) for column in columns}


def outer_column(where: str, column: str, names: Iterable[str]) -> str:
    """The column itself, or for `a.b` the column `a` that holds `b`."""
    outer = column.partition(".")[0]
    nested = not matching(column, names) and matching(outer, names)
    return find_column(where, outer if nested else column, names)


def whole_rows(rows: Iterable[dict[str, Any]], names: list[str], classes: dict[str, list[str]]) -> Records:
    """From rows with only the columns that were fetched. `classes` are the names for columns of ids."""
    unread = dict.fromkeys(names, UNREAD)
    for number, row in enumerate(rows, 1):
        for column in classes:
            if isinstance(row.get(column), int):
                row[column] = ClassId.of(row[column], classes[column])
        yield f"row {number}", unread | row


class Template:
    """Literal text around columns. `--column NAME` is the template `{NAME}`."""

    def __init__(self, settings: Settings) -> None:
        self.columns: list[str] = []
        self._literals = [""]  # before each column, and after the last
        if settings.template is None:
            self._add_column("text" if settings.column is None else settings.column)
        for index, part in enumerate(_ESCAPE_OR_COLUMN.split(settings.template or "")):
            if index % 2 and part not in _ESCAPES:
                self._add_column(part[1:-1])
            else:
                self._literals[-1] += _ESCAPES.get(part, part)
        if not self.columns:
            raise UserError(r"--template names no column. Put each in braces, as in '{prompt}\n{solution}'.")
        self._takes_strings, self._encoding = not settings.names_columns, settings.encoding

    def _add_column(self, name: str) -> None:
        self.columns.append(name)
        self._literals.append("")

    def fill(self, where: str, record: Record) -> str:
        """Empty if all of the columns are."""
        if isinstance(record, str):
            record = {self.columns[0]: record} if self._takes_strings else {}
        text, empty = self._literals[0], True
        for column, literal in zip(self.columns, self._literals[1:], strict=True):
            value = self.text(where, column, cell_of(where, column, record))
            text += value + literal
            empty = empty and not value
        if len(text) > MAX_RECORD_CHARACTERS:
            raise TooLong(where)
        return "" if empty else text

    def text(self, where: str, column: str, cell: Any) -> str:
        """Of a cell in any column."""
        if cell is UNREAD:
            raise UserError(f"{where} has pictures, sound or video in {column!r}. Choose a column of text.")
        if isinstance(cell, dict | list):
            inner = f", as in {f'{column}.{next(iter(cell))}'!r}" if isinstance(cell, dict) and cell else ""
            kind = "an object" if isinstance(cell, dict) else "a list"
            raise UserError(f"{where} has {kind} in {column!r}, not text. Choose another --column{inner}.")
        if isinstance(cell, bytes):
            cell = self._decode(where, column, cell)
        text = cell if isinstance(cell, str) else "" if is_blank(cell) else str(cell)
        if has_surrogate(text):
            raise UserError(rf"{where} holds an unpaired surrogate, like a lone \ud83d. Repair or remove it.")
        return text

    def _decode(self, where: str, column: str, value: bytes) -> str:
        try:
            return value.decode(self._encoding)
        except UnicodeError as error:
            raise UserError(
                f"{where} has bytes in {column!r} that are not {self._encoding} text. "
                "Name their --encoding, or choose another --column."
            ) from error


def cell_of(where: str, column: str, record: dict[str, Any]) -> Any:
    if column in record:
        return record[column]
    if (name := sole_match(column, tuple(record))) is not None:
        return record[name]
    cell = record[name := outer_column(where, column, record)]
    if is_blank(cell) and not isinstance(cell, dict | list):
        return cell
    return cell_of(f"{where}, in {name!r},", column.partition(".")[2], cell if isinstance(cell, dict) else {})
