"""Weights in 4 bits and moments in 8, in PyTorch alone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from . import contract

NF4_BLOCK, MOMENT_BLOCK = contract.constant("NF4_BLOCK"), contract.constant("MOMENT_BLOCK")
LEAST_MOMENT_SCALE = 1e-24


def in_blocks(values: Tensor, size: int) -> Tensor:
    return functional.pad(values.flatten(), (0, -values.numel() % size)).view(-1, size)


def nf4_levels() -> Tensor:
    """From their definition in the QLoRA paper: quantiles of the normal distribution, and an exact 0."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, top, n, dtype=torch.float64)) for n in (8, 9))
    return torch.cat([-below[1:].flip(0), above]).div(above[-1]).float()


def quantize_nf4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes, the scales, and the values that they stand for."""
    blocks, levels, count = in_blocks(weight, NF4_BLOCK), nf4_levels(), weight.numel()
    scales = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize(blocks / scales, (levels[1:] + levels[:-1]) / 2)
    high, low = in_blocks(codes.flatten()[:count], 2).unbind(1)
    return (
        (16 * high + low).byte(),
        scales.flatten(),
        (levels[codes] * scales).flatten()[:count].view_as(weight),
    )


def pack_moments(m: Tensor, v: Tensor, m_scale: Tensor, v_scale: Tensor) -> Tensor:
    """MomentBlocks, as rows of int64, which has their alignment."""
    scales = torch.stack([m_scale, v_scale], 1).view(torch.uint8)
    return torch.cat([m.char().view(torch.uint8), v.byte(), scales], 1).view(torch.int64)


def moment_field(moments: Tensor, name: str, count: int) -> Tensor:
    m, v, scales = moments.view(torch.uint8).split_with_sizes([MOMENT_BLOCK, MOMENT_BLOCK, 8], 1)
    m_scale, v_scale = scales.view(torch.float32).unbind(1)
    fields = {"m": m.view(torch.int8), "v": v, "m_scale": m_scale, "v_scale": v_scale}
    return fields[name].flatten()[:count].float()


def decode_moments(moments: Tensor, count: int) -> tuple[Tensor, Tensor]:
    m, v, m_scale, v_scale = (
        moment_field(moments, name, count).double() for name in ("m", "v", "m_scale", "v_scale")
    )
    block = torch.arange(count) // MOMENT_BLOCK
    return m_scale[block] * m.sign() * (m / 127) ** 2, v_scale[block] * (v / 255) ** 4


def chances(dice: int, count: int) -> tuple[Tensor, Tensor]:
    """What is added to each element's two levels before they are rounded down."""
    mask = 2**32 - 1
    x = (dice + torch.arange(count)) * 0x9E3779B1 & mask
    x = (x ^ x >> 15) * 0x85EBCA77 & mask
    return ((x >> 24) + 0.5) / 256, ((x >> 16 & 255) + 0.5) / 256


@dataclass(frozen=True)
class Rounded:
    codes: Tensor
    scales: Tensor
    is_doubtful: Tensor  # where a code has nearly come out as its neighbour


def round_moment(values: Tensor, chance: Tensor, least: int, most: int, power: int) -> Rounded:
    scales = in_blocks(values, MOMENT_BLOCK).abs().amax(1)
    scales[scales < LEAST_MOMENT_SCALE] = 0
    scale = scales[torch.arange(len(values)) // MOMENT_BLOCK]
    level = (most * (values.abs() / scale) ** (1 / power)).clamp(min=least).where(scale > 0, 0) + chance
    return Rounded(level.floor().copysign(values), scales, (level - level.round()).abs() < 1e-3)


def round_moments(m: Tensor, v: Tensor, dice: int) -> tuple[Rounded, Rounded]:
    m_chance, v_chance = chances(dice, len(m))
    return round_moment(m, m_chance, 0, 127, 2), round_moment(v, v_chance, 1, 255, 4)
