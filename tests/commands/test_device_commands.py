"""`llmhip self-test` and `llmhip bench`."""

import getpass
import json
import re
import socket
import subprocess
import sys

import pytest

from tests.support.helpers import llmhip

TINY = ["--model", "layers=1,channels=64,heads=1,vocab=257,context=32", "-b", "2", "-t", "32"]


@pytest.fixture
def cpu(make, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLMHIP_SYSROOT", str(tmp_path))
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))


@pytest.fixture
def card(cpu, make, monkeypatch):
    """An RX 7900 XTX that computes nothing."""
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2amd")))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(make("build/stand_in/libamdhip64.so").parent))
    monkeypatch.setenv("LLMHIP_STAND_IN_DEVICES", "units=48,name=Card\x1b[2J")


def self_test(*options):
    command = [sys.executable, "-m", "llmhip", "self-test", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_self_test_checks_the_cpu_of_a_machine_with_no_gpu(cpu):
    result = self_test()
    assert result.returncode == 0
    assert "Passed: every kernel agrees with the portable code" in result.stdout


def test_a_wrong_card_fails_the_self_test_and_is_not_timed(card):
    result = self_test("--device", "gpu")
    assert result.returncode == 1
    assert "FAILED" in result.stdout
    assert "disagrees with the CPU" in llmhip("bench", *TINY, "--device", "gpu", status=3)


def test_bench_on_the_cpu_accounts_for_the_whole_step_and_leaves_nothing(cpu, tmp_path):
    report = json.loads(llmhip("bench", *TINY, "--json"))
    assert report["range"][0] <= report["tokens_per_second"] <= report["range"][1]
    assert sum(row["percent"] for row in report["operations"]) == pytest.approx(100, abs=0.01)
    assert {"64x64x192", "64x64x256", "64x256x64"} < {row["shape"] for row in report["operations"]}
    assert "There is no roofline" in llmhip("bench", *TINY)
    assert not list(tmp_path.iterdir())


def test_a_cards_report_has_its_roofline_and_nothing_personal(card, monkeypatch):
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
    text = llmhip("bench", *TINY, "--device", "gpu")
    assert "gfx1100, 48 multiprocessors" in text
    assert "bandwidth for: RX 7900 XTX" in text
    assert re.search(r"^attention_forward +[\d.]+% +[\d,]+ +[\d,]+ +\d+%$", text, re.MULTILINE)
    assert len(text.splitlines()) < 40
    words = re.split(r"[\s,;]+", text)
    assert {word for word in words if "/" in word} == {"tokens/s:", "GFLOP/s", "GB/s"}
    assert not {getpass.getuser(), socket.gethostname()} & set(words)
    assert "\x1b" not in text


def test_bench_takes_no_file(cpu):
    assert "is not a model's shape" in llmhip("bench", "--model", "my/model", status=2)
