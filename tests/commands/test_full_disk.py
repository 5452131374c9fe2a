"""A write that finds no room names its destination and the way out. A limit on file size fails it as a full
disk does, and needs no privileges."""

import errno
import resource
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import llmhip as api
from llmhip._base.files import staging
from llmhip._train.launch import Launcher
from llmhip._trainer import run_events
from tests.conftest import ROOT
from tests.support.helpers import llmhip
from tests.support.preparing import write

TINY = "layers=1,channels=8,heads=1,vocab=257,context=16"
TRAIN = ["train", "s.txt", "--init", TINY, "--threads", 1]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)
    write({"s.txt": (ROOT / "LICENSE").read_text() * 4})


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_each_command_names_its_destination_and_leaves_nothing():
    llmhip(*TRAIN, "-x", 2, "-o", "run")
    llmhip("convert", "run", "folder"), llmhip("plot", "run", "-o", "first.png")  # which fills a font cache
    files = sorted(Path().rglob("*"))
    for command, size, destination in [
        ("convert run out", 5000, "out"),
        ("convert run out.bin", 5000, "out.bin"),
        ("convert run out.safetensors", 5000, "out.safetensors"),
        ("convert run out.gguf", 12000, "out.gguf"),
        ("plot run -o out.png", 5000, "out.png"),
        ("prepare s.txt --tokenizer bytes -o out", 5000, "out"),
        ("train s.txt --init run -o out", 10, "out/settings.yaml"),
        ("train s.txt --init run -o out", 5000, "out/init"),
        (f"train s.txt --init {TINY} -o out", 5000, "out/data"),
        ("eval folder s.txt", 5000, tempfile.gettempdir()),
    ]:
        with files_of_at_most(size):
            output = llmhip(*command.split(), status=1)
        assert f"error: {destination}: cannot be written: File too large. Raise the limit" in output
        assert sorted(Path().rglob("*")) == files, command


@pytest.mark.parametrize(("flags", "log"), [([], "events.log"), (["--tensorboard"], "tensorboard")])
def test_a_log_that_finds_no_room_stops_the_run_and_saves_it(flags, log):
    with files_of_at_most(100_000):
        output = llmhip(*TRAIN, "-x", 10**6, "-v", 10**6, "-n", 10**6, *flags, "-o", "run", status=1)
    assert f"error: run/{log}: cannot be written" in output
    assert list(Path("run").glob("DONE_*"))


def test_the_trainers_message_needs_no_room():
    script = "import sys; sys.stderr.write('x' * 10**6 + '\\nerror: run/best.bin: no room'); sys.exit(1)"
    command = [sys.executable, "-c", script]  # with more to say than a pipe holds
    for run in (run_events, lambda command: Launcher(print).run_together([command])):
        with files_of_at_most(0), pytest.raises(api.UserError, match=r"^run/best\.bin: no room"):
            run(command)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_the_name_is_the_users_and_not_that_of_the_scratch(number):
    with (
        pytest.raises(api.UserError, match=r"^run/model: cannot be written: .*Free some space"),
        staging(Path("run")) as outer,
        staging(outer, "model"),
    ):
        raise OSError(number, "No room")
