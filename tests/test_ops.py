"""Every operation of every back end against PyTorch in float64. The cases are in dev/opcheck/cases.py."""

import platform
from pathlib import Path

import pytest
from dev.opcheck import Server, check, contract, report, select

FAMILIES = ["gfx906", "gfx942", "gfx1030", "gfx1100", "gfx1201", "sm80"]
# The name that each instruction set reports, and the flags that it needs in /proc/cpuinfo.
INSTRUCTION_SETS = {
    "portable": ("portable", set()),
    "neon": ("NEON", {"asimd"}),
    "avx2": ("AVX2", {"avx2", "fma"}),
    "avx512": ("AVX-512", {"avx512f", "avx512dq", "avx512vl", "avx512bw"}),
}
CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())


def check_all(server):
    results = [result for case in select() for result in check(server, case)]
    failures = [result for result in results if not result.passed]
    assert not failures, f"{server.name}\n{report(failures)}"
    return {(result.case, result.output): result.checksum for result in results}


def test_every_operation_has_cases():
    assert {case.operation for case in select()} == contract.operations().keys()


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_cpu_is_right_and_gives_the_same_bits_on_any_number_of_threads(make, isa):
    name, flags = INSTRUCTION_SETS[isa]
    if not flags <= CPU_FLAGS:
        pytest.skip(f"this CPU has no {name}")
    checksums = []
    for threads in (1, 2, 5):
        with Server(
            [make("build/op_server_cpu")], "cpu", threads=threads, env={"LLMHIP_CPU_ISA": isa}
        ) as server:
            assert server.name.startswith(f"CPU ({name}, {threads} thread")
            checksums.append(check_all(server))
    assert checksums[0] == checksums[1] == checksums[2]


@pytest.mark.skipif(platform.machine() == "aarch64", reason="NEON is tested natively")
def test_neon_under_qemu(make, require_tool):
    require_tool("aarch64-linux-gnu-gcc")
    require_tool("qemu-aarch64")
    binary = make("build/aarch64/op_server_cpu", BUILD="build/aarch64", CC="aarch64-linux-gnu-gcc")
    with Server(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", binary], "cpu", threads=2) as server:
        assert "NEON" in server.name
        check_all(server)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gpu_kernels_under_the_emulator(make, family, precision):
    with Server([make("build/op_server_emu")], "gpu", precision, env={"LLMHIP_EMU_ARCH": family}) as server:
        check_all(server)
