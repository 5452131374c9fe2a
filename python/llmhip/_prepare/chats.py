"""Chats as the trainer's records, with an account of each that was changed or left out."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np

from llmhip._base.errors import UserError
from llmhip._base.terminal import printable
from llmhip._chat.encoder import ChatEncoder, EncodedChat
from llmhip._chat.template import BadChat, Chat, Refused
from llmhip._chat.workers import encode_ahead
from llmhip._formats.record_shards import SCORED, Marked, RecordShard
from llmhip._prepare.tokenizing import CORES, batches
from llmhip._records.chat_records import ChatRecord, Side, read_chat

_SHOWN_CHARACTERS, _SHOWN_PARTS = 400, 8
_OVERHEAD = 64  # of a chat and of each message, in characters
NOTHING_TO_SCORE = "Left out for having no prompt or no reply"


class Remarks:
    """Counts the records that each was made about."""

    def __init__(self, unit: str = "record") -> None:
        self._unit = unit
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, remarks: Iterable[str], where: str) -> None:
        for remark in dict.fromkeys(remarks):
            self._counts[remark] += 1
            self._firsts.setdefault(remark, where)

    def __contains__(self, remark: str) -> bool:
        return remark in self._counts

    def notes(self) -> list[str]:
        return [
            f"{remark}: {count:,} {self._unit}{'s, first' if count > 1 else ','} at {self._firsts[remark]}."
            for remark, count in self._counts.items()
        ]


class Read(NamedTuple):
    record: ChatRecord
    chat: Chat
    has_blank: bool  # a reply with no text, which is not scored


class Tally:
    """Reads one split. `seq_len` is the most that a record may take of a row, or 0 for any."""

    def __init__(self, encoder: ChatEncoder, seq_len: int = 0) -> None:
        self._encoder, self._seq_len = encoder, seq_len
        self._remarks = Remarks()
        self._has_skipped = False  # any records, which may be longer than those that were measured
        self.digest = hashlib.sha256()  # of the records before any is cut
        self.needed_seq_len = 0

    def encoded(self, given: Iterable[ChatRecord]) -> Iterator[tuple[Read, list[Marked]]]:
        """Each chat that has something to score, with the records that it became."""
        for read, encoded in encoded_in_order(self._encoder, map(read_replies, given)):
            with naming(read.record):
                records, remarks = self._cut(read.chat, read.has_blank, encoded)
            self._remarks.add(remarks, read.record.where)
            if records:
                yield read, records

    def _cut(
        self, chat: Chat, has_blank: bool, encoded: EncodedChat | None
    ) -> tuple[list[Marked], list[str]]:
        if not any(message["role"] == "assistant" for message in chat.messages):
            return [], [NOTHING_TO_SCORE]
        records, remarks, is_by_turns = encoded or self._encoder.encode(chat)
        if is_by_turns:  # of whose records not all may be made
            self.digest.update(json.dumps(chat).encode())
        kept, is_cut = [], False
        for tokens, reply_ends in records:
            if tokens.max(initial=0) < SCORED:
                continue
            if not is_by_turns:
                self.digest.update(tokens.data)
            self.needed_seq_len = max(self.needed_seq_len, len(tokens) - 1)
            if not 0 < self._seq_len < len(tokens) - 1:
                kept.append(tokens)
                continue
            is_cut = True
            # Half a reply would teach a model not to finish.
            whole_replies = tokens[: max((end for end in reply_ends if end <= self._seq_len + 1), default=0)]
            if whole_replies.max(initial=0) >= SCORED:
                kept.append(whole_replies)
            elif is_by_turns and np.argmax(tokens >= SCORED) > self._seq_len:  # and later prompts are longer
                self._has_skipped = True
                break
        if not (kept or is_cut):
            return [], [NOTHING_TO_SCORE]
        if has_blank:
            remarks.append("A blank reply is not scored")
        if is_cut:
            what = "Cut after the last reply that fits" if kept else "Left out, as no reply fits"
            remarks.append(f"{what} in {self._seq_len:,} tokens")
        return kept, remarks

    @property
    def has_cut(self) -> bool:
        return 0 < self._seq_len < self.needed_seq_len

    def notes(self) -> list[str]:
        notes = self._remarks.notes()
        if self.has_cut:
            length = f"{self.needed_seq_len} or more" if self._has_skipped else self.needed_seq_len
            notes.append(
                f"To keep all, give --seq-len {length} if the model's context allows, or split them."
            )
        return notes


def read_replies(record: ChatRecord, side: Side | None = None) -> Read:
    with naming(record):
        chat = read_chat(record, side)
    replies = [each for each in chat.messages if each["role"] == "assistant"]
    blank = [reply for reply in replies if "tool_calls" not in reply and not reply["content"].strip()]
    for reply in blank:  # which would teach a model to say nothing
        reply["weight"] = 0
    return Read(record, chat, bool(blank))


def encoded_in_order(
    encoder: ChatEncoder, reads: Iterable[Read]
) -> Iterator[tuple[Read, EncodedChat | None]]:
    """As `encode_ahead` gives them. Reading runs ahead, so its error waits: an earlier chat's comes first."""
    failures: list[UserError] = []

    def until_failure() -> Iterator[Read]:
        try:
            yield from reads
        except UserError as error:
            failures.append(error)

    yield from encode_ahead(encoder, batches(until_failure(), _characters), lambda read: read.chat, CORES)
    if failures:
        raise failures[0]


def _characters(read: Read) -> int:
    """Roughly, to bound a batch."""
    return sum((len(str(each.get("content"))) + _OVERHEAD for each in read.chat.messages), _OVERHEAD)


@contextmanager
def naming(record: ChatRecord) -> Iterator[None]:
    try:
        yield
    except BadChat as error:
        raise UserError(f"{record.where} {error}") from error
    except Refused as error:  # the start of a chat, though it took the whole
        raise UserError(f"{record.where} {error.as_bad_chat()}") from error


def first_record(shard: RecordShard, pieces: list[bytes]) -> str:
    """As text, with what is scored between « and ». Long parts lose their middle."""
    parts = []
    for is_scored, run in groupby(shard.tokens[: shard.lengths[0]], lambda token: token >= SCORED):
        ids = [token & ~SCORED for token in run]
        text = b"".join(pieces[id_] if id_ < len(pieces) else b"" for id_ in ids).decode(errors="replace")
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"«{text}»" if is_scored else text)
    return printable("".join(parts[:_SHOWN_PARTS]) + " [...]" * (len(parts) > _SHOWN_PARTS + 1)).rstrip()
