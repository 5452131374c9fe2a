"""Opens a GGUF file, or all the parts of a split one: its settings, and its tensors as they are stored."""

import re
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from llmhip._base.errors import UserError
from llmhip._formats.model import Array
from llmhip._formats.safetensors_file import HeldFile

USE_THE_ORIGINAL = "Use the Hugging Face model that it was made from."
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5}\.gguf)", re.IGNORECASE | re.DOTALL)
_LENGTH, _ARRAY = struct.Struct("<Q"), struct.Struct("<IQ")


class Encoded(NamedTuple):
    shape: tuple[int, ...]  # in NumPy's order
    type: Type
    read_bytes: Callable[[], Array]

    def decoded(self) -> Array:
        """All at once, in fp32."""
        values: Array = gguf.dequantize(np.array(self.read_bytes()), self.type).reshape(self.shape)
        return values

    def rows(self, first: int, end: int) -> "Encoded":
        def read_bytes() -> Array:
            return self.read_bytes().reshape(self.shape[0], -1)[first:end].ravel()

        return Encoded((end - first, *self.shape[1:]), self.type, read_bytes)


class Container(NamedTuple):
    path: Path
    settings: dict[str, Any]
    tensors: dict[str, Encoded]

    def under(self, prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): x for key, x in self.settings.items() if key.startswith(prefix)}


class _Reader(gguf.GGUFReader):
    """The library makes two arrays of each string in a list, which takes many seconds for a vocabulary."""

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Array], list[int], list[Any]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        view, at = self.data.data, orig_offs + _ARRAY.size
        kind, count = _ARRAY.unpack_from(view, orig_offs)
        if kind == GGUFValueType.STRING:
            texts = []
            for _ in range(count):
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(view, at)[0]
                texts.append(str(view[start:at], "utf-8", "replace"))
            items = np.array(texts, object)
        else:
            items = np.frombuffer(view, self.gguf_scalar_to_np[kind], count, at)
            at += items.nbytes
        return at - orig_offs, [items], [0], [GGUFValueType.ARRAY]


def read_container(path: Path) -> Container:
    named = _read_part(path)
    count = named.settings.get("split.count")
    if type(count) is not int or count < 2:
        return named
    if not (found := _PART.fullmatch(path.name)):
        raise UserError(
            f"{path}: is one of the {count} parts of a split model, but its name does not say which. "
            f"Give the parts their names back, which are like model-00001-of-{count:05}.gguf."
        )
    paths = [path.with_name(f"{found[1]}-{number:05}-of-{found[2]}") for number in range(1, count + 1)]
    if missing := [each for each in paths if not each.is_file()]:
        raise UserError(
            f"{path}: is one of the {count} parts of a split model, and {missing[0].name} is not beside it. "
            "Put all the parts in one folder."
        )
    parts = [named if each == path else _read_part(each) for each in paths]
    return Container(path, parts[0].settings, {name: x for part in parts for name, x in part.tensors.items()})


def _read_part(path: Path) -> Container:
    held = HeldFile(path)
    _require_readable_version(path, held.file.read(8))
    try:
        reader = _Reader(path)
        settings = {key: _value_of(field) for key, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise UserError(
                f"{path}: has weights of type {unknown[1]}, which the gguf package does not know. "
                "Upgrade that package, or choose a file in a usual type, such as Q8_0 or Q4_K_M."
            ) from error
        raise UserError(f"{path}: is cut short or damaged. Download or copy it again.") from error
    tensors = {}
    for each in reader.tensors:
        read_bytes = partial(held.read, "uint8", each.data_offset, (int(each.n_bytes),))
        tensors[each.name] = Encoded(tuple(map(int, each.shape[::-1])), each.tensor_type, read_bytes)
    return Container(path, settings, tensors)


def _require_readable_version(path: Path, start: bytes) -> None:
    if start[:4] != b"GGUF":
        raise UserError(
            f"{path}: does not start as a GGUF file does. It may be a web page or a Git LFS pointer "
            "that was saved in the model's place. Download it again."
        )
    version = int.from_bytes(start[4:], "little")
    if len(start) == 8 and version not in gguf.READER_SUPPORTED_VERSIONS:
        kind = "big-endian" if version >= 2**16 else f"in version {version} of GGUF"
        raise UserError(
            f"{path}: is {kind}, which llmhip cannot read. Choose a little-endian file of version 3."
        )


def _value_of(field: gguf.ReaderField) -> Any:
    stored = field.parts[-1]
    if field.types[0] == GGUFValueType.STRING:
        return stored.tobytes().decode(errors="replace")
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(stored[0]))  # as short as it was written
    return stored.tolist() if field.types[0] == GGUFValueType.ARRAY else stored.item()
