"""Encoders for llama.cpp's Q4_K, Q5_K and Q6_K, which the gguf package only decodes.

A block of 256 weights is cut into groups. Each group has its own small integer scale, and the block has one
fp16 unit for those. Here a group is a column, so that NumPy works along rows, on all groups at once.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from llmhip._formats.model import Array

_BLOCK = 256
_TINY = np.float32(1e-30)
# A group's grid starts from its extremes. These move its lower and upper ends inwards, in steps of the grid.
_INSETS = ((0, 0), (0.4, 0), (0, 0.4), (0.4, 0.4), (-0.3, 0.2), (0.2, -0.3), (-0.25, -0.25))
# Q6_K tries these codes for a group's largest weight.
_PEAK_CODES = (32.4, 32, 31.7, 31.35, 31, 30.5)


def _groups_of(values: Array, size: int) -> Array:
    """Column g·blocks + b is group g of block b."""
    return np.ascontiguousarray(values.reshape(-1, _BLOCK // size, size).T).reshape(size, -1)


def over(a: Array | float, b: Array) -> Array:
    """a / b, or 0 where b is 0."""
    quotient: Array = np.divide(a, b, out=np.zeros_like(b), where=np.abs(b) > _TINY)
    return quotient


def _dot(a: Array, b: Array) -> Array:
    sums: Array = np.einsum("ij,ij->j", a, b)
    return sums


def rounded(x: Array, least: int, most: int) -> Array:
    """In place."""
    np.rint(x, out=x).clip(least, most, out=x)
    return x


def _unit_for(scales: Array, most: int) -> Array:
    """The fp16 number in which each block counts its groups' scales. It is never 0."""
    unit = (np.abs(scales).max(0) / most).astype(np.float16)
    is_coarse = unit < np.finfo(np.float16).tiny  # then rounding down would clip the largest scale badly
    return np.array(np.where(is_coarse, np.nextafter(unit, np.float16(1)), unit), np.float32)


def _packed(codes: Array, bits: int) -> Array:
    """Along the first axis, whose first entry takes the lowest bits."""
    packed: Array = np.bitwise_or.reduce([(each & 2**bits - 1) << i * bits for i, each in enumerate(codes)])
    return packed


def _blocks(*fields: Array) -> Array:
    """Each field has the blocks along its last axis."""
    rows = (np.ascontiguousarray(field.reshape(-1, field.shape[-1]).T) for field in fields)
    return np.concatenate([each.view(np.uint8) for each in rows], 1)


def _fit_grid(x: Array, top: int) -> tuple[Array, Array, Array]:
    """For weight = scale · code - offset: each group's scale, and the weighted means of x and its codes.

    Each trial rounds to a grid, and then fits the best line to those codes by least squares. An error
    counts more in a large weight, as the model depends on those most.
    """
    importance = np.abs(x)
    importance += np.sqrt(_dot(x, x) / len(x)) + _TINY
    importance /= importance.sum(0)
    mean, lowest = _dot(importance, x), np.minimum(x.min(0), 0)  # an offset cannot be negative
    pull = importance * (x - mean)
    spread = x.max(0) - lowest
    shares = (x - lowest) * over(1, spread)

    best_gain, best_scale, best_mean = np.full_like(mean, -np.inf), np.zeros_like(mean), np.zeros_like(mean)
    codes, squares = np.empty_like(x), np.empty_like(x)
    for below, above in _INSETS:
        np.multiply(shares, top + below + above, out=codes)
        if below:
            codes -= below
        np.rint(codes, out=codes)
        mean_code, covariance = _dot(importance, codes), _dot(pull, codes)
        mean_square = _dot(importance, np.square(codes, out=squares))
        variance = mean_square - mean_code**2
        free = covariance / np.maximum(variance, 0.01)
        through_zero = (covariance + mean * mean_code) / np.maximum(mean_square, 0.01)
        scale = np.maximum(free, through_zero)  # the free line is the flatter if its offset is negative
        shortfall = np.maximum(mean - scale * mean_code, 0)
        gain = scale * (2 * covariance - scale * variance) - shortfall**2  # the variance that it explains
        is_better = gain > best_gain
        for best, own in ((best_gain, gain), (best_scale, scale), (best_mean, mean_code)):
            np.copyto(best, own, where=is_better)
    return best_scale, mean, best_mean


