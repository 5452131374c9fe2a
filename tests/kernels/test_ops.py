"""Every operation of every back end against PyTorch in float64. The cases are in dev/opcheck/cases.py."""

import math
import os
import platform
import re

import pytest
import torch

from dev.opcheck import Server, ServerError, check, codes, contract, report, select
from dev.opcheck.checker import FP32_LIMIT, execute, judge
from dev.opcheck.optimizers import adamw8
from tests.conftest import CPU_FLAGS, FAMILIES, slow_except

# The name that each instruction set reports, and the flags that it needs in /proc/cpuinfo.
INSTRUCTION_SETS = {
    "portable": ("portable", set()),
    "neon": ("NEON", {"asimd"}),
    "avx2": ("AVX2", {"avx2", "fma"}),
    "avx512": ("AVX-512", {"avx512f", "avx512dq", "avx512vl", "avx512bw"}),
}
_AT_HAND = [isa for isa, (_, flags) in INSTRUCTION_SETS.items() if flags <= CPU_FLAGS]
each_instruction_set = pytest.mark.parametrize("isa", slow_except(_AT_HAND, _AT_HAND[-1]))


@pytest.fixture(autouse=True)
def _single_threaded_references():
    """PyTorch's idle threads spin, which on a busy machine takes the cores from the server."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def check_all(server):
    results = [result for case in select() for result in check(server, case)]
    failures = [result for result in results if not result.passed]
    assert not failures, f"{server.name}\n{report(failures)}"
    return {(result.case, result.output): result.checksum for result in results}


def test_every_operation_has_cases():
    assert {case.operation for case in select()} == contract.operations().keys()


@pytest.mark.parametrize("wrong", [0.0, 1.01e-5, math.nan, math.inf])
def test_one_wrong_element_fails_even_beside_a_large_one(wrong):
    expected = torch.full((2, 50_000), 1e-5, dtype=torch.float64)
    expected[0, 0] = -1
    actual = expected.float()
    assert judge(actual, expected, FP32_LIMIT)[1] == ""
    actual[1, 7] = wrong
    assert judge(actual, expected, FP32_LIMIT)[1].startswith("1 of 100,000 elements are off; [1, 7] is")


LAST_IS_OFF = r"1 of 4,099 elements are off; \[4098\] is .*"


# Each fault, with all that the checker should say of it. The other outputs must pass.
@pytest.mark.parametrize(
    ("misbehave", "faults"),
    [
        (lambda arguments, _: arguments, {}),
        (
            lambda arguments, _: {**arguments, "count": arguments["count"] - 1},
            dict.fromkeys(["params", "master", "m", "v"], LAST_IS_OFF),
        ),
        (
            lambda arguments, _: {**arguments, "v": arguments["grads"]},
            dict.fromkeys(["params", "master", "v"], r"3,\d{3} of 4,099 elements are off; .*")
            | {"grads": "it should not have changed"},
        ),
        (
            lambda arguments, call: {**arguments, "epsilon": arguments["epsilon"] * (1 + call * 1e-3)},
            dict.fromkeys(["params", "master"], "a second call gave other bits"),
        ),
    ],
    ids=["none", "an element left out", "an input overwritten", "bits that vary"],
)
def test_the_checker_names_a_planted_fault_and_no_other(make, misbehave, faults):
    class Faulty(Server):
        calls = 0

        def call(self, operation, arguments):
            super().call(operation, misbehave(arguments, self.calls))
            self.calls += 1

    (case,) = select("adamw count=4099")
    with Faulty([make("build/op_server_cpu")], "cpu") as server:
        results = check(server, case)
    found = {result.output: result.fault for result in results if not result.passed}
    assert found.keys() == faults.keys(), report(results)
    assert all(re.fullmatch(faults[output], fault) for output, fault in found.items()), report(results)


def test_an_unknown_instruction_set_is_refused_with_the_choices(make):
    with pytest.raises(
        ServerError, match=r"status 3:\n.*LLMHIP_CPU_ISA=mmx: this CPU has no such .* portable\.$"
    ):
        Server([make("build/op_server_cpu")], "cpu", env={"LLMHIP_CPU_ISA": "mmx"})


def test_threads_default_to_the_affinity_mask(make, require_tool):
    one_core = [require_tool("taskset"), "-c", str(min(os.sched_getaffinity(0)))]
    with Server([*one_core, make("build/op_server_cpu")], "cpu") as server:
        assert server.name.endswith(", 1 thread)")


@each_instruction_set
def test_cpu_is_right_and_gives_the_same_bits_on_any_number_of_threads(make, isa):
    name, _ = INSTRUCTION_SETS[isa]
    checksums = []
    for threads in (1, 2, 5):
        with Server(
            [make("build/op_server_cpu")], "cpu", threads=threads, env={"LLMHIP_CPU_ISA": isa}
        ) as server:
            assert server.name.startswith(f"CPU ({name}, {threads} thread")
            checksums.append(check_all(server))
    assert checksums[0] == checksums[1] == checksums[2]


@pytest.mark.skipif(platform.machine() == "aarch64", reason="NEON is tested natively")
@pytest.mark.slow
def test_neon_under_qemu(make, require_tool):
    require_tool("aarch64-linux-gnu-gcc")
    require_tool("qemu-aarch64")
    binary = make("build/aarch64/op_server_cpu", BUILD="build/aarch64", CC="aarch64-linux-gnu-gcc")
    with Server(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", binary], "cpu", threads=2) as server:
        assert "NEON" in server.name
        check_all(server)


@pytest.mark.parametrize(("binary", "device"), [("op_server_cpu", "cpu"), ("op_server_emu", "gpu")])
def test_the_largest_moment_of_a_block_gets_the_last_code_whatever_the_dice(make, binary, device):
    """A checkpoint holds decoded moments, from which the scales and the codes must follow again."""
    blocks, count = 400, 400 * codes.MOMENT_BLOCK
    torch.manual_seed(0)
    problem = adamw8(torch.float32, count, decades=9)
    call = problem.calls["adamw8"]
    grads = call["grads"].view(blocks, -1)
    m_chance, v_chance = (chance.view(blocks, -1) for chance in codes.chances(0, count))
    extremes = [m_chance.argmin(1), m_chance.argmax(1), v_chance.argmin(1), v_chance.argmax(1)]
    largest = torch.arange(blocks), torch.stack(extremes)[torch.arange(blocks) % 4, torch.arange(blocks)]
    grads[largest] = 100 * grads.abs().amax(1)
    tensors = [value for value in call.values() if isinstance(value, torch.Tensor)]
    with Server([make(f"build/{binary}")], device) as server:
        server.replace_workspace(1)
        written = execute(server, problem, dict.fromkeys(tensors), misaligned=False)[call["moments"]]
    moments = torch.frombuffer(bytearray(written), dtype=torch.int64).view(blocks, -1)
    for name, last in [("m", 127), ("v", 255)]:
        assert codes.moment_field(moments, name, count).view(blocks, -1)[largest].tolist() == [last] * blocks


EMULATED = [f"{family}-{precision}" for family in FAMILIES for precision in ("fp32", "bf16")]


@pytest.mark.parametrize("target", slow_except(EMULATED, "gfx942-bf16", "gfx1100-fp32"))
def test_gpu_kernels_under_the_emulator(make, target):
    family, precision = target.split("-")
    with Server([make("build/op_server_emu")], "gpu", precision, env={"LLMHIP_EMU_ARCH": family}) as server:
        check_all(server)


@pytest.mark.parametrize(("binary", "device", "precision"), [("cpu", "cpu", "fp32"), ("emu", "gpu", "bf16")])
def test_a_long_scan_with_strong_decay(make, binary, device, precision):
    cases = select("scan_backward .* T=2048 .* rate=30", large=True)
    with Server([make(f"build/op_server_{binary}")], device, precision) as server:
        results = [result for case in cases for result in check(server, case)]
    assert len(cases) == 2
    assert all(result.passed for result in results), report(results)
