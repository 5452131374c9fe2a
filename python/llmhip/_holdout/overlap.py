"""Finds the training text that a given validation set has too, which would make its score false."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from llmhip._holdout.echoes import TOLERATED_SHARE
from llmhip._holdout.holding_out import content_key, is_record
from llmhip._holdout.lines import LONG_LINE_BYTES, LineFinder
from llmhip._holdout.passages import RUN_TOKENS
from llmhip._holdout.searching import Sought, runs_in
from llmhip._holdout.spool import Span, Spool
from llmhip._tokenizers.encoder import Encoder

_TEMPLATE_USES = 3  # what so many validation documents share is a template, and is there to be learned


class Overlap:
    def __init__(self, text: Spool, given: Spool, encoder: Encoder) -> None:
        self._text, self._given = text, given
        self._finder, self._start_tokens = LineFinder(encoder), len(encoder.document_start)
        self._documents = {content_key(given, span.start, span.end): span for span in given.documents()}

    def find(self) -> tuple[list[Span], list[Span]]:
        """Whole documents, and stretches of the others. A table's record is never cut."""
        duplicates, others = [], []
        for span in self._text.documents():
            if content_key(self._text, span.start, span.end) in self._documents:
                duplicates.append(span)
            elif not is_record(self._text, span):
                others.append(span)
        if not others:
            return duplicates, []
        stretches, found = self._search(self._text, others, self._telling_hashes())
        shared, _ = self._search(self._given, list(self._documents.values()), found)
        size = sum(span.size for span in self._documents.values())
        return duplicates, stretches if sum(span.size for span in shared) > TOLERATED_SHARE * size else []

    def _telling_hashes(self) -> NDArray[np.uint64]:
        each = [
            np.unique(np.concatenate([hashes for _, _, hashes in self._pieces(self._given, span)]))
            for span in self._documents.values()
        ]
        hashes, uses = np.unique(np.concatenate(each), return_counts=True)
        return hashes[uses < _TEMPLATE_USES]

    def _search(
        self, spool: Spool, documents: list[Span], telling: NDArray[np.uint64]
    ) -> tuple[list[Span], NDArray[np.uint64]]:
        """The stretches that have any of these hashes, and the hashes that they have."""
        sought = Sought(telling)
        found = np.zeros(len(sought.hashes), bool)
        stretches: list[Span] = []
        for document in documents:
            hits: list[tuple[int, int]] = []
            for starts, ends, hashes in self._pieces(spool, document):
                indices, places = sought.find(hashes)
                found[places] = True
                hits += _joined(list(zip(starts[indices], ends[indices], strict=True)))
            for start, end in _joined(sorted(hits)):
                is_all = end - start == document.size - self._start_tokens
                stretches.append(document if is_all else Span(start, end))
        return stretches, sought.hashes[found]

    def _pieces(
        self, spool: Spool, document: Span
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.uint64]]]:
        """The starts, ends and hashes of its long lines and of its runs of tokens."""
        for lines in self._finder.lines(spool, document):
            long = lines.lengths >= LONG_LINE_BYTES
            yield lines.starts[long], lines.ends[long], lines.hashes[long]
        for first, hashes in runs_in(spool, Span(document.start + self._start_tokens, document.end)):
            starts = first + np.arange(len(hashes), dtype=np.int64)
            yield starts, starts + RUN_TOKENS, hashes


def _joined(stretches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """They come in order."""
    joined: list[tuple[int, int]] = []
    for start, end in stretches:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], int(end))
        else:
            joined.append((int(start), int(end)))
    return joined
