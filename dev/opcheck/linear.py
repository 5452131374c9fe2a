"""Problems for the linear layers' GEMMs and their adapters."""

# ruff: noqa: C408 (keyword arguments read like the structs that they fill)
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from . import codes, contract
from .problems import (
    FP32,
    NO_EXPERTS,
    Arguments,
    Problem,
    Tensors,
    accumulated,
    accumulator,
    leaf,
    normal,
    unwritten,
)


def activate(activation: str, pre: Tensor, gate: Tensor | None) -> Tensor:
    x = pre if gate is None else gate
    form = "none" if activation == "exact_gelu" else "tanh"
    out = functional.silu(x) if activation == "silu" else functional.gelu(x, approximate=form)
    return out if gate is None else out * pre


def activation_code(activation: str) -> int:
    return contract.enumerators("Activation").index(f"ACTIVATION_{activation.upper()}") if activation else 0


def product_channels(width: int, terms: int) -> int:
    """Of a workspace with room for a bias this wide, and to split a product of so many terms.

    The emulator fills all of it for each case, so a small product gets a small one.
    """
    return max(768 if terms > 10**7 else 64, math.ceil(width / 4))


def stored_weight(weight: Tensor, nf4: bool, scratch: list[Tensor]) -> tuple[Tensor, Arguments]:
    """The values that a product will see, and the arguments that give them."""
    common: Arguments = dict(in_bf16=False, unpacked=scratch[0] if scratch else None)
    if not nf4:
        return weight, dict(common, weight=weight, scales=None)
    packed, scales, values = codes.quantize_nf4(weight.float())
    return values.to(weight.dtype), dict(common, weight=packed, scales=scales)


def linear_forward(
    dtype: torch.dtype,
    N: int,
    C: int,
    OC: int,
    bias: bool = False,
    residual: bool = False,
    activation: str = "",
    gated: bool = False,
    nf4: bool = False,
    R: int = 0,
    unpacks: bool = False,
) -> Problem:
    inp, scratch = normal(dtype, N, C), [unwritten(dtype, OC, C)] * unpacks
    weight, stored = stored_weight(normal(dtype, OC, C, std=2 / math.sqrt(C)), nf4, scratch)
    b = normal(dtype, OC) if bias else None
    r = normal(dtype, N, OC) if residual else None
    gate = normal(dtype, N, OC, std=3.0) if gated else None
    low, up = normal(dtype, N, R), normal(dtype, OC, R, std=1 / math.sqrt(R or 1))

    def reference(t: torch.dtype) -> Tensors:
        x, w = torch.cat([inp, low], 1), torch.cat([weight, up], 1)
        out = functional.linear(x.to(t), w.to(t), None if b is None else b.to(t))
        out = out if r is None else out + r.to(t)
        if not activation:
            return {"out": out}
        return {"out": out, "activated": activate(activation, out, None if gate is None else gate.to(t))}

    call: Arguments = dict(
        out=unwritten(dtype, N, OC), activated=unwritten(dtype, N, OC) if activation else None
    )
    call.update(stored, inp=inp, low=low if R else None, up=up if R else None, bias=b, residual=r, gate=gate)
    call.update(N=N, C=C, OC=OC, R=R, activation=activation_code(activation))
    channels = product_channels(OC, N * C * OC)
    return Problem({"linear_forward": call | NO_EXPERTS}, reference, channels, scratch)


