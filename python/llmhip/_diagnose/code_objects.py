"""Reads the AMD GPU code in a program, a library, an offload bundle or a bare code object."""

import io
import mmap
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import zstandard
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection

from llmhip._base.errors import UserError

_ELF = b"\x7fELF"
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED = b"CCOB"
# By version: the fields between the method and the data. The first is the total size, except in version 1.
_COMPRESSED_FIELDS = {1: "<IQ", 2: "<IIQ", 3: "<QQQ"}
_METADATA_NOTE = (32, "NT_AMDGPU_METADATA")  # pyelftools names only the types that it knows
_MOST_ENTRIES = 256
_TABLE_BYTES = 128 * _MOST_ENTRIES  # enough of a bundle to hold its table of entries
_PIECE_BYTES = 4096
_NOT_PADDING = re.compile(rb"[^\0]")
# An entry's id is its kind, triple and target, joined by dashes, which the target can hold too.
_TARGET_IN_ID = re.compile(r"gfx.*|amdgcnspirv")
# What pyelftools and the other parsers raise at damaged input.
PARSER_ERRORS = (
    ELFError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
    zstandard.ZstdError,
)


@dataclass(frozen=True)
class Kernel:
    name: str  # mangled
    vector_registers: int  # with the accumulator registers, where the two share a file
    scalar_registers: int
    lds_bytes: int
    scratch_bytes: int
    dynamic_stack: bool  # scratch of a size that the compiler could not bound
    wave_size: int
    most_threads: int
    hostcall: bool


@dataclass(frozen=True)
class CodeObject:
    target: str  # with any features, as in gfx90a:xnack-
    kernels: tuple[Kernel, ...]
    image: bytes  # the ELF file

    @property
    def processor(self) -> str:
        return self.target.partition(":")[0]


@dataclass(frozen=True)
class _Entry:
    id: str
    start: int
    end: int


def read_code_objects(path: Path) -> list[CodeObject]:
    """One for each translation unit and target. None if the file has no GPU code where clang puts it."""
    return list(iter_code_objects(path))


def iter_code_objects(path: Path) -> Iterator[CodeObject]:
    """Holds one bundle in memory at a time."""
    with _gpu_code(path) as code:
        if code[: len(_ELF)] == _ELF:
            yield parse_code_object(bytes(code))
            return
        for bundle, entries in _bundles(code, tables_only=False):
            images = (bytes(bundle[entry.start : entry.end]) for entry in entries)
            yield from (parse_code_object(image) for image in images if image.startswith(_ELF))


def iter_targets(path: Path) -> Iterator[str]:
    """The target of each code object. Reads only the start of each bundle, so it suits huge libraries."""
    with _gpu_code(path) as code:
        if code[: len(_ELF)] == _ELF:
            yield parse_code_object(bytes(code)).target
            return
        for _, entries in _bundles(code, tables_only=True):
            yield from (match[0] for entry in entries if (match := _TARGET_IN_ID.search(entry.id)))


def parse_code_object(image: bytes) -> CodeObject:
    notes = [
        note
        for section in ELFFile(io.BytesIO(image)).iter_sections()
        if isinstance(section, NoteSection)
        for note in section.iter_notes()
        if note["n_name"] == "AMDGPU" and note["n_type"] in _METADATA_NOTE
    ]
    metadata = msgpack.unpackb(notes[0]["n_descdata"]) if notes else {}
    if "amdhsa.target" not in metadata:
        raise ValueError("a code object is older than version 4")
    target = _TARGET_IN_ID.findall(metadata["amdhsa.target"])[0]
    return CodeObject(target, tuple(map(_kernel, metadata["amdhsa.kernels"])), image)


