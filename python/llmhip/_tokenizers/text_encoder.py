"""Whole texts to ids for an embedder, as sentence-transformers has its tokenizer make them."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from llmhip._base import decoding
from llmhip._base.errors import UserError
from llmhip._formats.shards import Tokens
from llmhip._formats.tokenizer import Tokenizer
from llmhip._tokenizers.embedders import Embedder, embedder_of
from llmhip._tokenizers.encoder import Encoder, Passage
from llmhip._tokenizers.hf_tokenizer import with_files
from llmhip._tokenizers.tokenizer_files import TokenizerFiles

Ids = NDArray[np.uint32]


class TextEncoder:
    """A text keeps its special tokens when it is cut to `max_length`, which is 0 for any length."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._embedder = embedder_of(tokenizer) or Embedder()
        self._encoder = Encoder(tokenizer, "text" if self._embedder.spells_markers else "token")
        read = TokenizerFiles(with_files(tokenizer).files)
        self._opening, self._closing = (
            np.array(ids, np.uint32) for ids in (read.added_opening, read.closing)
        )
        self._opening_text = read.opening_text
        self._max_length, self._added = max_length, len(self._opening) + len(self._closing)
        room = max_length - self._added
        if max_length and room < 1:
            raise UserError(f"--seq-len {max_length}: leaves no room beside the special tokens. Raise it.")
        self._kept = (
            slice(None) if not max_length else slice(-room, None) if read.cut_side == "left" else slice(room)
        )
        self._cuts, self._first_cut = 0, ""
        self.longest = 0  # before any cut

    def encode(self, texts: Sequence[str], places: Sequence[str]) -> list[Ids]:
        """`places` are where the texts stand, for the notes."""
        encoded = []
        for place, own in zip(places, self._own_ids(texts), strict=True):
            self.longest = max(self.longest, len(own) + self._added)
            if len(kept := own[self._kept]) < len(own):
                self._cuts, self._first_cut = self._cuts + 1, self._first_cut or place
            encoded.append(np.concatenate([self._opening, kept, self._closing], dtype=np.uint32))
        return encoded

    def _own_ids(self, texts: Sequence[str]) -> Iterator[Tokens]:
        batch = [Passage("" if self._goes_alone(text) else text, True) for text in texts]
        tokens, starts = self._encoder.encode_passages(batch)
        for text, document in zip(texts, np.split(tokens, starts)[1:], strict=True):
            own = document[len(self._encoder.document_start) :]
            yield self._encoder.encode(text) if self._goes_alone(text) else own

    def _goes_alone(self, text: str) -> bool:
        """To be taken in pieces, or to keep a typed start token, as sentence-transformers does."""
        is_opened = bool(self._opening_text) and text.startswith(self._opening_text)
        return is_opened or len(text) > decoding.BLOCK_CHARACTERS

    def notes(self) -> list[str]:
        texts = f"{self._cuts:,} texts, first" if self._cuts > 1 else "1 text,"
        way_out = f"To keep all, give --seq-len {self.longest} if the model's context allows."
        cuts = f"Cut to {self._max_length:,} tokens: {texts} at {self._first_cut}. {way_out}"
        return [cuts] if self._cuts else []

    # ---- For pairs

    @cached_property
    def _pair_prompts(self) -> tuple[str, str]:
        return self._embedder.pair_prompts()

    def prompted(self, pair: Sequence[str]) -> list[str]:
        """Its texts as the embedder's users will encode them."""
        first, others = self._pair_prompts
        return [first + pair[0], *(others + text for text in pair[1:])]

    def key(self, text: str, ids: Ids) -> bytes:
        """The same for equal texts, on either side of a pair. `ids` include the prompt; `text` does not."""
        first, others = self._pair_prompts
        return hashlib.blake2b(ids.data if first == others else text.encode(), digest_size=8).digest()

    def pooling_notes(self) -> list[str]:
        """Shards do not hold the pooling, so whoever starts the trainer by hand must give it."""
        token = self._embedder.pooling
        note = f"A text's vector is that of its {token} token, which is the trainer's --pooling {token}."
        return [note] * (token != "mean")

    def prompt_notes(self) -> list[str]:
        first, others = (f"the prompt {text!r}" if text else "no prompt" for text in self._pair_prompts)
        if first != others:
            return [f"A pair's first text gets {first}, as in encode_query(), and the others {others}."]
        return [f"Each text gets {first}."] if self._embedder.used_prompts else []
