"""What a release stored resumes to its losses, and samples and exports as it did. See released/record.py."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.commands.released import record
from tests.conftest import ROOT
from tests.support.helpers import llmhip

RELEASES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name.partition(".")[0])
def stored(request, make, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", record.COMMANDS)
def test_a_run_samples_exports_and_resumes(make, require_tool, stored, name):
    require_tool("mpirun")
    folder, trainer = Path.cwd(), make("build/train_gpt2")
    seen = record.observe(name, lambda command: record.run(command, folder, ROOT / "python", trainer), folder)
    assert seen.pop("losses") == pytest.approx(stored[name].pop("losses"), rel=1e-5)
    assert seen == stored[name]


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("again", ["", f"text.txt --init {record.TINY}"], ids=["as it was", "afresh"])
def test_a_run_that_never_trained_can(again):
    llmhip("train", *again.split(), "-x", 2, "-o", "untrained")
    assert sorted(path.name for path in Path("untrained").glob("*.bin*"))[-2:] == [
        "state_00000002_00000.bin",
        "tokenizer.bin",
    ]


@pytest.mark.usefixtures("stored")
def test_a_checkpoints_model_is_checked_by_its_state_file():
    path = Path("bytes/model_00000010.bin")
    llmhip("convert", path, "export")
    path.write_bytes(path.read_bytes()[:2000] + b"\1\2" + path.read_bytes()[2002:])
    assert "its checksum is wrong" in llmhip("convert", path, "again", status=1)


@pytest.mark.usefixtures("stored")
def test_shards_with_no_record_are_not_replaced():
    assert "no record" in llmhip("prepare", "text.txt", "--tokenizer", "bytes", "-o", "shards", status=1)
