"""For each operation: random arguments of a given shape, and what PyTorch makes of them.

Names and shapes are those of llmc/ops.h. `dtype` is the back end's precision.
"""

# ruff: noqa: C408 (keyword arguments read like the structs that they fill)
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from . import contract

Tensors = dict[str, Tensor]
Arguments = dict[str, Tensor | float | None]
FP32 = torch.float32


@dataclass(frozen=True)
class Problem:
    """Calls to make, in order. A tensor that is passed twice is one allocation.

    `reference` computes in the type that it is given, and returns outputs by their names in the last call.
    Every other tensor must stay as it is, unless it is `scratch`.
    """

    calls: dict[str, Arguments]
    reference: Callable[[torch.dtype], Tensors]
    channels: int = 1  # what the workspace is sized for
    scratch: Sequence[Tensor] = ()


def normal(dtype: torch.dtype, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return (torch.randn(shape) * std + mean).to(dtype)


def unwritten(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.full(shape, math.nan, dtype=dtype)


def accumulator(accumulate: bool, *shape: int) -> Tensor:
    return normal(FP32, *shape) if accumulate else unwritten(FP32, *shape)


def accumulated(before: Tensor, term: Tensor) -> Tensor:
    """What an `accumulator` should hold once `term` has gone into it."""
    return before.nan_to_num(0.0).double() + term.double()


def leaf(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype).requires_grad_()


def gelu_of(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def embed(tokens: Tensor, wte: Tensor, wpe: Tensor) -> Tensor:
    return functional.embedding(tokens, wte) + wpe


def embedding_forward(dtype: torch.dtype, B: int, T: int, C: int, V: int) -> Problem:
    tokens = torch.randint(V, (B, T), dtype=torch.int32)
    wte, wpe = normal(dtype, V, C), normal(dtype, T, C)
    call: Arguments = dict(out=unwritten(dtype, B, T, C), tokens=tokens, wte=wte, wpe=wpe, B=B, T=T, C=C)
    return Problem({"embedding_forward": call}, lambda t: {"out": embed(tokens, wte.to(t), wpe.to(t))}, C)


def embedding_backward(
    dtype: torch.dtype, B: int, T: int, C: int, V: int, accumulate: bool = False
) -> Problem:
    tokens = (torch.rand(B, T) ** 4 * V).int()  # a few tokens are very common, as in text
    order = tokens.flatten().argsort(stable=True).int()
    dout, dwte, dwpe = (normal(dtype, B, T, C), normal(FP32, V, C), accumulator(accumulate, T, C))

    def reference(t: torch.dtype) -> Tensors:
        wte, wpe = leaf(torch.zeros(V, C), t), leaf(torch.zeros(T, C), t)
        gradients = torch.autograd.grad(embed(tokens, wte, wpe), (wte, wpe), dout.to(t))
        return {"dwte": accumulated(dwte, gradients[0]), "dwpe": accumulated(dwpe, gradients[1])}

    call: Arguments = dict(dwte=dwte, dwpe=dwpe, dout=dout, tokens=tokens, order=order)
    call.update(B=B, T=T, C=C, accumulate=accumulate)
    return Problem({"embedding_backward": call}, reference, C)


def row_statistics(x: Tensor) -> Tensors:
    variance, mean = torch.var_mean(x, dim=1, correction=0)
    return {"mean": mean, "rstd": (variance + 1e-5).rsqrt()}


def layernorm_forward(dtype: torch.dtype, N: int, C: int, mean: float = 0.5, std: float = 1.0) -> Problem:
    inp = normal(dtype, N, C, mean=mean, std=std)
    weight, bias = normal(dtype, C, mean=1.0, std=0.5), normal(dtype, C)

    def reference(t: torch.dtype) -> Tensors:
        out = functional.layer_norm(inp.to(t), (C,), weight.to(t), bias.to(t))
        return {"out": out, **row_statistics(inp.double())}

    call: Arguments = dict(out=unwritten(dtype, N, C), mean=unwritten(FP32, N), rstd=unwritten(FP32, N))
    call.update(inp=inp, weight=weight, bias=bias, N=N, C=C)
    return Problem({"layernorm_forward": call}, reference, C)


def layernorm_backward(
    dtype: torch.dtype,
    N: int,
    C: int,
    mean: float = 0.5,
    residual: bool = False,
    in_place: bool = False,
    accumulate: bool = False,
) -> Problem:
    inp, dout = normal(dtype, N, C, mean=mean, std=2.0), normal(dtype, N, C, mean=0.25)
    weight = normal(dtype, C, mean=1.0, std=0.5)
    dresidual = normal(dtype, N, C) if residual else None
    dweight, dbias = accumulator(accumulate, C), accumulator(accumulate, C)

    def reference(t: torch.dtype) -> Tensors:
        x, w, b = leaf(inp, t), leaf(weight, t), leaf(torch.zeros(C), t)
        dx, dw, db = torch.autograd.grad(functional.layer_norm(x, (C,), w, b), (x, w, b), dout.to(t))
        dinp = dx if dresidual is None else dx + dresidual.to(t)
        return {"dinp": dinp, "dweight": accumulated(dweight, dw), "dbias": accumulated(dbias, db)}

    call: Arguments = dict(
        dinp=dresidual if in_place else unwritten(dtype, N, C), dweight=dweight, dbias=dbias
    )
    call.update(dresidual=dresidual, dout=dout, inp=inp, weight=weight, N=N, C=C, accumulate=accumulate)
    call.update({name: value.float() for name, value in row_statistics(inp.double()).items()})
    return Problem({"layernorm_backward": call}, reference, C)


def product_channels(width: int) -> int:
    """Of a workspace with room for a bias this wide, and to split a product of GPT-2's."""
    return max(768, math.ceil(width / 4))


def linear_forward(
    dtype: torch.dtype,
    N: int,
    C: int,
    OC: int,
    bias: bool = False,
    residual: bool = False,
    gelu: bool = False,
) -> Problem:
    inp, weight = normal(dtype, N, C), normal(dtype, OC, C, std=2 / math.sqrt(C))
    b = normal(dtype, OC) if bias else None
    r = normal(dtype, N, OC) if residual else None

    def reference(t: torch.dtype) -> Tensors:
        out = functional.linear(inp.to(t), weight.to(t), None if b is None else b.to(t))
        out = out if r is None else out + r.to(t)
        return {"out": out, "gelu": gelu_of(out)} if gelu else {"out": out}

    call: Arguments = dict(out=unwritten(dtype, N, OC), gelu=unwritten(dtype, N, OC) if gelu else None)
    call.update(inp=inp, weight=weight, bias=b, residual=r, N=N, C=C, OC=OC)
    return Problem({"linear_forward": call}, reference, product_channels(OC))


def linear_backward_input(
    dtype: torch.dtype, N: int, C: int, OC: int, pre_gelu: bool = False, gelu: bool = False
) -> Problem:
    dout, weight, inp = (normal(dtype, N, OC), normal(dtype, OC, C), normal(dtype, N, C, std=3.0))

    def reference(t: torch.dtype) -> Tensors:
        x = leaf(inp, t)
        out = functional.linear(gelu_of(x) if pre_gelu else x, weight.to(t))
        (dinp,) = torch.autograd.grad(out, x, dout.to(t))
        return {"dinp": dinp, "gelu": gelu_of(inp.to(t))} if gelu else {"dinp": dinp}

    call: Arguments = dict(dinp=unwritten(dtype, N, C), gelu=unwritten(dtype, N, C) if gelu else None)
    call.update(dout=dout, weight=weight, pre_gelu=inp if pre_gelu else None, N=N, C=C, OC=OC)
    return Problem({"linear_backward_input": call}, reference, product_channels(C))


def linear_backward_weight(
    dtype: torch.dtype, N: int, C: int, OC: int, bias: bool = False, accumulate: bool = False
) -> Problem:
    dout, inp = normal(dtype, N, OC, std=1 / math.sqrt(N)), normal(dtype, N, C)
    dweight, dbias = accumulator(accumulate, OC, C), accumulator(accumulate, OC)

    def reference(t: torch.dtype) -> Tensors:
        w, b = leaf(torch.zeros(OC, C), t), leaf(torch.zeros(OC), t)
        dw, db = torch.autograd.grad(functional.linear(inp.to(t), w, b), (w, b), dout.to(t))
        return {"dweight": accumulated(dweight, dw)} | ({"dbias": accumulated(dbias, db)} if bias else {})

    call: Arguments = dict(dweight=dweight, dbias=dbias if bias else None, dout=dout, inp=inp)
    call.update(N=N, C=C, OC=OC, accumulate=accumulate)
    return Problem({"linear_backward_weight": call}, reference, product_channels(OC))


def attend(qkv: Tensor, NH: int) -> Tensor:
    q, k, v = torch.unflatten(qkv, 2, (3, NH, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def query_statistics(B: int, T: int, NH: int) -> Tensor:
    return unwritten(FP32, B, NH, T + -T % contract.constant("ATTENTION_PADDING"))


def attention_forward(
    dtype: torch.dtype, B: int, T: int, C: int, NH: int, first: int = 0, std: float = 1.0
) -> Problem:
    qkv, out, lse = (
        normal(dtype, B, T, 3 * C, std=std),
        unwritten(dtype, B, T, C),
        query_statistics(B, T, NH),
    )
    out[:, :first] = normal(dtype, B, first, C, std=0.1)

    def reference(t: torch.dtype) -> Tensors:
        return {"out": torch.cat([out[:, :first].to(t), attend(qkv.to(t), NH)[:, first:]], dim=1)}

    call: Arguments = dict(out=out, lse=lse, qkv=qkv, B=B, T=T, C=C, NH=NH, first=first)
    return Problem({"attention_forward": call}, reference, C, scratch=[lse])


def attention_backward(dtype: torch.dtype, B: int, T: int, C: int, NH: int, std: float = 1.0) -> Problem:
    qkv, dout, out = (normal(dtype, B, T, 3 * C, std=std), normal(dtype, B, T, C), unwritten(dtype, B, T, C))
    lse, delta = query_statistics(B, T, NH), query_statistics(B, T, NH)

    def reference(t: torch.dtype) -> Tensors:
        x = leaf(qkv, t)
        return {"dqkv": torch.autograd.grad(attend(x, NH), x, dout.to(t))[0]}

    shared: Arguments = dict(out=out, lse=lse, qkv=qkv, B=B, T=T, C=C, NH=NH)
    calls: dict[str, Arguments] = {
        "attention_forward": dict(shared, first=0),
        "attention_backward": dict(shared, dqkv=unwritten(dtype, B, T, 3 * C), delta=delta, dout=dout),
    }
    return Problem(calls, reference, C, scratch=[out, lse, delta])


def cross_entropy(
    dtype: torch.dtype,
    N: int,
    V: int,
    Vp: int,
    mean: float = 0.0,
    dloss: float = 0.125,
    accumulate: bool = False,
    peak: float = 0.0,
    unscored: bool = False,
) -> Problem:
    logits, losses = unwritten(dtype, N, Vp), accumulator(accumulate, N)
    logits[:, :V] = normal(dtype, N, V, mean=mean, std=2.0)
    if peak:  # one token stands this far above all the others, whose terms a long fp32 sum would drop
        logits[:, :V], logits[:, 1] = mean, mean + peak
    targets = torch.randint(V, (N,), dtype=torch.int32)
    targets[0], targets[-1] = 0, V - 1
    if unscored:
        targets[1::2] = -1

    def reference(t: torch.dtype) -> Tensors:
        x = leaf(logits, t)
        loss = functional.cross_entropy(x[:, :V], targets.long(), reduction="none", ignore_index=-1)
        gradient = {"logits": torch.autograd.grad(dloss * loss.sum(), x)[0]} if dloss else {}
        return {"losses": accumulated(losses, loss), **gradient}

    call: Arguments = dict(logits=logits, losses=losses, targets=targets, N=N, V=V, Vp=Vp)
    call.update(dloss=dloss, accumulate=accumulate)
    return Problem({"cross_entropy": call}, reference)


def global_norm(dtype: torch.dtype, count: int) -> Problem:
    values = normal(FP32, count)
    values[[0, -1]] = math.sqrt(count) / 8  # large enough to be missed
    call: Arguments = dict(norm=unwritten(FP32, 1), values=values, count=count)
    return Problem({"global_norm": call}, lambda _: {"norm": values.double().square().sum(0, True).sqrt()})


def adamw(
    dtype: torch.dtype, count: int, norm: float = 0.5, weight_decay: float = 0.0, step: int = 3
) -> Problem:
    learning_rate, beta1, beta2, epsilon, max_norm = 0.02, 0.9, 0.95, 1e-4, 1.0
    master, grads = normal(FP32, count, std=0.05), normal(FP32, count, std=0.01)
    m, v = normal(FP32, count, std=0.01), normal(FP32, count, std=0.01).square()
    for tensor in (grads, m, v):
        tensor[1::7] = 0  # parameters that have never had a gradient

    def reference(t: torch.dtype) -> Tensors:
        if not math.isfinite(norm):
            return {}
        p, exp_avg, exp_avg_sq = master.double(), m.double(), v.double()
        p.grad = grads.double() * min(1, max_norm / norm)
        optimizer = torch.optim.AdamW([p], learning_rate, (beta1, beta2), epsilon, weight_decay)
        optimizer.state[p] = dict(step=torch.tensor(step - 1.0), exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
        optimizer.step()
        return {"params": p.to(t), "master": p, "m": exp_avg, "v": exp_avg_sq}

    call: Arguments = dict(params=master.to(dtype), master=master, m=m, v=v, grads=grads, count=count)
    call.update(norm=torch.tensor([norm]), max_norm=max_norm, learning_rate=learning_rate, epsilon=epsilon)
    call.update(beta1=beta1, beta2=beta2, correction1=1 - beta1**step, correction2=1 - beta2**step)
    call.update(weight_decay=weight_decay)
    return Problem({"adamw": call}, reference)


def momentum(dtype: torch.dtype, count: int, norm: float = 0.5) -> Problem:
    m, grads, beta = normal(FP32, count), normal(FP32, count), 0.95

    def reference(t: torch.dtype) -> Tensors:
        if not math.isfinite(norm):
            return {}
        clipped = grads.double() * min(1, 1 / norm)
        average = m.double().lerp(clipped, 1 - beta)
        return {"m": average, "grads": clipped.lerp(average, beta)}

    call: Arguments = dict(m=m, grads=grads, norm=torch.tensor([norm]), count=count, beta=beta, max_norm=1)
    return Problem({"momentum": call}, reference)


def rescale(
    dtype: torch.dtype,
    rows: int,
    cols: int,
    fp32: bool = False,
    divisor: float | None = None,
    diagonal: float = 0,
) -> Problem:
    inp, factor = normal(FP32 if fp32 else dtype, rows, cols), 1.5

    def reference(t: torch.dtype) -> Tensors:
        scaled = factor * inp.double() / (1 if divisor is None else max(divisor, 1e-7))
        return {"out": (scaled + diagonal * torch.eye(rows, cols)).to(t)}

    call: Arguments = dict(
        out=unwritten(dtype, rows, cols), rows=rows, cols=cols, factor=factor, diagonal=diagonal
    )
    call.update(inp=None if fp32 else inp, inp_fp32=inp if fp32 else None)
    call.update(divisor=None if divisor is None else torch.tensor([divisor], dtype=FP32))
    return Problem({"rescale": call}, reference)


def descend(dtype: torch.dtype, count: int, norm: float = 0.5) -> Problem:
    master, direction, step_size, decay = normal(FP32, count), normal(dtype, count), 0.3, 0.1

    def reference(t: torch.dtype) -> Tensors:
        after = master.double() * (1 - decay) - step_size * direction.double()
        return {"params": after.to(t), "master": after} if math.isfinite(norm) else {}

    call: Arguments = dict(params=master.to(dtype), master=master, direction=direction, count=count)
    call.update(norm=torch.tensor([norm]), step_size=step_size, decay=decay)
    return Problem({"descend": call}, reference)
