"""Record shards: a header, each token's id with a bit for being scored, then each record's length.

In a shard of preferences, each is two records: its chosen chat, and then its rejected one.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmhip._base.errors import UserError
from llmhip._formats.header import HEADER_BYTES, Format, pack_header, read_header, require_payload

Marked = NDArray[np.uint32]  # ids, of which the targets have the bit SCORED

SCORED = np.uint32(2**31)


class RecordShard(NamedTuple):
    tokens: Marked
    lengths: NDArray[np.uint32]
    is_paired: bool = False

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.tokens >= SCORED))


def write_record_shard(path: Path, records: Iterable[Marked], is_paired: bool = False) -> None:
    """The header comes last, so an unfinished file is not a shard."""
    lengths = []
    with path.open("wb") as file:
        file.seek(HEADER_BYTES)
        for record in records:
            file.write(record.data)
            lengths.append(len(record))
        file.write(np.array(lengths, np.uint32).data)
        file.seek(0)
        counts = [len(lengths) // 2, 2] if is_paired else [len(lengths)]
        file.write(pack_header(Format.RECORD_SHARD, 1, sum(lengths), *counts))


def read_record_shard(path: Path) -> RecordShard:
    tokens, count, sides = read_header(path, Format.RECORD_SHARD, 1)[1:4]
    if sides in (0, 2) and 0 < (records := count * (sides or 1)) < tokens:
        require_payload(path, 4 * (tokens + records))
        words = np.memmap(path, np.uint32, "r", HEADER_BYTES, tokens + records)
        if words[tokens:].sum() == tokens:
            return RecordShard(words[:tokens], words[tokens:], bool(sides))
    raise UserError(f"{path}: is damaged: its records do not add up. Make it again with `llmhip prepare`.")
