"""--self-test, and the forms of it that start a GPU run."""

import os
import re
import subprocess

import pytest

from tests.conftest import CPU_FLAGS, FAMILIES, OTHER_MFMAS, ROOT, slow_except

OPERATIONS = re.findall(r"X\((\w+), \w+\)", (ROOT / "llmc/ops.h").read_text())
ONE_STEP = ["-x", "1", "-b", "1", "-t", "8", "-m", "0", "-s", "0"]
BRIEF = {"LLMHIP_BRIEF_SELF_TEST": "1"}


@pytest.fixture
def run(tmp_path):
    def start(binary, *flags, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLMHIP_")}
        environment |= {"LLMHIP_SYSROOT": str(tmp_path / "no machine"), **variables}
        return subprocess.run([binary, *flags], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return start


@pytest.fixture
def stand_in(make):
    return {"LD_LIBRARY_PATH": str(make("build/stand_in/libamdhip64.so").parent)}


def rows(result, verdict):
    return set(re.findall(rf"^(\w+) +(bf16|fp32) .* {verdict}$", result.stdout, re.MULTILINE))


def every_row():
    assert len(OPERATIONS) >= 12
    return {(operation, precision) for operation in OPERATIONS for precision in ("bf16", "fp32")}


@pytest.mark.parametrize("family", slow_except(FAMILIES + OTHER_MFMAS, "gfx942"))
def test_every_operation_passes_with_no_files(make, run, tmp_path, family):
    result = run(make("build/train_gpt2emu"), "--self-test", LLMHIP_EMU_ARCH=family)
    assert result.returncode == 0, result.stdout + result.stderr
    assert rows(result, "ok") == every_row()
    assert f"target:    {family}" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("units", [1, 48, 304])
def test_it_launches_every_kernel_in_the_binary_even_without_atomics(make, run, stand_in, tmp_path, units):
    spy = tmp_path / "spy.so"
    source = ROOT / "tests/kernels/unlaunched_kernels.c"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", spy], check=True)
    card = {"LLMHIP_STAND_IN_DEVICES": f"units={units},atomics=0", "LD_PRELOAD": str(spy)}
    lines = run(make("build/train_gpt2amd"), "--self-test", **stand_in, **card).stderr.splitlines()
    assert len(lines) > 50
    assert [line for line in lines if not line.startswith("launched ")] == []


def test_a_gpu_that_computes_nothing_fails_every_case(make, run, stand_in):
    trainer = make("build/train_gpt2amd")
    result = run(trainer, "--self-test", LLMHIP_STAND_IN_DEVICES="name=Card\x1b[2J", **stand_in)
    assert result.returncode == 1
    assert rows(result, "OFF") == every_row()
    cases = sum(map(int, re.findall(r"^\w+ +(?:bf16|fp32) +(\d+)", result.stdout, re.MULTILINE)))
    assert f"FAILED: {cases} cases" in result.stdout
    for line in (r"device:    Card\x1b[2J", "target:    gfx1100", "runtime:   HIP 6.2.0"):
        assert line in result.stdout

    for precision in ("bf16", "fp32"):
        result = run(trainer, *ONE_STEP, "--precision", precision, **stand_in)
        assert result.returncode == 3
        assert f"embedding_forward in {precision}" in result.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "operations"),
    [
        ("row() % 2 * 8 + row() / 2", "row()", ("linear", "adapter", "attention")),
        ("? mine : other", "? other : mine", ("attention",)),
    ],
    ids=["operand rows", "accumulator to operand"],
)
def test_a_wrong_lane_mapping_is_caught_by_both_forms(plant, run, right, wrong, operations):
    trainer = plant("train_gpt2emu", "gfx1100", "arch/gfx11_wmma.h", right, wrong, only="|".join(operations))
    result = run(trainer, "--self-test")
    assert result.returncode == 1
    spoiled = {name for name in OPERATIONS if name.startswith(operations)}
    spoiled.remove("attention_decode")  # which uses no matrix instruction
    assert rows(result, "OFF") == {(name, "bf16") for name in spoiled}
    assert "Kernels: attention_forward, attention_query_gradient" in result.stdout

    result = run(trainer, *ONE_STEP, **BRIEF)
    assert result.returncode == 3
    assert result.stderr.startswith(operations[0])
    assert "--precision fp32" in result.stderr
    assert "step " not in result.stdout
    assert run(trainer, *ONE_STEP, "--precision", "fp32", **BRIEF).returncode == 0

    result = run(trainer, *ONE_STEP, LLMHIP_SKIP_SELF_TEST="1")
    assert "LLMHIP_SKIP_SELF_TEST is set" in result.stdout
    assert "step    1/1" in result.stdout


def test_a_new_build_is_checked_in_every_kernel_until_it_passes(make, plant, run, tile_cache):
    right = make("build/train_gpt2emu")
    checked = ["every kernel was checked" in run(right, *ONE_STEP).stdout for _ in range(2)]
    assert checked == [True, False]

    wrong = plant("train_gpt2emu", "gfx1100", "embedding.hip", "*= op.scale", "*= 2 * op.scale")
    assert run(wrong, *ONE_STEP, **BRIEF).returncode == 0  # so the brief form alone is not enough
    for _ in range(2):
        result = run(wrong, *ONE_STEP)
        assert (result.returncode, result.stdout.count("step ")) == (3, 0)
        assert result.stderr.startswith("embedding_")


def test_with_no_gpu_the_cpu_is_checked_only_if_asked(make, run):
    result = run(make("build/train_gpt2"), "--self-test")
    assert (result.returncode, result.stdout) == (3, "")
    assert "No GPU was found" in result.stderr
    result = run(make("build/train_gpt2"), "--self-test", "--device", "cpu")
    assert result.returncode == 0
    precisions = ["fp32", *["bf16"] * ("avx512_bf16" in CPU_FLAGS)]
    assert rows(result, "ok") == {(operation, each) for operation in OPERATIONS for each in precisions}
    errors = re.findall(r"^linear_\w+ +fp32 +\d+ +(\S+)", result.stdout, re.MULTILINE)
    assert any(map(float, errors)) or "device:    CPU (portable" in result.stdout  # two codes, not one twice
