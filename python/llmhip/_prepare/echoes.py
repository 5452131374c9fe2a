"""Finds passages whose text also stands elsewhere, though cut otherwise, as in two drafts of a chapter."""

import numpy as np

from llmhip._prepare.passages import RUN_TOKENS, run_hashes
from llmhip._prepare.spool import BLOCK_TOKENS, Span, Spool

MOST_SEARCHED = 2**24  # in more tokens, a 32-bit hash would too often match by chance
_TOLERATED_SHARE = 0.05


def are_echoed(spool: Spool, passages: list[tuple[Span, int]]) -> list[bool]:
    """Each passage comes with the number of its exact copies, itself included, which are no echoes."""
    if spool.size > MOST_SEARCHED or not passages:
        return [False] * len(passages)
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
            > _TOLERATED_SHARE * span.size
        )
        for (hashes, counts), (span, copies) in zip(own, passages, strict=True)
    ]
