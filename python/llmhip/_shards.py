"""Token shards: a header, then 16-bit ids."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmhip._errors import UserError
from llmhip._header import HEADER_BYTES, Format, pack_header, read_header, require_payload

Tokens = NDArray[np.uint16]

MAX_VOCAB = 2**16
_VERSION = 1


def write_shard(path: Path, tokens: Tokens) -> None:
    with path.open("wb") as file:
        file.write(pack_header(Format.TOKEN_SHARD, _VERSION, len(tokens)))
        file.write(tokens.data)


def read_shard(path: Path) -> Tokens:
    count = read_header(path, Format.TOKEN_SHARD, _VERSION)[1]
    if count <= 0:
        raise UserError(f"{path}: holds no tokens. Make it again with `llmhip prepare`.")
    require_payload(path, 2 * count)
    return np.memmap(path, np.uint16, "r", HEADER_BYTES, count)
