"""The argument structs of the operations, read from llmc/ops.h so that they are stated once."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from cffi import FFI

HEADER = Path(__file__).resolve().parents[2] / "llmc" / "ops.h"


@cache
def _ffi() -> FFI:
    without_cplusplus = re.sub(r"(?s)#ifdef __cplusplus.*?#endif", "", HEADER.read_text())
    ffi = FFI()
    ffi.cdef(re.sub(r"(?m)^ *(#|X\(|FOR_EACH).*", "", without_cplusplus))
    return ffi


@cache
def operations() -> dict[str, str]:
    """The name of each operation's struct, by the name of the operation."""
    return dict(re.findall(r"X\((\w+), (\w+)\)", HEADER.read_text()))


def constant(name: str) -> int:
    """The value of an enumerator."""
    return int(getattr(_ffi().dlopen(None), name))


def pack(operation: str, arguments: Mapping[str, float]) -> bytes:
    """The operation's struct, given every one of its fields. Pointers are given as addresses."""
    ffi = _ffi()
    struct = operations()[operation]
    fields = dict(ffi.typeof(struct).fields or [])
    if difference := fields.keys() ^ arguments.keys():
        raise TypeError(f"{operation}: the call and {HEADER.name} differ in {sorted(difference)}")
    values = {
        name: ffi.cast(fields[name].type, int(value)) if fields[name].type.kind == "pointer" else value
        for name, value in arguments.items()
    }
    return bytes(ffi.buffer(ffi.new(f"{struct} *", values)))
