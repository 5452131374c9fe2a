"""Writes a GGUF file, a few rows at a time."""

import math
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from llmhip._base.errors import UserError
from llmhip._formats.model import Array, Config
from llmhip._gguf.k_quants import ENCODERS
from llmhip._gguf.precisions import PRECISIONS, types_for
from llmhip._gguf.threads import CHUNK, map_in_threads
from llmhip._gguf.weights import Weight

_KINDS = {int: GGUFValueType.UINT32, bytes: GGUFValueType.ARRAY}  # where the library would choose another
_LARGEST_FP16 = float(np.finfo(np.float16).max)  # in which quantized blocks hold their scales too


def write_gguf(
    path: Path,
    architecture: str,
    config: Config,
    settings: dict[str, Any],
    weights: list[Weight],
    precision: str,
    origin: str,
) -> list[str]:
    """Returns caveats for the user."""
    types, (usual, _, file_type) = types_for(weights, precision, architecture, config), PRECISIONS[precision]

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings.items():
        writer.add_key_value(key, value, _KINDS.get(type(value)) or GGUFValueType.get_type(value))
    for weight, type_ in zip(weights, types, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, type_))
        writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), size, type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()  # it takes only whole tensors

    def chunks() -> Iterator[tuple[str, Type, Array]]:
        for weight, type_ in zip(weights, types, strict=True):
            for piece in map(np.ravel, weight.pieces()):
                yield from ((weight.name, type_, piece[i : i + CHUNK]) for i in range(0, len(piece), CHUNK))

    def encoded(chunk: tuple[str, Type, Array]) -> tuple[str, Array]:
        name, type_, values = chunk
        if type_ not in (Type.F32, Type.BF16) and (largest := np.abs(values).max()) > _LARGEST_FP16:
            raise UserError(
                f"{origin}: {name} reaches {largest:.3g}, which is too large for {precision}. "
                "Give --precision bf16."
            )
        return name, encode(values, type_)

    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for _, of_tensor in groupby(map_in_threads(encoded, chunks()), itemgetter(0)):
            file.writelines(blocks.tobytes() for _, blocks in of_tensor)
            writer.write_padding(file, file.tell())
    return _remarks_on_rows(types, usual)


def encode(values: Array, type_: Type) -> Array:
    return ENCODERS[type_](values) if type_ in ENCODERS else gguf.quantize(values, type_)


def _remarks_on_rows(types: list[Type], usual: Type) -> list[str]:
    remarks = []
    if wider := types.count(Type.Q5_0):
        remarks.append(
            f"{wider} matrices are in Q5_0 and not Q4_K, as their row length is not a multiple of 256."
        )
    if usual != Type.F16 and Type.F16 in types:
        remarks.append(
            f"{types.count(Type.F16)} matrices are in fp16, as their row length is not a multiple of 32."
        )
    return remarks
