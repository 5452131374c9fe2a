"""CSV and TSV, as spreadsheets save them."""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, islice

from llmhip._base.errors import UserError
from llmhip._records import records
from llmhip._records.chat_shapes import shape_in
from llmhip._records.records import ColumnChoice, MissingColumn, Records, TooLong, find_columns, matching

HEADER_WITHIN_LINES = 30
_LONGEST_NAME = 256
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udc00"  # never in decoded text
_RETURN = "\udc0d"  # nor is this, which hides a carriage return in a cell from the csv module
_CELL_START = f'(?:^|(?<=[{_SEPARATORS}])) *"'  # a quote opens a cell only there
_QUOTED_CELL = re.compile(f'{_CELL_START}[^"]*(?:""[^"]*)*"(?!")')


def read_delimited(
    blocks: Iterator[str],
    name: str,
    columns: list[str],
    choose: ColumnChoice,
    quoted: bool,
    note: Callable[[str], None],
) -> Records:
    csv.field_size_limit(sys.maxsize)  # `_Lines` holds the whole row to our own limit
    lines = _split_lines(blocks)
    head = _head(lines)
    if not any(map(str.strip, head)):
        return
    columns = choose(_telling_names(head, choose)) or columns
    start, length, separator = _find_header(head, name, columns, quoted)
    if any(_filled(line, separator) for line in head[:start]):
        note(f"{name}: took line {start + 1} as the header, and skipped what is above it.")

    header = _names(_cells("".join(head[start : start + length]), separator))
    header_place = f"line {start + 1}"
    wanted, joined = find_columns(f"{name}: {header_place}", columns, header), 0

    def starts_table(line: str) -> bool:
        return wanted <= {*_cells(line, separator)}

    body = _Lines(chain(head[start + length :], lines), name, start + length + 1, starts_table)
    rows = csv.reader(
        body,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=_is_padded(
            ["".join(head[start : start + length]), *head[start + length :]], separator
        ),
        strict=True,
    )
    try:
        for row in rows:
            place = body.end_row()
            is_empty_cell = len(header) == 1 and row == [""]  # of the only column, which pandas writes as ""
            if not (any(map(str.strip, row)) or is_empty_cell):
                continue
            if _is_header(row, header, wanted):  # tables joined with cat
                header, joined, header_place = _names(row), joined + 1, place
                find_columns(f"{name}: {place}", columns, header)
                continue
            if len(row) < len(header) or any(map(str.strip, row[len(header) :])):
                raise UserError(
                    f"{name}: {place} does not fit the {len(header)} columns named in {header_place}. "
                    f"Put text that holds {separator!r} or a line break in double quotes, "
                    "name every column, and remove lines that are not data."
                )
            yield place, {name: cell.replace(_RETURN, "\r") for name, cell in zip(header, row, strict=False)}
    except csv.Error as error:
        raise UserError(
            f"{name}: {body.end_row()} starts a quoted cell that does not end properly. Close it, and double "
            "each quote inside it. If quotes in this file are ordinary text, give --format unquoted."
        ) from error
    if joined:
        note(f"{name}: skipped {joined:,} more copies of its header.")


def _is_header(row: list[str], header: list[str], wanted: set[str]) -> bool:
    """A later table may order or spell its columns otherwise, or have others, such as an index."""
    if 1 < len(header) <= len(row) and len(row[0]) <= _LONGEST_NAME and _key(_names(row)) == _key(header):
        return True
    if not wanted.issubset(row) or any(map(str.isdigit, {*row} - {*header})):
        return False
    new, old = {*row} - {""}, {*header} - {""}
    lacks_index_name = row == ["", *header[1:]]
    return old <= new or len(new & old) > 1 or lacks_index_name


def _names(row: list[str]) -> list[str]:
    return row[: max(index for index, cell in enumerate(row, 1) if cell.strip())]


def _key(names: list[str]) -> list[list[str]]:
    return sorted(name.casefold().split() for name in names)


def _split_lines(blocks: Iterator[str]) -> Iterator[str]:
    """A line that passes the limit comes out unfinished, for `_Lines` to refuse."""
    pending = ""
    for block in blocks:
        *whole, rest = block.split("\n")
        for line in whole:
            yield (pending + line).rstrip("\r").replace("\r", _RETURN) + "\n"
            pending = ""
        pending += rest
        if len(pending) > records.MAX_RECORD_CHARACTERS:
            break
    yield pending.rstrip("\r").replace("\r", _RETURN)


def _head(lines: Iterator[str]) -> list[str]:
    """The lines that could be the header, and no more of them than one record's worth."""
    head = []
    for line in islice(lines, HEADER_WITHIN_LINES):
        head.append(line)
        if sum(map(len, head)) > records.MAX_RECORD_CHARACTERS // 16:
            break
    return head


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # its line break is in quotes only by another separator
        return [line]


