"""Where to cut a long document.

Each place between two tokens has a score: first for the kind of break that it is, then a hash of the text
around it. A cut goes where the score is the highest within reach, so a text is cut alike wherever it stands.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from llmhip._formats.shards import Tokens
from llmhip._formats.tokenizer import Tokenizer
from llmhip._holdout.spool import BLOCK_TOKENS, Span, Spool

_IN_CHARACTER, _IN_WORD, _WORD, _LINE, _PARAGRAPH, _DOCUMENT = range(6)
_RANK_SHIFT, _BEYOND = 29, 2**32 - 1
RUN_TOKENS = 32
_HASHED = RUN_TOKENS // 2  # on each side of a place
_ODD = np.uint32(0x9E3779B1)


class Cutter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._before = np.array([_break_before(piece) for piece in tokenizer.pieces], np.uint32)
        self._before[tokenizer.end_of_text] = _DOCUMENT
        line_ends = [len(piece) - len(piece.rstrip(b"\n")) for piece in tokenizer.pieces]
        self._line_ends = np.minimum(line_ends, 2).astype(np.uint32)

    def cuts(self, spool: Spool, document: Span, reach: int) -> Iterator[int]:
        """They are more than `reach` apart, and about twice that. `reach` is a power of two."""
        for first in range(document.start, document.end, BLOCK_TOKENS):
            size = -(-min(BLOCK_TOKENS, document.end - first) // reach) * reach
            scores = self._scores(spool, document, first - reach, first + size + reach)
            peaks = scores[reach:-reach].reshape(-1, reach).argmax(1) + np.arange(0, size, reach)
            is_highest = sliding_window_view(scores, 2 * reach + 1)[peaks].argmax(1) == reach
            yield from (cut for cut in (first + peaks[is_highest]).tolist() if cut < document.end)

    def line_cuts(self, spool: Spool, document: Span) -> Iterator[int]:
        for first in range(document.start + 1, document.end, BLOCK_TOKENS):
            scores = self._scores(spool, document, first, min(first + BLOCK_TOKENS, document.end))
            yield from (first + np.flatnonzero(scores >> _RANK_SHIFT >= _LINE)).tolist()

    def best_cut(self, spool: Spool, document: Span, start: int, end: int) -> int:
        return start + int(self._scores(spool, document, start, end).argmax())

    def _scores(self, spool: Spool, document: Span, start: int, end: int) -> NDArray[np.uint32]:
        """For the positions before these tokens. Those outside the document have the highest."""
        first, last = max(start - _HASHED, document.start), min(end + _HASHED, document.end)
        tokens = np.zeros(end - start + 2 * _HASHED, np.uint32)
        tokens[first - start + _HASHED : last - start + _HASHED] = spool.read(first, last)
        breaks = self._breaks(tokens[_HASHED - 2 : -_HASHED])
        scores = np.asarray(breaks << _RANK_SHIFT | _run_hashes(tokens)[:-1] >> 32 - _RANK_SHIFT, np.uint32)
        scores[breaks == _IN_CHARACTER] = 0
        scores[: max(document.start + 1 - start, 0)] = scores[max(document.end - start, 0) :] = _BEYOND
        return scores

    def _breaks(self, tokens: Tokens) -> NDArray[np.uint32]:
        """For all but the first two."""
        ends, before = self._line_ends[tokens], self._before[tokens[2:]]
        lines = np.minimum(ends[1:-1] + ends[:-2], 2) * ((ends[1:-1] > 0) & (ends[2:] == 0))
        return np.asarray(np.maximum(before, (lines + (_LINE - 1)) * (lines > 0)), np.uint32)


def _break_before(piece: bytes) -> int:
    return _IN_CHARACTER if b"\x80" <= piece[:1] < b"\xc0" else _WORD if piece[:1] == b" " else _IN_WORD


def _run_hashes(tokens: Tokens) -> NDArray[np.uint32]:
    """Of each run of RUN_TOKENS. Each round joins two runs into one."""
    hashes, width = tokens.astype(np.uint32), 1
    while width <= _HASHED:
        hashes = (hashes[:-width] * _ODD ^ hashes[width:] + np.uint32(width)) * _ODD
        hashes ^= hashes >> 15
        width *= 2
    return hashes
