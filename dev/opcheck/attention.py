"""Problems for attention and RoPE."""

# ruff: noqa: C408 (keyword arguments read like the structs that they fill)
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import contract
from .norms import rms_norm
from .problems import (
    FP32,
    Arguments,
    Problem,
    Tensors,
    accumulated,
    accumulator,
    cap,
    document_positions,
    leaf,
    normal,
    unwritten,
    with_gaps,
)


class Rotation:
    """The options of both rotary problems, and the arguments that they share."""

    def __init__(
        self,
        dtype: torch.dtype,
        N: int,
        NH: int,
        NKV: int,
        D: int,
        normed: bool = False,
        norms_values: bool = False,
        turned: bool = True,
        offset: float = 0.0,
        gap: int = 0,
    ) -> None:
        self.D, self.heads, self.norms_values = D, [NH, NKV, NKV], norms_values
        self.offset, self.epsilon, self.gap = offset, 0.01, gap
        positions = document_positions(1, N, 20)[0]
        angles = torch.arange(N).outer(100 ** -torch.linspace(0, 1, D // 2))
        table = torch.stack([angles.cos(), angles.sin()], 1)
        self.turns = table[positions] if turned else None
        names = ["q_weight", "k_weight"][: normed * (2 if NKV else 1)]
        self.weights = {name: normal(dtype, D, mean=1.0 - offset, std=0.5) for name in names}
        self.qkv = normal(dtype, N, sum(self.heads) * D, mean=0.1, std=0.5)
        self.raw = self.qkv[:, : sum(self.heads[: 2 + norms_values]) * D].clone() if normed else None

        self.arguments: Arguments = dict(table=table if turned else None, positions=positions, N=N, NH=NH)
        self.arguments.update(NKV=NKV, D=D, W=self.qkv.shape[1] + gap, epsilon=self.epsilon, offset=offset)
        self.arguments.update(dict(q_weight=None, k_weight=None) | self.weights, norms_values=norms_values)

    def apply(self, qkv: Tensor, weights: Sequence[Tensor]) -> Tensor:
        *heads, values = torch.unflatten(qkv, 1, (-1, self.D)).split_with_sizes(self.heads, 1)
        for i, weight in enumerate(weights):
            heads[i] = rms_norm(heads[i], weight, self.epsilon, self.offset)
        if self.norms_values:
            values = functional.rms_norm(values, [self.D], eps=self.epsilon)
        x, y = torch.cat(heads, 1).chunk(2, 2)
        if self.turns is not None:
            cos, sin = self.turns.to(qkv.dtype).chunk(2, 1)
            x, y = x * cos - y * sin, y * cos + x * sin
        return torch.cat([torch.cat([x, y], 2), values], 1).flatten(1)


def rotary_forward(dtype: torch.dtype, **options: Any) -> Problem:
    rotation = Rotation(dtype, **options)
    qkv, raw = rotation.qkv, rotation.raw

    def reference(t: torch.dtype) -> Tensors:
        out = rotation.apply(qkv.to(t), [weight.to(t) for weight in rotation.weights.values()])
        return {"qkv": out} | ({} if raw is None else {"raw": raw.to(t)})

    call = dict(rotation.arguments, qkv=qkv, raw=None if raw is None else unwritten(dtype, *raw.shape))
    return with_gaps(Problem({"rotary_forward": call}, reference), qkv=rotation.gap)


def rotary_backward(
    dtype: torch.dtype, accumulate: bool = False, frozen: bool = False, **options: Any
) -> Problem:
    """In the smallest workspace, since a model's C may be less than its D."""
    rotation = Rotation(dtype, **options)
    dqkv = normal(dtype, *rotation.qkv.shape, mean=0.25)
    dweights = {f"d{name}": accumulator(accumulate, rotation.D) for name in rotation.weights if not frozen}

    def reference(t: torch.dtype) -> Tensors:
        x, weights = leaf(rotation.qkv, t), [leaf(weight, t) for weight in rotation.weights.values()]
        dx, *sums = torch.autograd.grad(rotation.apply(x, weights), [x, *weights], dqkv.to(t))
        return {"dqkv": dx} | {
            name: accumulated(dweights[name], dw) for name, dw in zip(dweights, sums, strict=not frozen)
        }

    call: Arguments = dict(rotation.arguments, dqkv=dqkv, dq_weight=None, dk_weight=None)
    call.update(dweights, raw=rotation.raw, accumulate=accumulate)
    return with_gaps(Problem({"rotary_backward": call}, reference), dqkv=rotation.gap)


@dataclass(frozen=True)
class Attention:
    """The options of both attention problems."""

    B: int
    T: int
    NH: int
    D: int
    group: int = 1  # query heads to a head of keys
    window: int = 0
    document: int = 0  # as for document_positions
    sharpness: float = 1.0  # the scale, in units of the usual one
    soft_cap: float = 0.0
    std: float = 1.0
    bidirectional: bool = False
    gap: int = 0  # other columns in a row of qkv

    @property
    def W(self) -> int:
        return (self.NH + 2 * self.NKV) * self.D + self.gap

    @property
    def NKV(self) -> int:
        return self.NH // self.group

    @property
    def scale(self) -> float:
        return self.sharpness / math.sqrt(self.D)

    def statistics(self) -> Tensor:
        return unwritten(FP32, self.B, self.NH, self.T + -self.T % contract.constant("ATTENTION_PADDING"))

    def tensors(self, dtype: torch.dtype) -> Tensors:
        return dict(
            qkv=normal(dtype, self.B, self.T, self.W - self.gap, std=self.std),
            positions=document_positions(self.B, self.T, self.document),
            out=unwritten(dtype, self.B, self.T, self.NH * self.D),
            lse=self.statistics(),
        )

    def arguments(self, tensors: Tensors) -> Arguments:
        names = ["B", "T", "NH", "NKV", "D", "W", "window", "scale", "soft_cap", "bidirectional"]
        return {**tensors, **{name: getattr(self, name) for name in names}}

    def attend(self, qkv: Tensor, positions: Tensor, first: int = 0) -> Tensor:
        """For the queries from `first` on."""
        heads = torch.unflatten(qkv, 2, (-1, self.D)).transpose(1, 2)
        q, k, v = heads.split_with_sizes([self.NH, self.NKV, self.NKV], 1)
        k, v = k.repeat_interleave(self.group, 1), v.repeat_interleave(self.group, 1)
        q, document = q[:, :, first:], (positions == 0).cumsum(1)[:, None]
        distance = torch.arange(first, self.T)[:, None] - torch.arange(self.T)
        is_near = (distance.abs() < (self.window or self.T)) & ((distance >= 0) | self.bidirectional)
        seen = is_near & (document[..., first:, None] == document[..., None, :])
        if self.soft_cap:  # which PyTorch's fused attention lacks
            out = cap(q @ k.mT * self.scale, self.soft_cap).masked_fill(~seen, -math.inf).softmax(-1) @ v
        else:
            out = functional.scaled_dot_product_attention(q, k, v, seen, scale=self.scale)
        return out.transpose(1, 2).flatten(2)


def attention_forward(dtype: torch.dtype, first: int = 0, **options: Any) -> Problem:
    attention = Attention(**options)
    tensors = attention.tensors(dtype)
    earlier = tensors["out"][:, :first].normal_(std=0.1)

    def reference(t: torch.dtype) -> Tensors:
        out = attention.attend(tensors["qkv"].to(t), tensors["positions"], first)
        return {"out": torch.cat([earlier.to(t), out], dim=1)}

    call = dict(attention.arguments(tensors), first=first)
    return with_gaps(
        Problem({"attention_forward": call}, reference, scratch=[tensors["lse"]]), qkv=attention.gap
    )


def attention_decode(dtype: torch.dtype, channels: int = 128, **options: Any) -> Problem:
    """For each sequence's last token. The sequences lie in the cache from last to first."""
    attention = Attention(**options)
    B, T, width = attention.B, attention.T, attention.NH * attention.D
    tensors = attention.tensors(dtype)
    qkv, positions = tensors["qkv"], tensors["positions"]
    call = attention.arguments(
        dict(
            out=unwritten(dtype, B, width),
            queries=qkv[:, -1, :width].clone(memory_format=torch.contiguous_format),
            cache=qkv[:, :, width:].flip(0).contiguous(),
            rows=torch.arange(B, 0, -1, dtype=torch.int32) * T - 1,
            positions=positions[:, -1].clone(memory_format=torch.contiguous_format),
        )
    )
    del call["W"], call["bidirectional"]
    problem = Problem(
        {"attention_decode": dict(call, stride=width + attention.gap)},
        lambda t: {"out": attention.attend(qkv.to(t), positions, T - 1)[:, 0]},
        channels,
    )
    return with_gaps(problem, queries=attention.gap)


def attention_backward(dtype: torch.dtype, **options: Any) -> Problem:
    attention = Attention(**options)
    tensors, delta = attention.tensors(dtype), attention.statistics()
    qkv, out, shared = tensors["qkv"], tensors["out"], attention.arguments(tensors)
    dout, dq_sums = normal(dtype, *out.shape), unwritten(torch.float32, *out.shape)

    def reference(t: torch.dtype) -> Tensors:
        x = leaf(qkv, t)
        return {"dqkv": torch.autograd.grad(attention.attend(x, tensors["positions"]), x, dout.to(t))[0]}

    calls: dict[str, Arguments] = {
        "attention_forward": dict(shared, first=0),
        "attention_backward": dict(
            shared, dqkv=unwritten(dtype, *qkv.shape), delta=delta, dq_sums=dq_sums, dout=dout
        ),
    }
    problem = Problem(calls, reference, scratch=[out, tensors["lse"], delta, dq_sums])
    return with_gaps(problem, qkv=attention.gap, dqkv=attention.gap)
