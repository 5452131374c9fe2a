"""Reads the AMD GPU code in a program, a library, an offload bundle or a bare code object."""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection

from llmhip._errors import UserError

_ELF = b"\x7fELF"
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED = b"CCOB"
# By version: the fields between the method and the data. The first is the total size, except in version 1.
_COMPRESSED_FIELDS = {1: "<IQ", 2: "<IIQ", 3: "<QQQ"}
_METADATA_NOTE = (32, "NT_AMDGPU_METADATA")  # pyelftools names only the types that it knows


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


def read_code_objects(path: Path) -> list[CodeObject]:
    """One for each translation unit and target. None if the file has no GPU code where clang puts it."""
    data = path.read_bytes()
    try:
        if data.startswith(_ELF):
            elf = ELFFile(io.BytesIO(data))
            if elf["e_machine"] == "EM_AMDGPU":
                return [parse_code_object(data)]
            section = elf.get_section_by_name(".hip_fatbin")
            data = section.data() if section else b""
        return [parse_code_object(image) for image in _unbundle(data) if image.startswith(_ELF)]
    except (ELFError, KeyError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path}: cannot read its GPU code: {error}") from None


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
    target = metadata["amdhsa.target"].partition("--")[2]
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


def _unbundle(data: bytes) -> Iterator[bytes]:
    """Every entry of a run of bundles, which zeros pad apart."""
    start = 0
    while start < len(data):
        if data.startswith(_BUNDLE, start):
            entries, start = _read_bundle(data, start)
            yield from entries
        elif data.startswith(_COMPRESSED, start):
            bundle, start = _decompress(data, start)
            yield from _unbundle(bundle)
        elif data[start] == 0:
            start += 1
        else:
            raise ValueError("it is neither an ELF file nor an offload bundle")


def _read_bundle(data: bytes, start: int) -> tuple[list[bytes], int]:
    """The entries, and where the bundle ends."""
    (count,) = struct.unpack_from("<Q", data, start + len(_BUNDLE))
    entries, header = [], start + len(_BUNDLE) + 8
    end = header
    for _ in range(count):
        offset, size, id_length = struct.unpack_from("<QQQ", data, header)
        header += 24 + id_length
        end = max(end, header, start + offset + size)
        entries.append(data[start + offset : start + offset + size])
    if end > len(data):
        raise ValueError("an offload bundle is cut short")
    return entries, end


def _decompress(data: bytes, start: int) -> tuple[bytes, int]:
    """The plain bundle, and where the compressed one ends."""
    version, method = struct.unpack_from("<HH", data, start + len(_COMPRESSED))
    if version not in _COMPRESSED_FIELDS or method > 1:
        raise ValueError(f"a compressed bundle has the unknown version {version} or method {method}")
    fields = struct.Struct(_COMPRESSED_FIELDS[version])
    end = len(data) if version == 1 else start + fields.unpack_from(data, start + 8)[0]
    payload = data[start + 8 + fields.size : end]

    import zstandard  # only here: our own builds are not compressed

    stream = zstandard.ZstdDecompressor().decompressobj() if method else zlib.decompressobj()
    try:
        bundle = stream.decompress(payload)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None
    if not stream.eof:
        raise ValueError("a compressed bundle is cut short")
    return bundle, min(end, len(data)) - len(stream.unused_data)
