"""Settings files, and the settings that `llmhip train` chooses."""

import itertools
from pathlib import Path
from typing import get_args

import pytest

from llmhip import UserError
from llmhip._base.tasks import TaskName
from llmhip._cli.config import read_config
from llmhip._cli.train import train
from llmhip._tasks import TASKS, Start
from llmhip._train.recipe import defaults

YAML = """inputs: [a.txt, b/]
init: gpt2
steps: 10
learning_rate: 1e-4
column: no
warmup: 2
tensorboard: true
"""
TOML = """inputs = ["a.txt", "b/"]
init = "gpt2"
steps = 10
learning_rate = 1e-4
column = "no"
warmup = 2
tensorboard = true
"""
SETTINGS = {"inputs": ["a.txt", "b/"], "init": "gpt2", "steps": 10, "learning_rate": 0.0001, "column": "no"}
SETTINGS |= {"warmup": 2, "tensorboard": True}


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(folder / name, train)


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.YML", YAML), ("a.toml", TOML)])
@pytest.mark.parametrize(
    "save",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("learning_rate", "Learning-Rate"),
        lambda text: "# Über\n\n" + text.strip(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, text, save):
    assert read(tmp_path, name, save(text)) == SETTINGS


def test_yaml_values_mean_what_they_would_on_the_command_line(tmp_path):
    settings = read(
        tmp_path, "a.yaml", "inputs: ~/notes\nsteps: 010\ncolumn: 1.10\nseq_len:\nout: 2024-01-02"
    )
    assert settings == {
        "inputs": [f"{Path.home()}/notes"], "steps": 10, "column": "1.10", "out": Path("2024-01-02")
    }  # fmt: skip
    assert read(tmp_path, "a.yaml", "# nothing yet\n") == {}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "steps: 1\nlerning_rate: 1", "line 2: .* lerning_rate. Did you mean learning_rate?"),
        ("a.toml", "weight_decy = 1", "Did you mean weight_decay?"),
        ("a.toml", "lr = 1", "Did you mean learning_rate?"),
        ("a.toml", "[zzz]\nsteps = 1", "The settings are inputs, out, init"),
        ("a.yaml", "steps: 1\nSteps: 2", "line 2: Steps is set twice"),
        ("a.toml", "steps = 2.5", "steps: '2.5' is not a valid integer"),
        ("a.toml", "batch_size = true", "batch_size: 'True' is not a valid integer"),
        ("a.yaml", "learning_rate: 0,001", "line 1: learning_rate: '0,001' is not a valid float"),
        ("a.yaml", "device: cuda", "must be auto, cpu"),
        ("a.yaml", "template: {prompt}", "in quotes"),
        ("a.yaml", "inputs: &a [*a]", "takes a single value"),
        ("a.yaml", 'out: "a\\0"', "NUL"),
        ("a.yaml", "steps:10", "a space after the colon"),
        ("a.yaml", "steps: 1\n\tinit: a", "line 2: is not YAML"),
        ("a.toml", "init = gpt2", "is not TOML: .*line 1"),
        ("a.toml", "steps = 1".encode("utf-16"), "is not UTF-8"),
        ("a.ini", "", "must end in .yaml"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "given", [{}, {"batch_size": 3}, {"seq_len": 10}, {"gpus": 3}, {"batch_size": 2, "seq_len": 5, "gpus": 2}]
)
def test_chosen_steps_see_every_token_and_all_of_validation_is_scored(given):
    sizes = [21, 22, 64, 65, 257, 1000, 4096, 4097, 10**6, 10**10]
    for train_tokens, val_tokens, context in itertools.product(sizes, sizes, [10, 100, 2048]):
        chosen = defaults(TASKS["text"], given, Start(10**8, context, True), train_tokens, val_tokens) | given
        batch = chosen["batch_size"] * chosen["seq_len"] * given.get("gpus", 1)
        assert batch < train_tokens
        assert chosen["steps"] * chosen.get("tokens_per_step", batch) >= train_tokens - 1
        assert chosen["val_batches"] == -1
        assert chosen["seq_len"] <= context
        assert chosen.get("tokens_per_step", batch) % batch == 0
        assert chosen["warmup"] < chosen["steps"]


def test_a_large_batch_on_small_data_does_not_cut_it_into_single_tokens():
    assert defaults(TASKS["text"], {"batch_size": 90}, Start(10**8, 2048, True), 1000, 100)["seq_len"] == 64


def test_each_name_of_a_task_has_its_object():
    assert list(TASKS) == list(get_args(TaskName))


def test_ten_billion_tokens_from_scratch_get_llm_cs_recipe():
    chosen = defaults(TASKS["text"], {}, Start(124_475_904, 1024, pretrained=False), 10**10, 10**8)
    recipe = {"seq_len": 1024, "tokens_per_step": 524288, "learning_rate": 6e-4, "warmup": 700}
    assert recipe.items() <= chosen.items()
    assert chosen["steps"] == 10**10 // 524288 + 1
