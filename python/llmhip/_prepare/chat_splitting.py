"""From chats to a training and a validation split, as record shards in a folder."""

import hashlib
from collections.abc import Callable, Iterable
from datetime import date
from itertools import compress, groupby
from pathlib import Path

import numpy as np

from llmhip._base.errors import UserError
from llmhip._chat.encoder import ChatEncoder
from llmhip._chat.named_templates import to_train_on
from llmhip._chat.template import Chat
from llmhip._formats.record_shards import write_record_shard
from llmhip._holdout.chat_groups import Relations
from llmhip._holdout.holding_out import ChatChooser, Part
from llmhip._holdout.spool import Span, Spool, open_spool
from llmhip._prepare import splitting
from llmhip._prepare.chats import Tally
from llmhip._prepare.splitting import Inputs, Splitter, Summary
from llmhip._prepare.tokenizing import progress_bar
from llmhip._tokenizers.encoder import Chunk, Encoder, Markers

# In a smaller set, a held-out chat is often the only one to teach its fact.
LEAST_CHATS_TO_SPLIT = 1000


class RelatedChatSplitter(Splitter):
    """Keeps related chats on one side. Each chat that is read goes into `_relations`, validation's first."""

    def __init__(self, inputs: Inputs, markers: Markers) -> None:
        super().__init__(inputs)
        settings = inputs.settings
        tokenizer, notes = to_train_on(inputs.tokenizer, settings.chat_template, settings.frozen_model)
        self._chats = ChatEncoder(
            tokenizer, date.fromisoformat(settings.date) if settings.date else None, markers
        )
        self.tokenizer, self._relations = self._chats.tokenizer, Relations()
        self._notes += notes

    def _choose(self, text: Spool, encoder: Encoder, wanted: int) -> list[Part]:
        if self._settings.val_fraction is None and self._relations.count_distinct() < LEAST_CHATS_TO_SPLIT:
            self._notes.append(
                f"There is no validation: with fewer than {LEAST_CHATS_TO_SPLIT:,} different chats, "
                "all are trained on. To validate, give --val-data or --val-fraction."
            )
            return []
        groups = self._relations.groups()
        parts = ChatChooser(text, encoder, wanted, groups).choose().parts
        if not parts:
            self._notes.append("There is no validation: the chats are too few or too alike to hold any out.")
        elif groups.share_turns:
            self._notes.append(
                "So many chats repeat the same turns that validation shares some with training."
            )
        return parts

    def _overlap(self, text: Spool, given: Spool, encoder: Encoder) -> list[Span]:
        removed = list(compress(text.documents(), self._relations.repeating(sum(given.counts))))
        if removed:
            self._notes.append(
                f"Left {len(removed):,} records out of training, as the validation data has the same turns."
            )
        return removed


class ChatSplitter(RelatedChatSplitter):
    """Scores only the replies."""

    _is_paired = False

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs, "text")
        self._tallies = [self._new_tally() for _ in inputs.corpora]
        if self._chats.had_no_template:
            self._notes.append("The model has no chat template, so it gets a plain one, which exports keep.")

    def _new_tally(self) -> Tally:
        return Tally(self._chats, self._seq_len)

    def digest(self) -> str:
        for corpus, tally in zip(self._corpora, self._tallies, strict=True):
            for _ in tally.encoded(corpus.chats()):
                pass
        return self._digest_so_far()

    def write(self, folder: Path, most_held: Callable[[int], int] = int) -> Summary:
        """Validation has no limit, as the size of a batch follows from the records."""
        encoder = Encoder(self.tokenizer)
        with open_spool(folder) as chats, open_spool(folder) as given:
            if self._has_val:
                self._read_chats(1, given, self._val_names)
            if self._sides.train.sources or not given.size:
                self._read_chats(0, chats, self._names)
            if given.size:
                removed = self._overlap(chats, given, encoder)
            else:
                removed = [part.span for part in self._hold_out(chats, encoder, chats.size)]
            starts = {span.start for span in removed}
            kept = (span for span in chats.documents() if span.start not in starts)
            train = _write_split(folder, "train", chats, kept, self._is_paired)
            if not train[0]:
                raise UserError(f"{self._names}: holds only the validation data. Add data to train on.")
            spool, held = (given, given.documents()) if given.size else (chats, removed)
            val = _write_split(folder, "val", spool, held, self._is_paired)
        template = self._chats.template
        return Summary(
            train[0],
            val[0],
            tuple(self._notes),
            self._digest_so_far(),
            records=(train[1], val[1]),
            record="pair" if self._is_paired else "chat",
            has_cut=any(tally.has_cut for tally in self._tallies),
            date=str(template.today) if template.writes_the_date else None,
        )

    def _read_chats(self, side: int, spool: Spool, names: str) -> None:
        corpus, tally = self._corpora[side], self._tallies[side]
        with progress_bar(corpus) as count:
            for read, records in tally.encoded(corpus.chats()):
                self._relate(read.chat, len(records))
                for tokens in records:
                    spool.append(Chunk(count(tokens), np.zeros(1, np.int64)))
                corpus.counts[read.record.source] += len(records)
        spool.counts = corpus.counts
        self._notes += corpus.notes() + tally.notes()
        if not spool.size:
            reasons = " ".join(corpus.notes() + tally.notes()) or "Give chats in which the assistant replies."
            raise UserError(f"{names}: has no reply to score. {reasons}")

    def _relate(self, chat: Chat, records: int) -> None:
        self._relations.add(chat, records)

    def _digest_so_far(self) -> str:
        return hashlib.sha256(b"".join(tally.digest.digest() for tally in self._tallies)).hexdigest()


def _write_split(
    folder: Path, split: str, spool: Spool, records: Iterable[Span], is_paired: bool
) -> tuple[int, int]:
    """Returns the numbers of tokens and of records, or of pairs of them, which are never parted."""
    tokens = count = start = 0

    def place(record: Span) -> int:
        nonlocal tokens, count, start
        start = start if is_paired and count % 2 else tokens
        tokens, count = tokens + record.size, count + 1
        return start // splitting.SHARD_TOKENS

    for index, (_, spans) in enumerate(groupby(records, place)):
        shard = (spool.read(span.start, span.end).view(np.uint32) for span in spans)
        write_record_shard(folder / f"{split}_{index:06d}.bin", shard, is_paired)
    return tokens, count // (1 + is_paired)
