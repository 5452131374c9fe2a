"""The trainer's HellaSwag score against PyTorch's, at any batch size."""

import subprocess

import numpy as np
import pytest
import torch

from llmhip._parity import torch_model
from tests.support.tiny_run import TINY, Reference, eval_file

FLAGS = "-x 0 -h 1 --hellaswag eval.bin"


def write_examples(tiny, T):
    """Returns how many PyTorch gets right, which is all but every third."""
    generator, weights, examples = np.random.default_rng(0), Reference(tiny.model).weights, []
    for index in range(22):
        context, *endings = (
            generator.integers(257, size=generator.integers(1, 5)).tolist() for _ in range(5)
        )
        losses = []
        for ending in endings:
            tokens = torch.tensor([(context + ending)[-T:]])
            logits = torch_model.forward(TINY, weights, tokens[:, :-1])
            losses.append(torch_model.token_losses(logits, tokens[:, 1:])[-len(ending) :].mean().item())
        examples.append(((np.argmin(losses) + (index % 3 == 2)) % 4, context, *endings))
    (tiny.folder / "eval.bin").write_bytes(eval_file(examples))
    return 15


def test_the_files_written_here_are_llm_cs():
    words = np.frombuffer(eval_file([(2, [10, 11], [20], [21, 22], [23], [24])]), np.uint16, offset=1024)
    assert words.tolist() == [65535, 34, 0, 2, 4, 2, 10, 11, 1, 20, 2, 21, 22, 1, 23, 1, 24]


@pytest.mark.parametrize(("B", "T"), [(1, 12), (3, 12), (4, 8), (7, 5), (100, 12)])
def test_any_batch(tiny, B, T):
    correct = write_examples(tiny, T)
    assert tiny(f"{FLAGS} -b {B} -t {T}").events[-2] == {
        "event": "hellaswag",
        "step": 0,
        "correct": correct,
        "total": 22,
    }


def test_under_the_emulator_and_over_ranks(make, require_tool, tiny):
    require_tool("mpirun")
    correct = write_examples(tiny, 12)
    result = tiny(f"{FLAGS} -b 5 -t 12 --precision fp32", ranks=3, trainer=make("build/train_gpt2emu"))
    assert result.of("hellaswag", "correct") == [correct]


def test_its_lines_and_their_steps_are_llm_cs(tiny):
    write_examples(tiny, 8)
    path = tiny.folder / "dev/data/hellaswag/hellaswag_val.bin"
    assert "hellaswag_val.bin is not there" in tiny("-x 1 -h 1").notes
    path.parent.mkdir(parents=True)
    (tiny.folder / "eval.bin").rename(path)
    command = [word for word in tiny.command("-x 5 -v 2 -l 0 -h 1 -o run") if word != "--json"]
    assert (
        subprocess.check_output(command, cwd=tiny.folder, text=True).count("\nHellaSwag: 15/22 = 0.681818\n")
        == 3
    )
    log = (tiny.folder / "run/main.log").read_text().splitlines()
    assert [line for line in log if "eval" in line] == [f"s:{step} eval:0.6818" for step in (2, 4, 5)]


def test_it_leaves_training_alone(tiny):
    write_examples(tiny, 8)
    assert tiny(f"{FLAGS} -x 4 -v 1").losses == tiny("-x 4").losses


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ((4, [1], [1], [1], [1], [1]), "example 0 is damaged"),
        ((0, [], [1], [1], [1], [1]), "example 0 is damaged"),
        ((0, [1], [1], [257], [1], [1]), "example 0 has the token id 257"),
        ((0, [1], [1] * 8, [1], [1], [1]), "example 0 has an ending of 8 tokens, too many for -t 8"),
    ],
)
def test_bad_examples(tiny, example, message):
    (tiny.folder / "eval.bin").write_bytes(eval_file([example]))
    assert f"eval.bin: {message}" in tiny(FLAGS, status=1).stderr
