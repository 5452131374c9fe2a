"""A real model from the hub, with default settings, against Transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.support.chats import reply_loss, turns, write_lines
from tests.support.helpers import llmhip, load_export
from tests.support.llama_cpp import llama_cpp

pytestmark = pytest.mark.slow

NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M", "ROMEO:\nWhat light is"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep


def validation_losses():
    events = map(json.loads, Path("run/events.log").read_text("utf-8").splitlines())
    return [event["loss"] for event in events if event["event"] == "val"]


def assert_same_text(source, model, tokenizer):
    drawn = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=30, do_sample=False)
    ours = llmhip("sample", source, "--prompt", PROMPT, "--tokens", 30, "--temperature", 0)
    assert ours == tokenizer.decode(drawn[0], skip_special_tokens=True) + "\n"


def test_fine_tuning_starts_at_transformers_loss_and_exports_what_it_learned(test_data):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    assert_same_text(NAME, model, tokenizer)

    text = (test_data / "tinyshakespeare.txt").read_text("utf-8")
    Path("train.txt").write_text(text[:4000], "utf-8")
    Path("val.txt").write_text(text[4000:4150], "utf-8")
    llmhip(
        "train",
        "train.txt",
        "--val-data",
        "val.txt",
        "--init",
        NAME,
        "-o",
        "run",
        "-x",
        2,
        "--precision",
        "fp32",
    )
    first, last = validation_losses()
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


def test_after_lora_on_chats_we_peft_the_merged_model_and_llama_cpp_agree(require_tool):
    name, question = f"{NAME}-Instruct", "What is 7 + 7?"
    held = [
        turns("What is the capital of Peru?", "Arr, Lima."),
        turns("Two colours.", "Arr:\n\n1. Teal\n2. é🙂", "Another?", "Arr, ochre.", system="Be brief."),
    ]
    write_lines("held.jsonl", held)
    write_lines("chats.jsonl", [turns(f"What is {i} + {i}?", f"Arr, {2 * i}.") for i in range(4)])
    llmhip(
        "train",
        "chats.jsonl",
        "--val-data",
        "held.jsonl",
        "--init",
        name,
        "--lora",
        16,
        "--precision",
        "fp32",
        "--epochs",
        1,
        "-o",
        "run",
    )
    first, last = validation_losses()
    assert last < first - 0.1
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert first == pytest.approx(reply_loss(load_export(name).float(), tokenizer, held), abs=1e-4)

    llmhip("convert", "run", "adapter", "--adapter"), llmhip("convert", "run", "merged")
    ours = llmhip("chat", "run", "--prompt", question, "--temperature", 0, "--tokens", 40)
    inputs = tokenizer.apply_chat_template(turns(question), add_generation_prompt=True, return_tensors="pt")
    ids = inputs["input_ids"][0].tolist()
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32),
        load_export("merged"),
    ):
        assert last == pytest.approx(reply_loss(model, tokenizer, held), abs=1e-4)
        reply = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, len(ids) :]
        assert ours == tokenizer.decode(reply, skip_special_tokens=True) + "\n"

    assert llmhip("convert", "run", "smol.gguf").splitlines()[1:] == [
        "Modelfile: for Ollama",
        "llama.cpp: llama-cli -m smol.gguf",
        "Ollama:    ollama create smol -f Modelfile && ollama run smol",
    ]
    with llama_cpp(require_tool("llama-server"), "smol.gguf") as llama:
        assert llama.chat_tokens(held[1][:-1]) == tokenizer.apply_chat_template(
            held[1][:-1], add_generation_prompt=True, return_dict=False
        )
        assert llama.chat(turns(question), 40) == (ours[:-1], "stop")
