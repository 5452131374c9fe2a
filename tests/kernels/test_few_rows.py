"""On a CPU, a prompt gets the same reply in a batch as alone, because a GEMM's row has the same bits."""

import pytest
import torch

from dev.opcheck import Server
from dev.opcheck.checker import execute
from dev.opcheck.linear import linear_forward
from tests.conftest import CPU_FLAGS
from tests.kernels.test_ops import INSTRUCTION_SETS

FORMS = [(isa, "fp32") for isa, (_, flags) in INSTRUCTION_SETS.items() if flags <= CPU_FLAGS]
FORMS += [("avx512", "bf16")] * ("avx512_bf16" in CPU_FLAGS)


@pytest.mark.parametrize(("isa", "precision"), FORMS)
@pytest.mark.parametrize("nf4", [False, True])
def test_a_row_has_the_same_bits_among_up_to_32(make, isa, precision, nf4):
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    problem = linear_forward(dtype, N=32, C=808, OC=203, bias=True, residual=True, nf4=nf4, R=24)
    (call,) = problem.calls.values()
    first_rows = set()
    with Server([make("build/op_server_cpu")], "cpu", precision, env={"LLMHIP_CPU_ISA": isa}) as server:
        server.replace_workspace(problem.channels)
        for rows in (1, 2, 5, 32):
            call["N"] = rows
            out = execute(server, problem, filter(torch.is_tensor, call.values()), False)[call["out"]]
            first_rows.add(out[: call["out"][0].nbytes])
    assert len(first_rows) == 1
