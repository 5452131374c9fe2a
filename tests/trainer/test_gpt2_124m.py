"""GPT-2 124M on Tiny Shakespeare, against the files and losses that llm.c publishes."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import GPT2, assert_transformers_gives_the_trainers_logits, llmhip, train

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "dev/data/tinyshakespeare.py"


@pytest.fixture(scope="module")
def reference(test_data):
    return json.loads((test_data / "reference.json").read_text())


@pytest.fixture(scope="module")
def assets(test_data, tmp_path_factory):
    home = tmp_path_factory.mktemp("gpt2")
    script = shutil.copy(SCRIPT, home)  # it writes beside itself
    subprocess.run([sys.executable, script, "--input", test_data / "tinyshakespeare.txt"], check=True)
    folder = home / "tinyshakespeare"
    llmhip("convert", GPT2, folder / "gpt2_124M.bin")
    llmhip("convert", GPT2, folder / "gpt2_124M_bf16.bin", "--precision", "bf16")
    yield folder
    shutil.rmtree(home)  # two gigabytes


def test_every_file_has_the_published_hash(assets, reference):
    hashes = {name: hashlib.sha256((assets / name).read_bytes()).hexdigest() for name in reference["sha256"]}
    assert len(hashes) == 5
    assert hashes == reference["sha256"]


def test_overfitting_meets_the_published_losses_and_the_result_exports(make, assets, reference):
    trainer, overfit = make("train_gpt2"), reference["overfit"]
    events = train(trainer, *overfit["flags"].split(), "-m", 0, "-s", 0, "-o", "run", cwd=assets)
    losses = [event["loss"] for event in events if event["event"] == "step"]
    assert losses == pytest.approx(overfit["llmc_published_loss"], abs=1e-3)
    assert losses == pytest.approx(overfit["pytorch_float64_loss"], abs=1e-3)

    llmhip("convert", assets / "run", assets / "export")
    assert_transformers_gives_the_trainers_logits(
        trainer, "run/model_00000010.bin", assets / "export", assets / "tiny_shakespeare_val.bin", assets
    )


def test_the_bf16_file_gives_the_loss_of_rounded_weights(make, assets, reference):
    flags = "-e gpt2_124M_bf16.bin -j tiny_shakespeare_val.bin -a 1 -b 4 -t 64 -x 1 -m 0 -s 0"
    events = train(make("train_gpt2"), *flags.split(), cwd=assets)
    losses = [event["loss"] for event in events if event["event"] == "step"]
    assert losses == pytest.approx(
        [reference["overfit"]["first_loss_with_weights_rounded_to_bf16"]], abs=1e-4
    )
