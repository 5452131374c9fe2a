"""A bad step is skipped if that was asked for, and otherwise stops the run. It never reaches the weights."""

import subprocess

import numpy as np
import pytest

from llmhip._formats.model_file import write_model
from llmhip._formats.shards import write_shard
from tests.support.adapters import write_records
from tests.support.tiny_run import DataOrder, Reference

POISON = 256


@pytest.mark.parametrize(("flag", "column", "cause"), [("-sl", 0, "loss"), ("-sg", 1, "grad")])
def test_an_update_above_the_z_score_is_left_out(tiny, flag, column, cause):
    reference, order = Reference(tiny.model, rate=1e-4), DataOrder(tiny.shards)
    seen, skipped = [], []
    for step in range(1, 171):
        loss = reference.loss([order.next()])
        loss.backward()
        seen.append(
            (loss.item(), sum(w.grad.square().sum() for w in reference.weights.values()).sqrt().item())
        )
        window = np.array(seen[-128:])[:, column]
        if step > 128 and (window[-1] - window.mean()) / window.std() > 0.5:
            skipped.append(step)
            reference.optimizer.adamw.zero_grad()
            for state in reference.optimizer.adamw.state.values():
                state["step"] += 1  # as in llm.c
        else:
            reference.optimizer.step()
    result = tiny(f"-x 170 -l 1e-4 {flag} 0.5")
    assert (result.of("skipped", "step"), set(result.of("skipped", "cause"))) == (skipped, {cause})
    assert result.losses == pytest.approx([loss for loss, _ in seen], rel=1e-4)


@pytest.fixture
def poisoned(tiny):
    """The third batch has a token whose embedding overflows. As an output it is too unlikely to matter."""
    tiny.model.weights["wte"][POISON, :2] = 3e38
    tiny.model.weights["lnfw"][:2], tiny.model.weights["lnfb"][:2] = 0, -1e-30
    write_model(tiny.folder / "model.bin", tiny.model, "fp32")
    order = DataOrder(tiny.shards)
    for tokens in tiny.shards:
        tokens[tokens == POISON] = 0
    [order.next() for _ in range(3)][-1][3] = POISON
    for index, tokens in enumerate(tiny.shards):
        write_shard(tiny.folder / f"train_{index}.bin", tokens)
    return tiny


@pytest.mark.parametrize("trainer", ["train_gpt2", "train_gpt2emu"])
def test_a_loss_that_is_not_finite_stops_the_run(make, poisoned, trainer):
    result = poisoned("-x 5 -l 0 -n 1 -o run", status=1, trainer=make(f"build/{trainer}"))
    assert "step 3: the loss is " in result.stderr
    assert "the weight wte holds 3" in result.stderr
    assert [name for name in poisoned.names("run") if "DONE" in name] == ["DONE_00000001", "DONE_00000002"]


@pytest.mark.parametrize("flag", ["-sl", "-sg"])
def test_or_is_skipped(poisoned, flag):
    result = poisoned(f"-x 3 -l 0 -n 1 {flag} 3 -o run")
    assert (result.of("skipped", "step"), result.losses[2]) == ([3], None)
    before, after = (
        np.fromfile(poisoned.folder / f"run/state_{step:08}_00000.bin", np.uint8) for step in (2, 3)
    )
    arrays = slice(1024, 1024 + 3 * (len(poisoned.saved("run", 3)) - 1024))
    assert (after[arrays] == before[arrays]).all()
    command = [word for word in poisoned.command(f"-x 3 -l 0 {flag} 3") if word != "--json"]
    assert "\nskipping update due to loss z-score of nan\nstep    3/3 |" in subprocess.check_output(
        command, cwd=poisoned.folder, text=True
    )


@pytest.mark.parametrize(
    ("scales", "culprit"),
    [
        ({"fcw[1]": 1e12, "fcprojw[1]": 1e12, "ln2w[1]": 1e18}, "the output of block 1 holds"),
        ({"lnfw": 1e18, "fcprojw[1]": 1e-6, "fcw[1]": 1e6}, "the gradient of "),
    ],
)
def test_the_tensor_at_fault_is_named(tiny, scales, culprit):
    for name, scale in scales.items():
        tiny.model.weights[name] *= scale
    write_model(tiny.folder / "model.bin", tiny.model, "fp32")
    assert f"so the run has diverged: {culprit}" in tiny("-x 2", status=1).stderr


def test_skipping_does_not_go_on_forever(tiny):
    result = tiny("-x 500 -l 1e30 -sl 3", status=1)
    assert (len(result.of("skipped", "step")), "diverged" in result.stderr) == (100, True)


def test_rows_that_a_short_pass_left_unwritten_are_not_blamed(tiny, make):
    """The emulator leaves NaN in them."""
    for name, scale in {"lnfw": 1e18, "fcprojw[1]": 1e-6, "fcw[1]": 1e6}.items():
        tiny.model.weights[name] *= scale
    write_model(tiny.folder / "model.bin", tiny.model, "fp32")
    write_records(tiny.folder / "short.bin", [(np.arange(8), np.arange(8) > 0)])
    flags = "-i short.bin -b 1 -t 12 -x 2 --precision fp32"
    result = tiny(flags, status=1, trainer=make("build/train_gpt2emu"))
    assert "so the run has diverged: the gradient of " in result.stderr
