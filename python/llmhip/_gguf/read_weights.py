"""A GGUF file's tensors as ours, each decoded when it is asked for."""

import math
import re
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from llmhip._base.errors import UserError
from llmhip._formats.model import Array, Config, LazyWeights, Precision, Tensor, require_finite, storage_type
from llmhip._gguf.architectures import Architecture
from llmhip._gguf.container import USE_THE_ORIGINAL, Container, Encoded
from llmhip._gguf.layout import EXPERT_MODULES, Layout, Place, place_of_experts
from llmhip._gguf.threads import CHUNK, map_in_threads
from llmhip._weights.names import Share

_IN_A_LAYER = re.compile(r"blk\.(\d+)\.(\w+).*")
# llama.cpp's converter may store these matrices one under the other.
_STACKED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class _Source(NamedTuple):
    """Some rows of one of our tensors."""

    place: Place
    rows: Array  # of the file's tensor
    columns: slice | None = None


def precision_of(container: Container) -> Precision:
    """Of the matrices once they are read. bf16 rounds far less than any quantized type has already."""
    return "fp32" if {x.type for x in container.tensors.values()} <= {Type.F32, Type.F16} else "bf16"


def read_weights(container: Container, config: Config, architecture: Architecture) -> LazyWeights:
    """Uses every tensor in the file that llama.cpp does, or refuses the model."""
    layout, precision = Layout(config, architecture), precision_of(container)
    sources = {
        tensor: [_source_of(share, layout, container) for share in layout.names.shares_of(tensor)]
        for tensor in config.tensors()
    }
    places = {each.place.name: each.place for own in sources.values() for each in own}
    container = container._replace(tensors=_unstacked(container.tensors, places))
    for place in places.values():
        _require_stored(container, place)
    for name in container.tensors:
        if name not in places and not _is_spare(name, container, config, architecture):
            raise UserError(
                f"{container.path}: has the tensor {name[:60]!r}, which llmhip's {architecture.name} lacks. "
                f"{USE_THE_ORIGINAL}"
            )
    return LazyWeights({x.name: partial(_read, container, x, own, precision) for x, own in sources.items()})


def _source_of(share: Share, layout: Layout, container: Container) -> _Source:
    tensor, part = share.tensor, share.part
    if tensor.kind in EXPERT_MODULES:
        fused = f"blk.{tensor.layer}.ffn_gate_up_exps.weight"  # as Transformers has them
        if part.order is not None and fused in container.tensors:
            return _Source(Place(fused, part.shape), part.order)
        return _Source(place_of_experts(tensor), np.arange(tensor.shape[0]))
    place = layout.place_of(share)
    in_file = np.arange(part.shape[0]) if place.rows is None else np.argsort(place.rows)
    return _Source(place, in_file[part.rows], part.columns)


def _unstacked(tensors: dict[str, Encoded], places: dict[str, Place]) -> dict[str, Encoded]:
    apart = dict(tensors)
    for name, stored in tensors.items():
        module = found[2] if (found := _IN_A_LAYER.fullmatch(name)) and name not in places else ""
        parts = [
            places[x] for part in _STACKED.get(module, ()) if (x := name.replace(module, part)) in places
        ]
        if parts and stored.shape[:1] == (sum(part.shape[0] for part in parts),):
            ends = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()
            apart |= {part.name: stored.rows(*ends[i : i + 2]) for i, part in enumerate(parts)}
            del apart[name]
    return apart


def _require_stored(container: Container, place: Place) -> None:
    stored = container.tensors.get(place.name)
    if stored is None:
        raise UserError(f"{container.path}: lacks the tensor {place.name}. {USE_THE_ORIGINAL}")
    if [n for n in stored.shape if n != 1] != [n for n in place.shape if n != 1]:
        raise UserError(
            f"{container.path}: its tensor {place.name} has the shape {stored.shape}, but its settings "
            f"imply {place.shape}. {USE_THE_ORIGINAL}"
        )
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[stored.type][1], np.uint8), stored.type)
    except NotImplementedError:
        raise UserError(
            f"{container.path}: its tensor {place.name} is in {stored.type.name}, which the gguf package "
            "cannot decode. Choose a file in a usual type, such as Q8_0 or Q4_K_M."
        ) from None


def _is_spare(name: str, container: Container, config: Config, architecture: Architecture) -> bool:
    """RoPE's are part of the config. A layer may be a draft layer, or read another's keys and values."""
    if not (found := _IN_A_LAYER.fullmatch(name)):
        return name.removesuffix(".weight") in architecture.rope_tensors
    if int(found[1]) >= config.layers:
        return any(key.endswith(".nextn_predict_layers") for key in container.settings)
    return found[2] in ("attn_k", "attn_v", "attn_k_norm") and config.projections_of(int(found[1])) == "q"


def _read(container: Container, tensor: Tensor, sources: list[_Source], precision: Precision) -> Array:
    width = math.prod(tensor.shape[1:])
    values = np.empty((tensor.shape[0], width), storage_type(precision if tensor.shape[1:] else "fp32"))

    def fill(job: tuple[_Source, Array]) -> None:
        source, rows = job
        with np.errstate(all="ignore"):  # the result is checked
            rows[:] = source.place.from_file(_decoded(container.tensors[source.place.name], source, width))
        require_finite({source.place.name: rows}, str(container.path))

    jobs, step = [], max(CHUNK // width, 1)
    targets = np.split(values, np.cumsum([len(each.rows) for each in sources])[:-1])
    for each, target in zip(sources, targets, strict=True):
        starts = range(0, len(target), step)
        jobs += [(each._replace(rows=each.rows[i : i + step]), target[i : i + step]) for i in starts]
    list(map_in_threads(fill, jobs) if values.size > CHUNK else map(fill, jobs))
    return values.reshape(tensor.shape)


def _decoded(stored: Encoded, source: _Source, width: int) -> Array:
    """Only the blocks that hold those rows and columns, `width` to a row."""
    block, size = gguf.GGML_QUANT_SIZES[stored.type]
    whole = stored.shape[-1] if source.columns else width
    if whole % block:  # a vector that the file has as a quantized matrix
        return stored.decoded().reshape(-1, width)[source.rows]
    first, skipped = divmod(source.columns.start if source.columns else 0, block)
    blocks = slice(first, first + math.ceil((skipped + width) / block))
    chosen = np.asarray(stored.read_bytes()).reshape(-1, whole // block, size)[source.rows, blocks]
    values: Array = gguf.dequantize(chosen.ravel(), stored.type).reshape(len(source.rows), -1)
    return values[:, skipped : skipped + width]
