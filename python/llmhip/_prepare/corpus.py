"""Reads every kind of source as one stream of documents."""

import io
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import cast

from llmhip._base.decoding import read_blocks
from llmhip._base.errors import UserError
from llmhip._prepare.compression import unpacked
from llmhip._prepare.delimited import read_delimited
from llmhip._prepare.hub import read_data_set
from llmhip._prepare.inputs import DataSet, File, Found, format_by_suffix, holds_a_model
from llmhip._prepare.json_records import read_json
from llmhip._prepare.records import MissingColumn, Records, Template
from llmhip._prepare.settings import Settings

Document = str | Iterator[str]  # a text file comes in blocks, as it may be of any size

_NOTES_SHOWN = 5
_PEEKED = 4096
# First lines that name the usual column.
_JSON_WITH_TEXT = re.compile(r'\[?\{.*"text"[:,\]]')
_HEADER_WITH_TEXT = re.compile(r'(.*[,;\t|])?"?text"?([,;\t|](?! )|\r|\n)')
_ENDS_IN_LINE_FEED = re.compile(r"[^\r\n]*\r?\n")


class Corpus:
    """Iterate once, and use up each document before taking the next. A record without text gives ""."""

    def __init__(self, found: Found, settings: Settings) -> None:
        self._settings, self._template = settings, Template(settings)
        self._sources, self._skipped = found.sources, found.skipped
        self._open_file: io.BufferedReader | None = None
        self._finished_bytes = 0
        self._headers: list[str] = []
        self._empty_records, self._first_empty = 0, ""
        self._read_a_table = False
        self.unread_tables: list[UserError] = []
        self.counts: list[int] = []  # of each source's documents that have text

    def __iter__(self) -> Iterator[Document]:
        for source in self._sources:
            self.counts.append(0)
            if isinstance(source, DataSet):
                yield from self._texts(source, read_data_set(source, self._settings, self._template.columns))
                continue
            started = False
            try:
                for document in self._read_file(source):
                    started = True
                    yield document
            except OSError as error:
                error.filename = error.filename or str(source)
                raise
            except UserError as error:
                if started or not self._may_pass_over(source, error):
                    raise
                self.unread_tables.append(error)
            self._finished_bytes += _size(source) or 0

    def total_bytes(self) -> int | None:
        sizes = [_size(source) for source in self._sources]
        return None if None in sizes else sum(filter(None, sizes))

    def bytes_read(self) -> int:
        file = self._open_file
        return self._finished_bytes + (file.tell() if file and not file.closed and file.seekable() else 0)

    def notes(self) -> list[str]:
        """Everything that did not become tokens."""
        notes = _first_few(self._headers) + _first_few([f"Skipped {error}" for error in self.unread_tables])
        models = [path for path in self._skipped if holds_a_model(path)]
        notes += _first_few([f"Skipped {path}, which holds a model." for path in models])
        if others := [path for path in self._skipped if path not in models]:
            notes.append(f"Skipped {len(others):,} without a text suffix, such as {others[0]}.")
        if self._empty_records:
            notes.append(f"Skipped {self._empty_records:,} without any text, such as {self._first_empty}.")
        if self._settings.names_columns and not self._read_a_table:
            notes.append("No columns were read. If a text file holds a table, name its --format.")
        return notes

    def _may_pass_over(self, file: File, error: UserError) -> bool:
        """A folder of notes may also hold a package.json or a budget.csv."""
        unasked = file.in_folder and not (self._settings.names_columns or self._settings.format)
        return unasked and (isinstance(error, MissingColumn) or file.format in ("json", "csv", "tsv"))

    def _read_file(self, file: File) -> Iterator[Document]:
        name, columns = str(file), self._template.columns
        with _open(file) as self._open_file, unpacked(self._open_file, name) as (stream, inner_name):
            named = self._settings.format or file.format or (inner_name and format_by_suffix(inner_name))
            start = stream.peek(_PEEKED)[:_PEEKED]
            text = start.decode(self._settings.encoding, "ignore").lstrip("\ufeff")
            format_ = named or self._unnamed_format(start, text)
            # Where rows end in a line feed, pandas does not quote a cell for a carriage return.
            keep_returns = format_ in ("csv", "tsv", "unquoted") and bool(_ENDS_IN_LINE_FEED.match(text))
            blocks = read_blocks(stream, name, self._settings.encoding, keep_returns=keep_returns)
            if format_ == "text":
                if first := next(blocks, ""):
                    self.counts[-1] += 1
                    yield chain([first], blocks)
            elif format_ in ("parquet", "arrow"):
                from llmhip._prepare.columnar import read_columnar

                yield from self._texts(file, read_columnar(stream, name, columns, format_))
            elif format_ in ("json", "jsonl"):
                yield from self._texts(file, read_json(blocks, name, columns, by_line=format_ == "jsonl"))
            else:
                rows = read_delimited(blocks, name, columns, format_ != "unquoted", self._headers.append)
                yield from self._texts(file, rows)

    def _unnamed_format(self, start: bytes, text: str) -> str:
        """With no suffix to go by, it is text unless it has a text column or the user asks for columns."""
        if start.startswith(b"PAR1\x15"):
            return "parquet"
        if start.startswith(b"ARROW1\0\0"):
            return "arrow"
        if not self._settings.names_columns:
            return (
                "json" if _JSON_WITH_TEXT.match(text) else "csv" if _HEADER_WITH_TEXT.match(text) else "text"
            )
        return "json" if text.lstrip().startswith(("{", "[")) else "csv"

    def _texts(self, source: File | DataSet, records: Records) -> Iterator[str]:
        self._read_a_table = True
        name = str(source)
        for place, record in records:
            where = f"{name}: {place}"
            text = self._template.fill(where, record)
            self.counts[-1] += bool(text)
            if not text:
                self._empty_records += 1
                self._first_empty = self._first_empty or where
            yield text


def _size(source: File | DataSet) -> int | None:
    path = source.path if isinstance(source, File) else None
    return path.stat().st_size if path and path.is_file() else None


def _first_few(notes: list[str]) -> list[str]:
    more = len(notes) - _NOTES_SHOWN
    return notes[:_NOTES_SHOWN] + [f"The same goes for {more:,} more."] * (more > 0)


def _open(file: File) -> io.BufferedReader:
    if file.path:
        return file.path.open("rb")
    if sys.stdin is None or sys.stdin.closed:
        raise UserError("standard input: is closed. Pipe text into it, and give `-` only once.")
    return io.BufferedReader(cast(io.RawIOBase, sys.stdin.buffer))
