"""Reads every kind of source as one stream of documents, of chats or of pairs."""

import io
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from copy import copy
from functools import partial
from itertools import chain, filterfalse, islice
from typing import Any, NamedTuple, cast

from llmhip._base.decoding import read_blocks
from llmhip._base.errors import UserError
from llmhip._base.terminal import counted
from llmhip._readers.compression import unpacked
from llmhip._readers.delimited import read_delimited
from llmhip._readers.hub import read_data_set
from llmhip._readers.inputs import DataSet, File, Found, Source, format_by_suffix
from llmhip._readers.json_records import read_json
from llmhip._readers.not_data import holds_a_model, is_output
from llmhip._readers.sniffing import is_json_of_chats, unnamed_format
from llmhip._records.chat_records import ChatRecord
from llmhip._records.chat_shapes import extra_columns
from llmhip._records.messages import record_in
from llmhip._records.pair_columns import Columns, NoPairs
from llmhip._records.records import (
    MAX_RECORD_CHARACTERS,
    MissingColumn,
    Records,
    Template,
    TooLong,
    outer_column,
)
from llmhip._records.settings import Settings
from llmhip._records.tasks import OtherTask, TaskChoice
from llmhip._records.unused import Unused
from llmhip._records.verdicts import Verdicts

Document = str | Iterator[str]  # a text file comes in blocks, as it may be of any size

_NOTES_SHOWN = 5
_PEEKED = 4096
_ENDS_IN_LINE_FEED = re.compile(r"[^\r\n]*\r?\n")


class PairRecord(NamedTuple):
    source: str
    where: str
    fields: dict[str, Any]
    columns: Columns


_Item = Document | ChatRecord | PairRecord


