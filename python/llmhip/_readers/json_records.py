"""JSON and JSON Lines are read alike: as a stream of values, in which an array stands for its items."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llmhip._base.errors import UserError
from llmhip._readers.json_tables import rows_in
from llmhip._records import records
from llmhip._records.cells import Number
from llmhip._records.messages import is_message
from llmhip._records.records import ColumnChoice, Record, Records, TooLong, matching
from llmhip._records.unused import Unused

MAX_TABLE_CHARACTERS = 1_000_000_000

_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number)
_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]")  # files that were joined keep their byte-order marks
_LONGEST_WORD = len(r"\ud83d\ude42")


def read_json(
    blocks: Iterator[str], name: str, columns: list[str], choose: ColumnChoice, by_line: bool, unused: Unused
) -> Records:
    """A .json file may be one object that holds a whole table, so its objects may be far larger."""
    scanner = _Scanner(blocks, name)
    first = True
    while start := scanner.peek():
        if start == "[":
            yield from _items(scanner, may_be_chats=bool(choose({"messages": []})))
        else:
            place, value = scanner.record(records.MAX_RECORD_CHARACTERS if by_line else MAX_TABLE_CHARACTERS)
            is_whole_file = first and not scanner.peek()
            where = f"{name}: {place}"
            wanted = _table_columns(value, columns, choose) if isinstance(value, dict) else []
            rows = rows_in(where, value, wanted, is_whole_file, by_line, unused) if wanted else None
            if rows is None:
                yield place, "" if value is None else value
            else:
                yield from ((f"{place}, item {number}", row) for number, row in enumerate(rows, 1))
        first = False


def _table_columns(value: dict[str, Any], columns: list[str], choose: ColumnChoice) -> list[str]:
    """Those to look for if it is a whole table. None for one chat, whose messages would pass for rows."""
    if not (found := choose(value)):
        return columns
    match value[found[0]]:
        case [{"text": _} as first, *_] if "content" not in first:  # as messengers export their texts
            return columns
        case [dict() | None, *_] | []:
            return []
    return found[:1]


def _items(scanner: "_Scanner", may_be_chats: bool) -> Records:
    """A list of messages is one chat."""
    scanner.take("[")
    messages: list[tuple[str, Any]] = []
    while scanner.peek() != "]":
        place, item = scanner.record(records.MAX_RECORD_CHARACTERS)
        if messages or (may_be_chats and is_message(item) and not matching("text", item)):
            messages.append((place, item))
        elif may_be_chats and isinstance(item, list) and item and is_message(item[0]):
            yield place, {"messages": item}
        else:
            yield place, _as_record(item)
        if scanner.peek() != "]":
            scanner.take(",")
    scanner.take("]")
    if messages:
        yield messages[0][0], {"messages": [message for _, message in messages]}


def _as_record(item: Any) -> Any:
    if isinstance(item, list):  # pandas' "values", whose columns have only their numbers
        return item[0] or "" if len(item) == 1 and isinstance(item[0], str | None) else _numbered(item)
    return "" if item is None else item


def _numbered(row: list[Any]) -> Record:
    return {str(number): cell for number, cell in enumerate(row)}


class _Scanner:
    """Hands the standard decoder one record at a time. Unlike a streaming parser, this knows the line."""

    def __init__(self, blocks: Iterator[str], name: str) -> None:
        self._blocks, self._name = blocks, name
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(f"Expecting {character!r}")
        self._at += 1

    def record(self, limit: int) -> tuple[str, Any]:
        if self.peek() not in ("{", '"', "[", "n"):
            raise self._invalid("Expecting an object or a string")
        place = f"line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError as error:
                raise self._invalid("Nested too deeply") from error
            except json.JSONDecodeError as error:
                cause, stop = error.msg.removesuffix(" at").removesuffix(" starting"), error.pos
            cut_off = cause == "Unterminated string" or stop >= len(self._text) - _LONGEST_WORD
            if cut_off and len(self._text) - stop > records.MAX_RECORD_CHARACTERS:  # in one string
                raise TooLong(f"{self._name}: {place}")
            if cut_off and len(self._text) - self._at > limit:
                raise TooLong(f"{self._name}: {place}", limit)
            if not (cut_off and self._read_more(limit)):
                self._move_to(stop)
                raise self._invalid(f"{cause}, in the record from {place}")
        if end - self._at > limit:
            raise TooLong(f"{self._name}: {place}", limit)
        self._move_to(end)
        return place, value

    def _move_to(self, index: int) -> None:
        self._line += self._text.count("\n", self._at, index)
        self._at = index

    def _read_more(self, limit: int = 0) -> bool:
        """Doubles what is unread, so that a long record is decoded only a few times."""
        parts = [self._text[self._at :]]
        size = len(parts[0])
        enough = min(2 * size, limit)
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size > enough:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _invalid(self, cause: str) -> UserError:
        return UserError(
            f"{self._name}: line {self._line} is not valid as JSON records ({cause}). "
            "Correct it. If the file is not meant to be JSON, give --format text."
        )
