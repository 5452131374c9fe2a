"""Model files: llm.c's .bin for GPT-2, and .safetensors for any model."""

import json
import math
import struct
import zlib
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from llmhip._base.errors import UserError
from llmhip._base.files import blocks_of
from llmhip._formats.header import HEADER_BYTES, Format, format_of, pack_header, read_header, require_payload
from llmhip._formats.model import (
    Array,
    Config,
    LazyWeights,
    Model,
    Precision,
    Tensor,
    as_bytes,
    exact_precision,
    pad_rows,
    storage_type,
)
from llmhip._formats.safetensors_file import Stored, as_stored, read_safetensors, write_safetensors
from llmhip._formats.tokenizer import Tokenizer, tokenizer_bytes, tokenizer_from

LLM_C, SAFETENSORS = SUFFIXES = ".bin", ".safetensors"
_VERSIONS: dict[Precision, int] = {"fp32": 3, "bf16": 5}
_TOKENIZER = "tokenizer"  # as a tensor of bytes
_PASSTHROUGH = "passthrough/"  # before a key, for a tensor that the trainer skips


def suffix_for(config: Config) -> str:
    """Of the files that a run writes."""
    return LLM_C if config.is_gpt2 else SAFETENSORS


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == SAFETENSORS


def read_model(path: Path) -> Model:
    return _read_safetensors(path) if is_safetensors(path) else _read_llm_c(path)


def write_model(
    path: Path, model: Model, precision: Precision | None = None, tokenizer: Tokenizer | None = None
) -> None:
    """With no precision, nothing is rounded. Only a .safetensors file takes a tokenizer."""
    if not is_safetensors(path):
        _write_llm_c(path, model, precision or model.precision)
        return
    of_matrices, tensors = precision or model.precision_of_matrices, {}
    for tensor in model.config.tensors():
        read = partial(model.weights.__getitem__, tensor.name)
        own = of_matrices if precision or tensor.shape[1:] else exact_precision([read()])
        tensors[tensor.name] = Stored(tensor.shape, storage_type(own).name, read)
    tensors |= {_PASSTHROUGH + key: tensor for key, tensor in as_stored(model.passthrough).items()}
    if tokenizer:
        stored = np.frombuffer(tokenizer_bytes(tokenizer), np.uint8)
        tensors[_TOKENIZER] = Stored(stored.shape, "uint8", lambda: stored)
    origin = {"origin": json.dumps(model.origin)} if model.origin else {}
    write_safetensors(path, tensors, {"llmhip": model.config.descriptor, **origin})


def read_tokenizer_inside(path: Path) -> Tokenizer | None:
    stored = read_safetensors(path).tensors.get(_TOKENIZER) if is_safetensors(path) else None
    return tokenizer_from(stored.read().tobytes(), path) if stored and stored.type == "uint8" else None


def read_best_score(path: Path) -> tuple[int, float]:
    """The step and validation loss that --keep-best puts in a header. Other model files have zeros."""
    if not is_safetensors(path):
        step, loss_bits = read_header(path, Format.MODEL_FILE, *_VERSIONS.values())[7:9]
        return step, struct.unpack("<f", struct.pack("<i", loss_bits))[0]
    try:
        step_text, loss = read_safetensors(path).metadata.get("score", "0 0").split()
        return int(step_text), float(np.float32(loss))
    except ValueError as error:
        raise damaged(path, "its stored score is not a number") from error


def _state_header(model: Path) -> tuple[int, ...] | None:
    """Of the checkpoint that it is part of."""
    state = model.with_name(f"state_{model.stem.removeprefix('model_')}_00000.bin")
    is_there = state.is_file() and format_of(state) == Format.OPTIMIZER_STATE
    return read_header(state, Format.OPTIMIZER_STATE, 1, 2) if is_there else None


def has_blown_up(path: Path) -> bool:
    """Whether the trainer found that the loss had, when it saved this checkpoint."""
    return bool((state := _state_header(path)) and state[39] and state[48])


