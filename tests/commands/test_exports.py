"""What an export keeps and tells: the precision of its source, and a model card."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard

from tests.conftest import ROOT
from tests.support.families import save_family
from tests.support.helpers import llmhip

PROSE = (ROOT / "LICENSE").read_text("utf-8")
TRAIN = ["-o", "run", "--init", "secret-base", "-x", 4, "-t", 32, "-l", 0.01, "--precision", "fp32"]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret.txt").write_text(PROSE * 2, "utf-8")


def stored_in(path):
    return {key: x for key, x in safetensors.torch.load_file(path).items() if x.is_floating_point()}


def test_bf16_stays_bf16_and_a_vector_in_fp32_is_not_rounded():
    save_family("source", "mamba2")
    source = {
        key: x if "A_log" in key else x.bfloat16() for key, x in stored_in("source/model.safetensors").items()
    }
    safetensors.torch.save_file(source, "source/model.safetensors")
    assert " in bf16" in llmhip("convert", "source", "model.safetensors")
    assert " in bf16" in llmhip("convert", "model.safetensors", "back")
    torch.testing.assert_close(stored_in("back/model.safetensors"), source, rtol=0, atol=0)
    assert json.loads(Path("back/config.json").read_bytes())["dtype"] == "bfloat16"
    for precision, kept in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        llmhip("convert", "source", precision, "--precision", precision)
        assert {x.dtype for x in stored_in(f"{precision}/model.safetensors").values()} == {kept}


def test_adapters_are_merged_into_a_bf16_base_in_fp32():
    save_family("source", "llama")
    llmhip("convert", "source", "secret-base", "--precision", "bf16")
    llmhip("train", "secret.txt", *TRAIN, "--lora", 2)
    assert " in fp32" in llmhip("convert", "run", "merged")
    assert {x.dtype for x in stored_in("merged/model.safetensors").values()} == {torch.float32}


def run_the_example(folder, monkeypatch):
    code = re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text("utf-8"), re.DOTALL)[1]
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names


@pytest.mark.parametrize("flags", [[], ["--adapter"]], ids=["merged", "adapters"])
def test_a_card_tells_the_run_and_nothing_private(flags, tmp_path, monkeypatch):
    save_family("secret-base", "llama")
    said = llmhip("train", "secret.txt", *TRAIN, "--lora", 2, "--prompt", "secret", "--json")
    events = [json.loads(line) for line in said.splitlines() if line.startswith("{")]
    llmhip("convert", "run", "out", *flags)
    card = ModelCard.load("out/README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft" if flags else "transformers", None)
    assert not re.search(f"secret|{tmp_path.name}|Permission", card.content)
    assert ("base is not from the hub" in card.text) == bool(flags)
    for line in ("task: text", "steps: 4", "learning_rate: 0.01", "lora: 2"):
        assert f"\n{line}\n" in card.text
    for kind, label in (("step", "Training loss"), ("val", "Validation loss")):
        losses = [event["loss"] for event in events if event["event"] == kind]
        told = re.search(rf"\| {label} \| (.*) \| (.*) \|", card.text).groups()
        assert list(map(float, told)) == pytest.approx([losses[0], losses[-1]], abs=1e-4)
    assert hasattr(run_the_example("out", monkeypatch)["model"], "peft_config") == bool(flags)


def test_a_card_names_a_base_from_the_hub(monkeypatch):
    llmhip("train", "secret.txt", "-o", "run", "--init", "distilbert/distilgpt2", "-x", 1, "-t", 8, "-b", 1,
           "--lora", 1, "--val-fraction", 0, "--export", "adapter")  # fmt: skip
    card, options = ModelCard.load("run/README.md"), json.loads(Path("run/adapter_config.json").read_bytes())
    assert card.data.base_model == "distilbert/distilgpt2"
    assert options["revision"] in card.text


def test_dpos_card_has_no_first_accuracy_as_every_pair_ties():
    save_family("secret-base", "llama")
    pairs = [{"prompt": f"say {n}", "chosen": " a", "rejected": " b"} for n in range(40)]
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in pairs))
    flags = ["--task", "dpo", "--chat-template", "none", "--val-fraction", 0.2, "--export", "model"]
    llmhip("train", "pairs.jsonl", *TRAIN, *flags)
    card = Path("run/README.md").read_text("utf-8")
    assert "| Validation loss | 0.6931 |" in card
    assert re.search(r"\| Validation accuracy \|  \| \d\.\d{4} \|", card)


def test_an_embedders_card_loads_it_and_the_users_own_card_stays(monkeypatch):
    save_family("secret-base", "llama")
    pairs = [{"anchor": f"a {n}", "positive": f"b {n}"} for n in range(40)]
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in pairs))
    llmhip("train", "pairs.jsonl", *TRAIN, "--task", "pair", "-b", 4, "--export", "model")
    first = Path("run/README.md").read_text("utf-8")
    assert "Validation accuracy" in first
    Path("run/README.md").write_text(first + "My notes.", "utf-8")
    llmhip("train", "-o", "run", "-x", 6)
    assert Path("run/README.md").read_text("utf-8") == first + "My notes."
    assert run_the_example("run", monkeypatch)["vectors"].shape == (2, 66)