def _filled(line: str, separator: str) -> list[str]:
    return [cell for cell in _cells(line, separator) if cell.strip()]


def _rows_of(head: list[str]) -> list[list[str]]:
    """Groups the lines, so that a quoted cell with a line break is whole."""
    rows: list[list[str]] = []
    while head:
        unquoted = (_QUOTED_CELL.sub("_", text) for text in accumulate(head))
        length = next((n for n, rest in enumerate(unquoted, 1) if not re.search(_CELL_START, rest)), 1)
        rows.append(head[:length])
        head = head[length:]
    return rows


def _telling_names(head: list[str], choose: ColumnChoice) -> list[str]:
    """Of the first line that could be a header of any task. A lone "Messages" may be a title."""
    rows = (_filled(line, max(_SEPARATORS, key=line.count)) for line in head)
    headers = [names for names in rows if shape_in(names) or matching("text", names) or choose(names)]
    return min(
        headers, key=lambda names: (len(names) == 1, len(names) == 1 and bool(shape_in(names))), default=[]
    )


def _find_header(lines: list[str], name: str, columns: list[str], quoted: bool) -> tuple[int, int, str]:
    """The first row that names all the columns: where it starts, its number of lines, and its separator."""
    rows = _rows_of(lines) if quoted else [[line] for line in lines]
    head, starts = list(map("".join, rows)), list(accumulate(map(len, rows), initial=0))

    def separator_of(line: str) -> str | None:
        separators = [separator for separator in _SEPARATORS if len(_cells(line, separator)) > 1]
        separators.sort(key=line.count, reverse=True)
        for separator in [*separators, _NO_SEPARATOR]:
            if all(matching(column, _cells(line, separator)) for column in columns):
                return separator
        return None

    used = [index for index, line in enumerate(head) if line.strip(_SEPARATORS + " \n")] or [0]
    for index, following in zip(used, [*used[1:], None], strict=True):
        if separator := separator_of(head[index]):
            width = len(_filled(head[index], separator))
            if width == 1 and following and separator_of(head[following]) not in (None, _NO_SEPARATOR):
                continue  # a title that happens to be the column's name
            if index and 2 < width <= len(_filled(head[index - 1], separator)):
                break  # a row of data that happens to hold it
            if separator == _NO_SEPARATOR and "".join(head[:index]).count('"') % 2:
                break  # a line inside a quoted cell
            return starts[index], len(rows[index]), separator

    index, names = _likely_header(head, used)
    missing = next((column for column in columns if not matching(column, names)), None)
    if missing is None:
        raise UserError(
            f"{name}: line {starts[index] + 1} looks like a header, but so does the line above. Keep one."
        )
    raise MissingColumn(f"{name}: line {starts[index] + 1}", missing, names)


def _likely_header(head: list[str], used: list[int]) -> tuple[int, list[str]]:
    """For the message: the first line with several cells, and as many as the next line has."""
    for index in used:
        separator = max(_SEPARATORS, key=head[index].count)
        names, *below = (_cells(line, separator) for line in head[index : index + 2])
        if len(_filled(head[index], separator)) > 1 and all(len(row) == len(names) for row in below):
            return index, names
    return used[0], _filled(head[used[0]], max(_SEPARATORS, key=head[used[0]].count))


def _is_padded(lines: list[str], separator: str) -> bool:
    """Whether a space follows each separator, as in `a, b`. Otherwise a cell's first space is its own."""
    header, *rows = filter(str.strip, lines)
    gaps = header.rstrip().split(separator)[1:] + [row.partition(separator)[2] for row in rows[:1]]
    is_spaced = f"{separator} " in header  # a quoted cell may have no space before it
    return is_spaced and all(gap.startswith((" ", '"')) for gap in gaps if gap)


class _Lines:
    """Feeds the csv module, and keeps track of where its row began and how long it has grown."""

    def __init__(
        self, lines: Iterator[str], name: str, number: int, starts_table: Callable[[str], bool]
    ) -> None:
        self._lines, self._name, self._starts_table = lines, name, starts_table
        self._row_start = self._next = number
        self._row_size = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self._next += 1
            self._row_size += len(line)
            if self._row_size > records.MAX_RECORD_CHARACTERS:
                raise TooLong(f"{self._name}: line {self._row_start}")
            last_row, mark, header = line.rpartition("\ufeff")
            if mark and self._starts_table(header):  # joined to a table that lacked its last line end
                yield last_row + "\n"
                yield header
            else:
                yield line

    def end_row(self) -> str:
        place = f"line {self._row_start}"
        self._row_start, self._row_size = self._next, 0
        return place
