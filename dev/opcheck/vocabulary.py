"""Problems for a model's two ends: the embedding, and the loss over the vocabulary."""

# ruff: noqa: C408 (keyword arguments read like the structs that they fill)

import torch
from torch.nn import functional

from .problems import (
    FP32,
    Arguments,
    Problem,
    Tensors,
    accumulated,
    accumulator,
    cap,
    leaf,
    normal,
    unwritten,
)


def embedding_forward(dtype: torch.dtype, N: int, C: int, V: int, T: int = 0, scale: float = 1.0) -> Problem:
    """With a table of T positions, or none."""
    tokens = torch.randint(V, (N,), dtype=torch.int32)
    positions = torch.randint(max(T, 1), (N,), dtype=torch.int32)
    wte, wpe = normal(dtype, V, C), normal(dtype, T, C) if T else None

    def reference(t: torch.dtype) -> Tensors:
        out = scale * functional.embedding(tokens, wte.to(t))
        return {"out": out if wpe is None else out + functional.embedding(positions, wpe.to(t))}

    call: Arguments = dict(out=unwritten(dtype, N, C), tokens=tokens, positions=positions, wte=wte, wpe=wpe)
    call.update(N=N, C=C, scale=scale, in_bf16=False)
    return Problem({"embedding_forward": call}, reference, C)


def embedding_backward(
    dtype: torch.dtype, N: int, C: int, V: int, scale: float = 1.0, frozen_id: int = -1
) -> Problem:
    ids = (torch.rand(N) ** 4 * V).int()  # a few are very common, as in text
    dout, dtable = normal(dtype, N, C), normal(FP32, V, C)

    def reference(t: torch.dtype) -> Tensors:
        table = leaf(torch.zeros(V, C), t)
        out = scale * functional.embedding(ids, table, None if frozen_id < 0 else frozen_id)
        return {"dtable": accumulated(dtable, torch.autograd.grad(out, table, dout.to(t))[0])}

    call: Arguments = dict(dtable=dtable, dout=dout, ids=ids, order=ids.argsort(stable=True).int())
    call.update(N=N, C=C, frozen_id=frozen_id, scale=scale)
    return Problem({"embedding_backward": call}, reference, C)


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
    soft_cap: float = 0.0,
) -> Problem:
    logits, losses = unwritten(dtype, N, Vp), accumulator(accumulate, N)
    logits[:, :V] = normal(dtype, N, V, mean=mean, std=2.0)
    if peak:  # one token stands this far above all the others, whose terms a long fp32 sum would drop
        logits[:, :V], logits[:, 1] = mean, mean + peak
    targets = torch.randint(V, (N,), dtype=torch.int32)
    targets[0], targets[-1] = 0, V - 1
    if unscored:
        targets[1::2] = -1
    weights = normal(torch.float32, N) if unscored else None  # as preferences have both

    def reference(t: torch.dtype) -> Tensors:
        x = leaf(logits, t)
        loss = functional.cross_entropy(
            cap(x[:, :V], soft_cap), targets.long(), reduction="none", ignore_index=-1
        )
        total = (loss if weights is None else loss * weights).sum()
        dlogits = {"logits": torch.autograd.grad(dloss * total, x)[0]} if dloss else {}
        return {"losses": accumulated(losses, loss), **dlogits}

    call: Arguments = dict(logits=logits, losses=losses, targets=targets, N=N, V=V, Vp=Vp)
    call.update(dloss=dloss, soft_cap=soft_cap, accumulate=accumulate, weights=weights)
    return Problem({"cross_entropy": call}, reference)
