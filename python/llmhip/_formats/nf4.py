"""Weights as the trainer has them under --base-bits 4."""

import numpy as np

from llmhip._formats.model import Array

BLOCK = 64
LEVELS = np.array(
    [-1, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363, 0,
     0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1],
    np.float32,
)  # fmt: skip
_PIECE = 2**16  # values that stay in the cache


def rounded_to_nf4(matrix: Array) -> Array:
    """In fp32. Each step is the trainer's, as another order of rounding could choose another level."""
    values = np.zeros(-(-matrix.size // BLOCK) * BLOCK, np.float32)
    values[: matrix.size] = matrix.ravel()
    for first in range(0, len(values), _PIECE):
        blocks = values[first : first + _PIECE].reshape(-1, BLOCK)
        scales = np.abs(blocks).max(axis=1, keepdims=True)
        scaled, codes = blocks * (1 / np.maximum(scales, np.float32(1e-38))), np.zeros(blocks.shape, np.uint8)
        for midpoint in (LEVELS[:-1] + LEVELS[1:]) / 2:
            codes += scaled > midpoint
        blocks[:] = LEVELS[codes] * scales
    return values[: matrix.size].reshape(matrix.shape)
