"""Shards that are one text: a pass scores every token once, and the loss is the mean over what is scored."""

import numpy as np
import pytest
import torch

from llmhip._formats.shards import stream_shard
from llmhip._parity import torch_model
from llmhip._parity.synthetic import random_tokens
from tests.support.tiny_run import TINY, Reference, T

DATA = "-i text_*.bin -j text_*.bin"


def save_text(tiny, sizes):
    tokens = random_tokens(TINY.vocab, sum(sizes), seed=5)
    for index, part in enumerate(np.split(tokens, np.cumsum(sizes)[:-1])):
        stream_shard(tiny.folder / f"text_{index}.bin", [part], one_text=True)
    return torch.tensor(tokens.astype(np.int64))


def row_losses(reference, tokens):
    """Each row's tokens' losses, with no padding anywhere."""
    rows = [tokens[first : first + T + 1] for first in range(0, len(tokens) - 1, T)]
    logits = (torch_model.forward(TINY, reference.weights, row[None, :-1]) for row in rows)
    return [torch_model.token_losses(each, row[1:]) for each, row in zip(logits, rows, strict=True)]


@pytest.mark.parametrize("sizes", [[2], [T + 1], [T + 2], [30, 1, 3, 70]], ids=str)
@pytest.mark.parametrize("flags", ["", "-b 5 --slice 1", "-m 99"])
def test_validation_scores_every_token_once(tiny, sizes, flags):
    expected = torch.cat(row_losses(Reference(tiny.model), save_text(tiny, sizes))).mean().item()
    command = tiny.command(f"{DATA} -x 0 {flags}")
    del command[command.index("-m") : command.index("-m") + 2]
    assert tiny.run(command).of("val", "loss") == pytest.approx([expected], rel=1e-5)


def test_a_pass_takes_every_row_once_and_each_pass_and_seed_has_its_own_order(tiny):
    rows = [losses.mean().item() for losses in row_losses(Reference(tiny.model), save_text(tiny, [90, 107]))]
    passes = [tiny(f"{DATA} -b 1 -l 0 --epochs 2 --seed {seed}").losses for seed in (1, 2)]
    orders = [tuple(losses[first : first + len(rows)]) for losses in passes for first in (0, len(rows))]
    assert [len(losses) for losses in passes] == [2 * len(rows)] * 2
    assert len(set(orders)) == 4
    for order in orders:
        assert sorted(order) == pytest.approx(sorted(rows), rel=1e-5)


def test_steps_share_a_pass_evenly(tiny):
    """Nine rows in batches of four are three steps of three, not two of four and a noisy one."""
    rows = [
        losses.mean().item() for losses in row_losses(Reference(tiny.model), save_text(tiny, [9 * T + 1]))
    ]
    losses = tiny(f"{DATA} -b 4 -l 0").losses
    assert len(losses) == 3
    assert sum(losses) == pytest.approx(sum(rows) / 3, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        ("-b 6", {}),
        ("-b 6 --slice 2", {}),
        (f"-b 1 -d {6 * T}", {}),
        ("-b 3", {"ranks": 2}),
        ("-b 2 -z 1", {"ranks": 3}),
        ("-b 6 --precision fp32", {"trainer": "build/train_gpt2emu"}),
    ],
    ids=["whole", "slices", "batches", "ranks", "ZeRO", "GPU"],
)
def test_what_is_not_scored_adds_nothing_to_the_loss_or_the_gradient(make, require_tool, tiny, flags, how):
    require_tool("mpirun")
    tokens, reference, expected = save_text(tiny, [2 * T + 4]), Reference(tiny.model), []
    for _ in range(4):
        loss = torch.cat(row_losses(reference, tokens)).mean()
        loss.backward()
        expected += [loss.item(), reference.optimizer.step().item()]
    how = how | ({"trainer": make(how["trainer"])} if "trainer" in how else {})
    result = tiny(f"{DATA} -x 4 -m -1 -v 1 {flags}", **how)
    assert result.losses == pytest.approx(expected[::2], rel=1e-5)
    assert result.of("step", "norm") == pytest.approx(expected[1::2], rel=1e-4)
    assert result.of("val", "loss")[:4] == pytest.approx(expected[::2], rel=1e-5)


@pytest.mark.parametrize("batch", ["", "-b 4"])
def test_a_run_resumes_in_mid_pass_even_with_its_step_split_otherwise(tiny, batch):
    save_text(tiny, [200, 133])
    flags = f"{DATA} -d {4 * T} -x 30 -y 1"
    whole = tiny(f"{flags} -o whole").losses
    assert tiny(f"{flags} --stop-at 7 -o run").of("stopped", "step") == [7]
    resumed = tiny(f"{flags} {batch} -o run")
    assert resumed.losses == pytest.approx(whole[7:], rel=1e-5 if batch else 0, abs=0)
    assert "new order" not in resumed.notes
    assert "new order" in tiny(f"{flags} {batch} -x 31 --seed 1 -o run").notes


@pytest.mark.parametrize(("epochs", "steps"), [(1, 10), (0.1, 1), (0.25, 3), (2.5, 25), (1e-9, 1)])
def test_epochs_may_be_a_fraction(tiny, epochs, steps):
    save_text(tiny, [19 * T])
    assert tiny(f"{DATA} --epochs {epochs}").of("start", "steps") == [steps]
