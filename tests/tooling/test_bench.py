"""The benchmarks, on a toy model."""

import math
import os
import subprocess
import sys

import pytest

from dev.bench.muon import Run
from tests.conftest import ROOT
from tests.support.families import save_family

pytestmark = pytest.mark.slow

TOY = ["--model=layers=1,channels=32,heads=2,vocab=100,context=16", "--shapes=2x16", "--rounds=1"]


def run_module(*arguments):
    environment = os.environ | {"LLMHIP_EMU_ARCH": "gfx942", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def bench_tables(make, *arguments):
    """The rows of each table, as lists of words."""
    result = run_module("dev.bench", make("train_gpt2"), *TOY, *arguments)
    assert result.returncode == 0, result.stderr
    tables = result.stdout.replace(",", "").split("\n\n")[1:]
    return [[line.split() for line in table.splitlines()[1:]] for table in tables]


def assert_ratio(printed, ours, theirs):
    """Rates are printed to a tenth and ratios to a hundredth."""
    ratio, ours, theirs = float(printed.rstrip("x")), float(ours), float(theirs)
    assert (ratio - 0.005) * (theirs - 0.05) <= ours + 0.05
    assert (ratio + 0.005) * (theirs + 0.05) >= ours - 0.05


@pytest.mark.parametrize(("part", "peer"), [("step", "PyTorch"), ("sampling", "Transformers")])
def test_bench_gives_each_contender_its_own_figures(make, part, peer):
    gemms, (ours, theirs, verdict) = bench_tables(make, f"--parts={part}", "--modes=eager")
    rates = {" ".join(row): float(row[-3 if row[-1] == "below" else -1]) for row in gemms[1:]}
    assert (gemms[0][0], len(rates)) == ("llmhip", 2)
    assert [rate for row, rate in rates.items() if row.endswith("used below")] == [max(rates.values())]
    assert verdict[-1] == theirs[-2]
    assert (ours[0], theirs[0]) == ("llmhip", peer)
    assert_ratio(theirs[-2], ours[-5], theirs[-5])
    assert 0 < int(ours[-1]) < 100 < int(theirs[-1])  # MiB: importing torch alone takes more


def test_bench_has_the_three_products_of_every_linear_layer(make):
    _, rows = bench_tables(make, "--parts=products", "--rounds=2")
    operations = "linear_forward", "linear_backward_input", "linear_backward_weight"
    shapes = "32x32x96", "32x32x32", "32x32x128", "32x128x32"  # the head has the shape of the MLP's first
    assert sorted(row[:2] for row in rows) == sorted([name, shape] for name in operations for shape in shapes)
    for _, _, ours, theirs, ratio in rows:
        assert_ratio(ratio, ours, theirs)


@pytest.mark.parametrize(("part", "contenders"), [("generate", 3), ("eval", 2), ("lora", 2)])
def test_bench_times_a_pretrained_model(make, tmp_path, part, contenders):
    save_family(tmp_path, "llama")
    *_, (ours, *others, verdict) = bench_tables(
        make, f"--parts={part}", f"--pretrained={tmp_path}", "--modes=eager"
    )
    assert len(others) + 1 >= contenders  # llama.cpp joins in if it is installed
    for theirs in others:
        assert_ratio(theirs[-2], ours[-5], theirs[-5])
    assert verdict[-1] in [row[-2] for row in others if not row[0].startswith("llmhip")]


def test_a_run_reaches_a_loss_at_the_first_validation_that_meets_it():
    steps = [{"event": "step", "step": step, "ms": 1000 * step} for step in range(1, 7)]
    validations = [{"event": "val", "step": 2 * i, "loss": loss} for i, loss in enumerate([5, 3, 2, 2.5])]
    run = Run(steps + validations)
    assert (run.steps_to(2.6), run.seconds_to(2.6), run.final_loss) == (4, 10, 2.5)
    assert run.steps_to(1) == run.seconds_to(1) == math.inf


def test_the_muon_experiment_runs_each_optimizers_best_rate_on_every_seed(make, tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be " * 500)
    model = "--model=layers=1,channels=32,heads=2,vocab=257,context=8"
    grid = "--steps=40", "--batch-size=2", "--loss=3", "--seeds=2", "--rates", "1e-6", "1e-2"
    result = run_module("dev.bench.muon", make("train_gpt2"), tmp_path / "text.txt", model, *grid)
    assert result.returncode == 0, result.stderr
    for optimizer in ("adamw", "muon"):
        rows = (line.split()[1:] for line in result.stdout.splitlines() if line.startswith(optimizer))
        too_slow, first, second, mean = rows
        assert too_slow[:3] == ["1e-06", "1", "inf"]
        assert (first[:2], second[:2], mean[0]) == (["0.01", "1"], ["0.01", "2"], "0.01")
        assert int(mean[1]) == round((int(first[2]) + int(second[2])) / 2)
