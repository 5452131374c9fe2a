"""What the keys of an autotrain file come to. Nothing is trained here."""

import json
import traceback
from pathlib import Path

import pytest
import yaml

import llmhip as api
from llmhip import UserError
from llmhip._cli.config import read_file
from llmhip._cli.train import train
from tests.support.helpers import llmhip

TOKEN = "hf_" + "aB3" * 11
HEAD = "base_model: model\nproject_name: out\nbackend: local\nlog: none\n"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files("data/train.csv", "data/held.jsonl")
    describe_model(8192)


def write_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text\na\n")


def describe_model(context, model_type="llama"):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    config = sizes | {"model_type": model_type, "vocab_size": 8, "max_position_embeddings": context}
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config))


def job(params="", task="llm", data="path: data"):
    return f"task: {task}\n{HEAD}data: {{{data}}}\nparams: {{{params}}}\n"


def read(text, **given):
    Path("job.yml").write_bytes(text.encode())
    return read_file(Path("job.yml"), train, given)


def assert_holds(settings, **expected):
    assert {name: yaml.safe_load(str(settings.get(name, "null"))) for name in expected} == expected


def test_defaults_are_autotrains():
    shared = {"warmup_ratio": 0.1, "schedule": "linear", "final_lr_fraction": 0, "weight_decay": 0}
    shared |= {
        "optimizer": "adamw",
        "beta2": 0.999,
        "max_norm": 1,
        "seed": 42,
        "export": "model",
    }
    text, pairs = read(job()).settings, read(job(task="st:pair_score")).settings
    assert text["learning_rate"] == pairs["learning_rate"] == 3e-5
    assert_holds(
        text, **shared, epochs=1, batch_size=2, accumulate=4, seq_len=1024, val_fraction=0, column="text"
    )
    assert_holds(pairs, **shared, epochs=3, batch_size=8, accumulate=1, val_fraction=0.2, val_epochs=1)
    assert_holds(text, lora=0)
    assert_holds(pairs, patience=5, min_gain=0.01, lora=None)
    assert_holds(read(job("peft: true")).settings, lora=16, lora_alpha=32, base_bits=4, export="adapter")


@pytest.mark.parametrize(
    ("task", "params", "expected"),
    [
        ("llm-sft", "", {"task": None}),
        ("llm", "peft: true, target_modules: 'q_proj, v_proj'", {"lora_targets": "q_proj,v_proj"}),
        ("llm-dpo", "model_ref: model", {"task": "dpo", "beta": 0.1, "chat_template": "none"}),
        ("llm", "trainer: orpo, chat_template: chatml", {"task": "orpo", "chat_template": "chatml"}),
        ("llm-generic", "trainer: sft", {"task": None}),
        (
            "lm_training",
            "epochs: 2.0, batch_size: '1_0', seed: ~",
            {"epochs": 2, "batch_size": 10, "seed": 42},
        ),
        ("sentence-transformers:pair", "sentence3_column: c", {"task": "pair", "negative_column": "c"}),
        ("st:triplet", "sentence3_column: c", {"task": "pair", "negative_column": "c"}),
        ("st:triplet", "sentence1_column: a", {"first_column": "a", "negative_column": "negative"}),
        ("st:qa", "sentence2_column: b", {"task": "pair", "second_column": "b"}),
        ("st:pair", "trainer: pair_score, target_column: y", {"task": "pair-score", "score_column": "y"}),
        (
            "st:pair",
            "max_seq_length: 128, eval_strategy: steps, logging_steps: 7",
            {"seq_len": 128, "val_every": 7},
        ),
        ("st:pair", "eval_strategy: no", {"val_every": 0, "patience": None}),
        ("llm", "optimizer: paged_adamw_8bit, max_grad_norm: 0.3", {"optimizer": "adamw8", "max_norm": 0.3}),
        ("llm", "peft: yes, quantization: null, merge_adapter: on", {"base_bits": 16, "export": "model"}),
        ("llm", "peft: true, lora_r: 8, target_modules: 'c_attn, c_fc,c_proj'", {"lora": 8}),
        (
            "llm",
            "chat_template: zephyr, save_total_limit: 3",
            {"chat_template": "zephyr", "keep_checkpoints": 3},
        ),
        ("llm", "chat_template: None, mixed_precision: no", {"chat_template": None, "precision": "fp32"}),
        ("llm", "block_size: 4096", {"seq_len": 2048}),
        ("llm", "block_size: 4096, model_max_length: 8192", {"seq_len": 4096}),
        ("llm", "block_size: -1, model_max_length: 512", {"seq_len": 512}),
    ],
)
def test_a_key_is_honoured(task, params, expected):
    assert_holds(read(job(params, task)).settings, **expected)


