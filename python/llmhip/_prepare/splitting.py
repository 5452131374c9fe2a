"""From the inputs to a training and a validation split, as shards in a folder."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmhip._base.errors import UserError
from llmhip._base.terminal import counted
from llmhip._formats.shards import Tokens, by_shard, stream_shard
from llmhip._formats.tokenizer import Tokenizer
from llmhip._holdout.holding_out import Chooser, Part, usual_size
from llmhip._holdout.overlap import Overlap
from llmhip._holdout.spool import Span, Spool, open_spool
from llmhip._prepare.tokenizing import progress_bar, tokenize
from llmhip._readers.corpus import Corpus, Document
from llmhip._readers.inputs import FORMATS, Found
from llmhip._readers.sides import Sides
from llmhip._records.settings import Settings
from llmhip._tokenizers.encoder import Encoder

SHARD_TOKENS = 100_000_000


@dataclass(frozen=True)
class Summary:
    train_tokens: int
    val_tokens: int
    notes: tuple[str, ...]
    digest: str  # of all the tokens, as they were read
    records: tuple[int, int] = (0, 0)  # of chats or pairs
    record: str = "chat"
    # Of chats:
    has_cut: bool = False
    date: str | None = None  # that their template wrote

    def describe(self, out: Path) -> str:
        sizes = zip(("train", "val"), (self.train_tokens, self.val_tokens), self.records, strict=True)
        lines = [
            f"{out / split}_*.bin: {tokens:,} tokens" + f" in {counted(count, self.record)}" * bool(count)
            for split, tokens, count in sizes
            if tokens
        ]
        return "\n".join([*lines, *self.notes])


class Inputs(NamedTuple):
    sides: Sides
    settings: Settings
    tokenizer: Tokenizer
    corpora: Sequence[Corpus]  # of the two sides
    seq_len: int  # the most that a chat or a text of a pair may take, or 0 for any


class Splitter:
    """Use it once. Its `tokenizer` is to lie beside the shards."""

    def __init__(self, inputs: Inputs) -> None:
        self._sides, self._settings, self.tokenizer, self._corpora, self._seq_len = inputs
        self._notes = list(self._sides.notes)
        self._names = names_of(self._sides.inputs)
        self._val_names = names_of(self._settings.val_data or self._sides.val)
        self._has_val = bool(self._settings.val_data or self._sides.val.sources)

    def digest(self) -> str:
        encoder = Encoder(self.tokenizer, self._settings.markers)
        chunks = (chunk for corpus in self._corpora for chunk in tokenize(self._documents(corpus), encoder))
        return digest_of(chunk.tokens for chunk in chunks)

    def write(self, folder: Path, most_held: Callable[[int], int] = int) -> Summary:
        """`most_held` limits validation, given the number of all tokens."""
        encoder = Encoder(self.tokenizer, self._settings.markers)
        with open_spool(folder) as text, open_spool(folder) as given:
            if self._has_val:  # first, as it is the quicker to fail
                self._read(self._corpora[1], encoder, given, self._val_names)
            if self._sides.train.sources or not given.size:
                self._read(self._corpora[0], encoder, text, self._names)
            if given.size:
                removed, val_tokens = self._overlap(text, given, encoder), given.size
                val = given.blocks(0, given.size)
            else:
                parts = self._hold_out(text, encoder, most_held(text.size))
                removed, val = sorted(part.span for part in parts), _blocks_of(text, parts, encoder)
                val_tokens = sum(span.size for span in removed)
                val_tokens += len(encoder.document_start) * sum(not part.is_record for part in parts)
            train_tokens = text.size - sum(span.size for span in removed)
            if not train_tokens:
                raise UserError(f"{self._names}: holds only the validation data. Add data to train on.")
            _write_split(folder, "val", val_tokens, val, encoder.start_token)
            _write_split(folder, "train", train_tokens, _blocks_without(text, removed), encoder.start_token)
            digest = digest_of(block for spool in (text, given) for block in spool.blocks(0, spool.size))
        return Summary(train_tokens, val_tokens, tuple(self._notes), digest)

    def _documents(self, corpus: Corpus) -> Iterator[Document]:
        return filter(None, corpus)

    def _read(self, corpus: Corpus, encoder: Encoder, spool: Spool, names: str) -> None:
        with progress_bar(corpus) as count:
            for chunk in tokenize(self._documents(corpus), encoder):
                count(chunk.tokens)
                spool.append(chunk)
        spool.counts = corpus.counts
        self._notes += corpus.notes()
        if spool.size < 2 and corpus.unread_tables:
            raise corpus.unread_tables[0]
        if spool.size < 2:
            skipped = "".join(f"{note} " for note in corpus.notes())
            raise UserError(
                f"{names}: found no text. {skipped}Give files or a --column that are not empty. "
                f"A folder is searched for {', '.join(FORMATS)}; name other files one by one."
            )

    def _hold_out(self, text: Spool, encoder: Encoder, most: int) -> list[Part]:
        fraction = self._settings.val_fraction
        if fraction == 0 or most == 0:
            return []
        wanted = usual_size(text.size) if fraction is None else round(fraction * text.size)
        return self._choose(text, encoder, min(wanted, most))

    def _choose(self, text: Spool, encoder: Encoder, wanted: int) -> list[Part]:
        held = Chooser(text, encoder, wanted).choose()
        if not held.parts:
            self._notes.append("There is no validation: the texts are too few or too short to hold any out.")
        elif held.may_repeat_training:
            self._notes.append("The text repeats itself, so validation shares some of it with training.")
        return held.parts

    def _overlap(self, text: Spool, given: Spool, encoder: Encoder) -> list[Span]:
        duplicates, stretches = Overlap(text, given, encoder).find()
        if duplicates:
            self._notes.append(
                f"Left {len(duplicates):,} records out of training, as validation has them too."
            )
        if count := sum(span.size for span in stretches):
            self._notes.append(f"Left {count:,} tokens out of training, as validation has that text too.")
        return sorted(duplicates + stretches)


def digest_of(blocks: Iterable[Tokens]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block.data)
    return digest.hexdigest()


def names_of(names: Sequence[str] | Found) -> str:
    return ", ".join(map(str, names.sources if isinstance(names, Found) else names))


def _blocks_of(spool: Spool, parts: list[Part], encoder: Encoder) -> Iterator[Tokens]:
    for span, is_record in parts:
        if not is_record:
            yield encoder.as_tokens(encoder.document_start)
        yield from spool.blocks(span.start, span.end)


def _blocks_without(spool: Spool, removed: list[Span]) -> Iterator[Tokens]:
    """The text closes over a passage: an end-of-text token there would teach a model to stop in mid-text."""
    start = 0
    for span in (*removed, Span(spool.size, spool.size)):
        yield from spool.blocks(start, span.start)
        start = span.end


def _write_split(
    folder: Path, split: str, count: int, blocks: Iterable[Tokens], start_token: int | None
) -> None:
    """In equal shards, since llm.c would never read a last one that is shorter than a batch."""
    if shards := -(-count // SHARD_TOKENS):
        sizes = ((count + index) // shards for index in range(shards))
        for index, pieces in by_shard(blocks, sizes):
            stream_shard(folder / f"{split}_{index:06d}.bin", pieces, one_text=True, start_token=start_token)