def require_undamaged(path: Path) -> None:
    """The trainer's files have a checksum of their shape and weights, or else their checkpoint has one."""
    if is_safetensors(path):
        _, metadata, start = read_safetensors(path)
        stored, shape = metadata.get("checksum"), (metadata["llmhip"] + metadata.get("adapters", "")).encode()
    elif (header := read_header(path, Format.MODEL_FILE, *_VERSIONS.values()))[9]:
        stored, shape, start = f"{header[10] % 2**32:08x}", next(blocks_of(path))[:32], HEADER_BYTES
    elif state := _state_header(path):
        stored, shape, start = f"{state[46] % 2**32:08x}" if state[39] else None, b"", 0
    else:
        return
    checksum = zlib.crc32(shape)
    for block in blocks_of(path, start) if stored else ():
        checksum = zlib.crc32(block, checksum)
    if stored and stored != f"{checksum:08x}":
        raise damaged(path, "its checksum is wrong")


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path}: is damaged: {cause}. Restore it from a copy, or use another model of its run.")


def _read_safetensors(path: Path) -> Model:
    config, origin = read_described(path)
    return Model(config, read_weights(path, config, config.tensors()), origin, read_passthrough(path))


def read_passthrough(path: Path) -> LazyWeights:
    stored = {
        key: each for key, each in read_safetensors(path).tensors.items() if key.startswith(_PASSTHROUGH)
    }
    if odd := [key for key, tensor in stored.items() if not tensor.is_readable]:
        raise damaged(path, f"its tensor {odd[0][:60]!r} has an unknown type")
    return LazyWeights({key.removeprefix(_PASSTHROUGH): tensor.read for key, tensor in stored.items()})


def read_described(path: Path) -> tuple[Config, dict[str, Any] | None]:
    """A .safetensors file's config and origin."""
    metadata = read_safetensors(path).metadata
    if "llmhip" not in metadata:
        raise UserError(f"{path}: is one part of a Hugging Face model. Give its folder, {path.parent}.")
    try:
        config, origin = Config.from_descriptor(metadata["llmhip"]), json.loads(metadata.get("origin", "{}"))
        if config.fault or not isinstance(origin, dict):
            raise ValueError("it describes an impossible model")
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    return config, origin or None


def read_weights(path: Path, config: Config, tensors: list[Tensor]) -> LazyWeights:
    """Of a .safetensors file, which must have just those."""
    stored = {
        key: tensor
        for key, tensor in read_safetensors(path).tensors.items()
        if key != _TOKENIZER and not key.startswith(_PASSTHROUGH)
    }
    expected = {tensor.name: tensor.shape for tensor in tensors}
    found = {name: tensor.shape for name, tensor in stored.items() if tensor.type in ("float32", "bfloat16")}
    if wrong := [name for name in (*expected, *stored) if expected.get(name, ()) != found.get(name)]:
        raise damaged(path, f"its tensor {wrong[0][:40]} does not fit {config.descriptor}")
    return LazyWeights({name: stored[name].read for name in expected})


# ---- llm.c's


def map_tensors(path: Path, tensors: list[Tensor], dtype: np.dtype[Any], skip: int = 0) -> dict[str, Array]:
    """Maps `tensors`, which lie end to end from `skip` bytes after the header."""
    *ends, count = accumulate(math.prod(tensor.shape) for tensor in tensors)
    require_payload(path, skip + count * dtype.itemsize)
    pieces = np.split(np.memmap(path, dtype, "r", HEADER_BYTES + skip, count), ends)
    return {tensor.name: piece.reshape(tensor.shape) for tensor, piece in zip(tensors, pieces, strict=True)}


def _read_llm_c(path: Path) -> Model:
    header = read_header(path, Format.MODEL_FILE, *_VERSIONS.values())
    version, context, vocab, layers, heads, channels, wte_rows = header[:7]
    config = Config(layers, channels, heads, vocab, context)
    if config.fault or wte_rows < vocab:
        raise UserError(f"{path}: its header describes no possible model: {config}. Copy or make it again.")
    dtype = storage_type("fp32" if version == _VERSIONS["fp32"] else "bf16")
    weights = map_tensors(path, config.tensors(wte_rows), dtype)
    return Model(config, weights | {"wte": weights["wte"][:vocab]})


def _write_llm_c(path: Path, model: Model, precision: Precision) -> None:
    config = model.config
    if not config.is_gpt2:
        raise UserError(f"{path.name}: llm.c's format holds only GPT-2. End the name in {SAFETENSORS}.")
    fields = config.context, config.vocab, config.layers, config.heads, config.channels, config.padded_vocab
    with path.open("wb") as file:
        file.write(pack_header(Format.MODEL_FILE, _VERSIONS[precision], *fields))
        for tensor in config.tensors():
            values = model.weights[tensor.name]
            values = pad_rows(values, config.padded_vocab) if tensor.kind == "wte" else values
            file.writelines(as_bytes(values, storage_type(precision)))