@pytest.mark.parametrize(
    ("task", "params", "note"),
    [
        ("llm", "mixed_precision: fp16", "line 7: mixed_precision: fp16 is replaced by bf16"),
        ("llm", "peft: true", "lora_dropout: 0.05, autotrain's default, is replaced by 0"),
        (
            "llm",
            "peft: true, quantization: int8",
            "quantization: int8 is replaced by a base that is not rounded",
        ),
        ("llm", "quantization: int4", "quantization has no effect: all weights are trained"),
        ("llm", "block_size: 4096", "block_size: 4096 is replaced by 2,048, model_max_length"),
        ("llm-dpo", "", "max_prompt_length: 128, autotrain's default, is replaced by the whole prompt"),
        ("llm-dpo", "max_completion_length: 9", "max_completion_length: 9 is replaced by the whole reply"),
        ("llm-dpo", "peft: true, model_ref: other", "model_ref has no effect"),
        ("llm-orpo", "dpo_beta: 0.2", "dpo_beta has no effect"),
        ("llm", "log: wandb", "log: wandb is replaced by the run's events.log"),
        ("llm", "learning_rate: 1", "learning_rate has no effect: autotrain has no such key, but has lr"),
        ("llm", "scheduler: constant, warmup_ratio: 0.2", "warmup_ratio has no effect"),
        ("llm", "eval_strategy: steps", "eval_strategy has no effect"),
        ("llm", "early_stopping_patience: 1", "early_stopping_patience has no effect"),
        ("st:pair", "peft: true", "peft has no effect: autotrain reads it only for other tasks"),
        ("st:pair", "max_seq_length: 9000", "max_seq_length: 9000 is replaced by 8,192, the model's context"),
    ],
)
def test_a_key_is_reported_in_one_line(task, params, note):
    assert sum(note in line for line in read(job(params, task)).notes) == 1


def test_qa_takes_no_negatives_that_it_does_not_name():
    assert read(job(task="st:qa")).settings["negative_column"] == ""


def test_a_file_that_is_all_honoured_has_no_notes():
    assert read(job("mixed_precision: bf16, peft: true, lora_dropout: 0, lr: 1e-5")).notes == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (job(task="llm-reward"), "line 1: task: llm-reward is not supported"),
        (job("model_ref: other", "llm-dpo"), "model_ref: other would change"),
        (job(task="st:pair_class"), "task: st:pair_class is not supported"),
        (job("trainer: reward"), "trainer: reward is not supported"),
        (
            job("optimizer: sgd, scheduler: inverse_sqrt"),
            "optimizer: sgd would change .*\n.*scheduler: inverse_sqrt",
        ),
        (job("peft: true, target_modules: null"), "target_modules: null would change"),
        (job("add_eos_token: false"), "add_eos_token: false would change"),
        (job("chat_template: alpaca"), "chat_template: alpaca would change"),
        (job("lr: '1,5'"), "line 7: lr: 1,5 is not a number"),
        (job("lr: nan"), "lr: nan is not a number"),
        (job("batch_size: 2.5"), "batch_size: 2.5 is not a whole number"),
        (job("warmup_ratio: 10"), "warmup_ratio: 10 is not a number from 0 to 1"),
        (job("peft: maybe"), "peft: maybe is neither true nor false"),
        (job("lr: {a: 1}"), "lr takes a single value"),
        (job(data="path: pairs/"), "path: pairs/ is neither a folder"),
        (job(data="path: data/pairs"), "path: data/pairs is neither a folder"),
        (job(data="path: data, valid_split: dev"), "has no dev.csv or dev.jsonl for valid_split"),
        (
            job(data="path: a/b, train_split: 'x:train', valid_split: 'y:dev'"),
            "valid_split: y:dev is of another",
        ),
        (job().replace("task: llm\n", ""), "lacks a line such as `task: llm-sft`"),
        (job().replace("params: {}", "params: lr:1"), "params holds no keys"),
    ],
)
def test_a_refusal_names_the_key(text, message):
    with pytest.raises(UserError, match=f"^job.yml.*{message}"):
        read(text)


