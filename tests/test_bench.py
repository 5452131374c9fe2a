"""The benchmark and the GPU check, on a toy model and the emulator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOY = ["--model=layers=1,channels=32,heads=2,vocab=100,context=16", "--shapes=2x16", "--rounds=1"]


def run_module(*arguments):
    environment = os.environ | {"LLMHIP_EMU_ARCH": "gfx942", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_bench_gives_each_contender_its_own_figures(make):
    result = run_module("dev.bench", make("train_gpt2"), *TOY, "--modes=eager")
    assert result.returncode == 0, result.stderr
    ours, theirs = (line.replace(",", "").split()[-5:] for line in result.stdout.splitlines()[-2:])
    assert float(theirs[3].rstrip("x")) == pytest.approx(int(ours[0]) / int(theirs[0]), rel=0.01, abs=0.01)
    assert 0 < int(ours[4]) < 100 < int(theirs[4])  # MiB: importing torch alone takes more


def test_gpu_check_runs_every_check_and_says_that_torch_has_no_gpu(make):
    binaries = make("train_gpt2emu"), make("build/op_server_emu")
    result = run_module("dev.gpu_check", *binaries, "-k", "global_norm", *TOY)
    assert result.returncode == 1
    assert "cannot see a GPU" in result.stdout
    outcomes = re.findall(r"(ok|FAILED) +\d+ s$", result.stdout, re.MULTILINE)
    assert outcomes == ["ok", "ok", "ok", "ok", "FAILED"], result.stdout + result.stderr
