"""Safetensors files, a tensor at a time. The library checks a file, but reads and writes only whole ones."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from llmhip._base.errors import UserError
from llmhip._formats.model import Array, as_bytes, storage_type

_TYPES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "U8": "uint8", "I32": "int32", "I64": "int64", "BOOL": "bool",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    type: str  # numpy's name for it, if it has one
    read: Callable[[], Array]

    @property
    def is_readable(self) -> bool:
        return self.type in _TYPES.values()


def as_stored(arrays: Mapping[str, Array]) -> dict[str, Stored]:
    return {
        key: Stored(values.shape, values.dtype.name, partial(arrays.__getitem__, key))
        for key, values in arrays.items()
    }


class Contents(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    data_start: int


class HeldFile:
    """Keeps a file open, so that it may be moved or removed while its tensors are still wanted."""

    def __init__(self, path: Path) -> None:
        self.file: IO[bytes] = path.open("rb")

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def read(self, type_: str, start: int, shape: tuple[int, ...]) -> Array:
        dtype = storage_type("bf16") if type_ == "bfloat16" else np.dtype(type_)
        return np.memmap(self.file, dtype, "r", start, shape) if math.prod(shape) else np.zeros(shape, dtype)


def read_safetensors(path: Path) -> Contents:
    held = HeldFile(path)
    import safetensors  # here, so that llm.c's files need only numpy

    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path}: is cut short or damaged ({error}). Copy it again.") from error
    (length,) = _LENGTH.unpack(held.file.read(_LENGTH.size))
    entries, data_start = json.loads(held.file.read(length)), _LENGTH.size + length
    metadata, tensors = entries.pop("__metadata__", None) or {}, {}
    for name, entry in entries.items():
        shape, type_ = tuple(entry["shape"]), _TYPES.get(entry["dtype"], entry["dtype"])
        tensors[name] = Stored(
            shape, type_, partial(held.read, type_, data_start + entry["data_offsets"][0], shape)
        )
    return Contents(tensors, metadata, data_start)


def write_safetensors(path: Path, tensors: Mapping[str, Stored], metadata: dict[str, str]) -> None:
    """Each is read in turn, and stored as its `type`."""
    codes, entries, offset = {name: code for code, name in _TYPES.items()}, {}, 0
    for name, tensor in tensors.items():
        end = offset + math.prod(tensor.shape) * _dtype(tensor).itemsize
        entries[name] = {"dtype": codes[tensor.type], "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(header)) + header)
        for tensor in tensors.values():
            file.writelines(_bytes_of(tensor))


def _dtype(tensor: Stored) -> np.dtype[Any]:
    return storage_type("bf16") if tensor.type == "bfloat16" else np.dtype(tensor.type)


def _bytes_of(tensor: Stored) -> Iterable[bytes]:
    return as_bytes(np.atleast_1d(tensor.read()), _dtype(tensor))
