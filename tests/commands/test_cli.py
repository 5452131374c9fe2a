import errno
import re
import subprocess
import sys

import pytest

from tests.support.helpers import llmhip


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "llmhip", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "prepare" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "torch", "tiktoken", "huggingface_hub", "matplotlib"}


def test_prepare_and_convert_do_not_import_torch():
    code = "import sys, llmhip._prepare, llmhip._models.conversion; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    "command",
    [
        "prepare a.txt -o out --val-fraction 1",
        "prepare a.txt -o out --val-fraction nan",
        "prepare a.txt -o out --encoding rot13",
        "convert a b --precision fp16",
        "parity --device cuda",
        "parity --steps 0",
        "parity --plot result.doc",
    ],
)
def test_a_bad_value_is_a_usage_error_that_names_its_option(command):
    words = command.split()
    assert f"'{words[-2]}'" in llmhip(*words, status=2)


def test_a_forbidden_file_is_not_called_a_wrong_path(monkeypatch):
    def refuse(path):  # root, which CI may be, can open any real file
        raise PermissionError(errno.EACCES, "Permission denied", path)

    monkeypatch.setattr("llmhip._use.inspection.describe", refuse)
    assert "run: Permission denied. Change its permissions" in llmhip("inspect", "run", status=1)


def test_the_help_of_train_has_its_options_in_groups():
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n?)+)", llmhip("train", "--help"), re.MULTILINE))
    listed = {
        heading: re.findall(r"^  (?:-\w+, )?(--[\w-]+)", text, re.M) for heading, text in sections.items()
    }
    assert {"--seed", "--schedule", "--weight-decay"} < set(listed["Learning"])
    assert "--threads" in listed["Device"]
    assert listed["Help"] == ["--help"]