def test_the_first_mamba_is_refused_before_anything_is_written():
    describe_model(8, "mamba")
    Path("job.yml").write_text(job(task="st:pair_score"))
    assert "base_model: model cannot be used. model: its model_type is 'mamba'" in llmhip(
        "train", "--config", "job.yml", status=1
    )
    assert not Path("out").exists()


def test_the_last_of_a_repeated_key_wins_as_in_pyyaml():
    text = job("lr: 1, epochs: 9") + "usual: &usual {seed: 3}\nparams:\n  <<: *usual\n  lr: 2\n  lr: 1e-5\n"
    assert yaml.safe_load(text)["params"] == {"lr": "1e-5", "seed": 3}
    file = read(text)
    assert file.settings["learning_rate"] == 1e-5
    assert_holds(file.settings, epochs=1, seed=3)
    assert "job.yml, line 11: lr has no effect: line 12 sets it too." in file.notes


def test_a_file_as_people_save_it():
    text = job("batch_size: 3, optimizer: adamw_torch")
    saved = "\ufeff---\n# Über\n" + text.replace("\n", "  \r\n").replace("batch_size", "Batch-Size")
    assert read(saved.replace("adamw_torch", "AdamW_Torch")).settings == read(text).settings


def test_the_command_line_lifts_a_refusal_and_takes_what_goes_with_its_key():
    text = job("optimizer: sgd, peft: true", data="path: gone")
    settings = read(text, optimizer="muon", lora=0, inputs=["data"], task="chat").settings
    assert not settings.keys() & {"lora_alpha", "base_bits", "inputs", "column", "chat_template"}


def test_scoring_only_the_replies_keeps_the_jobs_template_and_its_column():
    settings = read(job("chat_template: zephyr"), task="chat").settings
    assert (settings["chat_template"], settings["column"]) == ("zephyr", "text")


@pytest.mark.parametrize(
    ("files", "splits", "inputs", "val_data"),
    [
        ("train.csv train.jsonl test.csv", "train_split: train", "train.csv", ""),
        ("a.jsonl b.jsonl", "train_split: b, valid_split: a", "b.jsonl", "a.jsonl"),
        ("Train.CSV dev.tsv README.md", "valid_split: validation", "Train.CSV", "dev.tsv"),
        (
            "x/train-0.parquet x/train-1.parquet y/train.parquet",
            "train_split: 'x:train'",
            "x/train-0.parquet x/train-1.parquet",
            "",
        ),
        ("constraints.json README.md", "valid_split: null", "constraints.json", ""),
    ],
)
def test_the_splits_of_a_folder(files, splits, inputs, val_data):
    write_files(*(f"set/{name}" for name in files.split()))
    settings = read(job(data=f"path: set/, {splits}")).settings
    assert settings["inputs"] == [f"set/{name}" for name in inputs.split()]
    assert settings.get("val_data", []) == [f"set/{name}" for name in val_data.split()]


@pytest.mark.parametrize("token", [TOKEN, "Secret-Words-42"])
@pytest.mark.parametrize(
    "ending",
    [
        "hub:\n  token: {}: x",
        "hub:\n  token: '{}",
        "hub:\n  token: *{}",
        "hub:\n\ttoken: {}",
        "hub:\n  token:{}",
        "hub: {{token:{}, push_to_hub: true}}\nlr: x",
        "hub:\n  token: [{0}]\n  token: {0}\nlr: {0}",
        "lr: 1e-5\n  token:{}",
        "hub:\n  token: {}\x01",
    ],
)
def test_a_token_is_in_no_error(ending, token):
    Path("job.yml").write_text(job() + ending.format(token))
    with pytest.raises(UserError) as caught:
        api.train(config="job.yml")
    assert token.lower() not in "".join(traceback.format_exception(caught.value)).lower()


@pytest.mark.parametrize(
    "line", ["{}: 1", "hub: {{token={}: 1}}", "hub: {{token {}: 1}}", "hub: {{hf_token: {}}}", "log: {}"]
)
def test_a_token_out_of_place_is_in_no_note(line):
    file = read(job("mixed_precision: bf16") + line.format(TOKEN))
    assert file.notes
    assert TOKEN[3:].lower() not in str(file).lower()
