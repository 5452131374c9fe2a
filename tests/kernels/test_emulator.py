"""The source emulator: true matrix layouts, and no mercy for faults that a GPU might let pass."""

import csv
import os
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

from dev.opcheck import Server, check, report, select
from tests.support.preferences import random_preferences, write_preferences

LANE = np.dtype([("A", ml_dtypes.bfloat16, 16), ("B", ml_dtypes.bfloat16, 16), ("D", np.float32, 8)])
SANITIZED = {
    "BUILD": "build/sanitized",
    "SANITIZE": "address,undefined",
    "CFLAGS": "-O1",
    "CXXFLAGS": "-Og",  # more takes minutes to compile
    "EMU_FAMILIES": "gfx942 gfx1100",
}


def probe(binary, name, family="gfx1100", data=b""):
    environment = {**os.environ, "LLMHIP_EMU_ARCH": family}
    return subprocess.run([binary, name], input=data, env=environment, capture_output=True, check=False)


def calculator_layout(path):
    """(matrix, row, column, lane, element) from the output of AMD's matrix instruction calculator."""
    with path.open() as file:
        for entry in csv.DictReader(file):
            register = int(entry["register"])
            element = 2 * register + int(entry["half"]) if entry["matrix"] in "AB" else register
            yield entry["matrix"], int(entry["row"]), int(entry["col"]), int(entry["lane"]), element


def ptx_layout():
    """The same for mma.m16n8k16, from the matrix side: the PTX manual's figures, in 8 x 8 quadrants."""
    for row in range(16):
        for k in range(16):
            yield "A", row, k, row % 8 * 4 + k % 8 // 2, k // 8 * 4 + row // 8 * 2 + k % 2
        for col in range(8):
            yield "B", row, col, col * 4 + row % 8 // 2, row // 8 * 2 + row % 2
            yield "D", row, col, row % 8 * 4 + col // 2, row // 8 * 2 + col % 2


