"""A GPT-2's shape and weights, and the model file that holds them."""

import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmhip._errors import UserError
from llmhip._header import HEADER_BYTES, Format, format_of, pack_header, read_header, require_payload

Precision = Literal["fp32", "bf16"]
Array = NDArray[Any]

_VERSIONS: dict[Precision, int] = {"fp32": 3, "bf16": 5}


class Tensor(NamedTuple):
    kind: str
    layer: int | None
    shape: tuple[int, ...]  # matrices are (out, in)

    @property
    def name(self) -> str:
        return self.kind if self.layer is None else f"{self.kind}[{self.layer}]"


@dataclass(frozen=True)
class Config:
    layers: int
    channels: int
    heads: int
    vocab: int
    context: int

    @property
    def descriptor(self) -> str:
        """As the trainer's -e takes it."""
        return ",".join(f"{field}={size!r}" for field, size in vars(self).items())

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab // 128) * 128

    @property
    def is_valid(self) -> bool:
        positive = all(type(size) is int and size > 0 for size in vars(self).values())
        return positive and self.channels % self.heads == 0

    def tensors(self, wte_rows: int | None = None) -> list[Tensor]:
        """In file order: every layer of one kind, then the next kind. Files pad wte to `wte_rows`."""
        C = self.channels
        block = {
            "ln1w": (C,), "ln1b": (C,),
            "qkvw": (3 * C, C), "qkvb": (3 * C,),
            "attprojw": (C, C), "attprojb": (C,),
            "ln2w": (C,), "ln2b": (C,),
            "fcw": (4 * C, C), "fcb": (4 * C,),
            "fcprojw": (C, 4 * C), "fcprojb": (C,),
        }  # fmt: skip
        return [
            Tensor("wte", None, (wte_rows or self.vocab, C)),
            Tensor("wpe", None, (self.context, C)),
            *(Tensor(kind, layer, shape) for kind, shape in block.items() for layer in range(self.layers)),
            Tensor("lnfw", None, (C,)),
            Tensor("lnfb", None, (C,)),
        ]


@dataclass(frozen=True)
class Model:
    config: Config
    weights: dict[str, Array]  # by Tensor.name, without padding

    @property
    def parameters(self) -> int:
        return sum(values.size for values in self.weights.values())


def storage_type(precision: Precision) -> np.dtype[Any]:
    if precision == "fp32":
        return np.dtype(np.float32)
    import ml_dtypes  # here, so that fp32 files need only numpy

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def pad_rows(matrix: Array, rows: int) -> Array:
    return np.pad(matrix, ((0, rows - len(matrix)), (0, 0)))


def map_tensors(path: Path, tensors: list[Tensor], dtype: np.dtype[Any], skip: int = 0) -> dict[str, Array]:
    """Maps `tensors`, which lie end to end from `skip` bytes after the header."""
    ends = np.cumsum([math.prod(tensor.shape) for tensor in tensors])
    count = int(ends[-1])
    require_payload(path, skip + count * dtype.itemsize)
    pieces = np.split(np.memmap(path, dtype, "r", HEADER_BYTES + skip, count), ends[:-1])
    return {tensor.name: piece.reshape(tensor.shape) for tensor, piece in zip(tensors, pieces, strict=True)}


def read_model(path: Path) -> Model:
    header = read_header(path, Format.MODEL_FILE, *_VERSIONS.values())
    version, context, vocab, layers, heads, channels, wte_rows = header[:7]
    config = Config(layers, channels, heads, vocab, context)
    if not config.is_valid or wte_rows < vocab:
        raise UserError(
            f"{path}: its header describes no possible model: {config.descriptor}. Copy or make it again."
        )
    dtype = storage_type("fp32" if version == _VERSIONS["fp32"] else "bf16")
    require_payload(path, 12 * layers * channels**2 * dtype.itemsize)  # before listing a damaged count
    weights = map_tensors(path, config.tensors(wte_rows), dtype)
    return Model(config, weights | {"wte": weights["wte"][:vocab]})


def require_finite(model: Model, origin: str) -> None:
    for name, values in model.weights.items():
        if not (is_finite := np.isfinite(values)).all():
            raise UserError(
                f"{origin}: the weight {name} holds {values[~is_finite][0]}. "
                "Use an earlier model, or convert it again."
            )


def require_undamaged(path: Path) -> None:
    """The trainer's files have a checksum of their shape and weights, or else their checkpoint has one."""
    has_checksum, stored = read_header(path, Format.MODEL_FILE, *_VERSIONS.values())[9:11]
    content = np.memmap(path, np.uint8, "r").data
    state = path.with_name(f"state_{path.stem.removeprefix('model_')}_00000.bin")
    if has_checksum:
        checksum = zlib.crc32(content[HEADER_BYTES:], zlib.crc32(content[:32]))
    elif state.is_file() and format_of(state) == Format.OPTIMIZER_STATE:
        header = read_header(state, Format.OPTIMIZER_STATE, 1, 2)
        has_checksum, stored, checksum = header[39], header[46], zlib.crc32(content)
    if has_checksum and checksum != stored % 2**32:
        raise UserError(
            f"{path}: is damaged: its checksum is wrong. "
            "Restore it from a copy, or use another model of its run."
        )


def read_best_score(path: Path) -> tuple[int, float]:
    """The step and validation loss that --keep-best puts in a header. Other model files have zeros."""
    step, loss_bits = read_header(path, Format.MODEL_FILE, *_VERSIONS.values())[7:9]
    return step, struct.unpack("<f", struct.pack("<i", loss_bits))[0]


def write_model(path: Path, model: Model, precision: Precision) -> None:
    config = model.config
    fields = config.context, config.vocab, config.layers, config.heads, config.channels, config.padded_vocab
    weights = model.weights | {"wte": pad_rows(model.weights["wte"], config.padded_vocab)}
    with path.open("wb") as file:
        file.write(pack_header(Format.MODEL_FILE, _VERSIONS[precision], *fields))
        for tensor in config.tensors():
            file.write(weights[tensor.name].astype(storage_type(precision)).tobytes())
