"""Weights as the bytes of a GGUF type."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from llmhip._formats.model import Array
from llmhip._gguf.k_quants import ENCODERS, over, rounded

# The lowest and highest codes of the types whose blocks have 32 weights.
_CODES = {Type.Q4_0: (-8, 7), Type.Q5_0: (-16, 15), Type.Q5_1: (0, 31), Type.Q8_0: (-127, 127)}


def encode(values: Array, type_: Type, dither: Array | None = None) -> Array:
    """Each weight gets its nearest code, after any `dither`, which counts in steps between codes."""
    if type_ in ENCODERS:
        return ENCODERS[type_](values, dither)
    return gguf.quantize(values if dither is None else _on_the_grid(values, type_, dither), type_)


def _on_the_grid(values: Array, type_: Type, dither: Array) -> Array:
    """The gguf package takes a block's grid from its extremes. Those stay, so it finds this grid again."""
    blocks, (least, most) = values.reshape(-1, 32), _CODES[type_]
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    zero, step = (low, (high - low) / most) if least == 0 else (0, np.where(high > -low, high, low) / least)
    codes = (blocks - zero) * over(1, step) + dither.reshape(blocks.shape)
    return np.ravel(zero + step * rounded(codes, least, most))
