"""Whether rounding to the nearest code would undo a fine-tune.

It usually keeps a small update on average, as the update tips some weights over to their next code. But a
model that was trained from a quantized one still lies close to that model's grid. On the same grid, its
weights go back to their old codes. On a coarser one, many lie midway, and the least update moves them far.
The weights themselves show this, whatever files they have passed through.
"""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from llmhip._formats.model import Array
from llmhip._gguf.encoding import encode

_SAMPLE = 2**16  # weights
_NUDGE = 0.08  # in steps between codes
_TOLERANCE = 0.15  # of the gain, which is between 0.97 and 1.03 in ordinary models
_SCATTER = 12  # five standard deviations of one weight's gain


def needs_dither(values: Array, type_: Type) -> bool | None:
    """`values` are whole blocks of a matrix. None if they are untrained, as an idle expert's may be."""
    block = gguf.GGML_QUANT_SIZES[type_][0]
    if block == 1:
        return False
    blocks = values.reshape(-1, block)
    sample = blocks[np.random.default_rng(0).permutation(len(blocks))[: _SAMPLE // block]]
    if _is_on_a_grid(sample):
        return None
    with np.errstate(all="ignore"):  # weights that are too large for the type are refused later
        gains = _gains(sample, type_)
        return bool(abs((gains - 1).sum()) > _TOLERANCE * gains.size + _SCATTER * np.sqrt(gains.size))


def _is_on_a_grid(sample: Array) -> bool:
    """With up to 8 bits, weights that share a scale are either equal or well apart."""
    groups = np.sort(sample.reshape(-1, 16))
    gaps = np.diff(groups)
    return bool(np.mean((gaps > 0) & (gaps < np.abs(groups).max(1, keepdims=True) / 512)) < 0.001)


def _gains(sample: Array, type_: Type) -> Array:
    """Nudges each weight both ways, and finds what multiple of that comes through the rounding."""
    groups, bits = sample.reshape(-1, 32), int(type_.name[1])
    step = np.abs(groups).max(1, keepdims=True) / 2 ** (bits - 1)
    nudge = np.random.default_rng(0).choice(np.array([-_NUDGE, _NUDGE], np.float32), groups.shape) * step
    up, down = (gguf.dequantize(encode(x.ravel(), type_), type_) for x in (groups + nudge, groups - nudge))
    counted = np.abs(groups) > step / 2  # a pruned matrix, or one with outliers, gathers at 0 too
    gains: Array = (up - down).reshape(groups.shape)[counted] / (2 * nudge[counted])
    return gains