def _with_offsets(values: Array, dither: Array | None, bits: int) -> Array:
    """Q4_K and Q5_K: eight groups of 32, each with a scale and an offset of 6 bits."""
    x, top = _groups_of(values, 32), 2**bits - 1
    scale, mean, mean_code = (each.reshape(8, -1) for each in _fit_grid(x, top))
    unit = _unit_for(scale, 63)
    scales = rounded(scale / unit, 0, 63)
    offset = np.maximum(unit * scales * mean_code - mean, 0)  # the best for the scale as it was rounded
    offset_unit = _unit_for(offset, 63)
    offsets = rounded(offset / offset_unit, 0, 63)

    x += (offset_unit * offsets).ravel()
    x *= over(1, unit * scales).ravel()
    if dither is not None:
        x += _groups_of(dither, 32)
    codes = rounded(x, 0, top).astype(np.uint8).reshape(32, 8, -1).swapaxes(0, 1)
    (low, high), (low_offsets, high_offsets) = (
        each.astype(np.uint8).reshape(2, 4, -1) for each in (scales, offsets)
    )
    return _blocks(
        np.stack([unit, offset_unit]).astype(np.float16),
        low | high >> 4 << 6,
        low_offsets | high_offsets >> 4 << 6,
        _packed(np.stack([high, high_offsets]), 4),
        *([_packed(codes >> 4, 1)] if bits == 5 else []),
        _packed(codes.reshape(4, 2, 32, -1).swapaxes(0, 1), 4),
    )


def _q6_k(values: Array, dither: Array | None) -> Array:
    """Sixteen groups of 16, each with a signed scale of 8 bits. Codes go from -32 to 31."""
    x = _groups_of(values, 16)
    lowest, highest = x.min(0), x.max(0)
    peak = np.where(highest > -lowest, highest, lowest).reshape(16, -1)  # which gets the longer side
    unit = _unit_for(peak / 31, 128)

    least_error, scales = np.full(peak.size, np.inf, np.float32), np.zeros(peak.size, np.float32)
    exact, codes = np.empty_like(x), np.empty_like(x)
    for code in _PEAK_CODES:
        trial = rounded(peak / (-code * unit), -128, 127)
        trial = np.where(trial == 0, 1, trial)
        step = (trial * unit).ravel()
        np.multiply(x, 1 / step, out=exact)
        exact -= np.rint(exact, out=codes).clip(-32, 31, out=codes)
        error = np.sqrt(_dot(exact, exact)) * np.abs(step)
        np.copyto(scales, trial.ravel(), where=error < least_error)
        np.minimum(least_error, error, out=least_error)

    scales = scales.reshape(16, -1)
    x *= (1 / (unit * scales)).ravel()
    if dither is not None:
        x += _groups_of(dither, 16)
    in_order = (rounded(x, -32, 31) + 32).astype(np.uint8).reshape(16, 16, -1).swapaxes(0, 1)
    return _blocks(
        _packed(in_order.reshape(2, 2, 64, -1).swapaxes(0, 1), 4),
        _packed(in_order.reshape(2, 4, 32, -1).swapaxes(0, 1) >> 4, 2),
        scales.astype(np.int8),
        unit.astype(np.float16),
    )


# Each takes whole blocks in fp32 and any dither, and gives a row of bytes for each.
ENCODERS: dict[Type, Callable[[Array, Array | None], Array]] = {
    Type.Q4_K: partial(_with_offsets, bits=4),
    Type.Q5_K: partial(_with_offsets, bits=5),
    Type.Q6_K: _q6_k,
}
