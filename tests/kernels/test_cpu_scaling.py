"""How the CPU's work divides over many threads. It is counted, not timed: see counted_kernels.h."""

import subprocess

from dev.opcheck import Server, check, report
from dev.opcheck.attention import attention_backward
from dev.opcheck.cases import case
from dev.opcheck.linear import linear_backward_input, linear_backward_weight, linear_forward
from dev.opcheck.norms import layernorm_backward
from tests.conftest import ROOT
from tests.kernels.test_ops import INSTRUCTION_SETS, each_instruction_set

THREADS = 64


def build_counter(isa, folder):
    source = (ROOT / f"llmc/cpu/isa_{isa}.c").read_text().replace('"kernels.h"', '"counted_kernels.h"')
    (folder / "counter.c").write_text(source)
    target = [f"-m{flag}" for flag in INSTRUCTION_SETS[isa][1] if isa.startswith("avx")]
    includes = [f"-I{ROOT / name}" for name in ("tests/kernels", "llmc", "llmc/cpu")]
    subprocess.run(
        ["cc", "-O1", *target, *includes, "counter.c", "-lm", "-o", "counter"], cwd=folder, check=True
    )
    return folder / "counter"


def count(counter, B, T, threads):
    lines = subprocess.check_output([counter, str(B), str(T), str(threads)], text=True).splitlines()
    times = {name: int(time) for name, time in (line.split("\t") for line in lines)}
    return times | {"step": sum(times.values())}


@each_instruction_set
def test_a_step_divides_over_64_threads(isa, tmp_path):
    """An efficiency is one thread's work over 64 times the busiest one's, so repeated work lowers it too."""
    counter = build_counter(isa, tmp_path)
    for B, T in (4, 64), (2, 256), (1, 1024):
        alone, shared = (count(counter, B, T, threads) for threads in (1, THREADS))
        efficiency = {name: alone[name] / (THREADS * shared[name]) for name in alone}
        table = "\n".join(f"{B}x{T} {name:24} {value:.2f}" for name, value in efficiency.items())
        print(table)
        assert 0.84 <= efficiency["step"] <= 1, table
        weighty = [name for name in alone if shared[name] > shared["step"] / 1000]
        assert min(efficiency[name] for name in weighty) > 0.52, table


# Large enough to be cut in every way: tall blocks, wide items, and heads with several owners.
CASES = [
    case(linear_forward, N=1100, C=400, OC=1700, bias=True, residual=True),
    case(linear_backward_input, N=530, C=1210, OC=777),
    case(linear_backward_weight, N=200, C=770, OC=2301, bias=True, accumulate=True),
    case(attention_backward, B=1, T=1000, NH=2, D=64),
    case(attention_backward, B=3, T=250, NH=5, D=24),
    case(attention_backward, B=2, T=1000, NH=4, D=24, group=2, window=250, document=300),
    case(layernorm_backward, N=300, C=1100, residual=True),
]


@each_instruction_set
def test_every_cut_gives_the_same_bits(make, isa):
    checksums = set()
    for threads in (1, 3, 7, THREADS):
        with Server(
            [make("build/op_server_cpu")], "cpu", threads=threads, env={"LLMHIP_CPU_ISA": isa}
        ) as server:
            results = [result for each in CASES for result in check(server, each)]
        assert all(result.passed for result in results), report(results)
        checksums.add(tuple(result.checksum for result in results))
    assert len(checksums) == 1