def linear_backward_input(
    dtype: torch.dtype,
    N: int,
    C: int,
    OC: int,
    activation: str = "",
    gated: bool = False,
    restore: bool = False,
    addend: bool = False,
    in_place: bool = False,
    nf4: bool = False,
    R: int = 0,
    unpacks: bool = False,
) -> Problem:
    """`in_place` is of the addend, or of the gate."""
    dout, scratch = normal(dtype, N, OC), [unwritten(dtype, OC, C)] * unpacks
    weight, stored = stored_weight(normal(dtype, OC, C), nf4, scratch)
    pre = normal(dtype, N, C, std=3.0)
    gate = normal(dtype, N, C, std=3.0) if gated else None
    added = normal(dtype, N, C, std=math.sqrt(OC)) if addend else None
    dlow, down = normal(dtype, N, R), normal(dtype, R, C, std=math.sqrt(OC / (R or 1)))

    def reference(t: torch.dtype) -> Tensors:
        x, g = leaf(pre, t), None if gate is None else leaf(gate, t)
        inp = activate(activation, x, g) if activation else x
        leaves = {"dinp": x} if g is None else {"dinp": x, "dgate": g}
        out = functional.linear(inp, torch.cat([weight, down]).to(t))
        gradients = torch.autograd.grad(out, [*leaves.values()], torch.cat([dout, dlow], 1).to(t))
        outputs = dict(zip(leaves, gradients, strict=True))
        if added is not None:
            outputs["dinp"] += added.to(t)
        return outputs | ({"activated": inp} if restore else {})

    call: Arguments = dict(stored, dinp=added if in_place and addend else unwritten(dtype, N, C), dout=dout)
    call.update(dgate=unwritten(dtype, N, C) if gated and not in_place else gate, gate=gate, addend=added)
    call.update(dlow=dlow if R else None, down=down if R else None, R=R)
    call.update(activated=unwritten(dtype, N, C) if restore else None, pre=pre if activation else None)
    call.update(N=N, C=C, OC=OC, activation=activation_code(activation))
    channels = product_channels(C, N * C * OC)
    return Problem({"linear_backward_input": call | NO_EXPERTS}, reference, channels, scratch)


def linear_backward_weight(
    dtype: torch.dtype, N: int, C: int, OC: int, bias: bool = False, accumulate: bool = False
) -> Problem:
    dout, inp = normal(dtype, N, OC, std=1 / math.sqrt(N or 1)), normal(dtype, N, C)
    dweight, dbias = accumulator(accumulate, OC, C), accumulator(accumulate, OC)

    def reference(t: torch.dtype) -> Tensors:
        w, b = leaf(torch.zeros(OC, C), t), leaf(torch.zeros(OC), t)
        dw, db = torch.autograd.grad(functional.linear(inp.to(t), w, b), (w, b), dout.to(t))
        return {"dweight": accumulated(dweight, dw)} | ({"dbias": accumulated(dbias, db)} if bias else {})

    call: Arguments = dict(dweight=dweight, dbias=dbias if bias else None, dout=dout, inp=inp)
    call.update(N=N, C=C, OC=OC, accumulate=accumulate)
    return Problem({"linear_backward_weight": call | NO_EXPERTS}, reference, product_channels(OC, N * C * OC))


def adapter_forward(dtype: torch.dtype, N: int, C: int, R: int, scale: float = 1.0) -> Problem:
    inp, down = normal(dtype, N, C), normal(dtype, R, C)
    call: Arguments = dict(low=unwritten(dtype, N, R), inp=inp, down=down, N=N, C=C, R=R, scale=scale)
    return Problem(
        {"adapter_forward": call | NO_EXPERTS},
        lambda t: {"low": scale * functional.linear(inp.to(t), down.to(t))},
        product_channels(C, N * C * R),
    )


def adapter_backward(
    dtype: torch.dtype,
    N: int,
    OC: int,
    rank: int,
    keys: int = 0,
    scale: float = 1.0,
    accumulate: bool = False,
) -> Problem:
    """One adapter; or three, of which the last two have `keys` rows each."""
    heights = [OC - 2 * keys, keys, keys] if keys else [OC]
    padding = -rank * len(heights) % 8
    R = rank * len(heights) + padding

    def join(blocks: Sequence[Tensor]) -> Tensor:
        return functional.pad(torch.block_diag(*blocks), (0, padding))  # type: ignore[no-untyped-call]

    ups = [normal(dtype, height, rank) for height in heights]
    dout, low = normal(dtype, N, OC, std=1 / math.sqrt(N or 1)), normal(dtype, N, R)
    dup = join([normal(FP32, *up.shape) for up in ups]) if accumulate else unwritten(FP32, OC, R)

    def reference(t: torch.dtype) -> Tensors:
        x, blocks = leaf(low, t), [leaf(up, t) for up in ups]
        dx, *dblocks = torch.autograd.grad(functional.linear(x, join(blocks)), [x, *blocks], dout.to(t))
        return {"dlow": scale * dx, "dup": accumulated(dup, join(dblocks))}

    call: Arguments = dict(dlow=unwritten(dtype, N, R), dup=dup, dout=dout, low=low, up=join(ups), N=N, OC=OC)
    call.update(R=R, rank=rank, second=OC - 2 * keys, third=OC - keys, scale=scale, accumulate=accumulate)
    return Problem({"adapter_backward": call | NO_EXPERTS}, reference, product_channels(OC, N * OC * R))
