"""Text to ids: by tiktoken for GPT-2's own tokenizer and for a bare table, and otherwise by `tokenizers`."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Literal, NamedTuple

import numpy as np
import tiktoken
import tokenizers
from numpy.typing import ArrayLike, NDArray
from tiktoken_ext.openai_public import r50k_pat_str

from llmhip._base import decoding
from llmhip._base.errors import UserError
from llmhip._formats.shards import Tokens, as_tokens
from llmhip._formats.tokenizer import LONGEST_PIECE, Tokenizer
from llmhip._tokenizers.hf_tokenizer import pieces_of
from llmhip._tokenizers.tokenizer_files import TokenizerFiles
from llmhip._tokenizers.word_cache import word_end_for

Markers = Literal["token", "text"]

_MARGIN, _SHORT = 1024, 2048  # in characters
# Lets one call of tiktoken take many documents. It is random, so no text holds it.
_DOCUMENT_START = "\0" + secrets.token_hex(8)


class Passage(NamedTuple):
    """With a little of the text around it, so that cutting a document changes no token."""

    text: str
    starts_document: bool = False
    before: str = ""
    after: str = ""


class Chunk(NamedTuple):
    tokens: Tokens
    starts: NDArray[np.int64]  # of the documents that begin in it


def as_passages(document: Iterable[str]) -> Iterator[Passage]:
    before = ""
    for text, following in pairwise(chain(document, [""])):
        yield Passage(text, not before, before, following[:_MARGIN])
        before = (before + text[-_MARGIN:])[-_MARGIN:]


def passages_of(document: str | Iterable[str]) -> Iterable[Passage]:
    """Of bounded size, as the tokenizers library takes over 100 bytes for each character."""
    if not isinstance(document, str):
        return as_passages(decoding.cut_at_words(document))
    step = decoding.BLOCK_CHARACTERS
    if len(document) <= step:
        return [Passage(document, True)]
    return passages_of(document[start : start + step] for start in range(0, len(document), step))


class Encoder:
    """`markers` says what a special token in the text becomes."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers = "token") -> None:
        self.tokenizer, end = tokenizer, tokenizer.end_of_text
        self._read = TokenizerFiles(tokenizer.files)
        self._opening: list[int] = []
        self._engine: tiktoken.Encoding | tokenizers.Tokenizer
        is_gpt2s = (
            tokenizer.has_gpt2s_tokens and not tokenizer.is_unlike_gpt2 and tokenizer.added == {end: True}
        )
        if is_gpt2s or not tokenizer.files:
            self._engine = _tiktoken_for(tokenizer, markers)
        else:
            self._engine, self._opening = self._read.backend, self._read.opening
            if markers == "text" or self._read.spells_markers:
                self._engine = self._read.new_backend()
                self._engine.encode_special_tokens = True
        self.start_token = self._read.start_token if self._opening else None
        # As in llm.c, the end-of-text token comes before each document, so none needs a closing </s>.
        self.document_start = self._opening if self._opening[:1] == [end] else [end, *self._opening]

    @cached_property
    def stop_ids(self) -> list[int]:
        return self._read.stop_ids if self.tokenizer.files else [self.tokenizer.end_of_text]

    @cached_property
    def _word_end(self) -> re.Pattern[str] | None:
        return word_end_for(self._read.backend)

    def whole_pieces(self) -> list[bytes]:
        """The table in a file cuts the longest short."""
        pieces = self.tokenizer.pieces
        if isinstance(self._engine, tiktoken.Encoding) or max(map(len, pieces)) < LONGEST_PIECE:
            return pieces
        return pieces_of(self._engine)

    def as_tokens(self, ids: ArrayLike) -> Tokens:
        return as_tokens(ids, len(self.tokenizer.pieces))

    def encode(self, text: str, *, starts_document: bool = False) -> Tokens:
        if decoding.has_surrogate(text):
            raise UserError(f"{text[:40]!r}: holds bytes that are not text. Give it as UTF-8.")
        first, *rest = passages_of(text)
        passages = first._replace(starts_document=starts_document), *rest
        return np.concatenate([self.encode_passages([passage]).tokens for passage in passages])

    def encode_prompt(self, text: str) -> list[int]:
        """As Transformers does, but with no closing token. With no text, a document starts."""
        return self.opened(self.encode(text).tolist()) or self.document_start

    def opened(self, ids: list[int]) -> list[int]:
        """With the tokens that open a text, once."""
        return self._opening + self._without_opening(ids)

    def _without_opening(self, ids: list[int]) -> list[int]:
        count = len(self._opening)
        return ids[count:] if count and ids[:count] == self._opening else ids

    def encode_passages(self, passages: Sequence[Passage]) -> Chunk:
        """Both libraries let go of the interpreter's lock, so threads may share the work."""
        if isinstance(self._engine, tiktoken.Encoding):
            text = "".join([_DOCUMENT_START * passage.starts_document + passage.text for passage in passages])
            encode_all = getattr(self._engine, "encode_to_numpy", self._engine.encode)  # faster, from 0.9 on
            ids = np.asarray(encode_all(text, allowed_special="all"), np.uint32)
            is_start = ids == len(self.tokenizer.pieces)
            return Chunk(
                self.as_tokens(np.where(is_start, self.tokenizer.end_of_text, ids)), is_start.nonzero()[0]
            )
        passages = [part for passage in passages for part in _in_short_parts(passage, self._word_end)]
        texts = [passage.before + passage.text + passage.after for passage in passages]
        has_margins = any(passage.before or passage.after for passage in passages)  # which need offsets
        encode = self._engine.encode_batch if has_margins else self._engine.encode_batch_fast
        own_ids = map(_own_ids, passages, encode(texts, add_special_tokens=False))
        lists = [
            self.document_start + self._without_opening(ids) if passage.starts_document else ids
            for passage, ids in zip(passages, own_ids, strict=True)
        ]
        places = zip(accumulate(map(len, lists), initial=0), passages, strict=False)
        starts = [place for place, passage in places if passage.starts_document]
        return Chunk(self.as_tokens(np.fromiter(chain(*lists), np.int64)), np.array(starts, np.int64))


def _in_short_parts(passage: Passage, word_end: re.Pattern[str] | None) -> Iterator[Passage]:
    """The library is faster on a text that fits in the CPU's cache. A cut at a word's end needs no margin."""
    text, start = passage.text, 0
    while word_end and (cut := word_end.search(text, start + _SHORT, len(text) - _MARGIN)):
        yield passage._replace(text=text[start : cut.start()], after="")
        passage, start = Passage("", after=passage.after), cut.start()
    yield passage._replace(text=text[start:]) if start else passage


def _own_ids(passage: Passage, encoding: tokenizers.Encoding) -> list[int]:
    """A token belongs to the passage that it starts in."""

    def first_from(character: int) -> int:
        return bisect_left(
            range(len(encoding)), character, key=lambda i: (encoding.token_to_chars(i) or [0])[0]
        )

    first = first_from(len(passage.before)) if passage.before else 0
    end = first_from(len(passage.before) + len(passage.text)) if passage.after else None
    return list(encoding.ids[first:end])


def _tiktoken_for(tokenizer: Tokenizer, markers: Markers) -> tiktoken.Encoding:
    special = tokenizer.unmerged
    ranks = {piece: id_ for id_, piece in enumerate(tokenizer.pieces) if id_ not in special}
    marks = {text: id_ for id_, text in special.items() if text and markers == "token"}
    marks[_DOCUMENT_START] = len(tokenizer.pieces)
    return tiktoken.Encoding("llmhip", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=marks)
