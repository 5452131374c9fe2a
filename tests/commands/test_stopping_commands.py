"""Commands that are ended from outside: a closed terminal, or a scheduler's SIGTERM."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.conftest import ROOT

PROGRAM = [sys.executable, "-m", "llmhip"]
TRAIN = ["train", ROOT / "LICENSE", "--init", "layers=1,channels=8,heads=1,vocab=257", "-o", "run"]
TRAIN += ["-b", "1", "-t", "4", "--threads", "1", "-x", "1000000", "-n", "1000000", "-v", "5", "-m", "1"]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.chdir(tmp_path)


def wait_until(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def steps_logged():
    return Path("run/events.log").read_text().count('"event": "step"')


@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_saves_the_run_or_under_nohup_lets_it_go_on(nohup):
    ours, theirs = pty.openpty()
    action = signal.SIG_IGN if nohup else signal.SIG_DFL
    with subprocess.Popen(
        [*PROGRAM, *TRAIN],
        stdout=theirs,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, action),
    ) as job:
        os.close(theirs)
        shown = b""
        while b"step 5: validation" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
        job.send_signal(signal.SIGHUP)
        if nohup:
            later = steps_logged() + 1000  # more than the pipe from the trainer holds
            wait_until(lambda: steps_logged() > later, job)
            job.terminate()
        errors = job.stderr.read()
    assert (job.returncode, errors) == (128 + (signal.SIGTERM if nohup else signal.SIGHUP), b"")
    events = map(json.loads, Path("run/events.log").read_text().splitlines())
    (step,) = (event["step"] for event in events if event["event"] == "stopped")
    assert Path(f"run/DONE_{step:08d}").exists()


def test_sigterm_leaves_no_scratch_files():
    command = [*PROGRAM, "prepare", "-", "--task", "text", "--tokenizer", "bytes", "-o", "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as job:
        wait_until(lambda: list(Path("out").glob(".*/tokenizer.bin")), job)
        job.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert not Path("out").exists()
