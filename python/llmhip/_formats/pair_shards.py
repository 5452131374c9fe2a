"""Pair shards: a header, the ids of every text, each text's length, then each pair's score if it has one."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmhip._base.errors import UserError
from llmhip._formats.header import HEADER_BYTES, Format, pack_header, read_header, require_payload

MOST_TEXTS = 64  # in a pair with its hard negatives


class PairShard(NamedTuple):
    tokens: NDArray[np.uint32]
    lengths: NDArray[np.uint32]  # (pairs, texts)
    scores: NDArray[np.float32] | None


def write_pair_shard(
    path: Path,
    tokens: Iterable[NDArray[np.uint32]],
    lengths: NDArray[np.uint32],
    scores: NDArray[np.float32] | None,
) -> None:
    """The header comes last, so an unfinished file is not a shard."""
    with path.open("wb") as file:
        file.seek(HEADER_BYTES)
        file.writelines(piece.data for piece in tokens)
        file.writelines(values.tobytes() for values in (lengths, scores) if values is not None)
        file.seek(0)
        file.write(pack_header(Format.PAIR_SHARD, 1, int(lengths.sum()), *lengths.shape, scores is not None))


def read_pair_shard(path: Path) -> PairShard:
    tokens, pairs, texts, is_scored = read_header(path, Format.PAIR_SHARD, 1)[1:5]
    if texts >= 2 and 0 < pairs * texts <= tokens and is_scored in (0, 1):
        size = tokens + pairs * (texts + is_scored)
        require_payload(path, 4 * size)
        words = np.memmap(path, np.uint32, "r", HEADER_BYTES, size)
        ids, lengths, scores = np.split(words, [tokens, tokens + pairs * texts])
        if lengths.sum() == tokens:
            return PairShard(
                ids, lengths.reshape(pairs, texts), scores.view(np.float32) if is_scored else None
            )
    raise UserError(f"{path}: is damaged: its pairs do not add up. Make it again with `llmhip prepare`.")
