"""Token shards: a header, then 16-bit ids."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llmhip._errors import UserError
from llmhip._header import HEADER_BYTES, Format, pack_header, read_header, require_payload

Tokens = NDArray[np.uint16]

MAX_VOCAB = 2**16
MAX_TOKENS = 2**31 - 1
_VERSION = 1


def as_tokens(ids: ArrayLike) -> Tokens:
    """Refuses an id that a cast would wrap."""
    array = np.asarray(ids)
    tokens = np.ascontiguousarray(array, np.uint16)
    if (wrapped := array[array != tokens]).size:
        raise UserError(
            f"Token id {wrapped[0]:,} does not fit a shard, which holds ids from 0 to {MAX_VOCAB - 1:,}. "
            "Use a tokenizer with a smaller vocabulary."
        )
    return tokens


def write_shard(path: Path, tokens: Tokens) -> None:
    stream_shard(path, [tokens])


def by_shard(chunks: Iterable[Tokens], sizes: Iterable[int]) -> Iterator[tuple[int, Iterator[Tokens]]]:
    """Cuts the chunks where shards of these sizes end. Gives each shard's number and its pieces."""

    def numbered() -> Iterator[tuple[int, Tokens]]:
        shards, index, room = enumerate(sizes), 0, 0
        for chunk in chunks:
            while len(chunk):
                index, room = (index, room) if room else next(shards)
                piece, chunk = chunk[:room], chunk[room:]
                room -= len(piece)
                yield index, piece

    return (
        (index, (piece for _, piece in group)) for index, group in groupby(numbered(), lambda pair: pair[0])
    )


def stream_shard(path: Path, chunks: Iterable[Tokens], *, one_text: bool = False) -> int:
    """Returns the number of tokens. The header comes last, so an unfinished file is not a shard.

    `one_text` has the trainer read every token of the set, and not go by llm.c's order.
    """
    count = 0
    with path.open("wb") as file:
        file.seek(HEADER_BYTES)
        for chunk in map(as_tokens, chunks):
            count += chunk.size
            if count > MAX_TOKENS:
                raise UserError(f"{path.name}: a shard holds at most {MAX_TOKENS:,} tokens. Give less text.")
            file.write(chunk.data)
        file.seek(0)
        file.write(pack_header(Format.TOKEN_SHARD, _VERSION, count, one_text))
    return count


def read_shard(path: Path) -> Tokens:
    count = read_header(path, Format.TOKEN_SHARD, _VERSION)[1]
    if count <= 0:
        raise UserError(f"{path}: holds no tokens. Make it again with `llmhip prepare`.")
    require_payload(path, 2 * count)
    return np.memmap(path, np.uint16, "r", HEADER_BYTES, count)
