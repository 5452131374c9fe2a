"""A real model from the hub, with default settings, against Transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.helpers import llmhip, load_export

NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M", "ROMEO:\nWhat light is"


def assert_same_text(source, model, tokenizer):
    drawn = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=30, do_sample=False)
    ours = llmhip("sample", source, "--prompt", PROMPT, "--tokens", 30, "--temperature", 0)
    assert ours == tokenizer.decode(drawn[0], skip_special_tokens=True) + "\n"


def test_fine_tuning_starts_at_transformers_loss_and_exports_what_it_learned(
    make, test_data, tmp_path, monkeypatch
):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    assert_same_text(NAME, model, tokenizer)

    text = (test_data / "tinyshakespeare.txt").read_text("utf-8")
    Path("train.txt").write_text(text[:4000], "utf-8")
    Path("val.txt").write_text(text[4000:4150], "utf-8")
    llmhip("train", "train.txt", "--val-data", "val.txt", "--init", NAME, "-o", "run", "-x", 2)
    events = map(json.loads, Path("run/events.log").read_text("utf-8").splitlines())
    first, last = (event["loss"] for event in events if event["event"] == "val")
    assert last < first

    llmhip("convert", "run", "export")
    export = load_export("export")
    ids = torch.tensor(np.fromfile("run/data/val_000000.bin", np.uint16, offset=1024).astype(int))[None]
    assert ids[0, 1:].tolist()[: len(own := tokenizer.encode(text[4000:4150]))] == own
    with torch.no_grad():
        assert [first, last] == pytest.approx(
            [each(ids, labels=ids).loss.item() for each in (model, export)], rel=1e-5
        )
    assert_same_text("run", export, transformers.AutoTokenizer.from_pretrained("export"))
    for path in tmp_path.rglob("*.*"):  # gigabytes, which pytest would keep
        path.unlink()
