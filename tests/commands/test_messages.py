"""Messages that once misled a new user."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from llmhip._base.long_flags import LONG_FLAGS, with_long_flags
from llmhip._settings import TABLE
from tests.conftest import ROOT
from tests.support.helpers import llmhip, transformers_model

TINY = "layers=1,channels=16,heads=2,vocab=257,context=16"
TRAIN = ["train", "a.txt", "--init", TINY, "--threads", 1, "-o", "run"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text((ROOT / "LICENSE").read_text())


@pytest.mark.parametrize("error", [ConnectionError, huggingface_hub.errors.RepositoryNotFoundError])
@pytest.mark.parametrize("command", ["chat {}", "plan {}", "convert {} out", "train a.txt -o new --init {}"])
def test_a_missing_folder_is_named_before_the_hub_is(monkeypatch, command, error):
    def refuse(*_, **__):
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    first, second = llmhip(*command.format("runs/one").split(), status=1).splitlines()
    assert first == "error: runs/one: no such file or folder here. Check the path."
    assert second.startswith("If you meant a hub name")


def test_a_refusal_by_the_hub_is_not_called_a_wrong_path(monkeypatch):
    denied = OSError()
    denied.response, denied.server_message = SimpleNamespace(status_code=403), "Not in your region"

    def refuse(*_, **__):
        raise FileNotFoundError from denied

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    said = llmhip("plan", "owner/model", status=1)
    assert said.startswith("error: owner/model: the hub refused to supply it (403: Not in your region).")
    assert llmhip("plan", "gpt2", status=1).startswith("error: gpt2: the download failed.")
    assert llmhip("plan", "rn", status=1).startswith("error: rn: no such file or folder here.")


@pytest.mark.parametrize(("exists", "fate"), [(False, "was removed again"), (True, "is left as it was")])
def test_a_refused_start_says_what_became_of_the_files_that_it_named(exists, fate):
    if exists:
        Path("run").mkdir()
    said = llmhip(*TRAIN, "--batch-size", 2, "--tokens-per-step", 7, status=2)
    assert re.search(rf"run/data/train.*Training did not start, so the folder run {fate}\.", said, re.S)
    assert "error: --tokens-per-step 7: " in said
    assert "(--batch-size 2 --seq-len 16)" in said
    assert Path("run").exists() == exists


def test_a_resumed_run_speaks_of_the_options_that_were_typed():
    llmhip(*TRAIN, "--steps", 1, "--batch-size", 2, "--accumulate", 2)
    assert "keeps its earlier --accumulate." in llmhip(*TRAIN, "--accumulate", 3)
    assert "as in --accumulate 1." in llmhip(*TRAIN, "--batch-size", 3, "--steps", 2, status=2)
    said = llmhip(*TRAIN, "--batch-size", 3, "--steps", 2, "--accumulate", 1)
    assert "--steps was 1, and is now 2" in said
    assert not re.search(r" -[a-z]\b", said)


def test_a_run_that_is_made_longer_does_not_announce_its_first_rate():
    assert "at a learning rate of 0.002;" in llmhip(*TRAIN, "--steps", 2, "--learning-rate", 0.002)
    assert "at a learning rate of" not in llmhip(*TRAIN, "--steps", 4)


@pytest.mark.parametrize(("share", "warns"), [(0.95, True), (1.0, False)])
def test_a_disk_that_the_checkpoints_would_fill_is_named_at_the_start(monkeypatch, share, warns):
    """Two are kept, and a third is written before the oldest goes."""
    flags = ["--init", "layers=1,channels=128,heads=2,vocab=384,context=16", "--steps", 4, "-n", 1]
    llmhip(*TRAIN, *flags, "-o", "measured")
    one = sum(file.stat().st_size for file in Path("measured").glob("*_00000004*"))
    best = Path("measured/best.bin").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=(3 * one + best) * share))
    assert ("training stops when it is full" in llmhip(*TRAIN, *flags).partition("step 1/4")[0]) == warns


def test_every_short_flag_but_the_folders_is_spelled_out():
    spelled = dict(row.spellings for name, row in TABLE.items() if row.spellings[1:] and name != "out")
    assert spelled | {"-e": "--init"} == LONG_FLAGS


@pytest.mark.parametrize(
    "message",
    ['See "dmesg | grep -e kfd".', "Start them with mpirun -n 2.", "a-b/x -b.bin: holds -1 of -d12."],
)
def test_names_and_the_flags_of_other_programs_are_not_reworded(message):
    assert with_long_flags(f"{message} Lower -l.") == f"{message} Lower --learning-rate."


def test_train_can_dump_its_first_step_and_no_later_one():
    llmhip(*TRAIN, "--steps", 1, "--dump-state", "first.bin")
    assert Path("first.bin").exists()
    assert "this run resumes" in llmhip(*TRAIN, "--steps", 2, "--dump-state", "second.bin", status=2)


def test_train_and_convert_count_parameters_as_transformers_does():
    model = transformers_model(vocab_size=257)
    model.save_pretrained("start")
    said = llmhip("train", "a.txt", "--init", "start", "--steps", 1, "--threads", 1, "-o", "run")
    said += llmhip("convert", "run", "export")
    assert re.findall(r"([\d,]+) parameters", said) == [f"{model.num_parameters():,}"] * 3
    events = map(json.loads, Path("run/events.log").read_text().splitlines())
    assert [each["trained_parameters"] for each in events if each["event"] == "start"] == [
        model.num_parameters()
    ]


@pytest.mark.parametrize(
    ("resume", "advice"), [("1", "without --stop-at"), ("0", "with -y 1, and without --stop-at")]
)
def test_a_stopped_trainer_advises_only_what_its_command_lacks(resume, advice):
    flags = ["-e", TINY, "-i", "data/train_*.bin", "-x", "2", "--stop-at", "1", "-s", "0", "-o", "run"]
    llmhip("prepare", "a.txt", "--tokenizer", "bytes", "-o", "data")
    said = subprocess.check_output([os.environ["LLMHIP_TRAINER"], *flags, "-y", resume], text=True)
    assert f"run the same command {advice}." in said
