"""Finds and hashes the lines in tokens. Most are too short for a run of tokens to show that they repeat."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmhip._holdout.spool import BLOCK_TOKENS, Span, Spool
from llmhip._tokenizers.encoder import Encoder

LONG_LINE_BYTES = 24  # a shorter one, such as a speaker's name or a heading, may rightly come again


class Lines(NamedTuple):
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    lengths: NDArray[np.int64]  # in bytes


class LineFinder:
    def __init__(self, encoder: Encoder) -> None:
        pieces = list(encoder.tokenizer.pieces)
        for id_ in encoder.document_start:
            pieces[id_] = b"\n"
        self._ends_line = np.array([piece.endswith(b"\n") for piece in pieces])
        self._lengths = np.array([len(piece.strip(b"\n")) for piece in pieces])
        draw = np.random.PCG64(0).random_raw
        self._of_token, self._of_position = draw(len(pieces)) * (self._lengths > 0), draw(BLOCK_TOKENS) | 1

    def lines(self, spool: Spool, span: Span) -> Iterator[Lines]:
        """A block at a time. A line that is longer than a block comes in parts."""
        first = span.start
        while first < span.end:
            tokens = spool.read(first, min(first + BLOCK_TOKENS, span.end))
            ends = np.flatnonzero(self._ends_line[tokens]) + 1
            if first + len(tokens) == span.end or not ends.size:
                ends = np.append(ends[ends < len(tokens)], len(tokens))
            starts, tokens = np.append(0, ends[:-1]), tokens[: ends[-1]]
            positions = np.arange(len(tokens)) - np.repeat(starts, ends - starts)
            hashes = np.add.reduceat(self._of_token[tokens] * self._of_position[positions], starts)
            yield Lines(first + starts, first + ends, hashes, np.add.reduceat(self._lengths[tokens], starts))
            first += len(tokens)
