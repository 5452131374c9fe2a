"""A model's weights, as the tensors of a GGUF file."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from llmhip._formats.model import Array, LazyWeights, Model, in_pieces
from llmhip._gguf.architectures import Architecture
from llmhip._gguf.layout import EXPERT_MODULES, LAYER_INPUTS, Layout, Place, place_of_experts
from llmhip._gguf.rope import rope_divisors

_TOKENS_AT_A_TIME = 512


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Array]]  # in fp32, some rows at a time
    needs_fp32: bool = True


def weights_for(model: Model, architecture: Architecture) -> Iterator[Weight]:
    config, layout = model.config, Layout(model.config, architecture)
    read = lru_cache(maxsize=1)(model.weights.__getitem__)  # q, k and v come from one tensor
    ours = LazyWeights({name: partial(read, name) for name in model.weights})

    if architecture.needs_rope_tensors or (config.rope and (config.rope_context or config.rope_divisors)):
        for name in architecture.rope_tensors:
            yield Weight(
                f"{name}.weight", (config.channels_that_turn // 2,), lambda: iter([rope_divisors(config)])
            )
    if config.layer_input:
        yield _of_layer_inputs(model)
    for tensor in config.tensors():
        if tensor.kind in EXPERT_MODULES:
            yield _placed(place_of_experts(tensor), partial(model.weights.__getitem__, tensor.name))
    for key, (share, *_) in layout.names.by_key.items():
        if share.tensor.kind not in (*EXPERT_MODULES, "inputtable"):
            yield _placed(layout.place_of(share), partial(layout.names.theirs, key, ours, np.concatenate))


def _placed(place: Place, read: Callable[[], Array]) -> Weight:
    def pieces() -> Iterator[Array]:
        values = read() if place.rows is None else read()[place.rows]
        return (place.to_file(np.array(piece, np.float32, order="C")) for piece in in_pieces(values))

    return Weight(place.name, place.shape, pieces, place.needs_fp32)


def _of_layer_inputs(model: Model) -> Weight:
    """A token's row has every layer's input. The table is too large to be put together at once."""
    config = model.config
    names = [tensor.name for tensor in config.tensors() if tensor.kind == "inputtable"]
    shape = config.vocab, config.layers * config.layer_input

    def pieces() -> Iterator[Array]:
        for first in range(0, config.vocab, _TOKENS_AT_A_TIME):
            rows = slice(first, first + _TOKENS_AT_A_TIME)
            yield np.concatenate([np.array(model.weights[name][rows], np.float32) for name in names], 1)

    return Weight(LAYER_INPUTS, shape, pieces, needs_fp32=False)
