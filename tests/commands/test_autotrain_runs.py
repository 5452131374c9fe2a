"""Autotrain's files from end to end, against what Transformers makes of the same job."""

import csv
import json
import os
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
import yaml
from sentence_transformers import SentenceTransformer

import llmhip as api
from llmhip._cli.config import read_config
from llmhip._cli.train import train
from llmhip._settings import flag
from tests.support.chats import save_chat_model, turns, write_lines
from tests.support.helpers import llmhip, load_export, shard_tokens
from tests.support.small_model import TEXT

TOKEN = "hf_" + "aB3" * 11
CHATS = [turns("Hi", "The cat sat.", "And?", "On the mat.", system="Be brief."), turns("Who?", "A cat.")]
ISSUE = """task: sentence-transformers:pair_score
base_model: HuggingFaceTB/SmolLM-360M-Instruct
project_name: my-embedder
backend: local
log: tensorboard
data:
  path: pairs/          # or a hub data set
  train_split: train
  valid_split: null
  column_mapping: {sentence1_column: prompt, sentence2_column: solution, target_column: grade}
params: {max_seq_length: 8192, epochs: 1, batch_size: 64, lr: 1e-5, optimizer: adamw_torch, scheduler: linear,
         gradient_accumulation: 1, mixed_precision: fp16, seed: 69}
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_chat_model(folder, "smollm2")
    return folder


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    Path("data").mkdir()
    write_lines("data/train.jsonl", [{"text": TEXT * 3}])


def write_job(model, data=None, hub=None, **params):
    job = {"task": "llm-sft", "base_model": str(model), "project_name": "out", "backend": "local"}
    job |= {"data": {"path": "data"} | (data or {}), "hub": hub, "params": {"block_size": 16} | params}
    Path("job.yml").write_text(yaml.safe_dump(job))


def run(config="job.yml", **settings):
    events = []
    api.train(config=config, threads=1, on_event=events.append, **settings)
    return events


def of(events, kind, key):
    return [event[key] for event in events if event["event"] == kind]


@pytest.mark.parametrize(("scheduler", "max_norm"), [("linear", 0.3), ("cosine", 0)])
def test_the_exported_weights_are_those_that_pytorch_trains(base, scheduler, max_norm):
    """One step takes all the rows, so their order does not matter."""
    params = {"lr": "1e-2", "weight_decay": 0.5, "max_grad_norm": max_norm, "warmup_ratio": 0, "epochs": 6}
    write_job(base, **params, scheduler=scheduler, batch_size=2, gradient_accumulation=8)
    events = run(precision="fp32")
    tokens = torch.tensor(shard_tokens("out/data/train_000000.bin"))
    rows = [tokens[start : start + 17] for start in range(0, len(tokens) - 1, 16)]
    assert 2 < len(rows) <= 16

    model = load_export(base).double()
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == dims], "weight_decay": decay}
        for dims, decay in ((2, 0.5), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-2)
    schedule, losses = transformers.get_scheduler(scheduler, optimizer, 0, 6), []
    for _ in range(6):
        logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[1:]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or np.inf)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    assert of(events, "step", "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    start, ours, theirs = (
        torch.nn.utils.parameters_to_vector(each.parameters()).detach()
        for each in (load_export(base), load_export("out"), model)
    )
    assert (ours - theirs).norm() < 2e-4 * (theirs - start).norm()


@pytest.mark.parametrize(
    "scheduler", ["cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"]
)
def test_schedules_are_transformers_but_that_warm_up_starts_above_zero(base, scheduler):
    write_job(base, scheduler=scheduler, lr="1e-5", warmup_ratio=0.25, gradient_accumulation=1)
    rates = of(run(steps=10), "step", "lr")
    schedule = transformers.get_scheduler(scheduler, torch.optim.SGD([torch.zeros(1)], 1e-5), 3, 10)
    expected = [1e-5 * schedule.lr_lambdas[0](step + (step < 3)) for step in range(10)]
    assert rates == pytest.approx(expected, rel=1e-4)


def test_planning_stopping_and_resuming_end_in_the_same_adapter(base, capfd):
    write_job(base, peft=True, lora_r=2, lr=0.01, epochs=2, batch_size=1, gradient_accumulation=2)
    llmhip("train", "--config", "job.yml", "--plan", "--memory", "20GiB")
    assert "total" in capfd.readouterr().out.lower()
    assert not list(Path("out").glob("adapter*"))
    whole = run()
    assert "changed" not in str(of(whole, "note", "text"))
    assert len(of(whole, "step", "loss")) == 2 * -(
        -(len(shard_tokens("out/data/train_000000.bin")) - 1) // 32
    )
    adapter = Path("out/adapter_model.safetensors").read_bytes()
    config = peft.AutoPeftModelForCausalLM.from_pretrained("out").peft_config["default"]
    assert (config.r, config.lora_alpha) == (2, 32)

    for config in "job.yml", None:  # as if it had been killed before its last checkpoint
        max(Path("out").glob("DONE_*")).unlink()
        Path("out/adapter_model.safetensors").unlink()
        losses = of(run(config, out="out"), "step", "loss")
        assert losses == of(whole, "step", "loss")[-len(losses) :] != of(whole, "step", "loss")
        assert Path("out/adapter_model.safetensors").read_bytes() == adapter
    assert "earlier" not in Path("out/settings.yaml").read_text()

    write_job(base, peft=True, lora_r=2, merge_adapter=True, epochs=2, batch_size=1, gradient_accumulation=2)
    assert of(run(), "step", "loss") == []
    assert not list(Path("out").glob("adapter*"))
    load_export("out")


def test_with_peft_off_no_earlier_adapters_go_on(base):
    write_job(base, peft=True, lora_r=2, quantization=None)
    run(steps=1)
    write_job(base, peft=False)
    with pytest.raises(api.UserError, match="--lora was 2 and is now 0"):
        run(steps=1)
    write_job("out", peft=False)
    run(steps=1, out="whole")
    assert not torch.equal(*(load_export(each).get_input_embeddings().weight for each in (base, "whole")))


def test_a_model_that_is_in_the_way_is_found_before_training(base):
    write_job(base)
    Path("out").mkdir()
    Path("out/config.json").write_text("{}")
    assert "out/config.json: --export would replace it" in llmhip("train", "--config", "job.yml", status=1)
    assert [path.name for path in Path("out").iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("template", "file", "turn", "opening"),
    [
        ("tokenizer", "jsonl", None, "<|im_start|>assistant\n"),
        ("chatml", "csv", "<|im_start|>{role}\n{content}<|im_end|>\n", "<|im_start|>assistant\n"),
        ("zephyr", "jsonl", "<|{role}|>\n{content}</s>\n", "<|assistant|>\n"),
    ],
)
def test_chats_are_learned_whole_in_the_template(base, template, file, turn, opening):
    Path("data/train.jsonl").unlink()
    if file == "csv":  # as pandas prints a list
        with Path("data/train.csv").open("w") as out:
            csv.writer(out).writerows([["text", "dialog"], *(["other", chat] for chat in CHATS)])
    else:
        write_lines("data/train.jsonl", [{"dialog": chat, "text": "other"} for chat in CHATS])
    write_job(base, {"chat_template": template, "column_mapping": {"text_column": "dialog"}})
    run()
    original, exported = map(transformers.AutoTokenizer.from_pretrained, (base, "out"))
    texts = [
        "".join(turn.format(**each) for each in chat)
        if turn
        else original.apply_chat_template(chat, tokenize=False)
        for chat in CHATS
    ]
    assert shard_tokens("out/data/train_000000.bin") == original.encode(
        "".join("</s>" + text for text in texts)
    )
    assert (
        exported.apply_chat_template(CHATS[1], tokenize=False, add_generation_prompt=True)
        == texts[1] + opening
    )


def test_a_model_without_chatmls_tokens_ends_a_turn_with_its_own():
    write_lines("chats.jsonl", CHATS[1:])
    said = llmhip(
        "prepare",
        "chats.jsonl",
        "--chat-template",
        "tokenizer",
        "--tokenizer",
        "bytes",
        "-o",
        "shards",
        "--val-fraction",
        0,
    )
    assert "so it gets ChatML" in said
    assert "<|im_end|> is replaced" in said
    assert shard_tokens("shards/train_000000.bin") == [
        256, *b"<|im_start|>user\nWho?", 256, *b"\n<|im_start|>assistant\nA cat.", 256, 10
    ]  # fmt: skip


@pytest.mark.parametrize("written", [TOKEN, "${MY_TOKEN}"])
def test_the_token_opens_a_data_set_and_is_neither_printed_nor_saved(base, monkeypatch, capfd, written):
    asked = []

    def load_dataset(name, subset, split, streaming):
        asked.append((name, subset, split, huggingface_hub.get_token()))
        return datasets.Dataset.from_list([{"body": TEXT if split == "fit" else "Other words."}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    monkeypatch.setenv("HF_TOKEN", "hf_login")
    data = {"path": "owner/set", "train_split": "en:fit", "valid_split": "en:dev"}
    hub = {"username": "${HF_USERNAME}", "token": written, "push_to_hub": True}
    write_job(base, data | {"column_mapping": {"text_column": "body"}}, hub, epochs=2, log="tensorboard")
    said = llmhip("train", "--config", "job.yml") + str(capfd.readouterr())
    assert asked == [("owner/set", "en", split, TOKEN) for split in ("dev", "fit")]
    assert os.environ["HF_TOKEN"] == "hf_login"
    assert "push_to_hub has no effect" in said
    assert all(f"step {step}: validation loss" in said for step in range(3))
    assert list(Path("out/tensorboard").iterdir())
    assert TOKEN not in said
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def write_pairs(count):
    words, random = TEXT.split(), np.random.default_rng(0)
    Path("pairs").mkdir()
    with Path("pairs/train.csv").open("w", encoding="utf-8") as out:
        rows = (
            [*(" ".join(random.choice(words, 6)) for _ in range(2)), random.integers(5)] for _ in range(count)
        )
        csv.writer(out).writerows([["prompt", "solution", "grade"], *rows])


def test_the_file_from_the_failure_reports_trains_an_embedder(base):
    write_pairs(200)
    Path("job.yml").write_text(ISSUE.replace("HuggingFaceTB/SmolLM-360M-Instruct", str(base)))
    events = run()
    assert "3 steps of 64 pairs" in str(of(events, "note", "text"))  # a fifth is held out
    assert of(events, "val", "step") == [0, 3]
    assert np.isfinite(of(events, "val", "spearman")).all()
    Path("texts.txt").write_text("the cat\n")
    vector = json.loads(llmhip("embed", "my-embedder", "texts.txt").splitlines()[-1])
    assert SentenceTransformer("my-embedder").encode("the cat") == pytest.approx(vector, abs=1e-5)
    assert of(run(), "step", "loss") == []


def test_accumulation_averages_the_batches_of_pairs_and_patience_ends_the_run(base):
    write_pairs(80)
    text = ISSUE.replace("HuggingFaceTB/SmolLM-360M-Instruct", str(base)).replace(":pair_score", ":pair")
    losses = {}
    for accumulate in 1, 2:
        more = f"lr: 0, epochs: 9, batch_size: 16, gradient_accumulation: {accumulate}"
        Path("job.yml").write_text(text.replace("seed: 69", f"{more}, early_stopping_patience: 2"))
        losses[accumulate] = of(run(out=f"run{accumulate}"), "step", "loss")
    assert len(losses[2]) == 3 * 2  # the first epoch sets the mark
    assert losses[2] == pytest.approx(np.reshape(losses[1], (-1, 2)).mean(1), rel=1e-5)


@pytest.mark.parametrize("context", [2048, 8192])  # the first is SmolLM-360M's own
def test_the_plan_for_that_file_fits_the_card_that_failed(context, capfd):
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152}
    heads = {"num_attention_heads": 15, "num_key_value_heads": 5, "max_position_embeddings": context}
    transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True).save_pretrained(
        "SmolLM-360M-Instruct"
    )
    write_pairs(1)
    Path("job.yml").write_text(ISSUE.replace("HuggingFaceTB/", ""))
    settings = read_config(Path("job.yml"), train)
    assert (settings["batch_size"], settings["seq_len"]) == (64, context)
    flags = [
        word
        for name in ("task", "batch_size", "seq_len", "optimizer")
        for word in (flag(name), settings[name])
    ]
    llmhip("plan", settings["init"], *flags, "--memory", "20GiB", "--json")
    plan = json.loads(capfd.readouterr().out)
    assert 361e6 * 2 < plan["weight_bytes"] < plan["total_bytes"] <= 20 * 2**30
