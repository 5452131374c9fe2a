"""Reads the pairs of one split, with an account of each that was cut or left out."""

import hashlib
import json
from array import array
from collections.abc import Iterator
from itertools import chain, cycle, groupby, islice, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmhip._base.errors import UserError
from llmhip._formats.pair_shards import MOST_TEXTS, PairShard
from llmhip._holdout.spool import Spool
from llmhip._prepare.chats import Remarks
from llmhip._prepare.tokenizing import batches, progress_bar
from llmhip._readers.corpus import Corpus, PairRecord
from llmhip._records.cells import texts_listed_in
from llmhip._records.pair_columns import Columns
from llmhip._records.records import Template, cell_of
from llmhip._records.scores import Matches, Scores, is_unlabelled
from llmhip._records.settings import Settings
from llmhip._tokenizers.encoder import Chunk
from llmhip._tokenizers.text_encoder import TextEncoder

_SHOWN_CHARACTERS = 200


class Pair(NamedTuple):
    where: str
    texts: list[str]
    score: float


class Pairs(NamedTuple):
    """All but their tokens, which wait in the spool."""

    spool: Spool
    lengths: NDArray[np.uint32]  # (pairs, texts)
    keys: NDArray[np.uint64]  # likewise: the same for texts with the same tokens
    scores: NDArray[np.float32] | None


class PairReader:
    """Use it once."""

    def __init__(self, corpus: Corpus, settings: Settings) -> None:
        self._corpus, self._is_scored = corpus, corpus.has_scores
        self._template = Template(settings)
        self._first: tuple[str, int] | None = None  # the first pair's place, and its number of negatives
        self._remarks = Remarks("pair")
        self._taken: dict[str, None] = {}  # notes on the columns, each once
        self.digest = hashlib.sha256()
        self.notes: list[str] = []

    def read(self, spool: Spool, encoder: TextEncoder, names: str) -> Pairs:
        lengths, keys, scores = array("I"), bytearray(), array("f")
        with progress_bar(self._corpus) as count:
            for batch in batches(self.pairs(), lambda pair: sum(map(len, pair.texts))):
                places = [pair.where for pair in batch for _ in pair.texts]
                given = [text for pair in batch for text in pair.texts]
                prompted = [text for pair in batch for text in encoder.prompted(pair.texts)]
                texts = encoder.encode(prompted, places)
                for where, text, ids in zip(places, given, texts, strict=True):
                    if not len(ids):
                        raise UserError(f"{where} has a text that gives no tokens. Correct or remove it.")
                    lengths.append(len(ids))
                    keys += encoder.key(text, ids)
                scores.extend(pair.score for pair in batch)
                spool.append(Chunk(count(np.concatenate(texts)), np.zeros(0, np.int64)))
        left_out = self._remarks.notes()
        self.notes = [*self._taken, *encoder.prompt_notes(), *encoder.pooling_notes()]
        self.notes += [*self._corpus.notes(), *left_out, *encoder.notes()]
        if not scores and self._corpus.unread_tables:
            raise self._corpus.unread_tables[0]
        if not scores:
            raise UserError(
                f"{names}: has no pairs. {' '.join(left_out) or 'Give a table with two texts a row.'}"
            )
        return Pairs(
            spool,
            np.array(lengths, np.uint32).reshape(len(scores), -1),
            np.frombuffer(keys, np.uint64).reshape(len(scores), -1),
            np.array(scores, np.float32) if self._is_scored else None,
        )

    def pairs(self) -> Iterator[Pair]:
        for _, records in groupby(self._corpus.pairs(), lambda record: record.source):
            labels = Scores() if self._is_scored else Matches()
            for record in records:
                for pair in self._pairs_in(record, labels):
                    self.digest.update(json.dumps(pair[1:]).encode())
                    yield pair
            labels.require_no_doubt()

    def _pairs_in(self, record: PairRecord, labels: Scores | Matches) -> Iterator[Pair]:
        """One for each of its positives, if a cell lists several."""
        where, columns = record.where, record.columns
        firsts, seconds, *others = (self._texts(record, name) for name in columns.texts)
        if not (firsts and seconds):
            self._remarks.add(["Left out for an empty text"], where)
        elif (score := self._score(record, labels)) is not None:
            if self._is_scored and len(firsts) + len(seconds) > 2:
                raise UserError(f"{where} has a list of texts, but one score. Give each pair a row.")
            groups = self._in_groups(record, list(chain(*others)))
            self._taken[self._in_words(columns)] = None
            for first, second, negatives in product(firsts, seconds, groups):
                yield Pair(where, [first, second, *negatives], score)

    def _texts(self, record: PairRecord, column: str) -> list[str]:
        """Those that are not blank."""
        cell = cell_of(record.where, column, record.fields)
        items = texts_listed_in(cell)
        texts = (
            self._template.text(record.where, column, each) for each in ([cell] if items is None else items)
        )
        return list(filter(str.strip, texts))

    def _score(self, record: PairRecord, labels: Scores | Matches) -> float | None:
        """None if the pair is to be left out."""
        _, where, fields, (_, column) = record
        if not column:
            return 0.0
        if is_unlabelled(column, cell := cell_of(where, column, fields)):
            self._remarks.add([f"Left out for having no class in {column!r}"], where)
            return None
        if isinstance(labels, Scores):
            return labels.read(where, column, self._template.text(where, column, cell))
        if labels.is_mismatch(where, column, cell):
            self._remarks.add([f"Left out as mismatches, according to {column!r}"], where)
            return None
        return 0.0

    def _in_groups(self, record: PairRecord, negatives: list[str]) -> list[list[str]]:
        """Every pair needs as many as the first. Lists differ in length, so they are dealt out to fit."""
        where, count = record.where, len(negatives)
        self._first = self._first or (where, min(count, MOST_TEXTS - 2))
        first_place, width = self._first
        if count == width:
            return [negatives]
        cells = (cell_of(where, column, record.fields) for column in record.columns.texts[2:])
        if not (count and width and any(map(texts_listed_in, cells))):
            raise UserError(
                f"{where} has {count} hard negatives, but {first_place} has {width}. "
                "Give each as many, or use none with --negative-column ''."
            )
        remark = f"Hard negatives were repeated, or spread over more pairs, to give each {width}"
        self._remarks.add([remark], where)
        endless = cycle(negatives)
        return [list(islice(endless, width)) for _ in range(0, count, width)]

    def _in_words(self, columns: Columns) -> str:
        first, second, *negatives = map(repr, columns.texts)
        pairs = f"Pairs are {first} and {second}"
        if self._is_scored:
            return f"{pairs}, and {columns.score!r} says how alike they are."
        pairs += f", with hard negatives in {', '.join(negatives)}." if negatives else "."
        if columns.score:
            pairs += f" Each pair counts as a match unless its {columns.score!r} says otherwise."
            pairs += " For graded scores, use --task pair-score."
        return pairs


def first_pair(shard: PairShard, pieces: list[bytes]) -> list[str]:
    """Its texts. Long ones lose their end."""
    texts = (
        b"".join(pieces[id_] if id_ < len(pieces) else b"" for id_ in ids).decode(errors="replace")
        for ids in np.split(shard.tokens, np.cumsum(shard.lengths[0]))[:-1]
    )
    return [text[:_SHOWN_CHARACTERS] + " [...]" * (len(text) > _SHOWN_CHARACTERS) for text in texts]
