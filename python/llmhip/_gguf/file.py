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
from llmhip._gguf.encoding import encode
from llmhip._gguf.erasure import needs_dither
from llmhip._gguf.precisions import PRECISIONS, types_for
from llmhip._gguf.threads import CHUNK, map_in_threads
from llmhip._gguf.weights import Weight

_KINDS = {int: GGUFValueType.UINT32, bytes: GGUFValueType.ARRAY}  # where the library would choose another
_LARGEST_FP16 = float(np.finfo(np.float16).max)  # in which quantized blocks hold their scales too
_Chunk = tuple[str, Type, Array, Array | None]  # a tensor's name and type, some values, and any dither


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

    dithered: set[str] = set()
    generator = np.random.default_rng(0)

    def chunks() -> Iterator[_Chunk]:
        for weight, type_ in zip(weights, types, strict=True):
            is_dithered = None
            for piece in map(np.ravel, weight.pieces()):
                is_dithered = needs_dither(piece, type_) if is_dithered is None else is_dithered
                if is_dithered:
                    dithered.add(weight.name)
                for values in np.split(piece, range(CHUNK, len(piece), CHUNK)):
                    # Up to half a step either way is stochastic rounding, which is right on average.
                    dither = generator.random(len(values), np.float32) - 0.5 if is_dithered else None
                    yield weight.name, type_, values, dither

    def encoded(chunk: _Chunk) -> tuple[str, Array]:
        name, type_, values, dither = chunk
        if type_ not in (Type.F32, Type.BF16) and (largest := np.abs(values).max()) > _LARGEST_FP16:
            raise UserError(
                f"{origin}: {name} reaches {largest:.3g}, which is too large for {precision}. "
                "Give --precision bf16."
            )
        return name, encode(values, type_, dither)

    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for _, of_tensor in groupby(map_in_threads(encoded, chunks()), itemgetter(0)):
            file.writelines(blocks.tobytes() for _, blocks in of_tensor)
            writer.write_padding(file, file.tell())
    remarks = _remarks_on_rows(types, usual)
    if dithered:
        remarks.append(
            f"The model seems to be fine-tuned from a quantized one, so {len(dithered)} of its matrices are "
            "rounded stochastically, which keeps that training."
        )
    return remarks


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