def cdna_layout(depth):
    """The same for gfx908, as the calculator describes it, and for gfx950, as Composable Kernel does."""
    for i in range(16):
        for k in range(depth):
            group, element = divmod(k, depth // 4)
            yield "A", i, k, 16 * group + i, element
            yield "B", k, i, 16 * group + i, element
        for j in range(16):
            yield "D", i, j, 16 * (i // 4) + j, i % 4


def assert_multiplies(binary, family, layout, depth=16):
    layout = [entry for entry in layout if entry[0] in "ABD"]
    random = np.random.default_rng(0)
    shapes = {"A": (16, depth), "B": (depth, 16), "D": (16, 16)}
    matrices = {name: random.integers(-99, 99, shape) for name, shape in shapes.items()}  # which are exact
    lanes = np.zeros(max(entry[3] for entry in layout) + 1, LANE)
    for name, row, col, lane, element in layout:
        lanes[name][lane, element] = matrices[name][row, col]
    result = probe(binary, "matrix", family, lanes.tobytes())
    assert result.returncode == 0, result.stderr
    registers = np.frombuffer(result.stdout, LANE)["D"]
    expected = matrices["A"] @ matrices["B"] + matrices["D"]
    outputs = [entry[1:] for entry in layout if entry[0] == "D"]
    assert len(outputs) >= 128
    assert [registers[lane, e] for _, _, lane, e in outputs] == [expected[r, c] for r, c, _, _ in outputs]


@pytest.mark.parametrize(
    ("target", "family"),
    [("gfx90a", "gfx942"), ("gfx942", "gfx942"), ("gfx1100", "gfx1100"), ("gfx1201", "gfx1201")],
)
def test_amd_matrix_instructions_have_the_calculators_layout(make, test_data, target, family):
    layout = calculator_layout(test_data / "matrix-layouts" / f"{target}.csv")
    assert_multiplies(make("build/emulator_probe"), family, layout)


@pytest.mark.parametrize(("family", "depth"), [("gfx908", 8), ("gfx950", 32)])
def test_the_other_mfmas_have_amds_layout(make, family, depth):
    assert_multiplies(make("build/emulator_probe"), family, cdna_layout(depth), depth)


def test_nvidia_matrix_instruction_has_the_manuals_layout(make):
    assert_multiplies(make("build/emulator_probe"), "sm80", ptx_layout())


def test_unequal_half_waves_are_a_fault(make):
    lanes = np.zeros(32, LANE)
    lanes["B"][19, 15] = 1
    result = probe(make("build/emulator_probe"), "matrix", "gfx1100", lanes.tobytes())
    assert result.returncode == 1
    assert b"lanes 3 and 19" in result.stderr


@pytest.mark.parametrize(
    ("name", "family", "message"),
    [
        ("some_skip_barrier", "gfx942", "thread 64 at the end of the kernel"),
        ("different_barriers", "gfx1100", r"is at the barrier at .*, but thread \d+ at the barrier at"),
        ("some_skip_shuffle", "gfx1100", "is at the end of the kernel, but .* needs the whole wave"),
        ("lds_of_65_kib", "gfx1100", "66560 bytes of LDS, over gfx1100's 65536"),
        ("lds_of_52_kib", "sm80", "53248 bytes of LDS, over sm80's 49152"),
        ("write_past_tensor", "gfx1100", "past the end of a tensor\n  in write_past_tensor"),
        ("write_far_away", "gfx1100", "outside device memory\n  in write_far_away"),
        ("host_access", "gfx1100", "the host touched device memory"),
        ("too_many_threads", "gfx1100", "hipErrorInvalidConfiguration"),
        ("too_many_blocks", "gfx1100", "hipErrorInvalidConfiguration"),
        ("no_blocks", "gfx1100", "hipErrorInvalidConfiguration"),
    ],
)
def test_fault_is_named(make, name, family, message):
    result = probe(make("build/emulator_probe"), name, family)
    assert result.returncode == 1
    assert re.search(message, result.stderr.decode())


def results_of(make, name, family="gfx1100"):
    result = probe(make("build/emulator_probe"), name, family)
    assert result.returncode == 0, result.stderr
    return [float(value) for value in result.stdout.split()]


def test_lds_within_the_limit_is_allowed(make):
    assert set(results_of(make, "lds_of_52_kib")) == {1}


@pytest.mark.parametrize("name", ["nothing", "read_unwritten_lds", "read_past_tensor"])
def test_memory_that_nothing_wrote_is_nan(make, name):
    values = results_of(make, name)
    assert len(values) == 16
    assert np.isnan(values).all()


@pytest.mark.parametrize(("family", "waves"), [("gfx1100", 4), ("gfx942", 2)])
def test_waves_run_in_any_order(make, family, waves):
    assert set(results_of(make, "last_wave", family)) == set(range(waves))


def failed_operations(binary, family, operations):
    with Server([binary], "gpu", "bf16", env={"LLMHIP_EMU_ARCH": family}) as server:
        cases = [case for case in select() if case.operation in operations]
        return {case.operation for case in cases if not all(result.passed for result in check(server, case))}


def test_planted_wrong_lane_mapping_fails(plant):
    mistake = "arch/gfx11_wmma.h", "row() % 2 * 8 + row() / 2", "row()"
    binary = plant("op_server_emu", "gfx1100", *mistake, only="adapter|attention|linear")
    operations = {"linear_forward", "attention_forward"}
    assert failed_operations(binary, "gfx1100", operations | {"layernorm_forward"}) == operations


@pytest.mark.parametrize(
    ("source", "barrier", "operation"),
    [
        ("gemm.h", "if constexpr (EARLY_LOADS) barrier();", "linear_forward"),
        ("attention_forward.hip", "barrier();", "attention_forward"),
        ("square.h", "barrier();", "scan_forward"),
    ],
)
def test_planted_missing_barrier_fails(plant, source, barrier, operation):
    only = "scan" if source == "square.h" else "adapter|attention_forward|linear"
    binary = plant("op_server_emu", "gfx942", source, barrier, "", only=only)
    assert failed_operations(binary, "gfx942", {operation, "layernorm_forward"}) == {operation}


@pytest.mark.parametrize("name", ["read_past_tensor", "past_lds"])
@pytest.mark.slow
def test_address_sanitizer_sees_stray_reads(make, name):
    result = probe(make("build/sanitized/emulator_probe", **SANITIZED), name)
    assert result.returncode != 0
    assert b"AddressSanitizer: use-after-poison" in result.stderr


each_sanitized_back_end = pytest.mark.parametrize(
    ("device", "family", "precision"),
    [
        ("gpu", "gfx1100", "bf16"),
        ("gpu", "gfx942", "bf16"),
        ("gpu", "gfx942", "fp32"),
        ("cpu", "gfx942", "fp32"),
    ],
)


@each_sanitized_back_end
@pytest.mark.slow
def test_what_gpt2_does_not_use_is_clean_under_sanitizers(make, device, family, precision):
    binary = make("build/sanitized/op_server_emu", **SANITIZED)
    cases = select(r"rotary_\w+ N=\d\d? |attention_backward B=\d T=\d\d .*(window|document)")
    cases += select(r"N=\d\d? .*(nf4|R=|rank|frozen$)|adamw8")
    cases += select(r"scan_\w+ B=\d T=\d\d? |(conv|group_norm|output_gate)_\w+ N=\d\d? ")
    with Server([binary], device, precision, env={"LLMHIP_EMU_ARCH": family}) as server:
        results = [result for case in cases for result in check(server, case)]
    assert results
    assert all(result.passed for result in results), report(results)


@each_sanitized_back_end
@pytest.mark.parametrize(
    "shape",
    [
        "layers=2,channels=18,heads=3,vocab=257,context=7",
        "layers=1,channels=80,heads=1,vocab=257,context=133",
    ],
)
@pytest.mark.slow
def test_training_is_clean_under_sanitizers(make, tmp_path, device, family, precision, shape):
    shard = tmp_path / "shard.bin"
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, 900
    shard.write_bytes(header.tobytes() + (np.arange(900) % 257).astype(np.uint16).tobytes())
    command = [make("build/sanitized/train_gpt2emu", **SANITIZED), "-e", shape, "-i", shard, "-j", shard]
    command += ["--device", device, "--precision", precision, "-o", tmp_path / "run"]
    command += ["-b", "1", "-x", "1", "-m", "1", "-g", "3"]
    result = subprocess.run(
        command, env={**os.environ, "LLMHIP_EMU_ARCH": family}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "step    1/1" in result.stdout


@pytest.mark.parametrize(
    "flags", ["--device cpu --task dpo", "--device gpu --task dpo --lora 2", "--device gpu --task orpo"]
)
@pytest.mark.slow
def test_preferences_are_clean_under_sanitizers(make, tiny, monkeypatch, flags):
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
    write_preferences(tiny.folder / "pairs.bin", random_preferences(5))
    flags += " -e layers=1,channels=18,heads=3,vocab=65,context=16 -i pairs.bin -j pairs.bin -t 16 -b 3"
    flags += " --slice 3 --head-chunk 8 -x 2 -o run -y 1"
    trainer = make("build/sanitized/train_gpt2emu", **SANITIZED)
    tiny(f"{flags} --stop-at 1", trainer=trainer)
    assert tiny(flags, trainer=trainer).of("step", "step") == [2]
