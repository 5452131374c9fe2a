"""Whether quantizing undoes a fine-tune.

Rounding usually keeps a small update on average, as it tips some weights over to their next code. A base that
came from a quantized file lies in the middle of its codes, so the same rounding takes the weights back there.
"""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from llmhip._formats.model import Array
from llmhip._gguf.file import encode
from llmhip._gguf.weights import Weight

_SAMPLE = 2**16  # weights of each matrix
_ENOUGH = 0.75


def share_kept(trained: list[Weight], base: list[Weight], types: list[Type], layer: int) -> float | None:
    """Of that layer's update, if it is clearly too little."""
    size, products = 0.0, []
    for own, first, type_ in zip(trained, base, types, strict=True):
        if own.name.startswith(f"blk.{layer}.") and gguf.GGML_QUANT_SIZES[type_][0] > 1:
            after, before = (next(each.pieces()).ravel()[:_SAMPLE] for each in (own, first))
            update = (after - before).astype(np.float64)
            size += float(update @ update)
            products.append(update * (_rounded(after, type_) - _rounded(before, type_)))
    if not size:
        return None
    shares = np.concatenate(products) / size
    kept, scatter = float(shares.sum()), np.linalg.norm(shares)
    return max(kept, 0) if kept + 3 * scatter < _ENOUGH else None


def _rounded(values: Array, type_: Type) -> Array:
    decoded: Array = gguf.dequantize(encode(values, type_), type_).ravel()
    return decoded
