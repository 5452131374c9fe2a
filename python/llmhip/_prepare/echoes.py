"""Finds passages whose text also stands elsewhere, though cut otherwise, as in two drafts of a chapter."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from llmhip._prepare.lines import LONG_LINE_BYTES, LineFinder
from llmhip._prepare.passages import RUN_TOKENS, run_hashes
from llmhip._prepare.spool import BLOCK_TOKENS, Span, Spool

MOST_SEARCHED = 2**24  # in more tokens, a 32-bit hash would too often match by chance
TOLERATED_SHARE = 0.05


def are_echoed(spool: Spool, finder: LineFinder, passages: list[tuple[Span, int]]) -> list[bool]:
    """Each passage comes with the number of its exact copies, itself included, which are no echoes."""
    if spool.size > MOST_SEARCHED or not passages:
        return [False] * len(passages)
    return list(map(any, zip(_by_runs(spool, passages), _by_lines(spool, finder, passages), strict=True)))


def _by_lines(spool: Spool, finder: LineFinder, passages: list[tuple[Span, int]]) -> list[bool]:
    def lines_of(span: Span) -> Iterator[tuple[int, int]]:
        for lines in finder.lines(spool, span):
            yield from zip(lines.hashes.tolist(), lines.lengths.tolist(), strict=True)

    own = [Counter(lines_of(span)) for span, _ in passages]
    sought = set().union(*own)
    found = Counter(filter(sought.__contains__, lines_of(Span(0, spool.size))))

    def is_echoed(lines: Counter[tuple[int, int]], copies: int) -> bool:
        total = sum(length for _, length in lines.elements())
        echoes = [line[1] for line in lines.elements() if found[line] > copies * lines[line]]
        long = sum(length for length in echoes if length >= LONG_LINE_BYTES)
        return long > TOLERATED_SHARE * total or 2 * sum(echoes) > total

    return [is_echoed(lines, copies) for lines, (_, copies) in zip(own, passages, strict=True)]


def _by_runs(spool: Spool, passages: list[tuple[Span, int]]) -> list[bool]:
    own = [
        np.unique(run_hashes(spool.read(span.start, span.end)), return_counts=True) for span, _ in passages
    ]
    sought = np.unique(np.concatenate([np.zeros(1, np.uint32), *(hashes for hashes, _ in own)]))
    found = np.zeros(len(sought), np.int64)
    for first in range(0, spool.size, BLOCK_TOKENS):
        hashes = np.sort(run_hashes(spool.read(first, first + BLOCK_TOKENS + RUN_TOKENS - 1)))
        places = np.searchsorted(sought, hashes, "right") - 1
        np.add.at(found, places[sought[places] == hashes], 1)
    return [
        bool(
            counts[found[np.searchsorted(sought, hashes)] > copies * counts].sum()
            > TOLERATED_SHARE * span.size
        )
        for (hashes, counts), (span, copies) in zip(own, passages, strict=True)
    ]