class Corpus:
    """Iterate once, and use up each document before taking the next. A record without text gives ""."""

    def __init__(self, found: Found, settings: Settings, choice: TaskChoice | None = None) -> None:
        self._settings, self._template = settings, Template(settings)
        self._choice = choice or TaskChoice(settings)
        self.has_scores = bool(self._choice.pairs and self._choice.pairs.is_scored)
        self._items = self._read()
        self._ahead: list[_Item] = []
        self._sources, self._skipped = found.sources, found.skipped
        self._open_file: io.BufferedReader | None = None
        self._finished_bytes = 0
        self._headers: list[str] = []
        self._empty_records, self._first_empty = 0, ""
        self._condemned, self._first_condemned = 0, ""
        self._unused = Unused()
        self._read_a_table = False
        self._place = ""  # of the latest document
        self.unread_tables: list[UserError] = []
        self.counts: list[int] = []  # of each source's documents that have text

    def __iter__(self) -> Iterator[Document]:
        return (item for item in chain(self._ahead, self._items) if isinstance(item, str | Iterator))

    def chats(self) -> Iterator[ChatRecord]:
        """The caller adds those that it keeps to `counts`."""
        return (item for item in chain(self._ahead, self._items) if isinstance(item, ChatRecord))

    def pairs(self) -> Iterator[PairRecord]:
        return (item for item in self._items if isinstance(item, PairRecord))

    def short_texts(self) -> Iterator[tuple[str, str]]:
        """Each record, and each line of a text file, after its place. Empty ones count too."""
        for item in self:
            yield from [(self._place, item)] if isinstance(item, str) else lines_of(self._place, item)

    def located(self) -> Iterator[tuple[str, Document | ChatRecord]]:
        """Documents and chats in their order, each after its place."""
        return ((self._place, item) for item in self._items if not isinstance(item, PairRecord))

    def look_ahead(self) -> None:
        """To the first document or chat, which settles the task."""
        self._ahead = list(islice(filter(None, self._items), 1))

    def close(self) -> None:
        self._items.close()

    def total_bytes(self) -> int | None:
        sizes = [_size(source) for source in self._sources]
        return None if None in sizes else sum(filter(None, sizes))

    def bytes_read(self) -> int:
        file = self._open_file
        return self._finished_bytes + (file.tell() if file and not file.closed and file.seekable() else 0)

    def notes(self, skips_empty: bool = True) -> list[str]:
        """Everything that did not become tokens."""
        notes = _first_few(self._headers) + _first_few([f"Skipped {error}" for error in self.unread_tables])
        models = [path for path in self._skipped if holds_a_model(path)]
        notes += _first_few([f"Skipped {path}, which holds a model." for path in models])
        others = [path for path in self._skipped if path not in models]
        if output := list(filter(is_output, others)):
            notes.append(f"Skipped {len(output):,} of a run's or a model's own files, such as {output[0]}.")
        if others := list(filterfalse(is_output, others)):
            notes.append(
                f"Skipped {counted(len(others), 'file')} without a text suffix, such as {others[0]}."
            )
        if self._empty_records and skips_empty:
            empty = counted(self._empty_records, "record")
            notes.append(f"Skipped {empty} without any text, such as {self._first_empty}.")
        if self._condemned:
            bad = counted(self._condemned, "record")
            notes.append(f"Left out {bad} marked as bad, such as by {self._first_condemned}.")
        notes += self._unused.notes() + self._choice.take_notes()
        if self._settings.names_columns and not self._read_a_table:
            notes.append("No columns were read. If a text file holds a table, name its --format.")
        return notes

    def _read(self) -> Generator[_Item, None, None]:
        for source in self._sources:
            self.counts.append(0)
            started = False
            try:
                for item in self._read_source(source):
                    started = True
                    yield item
            except OSError as error:
                error.filename = error.filename or str(source)
                raise
            except UserError as error:
                reworded = self._choice.reworded(error)
                if started or not self._may_skip(source, reworded):
                    raise reworded from error.__cause__
                self.unread_tables.append(reworded)
            self._finished_bytes += _size(source) or 0

    def _may_skip(self, source: Source, error: UserError) -> bool:
        """A folder of notes may also hold a package.json or a budget.csv, and one of chats a README."""
        if not (isinstance(source, File) and source.in_folder):
            return False
        if self._choice.pairs:
            return isinstance(error, NoPairs)
        unasked = not (self._settings.names_columns or self._settings.format)
        is_other = isinstance(error, MissingColumn) or source.format in ("json", "csv", "tsv", "xlsx")
        return isinstance(error, OtherTask) or (unasked and is_other)

    def _read_source(self, source: Source) -> Iterator[_Item]:
        name, columns, settings = str(source), self._template.columns, self._settings
        choose = partial(self._choice.chat_columns, name)
        if pairs := self._choice.pairs:
            columns, choose = pairs.sought, partial(pairs.to_read, name)

        def select(names: list[str]) -> list[str]:
            if chosen := choose(names):
                return chosen
            found = [outer_column(f"{name}: the table", column, names) for column in columns]
            return sorted({*found, *(extra_columns(names) if self._choice.may_find_chats else ())})

        if isinstance(source, DataSet):
            yield from self._records(name, read_data_set(source, settings, select), is_columnar=True)
            return
        with _open(source) as self._open_file, unpacked(self._open_file, name) as (stream, inner_name):
            named = settings.format or source.format or (inner_name and format_by_suffix(inner_name))
            start = stream.peek(_PEEKED)[:_PEEKED]
            text = start.decode(settings.encoding, "ignore").lstrip("\ufeff")
            format_ = named or unnamed_format(start, text, settings)
            # Where rows end in a line feed, pandas does not quote a cell for a carriage return.
            keep_returns = format_ in ("csv", "tsv", "unquoted") and bool(_ENDS_IN_LINE_FEED.match(text))
            blocks = read_blocks(stream, name, settings.encoding, keep_returns=keep_returns)
            if format_ == "text":
                if not (first := next(blocks, "")):
                    return
                blocks = chain([first], blocks)
                format_ = "json" if not (named or settings.task) and is_json_of_chats(first) else "text"
            if format_ == "text":
                self._choice.admit("text", name)
                self.counts[-1] += 1
                self._place = name
                yield blocks
            elif format_ in ("parquet", "arrow"):
                from llmhip._readers.columnar import read_columnar

                rows = read_columnar(stream, name, select, format_)
                yield from self._records(name, rows, is_columnar=True)
            elif format_ in ("json", "jsonl"):
                rows = read_json(blocks, name, columns, choose, format_ == "jsonl", self._unused)
                yield from self._records(name, rows)
            elif format_ == "xlsx":
                from llmhip._readers.sheets import read_sheets

                rows = read_sheets(stream, name, columns, choose, self._headers.append)
                yield from self._records(name, rows)
            else:
                rows = read_delimited(
                    blocks, name, columns, choose, format_ != "unquoted", self._headers.append
                )
                yield from self._records(name, rows)

    def _records(self, name: str, records: Records, is_columnar: bool = False) -> Iterator[_Item]:
        self._read_a_table = True
        verdicts = Verdicts()
        for place, record in records:
            where = self._place = f"{name}: {place}"
            fields = record if isinstance(record, dict) else {}
            if pairs := self._choice.pairs:
                if record:
                    columns = pairs.of(where, fields)
                    self._unused.add_rest(where, fields, columns.names)
                    yield PairRecord(name, where, fields, columns)
            elif (chat := self._chat_in(name, where, fields)) is not None:
                chat = self._choice.fields_to_read(chat)
                self._choice.admit_chat(chat, where)
                if column := verdicts.condemning(where, chat):
                    self._condemned += 1
                    self._first_condemned = self._first_condemned or f"{column!r} at {where}"
                else:
                    yield ChatRecord(where, chat, is_columnar, self._unused, len(self.counts) - 1)
            else:
                text = self._template.fill(where, record)
                self._unused.add_rest(where, fields, self._template.columns)
                if text:
                    self._choice.admit("text", where)
                    self.counts[-1] += 1
                else:
                    self._empty_records += 1
                    self._first_empty = self._first_empty or where
                yield text
        verdicts.require_no_doubt()

    def _chat_in(self, name: str, where: str, fields: dict[str, Any]) -> dict[str, Any] | None:
        if column := self._choice.messages_column(fields):
            chat = {name: fields[name] for name in extra_columns(fields) if name != column}
            self._unused.add_rest(where, fields, [column, *chat])
            return chat | (record_in(fields[column]) or {"messages": fields[column]})
        if not self._choice.chat_columns(name, fields):
            return None
        renamed, replaced = self._choice.named.renamed(fields)
        self._unused.add_rest(where, replaced)
        return renamed


def settle_by_folders(sources: list[Source], settings: Settings, choice: TaskChoice) -> None:
    """Folders give their texts if they have any but a README, wherever those lie among their chats."""
    firsts: dict[str, str] = {}
    for source in sources:
        if choice.task or "text" in firsts:
            break
        if isinstance(source, File) and source.in_folder and not source.is_about_its_folder:
            with (
                suppress(UserError),
                closing(Corpus(Found([source]), settings, trial := copy(choice))) as corpus,
            ):
                corpus.look_ahead()
            firsts.setdefault(trial.task or "", str(source))
    for task in ("text", "chat", "dpo"):
        if task in firsts and not choice.task:
            choice.admit(task, firsts[task])


def lines_of(name: str, blocks: Iterator[str]) -> Iterator[tuple[str, str]]:
    number, pending = 1, ""
    for block in blocks:
        *lines, pending = (pending + block).split("\n")
        yield from ((f"{name}: line {each}", line) for each, line in enumerate(lines, number))
        number += len(lines)
        if len(pending) > MAX_RECORD_CHARACTERS:
            raise TooLong(f"{name}: line {number}")
    if pending:
        yield f"{name}: line {number}", pending


def _size(source: Source) -> int | None:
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