def _kernel(fields: dict[str, Any]) -> Kernel:
    return Kernel(
        name=fields[".name"],
        vector_registers=fields[".vgpr_count"],
        scalar_registers=fields[".sgpr_count"],
        lds_bytes=fields[".group_segment_fixed_size"],
        scratch_bytes=fields[".private_segment_fixed_size"],
        dynamic_stack=fields.get(".uses_dynamic_stack", False),
        wave_size=fields[".wavefront_size"],
        most_threads=fields[".max_flat_workgroup_size"],
        hostcall=any(each[".value_kind"] == "hidden_hostcall_buffer" for each in fields.get(".args", [])),
    )


@contextmanager
def _gpu_code(path: Path) -> Iterator[memoryview]:
    """Maps a host file's section of bundles, or the whole of any other file."""
    try:
        with path.open("rb") as file:
            # Not closed by hand, which fails while any view of it is alive.
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            if data[: len(_ELF)] == _ELF and (elf := ELFFile(file))["e_machine"] != "EM_AMDGPU":
                section = elf.get_section_by_name(".hip_fatbin")
                if section and section["sh_type"] != "SHT_NOBITS":
                    data = _part(data, section["sh_offset"], section["sh_size"])
                else:
                    data = data[:0]
        yield data
    except PARSER_ERRORS as error:
        raise UserError(f"{path}: cannot read its GPU code: {error}") from None


def _part(data: memoryview, start: int, size: int) -> memoryview:
    if start + size > len(data):
        raise ValueError("it is cut short")
    return data[start : start + size]


def _bundles(data: memoryview, tables_only: bool) -> Iterator[tuple[memoryview, list[_Entry]]]:
    """Each of a run of bundles, which zeros pad apart, with its entries."""
    while found := _NOT_PADDING.search(data):
        data = data[found.start() :]
        if data[: len(_COMPRESSED)] == _COMPRESSED:
            bundle, size = _decompress(data, tables_only)
            entries, plain_size = _read_table(bundle)
            yield (bundle if tables_only else _part(bundle, 0, plain_size)), entries
        else:
            entries, size = _read_table(data)
            yield _part(data, 0, size), entries
        data = data[size:]


def _read_table(bundle: memoryview) -> tuple[list[_Entry], int]:
    """The entries, and the size of the bundle."""
    if bundle[: len(_BUNDLE)] != _BUNDLE:
        raise ValueError("it is neither an ELF file nor an offload bundle")
    (count,) = struct.unpack("<Q", _part(bundle, len(_BUNDLE), 8))
    if count > _MOST_ENTRIES:
        raise ValueError(f"an offload bundle claims {count:,} entries")
    table, entries, position = bundle[:_TABLE_BYTES], [], len(_BUNDLE) + 8
    for _ in range(count):
        offset, size, id_length = struct.unpack("<QQQ", _part(table, position, 24))
        entries.append(_Entry(str(_part(table, position + 24, id_length), "ascii"), offset, offset + size))
        position += 24 + id_length
    return entries, max([position, *(entry.end for entry in entries)])


def _decompress(data: memoryview, table_only: bool) -> tuple[memoryview, int]:
    """The plain bundle, or just its start, and the size of the compressed one."""
    version, method = struct.unpack("<HH", _part(data, len(_COMPRESSED), 4))
    if version not in _COMPRESSED_FIELDS or method > 1:
        raise ValueError(f"a compressed bundle has the unknown version {version} or method {method}")
    fields = struct.Struct(_COMPRESSED_FIELDS[version])
    sized = version > 1  # otherwise only decompressing it all finds the end
    if sized:
        data = _part(data, 0, fields.unpack(_part(data, 8, fields.size))[0])
    stream = zstandard.ZstdDecompressor().decompressobj() if method else zlib.decompressobj()
    bundle = bytearray()
    for start in range(8 + fields.size, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        bundle += stream.decompress(piece)
        if stream.eof:
            return memoryview(bundle), start + len(piece) - len(stream.unused_data)
        if table_only and sized and len(bundle) >= _TABLE_BYTES:
            return memoryview(bundle), len(data)
    raise ValueError("a compressed bundle is cut short")
