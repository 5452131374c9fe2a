"""The 256 integers that start each of llm.c's files: a magic number, a version and the format's fields."""

import struct
from enum import IntEnum
from pathlib import Path

from llmhip._errors import UserError

_LAYOUT = struct.Struct("<256i")
HEADER_BYTES = _LAYOUT.size


class Format(IntEnum):
    TOKEN_SHARD = 20240520
    MODEL_FILE = 20240326
    TOKENIZER_FILE = 20240328
    DEBUG_STATE = 20240327

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


def pack_header(kind: Format, version: int, *fields: int) -> bytes:
    return _LAYOUT.pack(kind, version, *fields, *[0] * (254 - len(fields)))


def read_header(path: Path, kind: Format, *versions: int) -> tuple[int, ...]:
    """Returns the version and the fields."""
    with path.open("rb") as file:
        magic, version, *fields = _LAYOUT.unpack(file.read(HEADER_BYTES).ljust(HEADER_BYTES, b"\0"))
    if magic != kind:
        found = f"a {Format(magic).label}, " if magic in list(Format) else ""
        raise UserError(f"{path}: is {found}not a {kind.label} of llmhip or llm.c. Check the path.")
    if version not in versions:
        known = " or ".join(map(str, versions))
        raise UserError(f"{path}: is a {kind.label} of version {version}, not {known}. Make it again.")
    return (version, *fields)


def require_payload(path: Path, payload_bytes: int) -> None:
    size, needed = path.stat().st_size, HEADER_BYTES + payload_bytes
    if size < needed:
        raise UserError(f"{path}: is cut short, at {size:,} of {needed:,} bytes. Copy or make it again.")
