"""Problems for the operations that per-layer inputs and shared keys need. A gap is as in hybrid.py."""

# ruff: noqa: C408 (keyword arguments read like the structs that they fill)
import torch

from . import linear
from .problems import Arguments, Problem, Tensors, normal, unwritten, with_gaps


def activate(dtype: torch.dtype, N: int, C: int, activation: str, std: float = 2.0) -> Problem:
    gate, inp = normal(dtype, N, C, std=std), normal(dtype, N, C)
    call: Arguments = dict(out=unwritten(dtype, N, C), gate=gate, inp=inp, N=N, C=C)
    call.update(activation=linear.activation_code(activation))
    return Problem({"activate": call}, lambda t: {"out": linear.activate(activation, inp.to(t), gate.to(t))})


def copy_columns(
    dtype: torch.dtype,
    N: int,
    C: int,
    out_gap: int = 0,
    inp_gap: int = 0,
    accumulate: bool = False,
    scatters: bool = False,
) -> Problem:
    inp, out = normal(dtype, N, C), (normal if accumulate else unwritten)(dtype, N, C)
    rows = torch.randperm(N) if scatters else torch.arange(N)

    def reference(t: torch.dtype) -> Tensors:
        copied = inp.to(t)[rows.argsort()]
        return {"out": copied + out.to(t) if accumulate else copied}

    call: Arguments = dict(
        out=out, inp=inp, N=N, C=C, accumulate=accumulate, rows=rows.int() if scatters else None
    )
    call.update(out_stride=C + out_gap, inp_stride=C + inp_gap)
    return with_gaps(Problem({"copy_columns": call}, reference), out=out_gap, inp=inp_gap)
