"""The 256 integers that start each of llm.c's files: a magic number, a version and the format's fields."""

import struct
from enum import IntEnum
from pathlib import Path

from llmhip._base.errors import UserError

_LAYOUT = struct.Struct("<256i")
HEADER_BYTES = _LAYOUT.size


class Format(IntEnum):
    TOKEN_SHARD = 20240520
    WIDE_TOKEN_SHARD = 20240801
    RECORD_SHARD = 20261230
    PAIR_SHARD = 20261231
    MODEL_FILE = 20240326
    TOKENIZER_FILE = 20240328
    DEBUG_STATE = 20240327
    EVAL_FILE = 20240522
    OPTIMIZER_STATE = 20240527

    @property
    def label(self) -> str:
        return self.name.lower().removeprefix("wide_").replace("_", " ")

    @property
    def one(self) -> str:
        return f"{'an' if self.label[0] in 'aeiou' else 'a'} {self.label}"


def pack_header(kind: Format, version: int, *fields: int) -> bytes:
    return _LAYOUT.pack(kind, version, *fields, *[0] * (254 - len(fields)))


def _unpack(path: Path) -> tuple[int, ...]:
    with path.open("rb") as file:
        return unpack_header(file.read(HEADER_BYTES))


def format_of(path: Path) -> Format | None:
    if path.is_fifo() or path.is_char_device():  # a look would use up its start
        return None
    magic = _unpack(path)[0]
    return Format(magic) if magic in list(Format) else None


def read_header(path: Path, kind: Format, *versions: int) -> tuple[int, ...]:
    """Returns the version and the fields."""
    return check_header(_unpack(path), path, kind, *versions)


def unpack_header(content: bytes) -> tuple[int, ...]:
    return _LAYOUT.unpack(content[:HEADER_BYTES].ljust(HEADER_BYTES, b"\0"))


def check_header(header: tuple[int, ...], path: Path, kind: Format, *versions: int) -> tuple[int, ...]:
    magic, version, *fields = header
    if magic != kind:
        found = f"{Format(magic).one}, " if magic in list(Format) else ""
        raise UserError(f"{path}: is {found}not {kind.one} of llmhip or llm.c. Check the path.")
    if version not in versions:
        known = " or ".join(map(str, versions))
        raise UserError(f"{path}: is {kind.one} of version {version}, not {known}. Make it again.")
    return (version, *fields)


def require_payload(path: Path, payload_bytes: int) -> None:
    size, needed = path.stat().st_size, HEADER_BYTES + payload_bytes
    if size < needed:
        raise UserError(f"{path}: is cut short, at {size:,} of {needed:,} bytes. Copy or make it again.")
