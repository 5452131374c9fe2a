import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.helpers import (
    GPT2,
    assert_transformers_gives_the_trainers_logits,
    llmhip,
    load_export,
    train,
    transformers_model,
)

TEXT = "A naïve café,\n  they'll say 🙂"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers_model().save_pretrained("source")


def assert_same_logits(model, expected):
    tokens = torch.arange(16)[None]
    assert torch.equal(model(tokens).logits, expected(tokens).logits)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("vocab", [65, 128])
def test_a_round_trip_is_exact(precision, dtype, vocab):
    model = transformers_model(vocab_size=vocab)
    model.save_pretrained("split", max_shard_size="10KB")
    assert "No tokenizer" in llmhip("convert", "split", "a.bin", "--precision", precision)
    llmhip("convert", "a.bin", "export", "--precision", precision)
    assert_same_logits(load_export("export"), model.to(dtype))
    llmhip("convert", "export", "b.bin", "--precision", precision)
    assert Path("a.bin").read_bytes() == Path("b.bin").read_bytes()


def test_distilgpt2_keeps_its_logits_and_its_tokenizer():
    llmhip("convert", "distilbert/distilgpt2", "distil.bin")
    llmhip("convert", "distil.bin", "export")
    original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert_same_logits(load_export("export"), original)

    assert Path("export/merges.txt").read_bytes() == Path(hf_hub_download(GPT2, "merges.txt")).read_bytes()
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, ["export", GPT2])
    assert ours.get_vocab() == theirs.get_vocab()
    assert ours.encode(TEXT + "<|endoftext|>") == theirs.encode(TEXT + "<|endoftext|>")


def test_a_run_folder_exports_its_newest_model_and_its_tokenizer(make, tmp_path):
    trainer = make("train_gpt2")
    Path("a.txt").write_bytes(TEXT.encode() * 100)
    llmhip("prepare", "a.txt", "-o", "data", "--tokenizer", "bytes")
    data = ["-i", "data/train_*.bin", "-j", "data/val_*.bin", "-b", 2, "-t", 16]
    model = "layers=2,channels=32,heads=2,vocab=257,context=16"
    train(trainer, *data, "-e", model, "-x", 20, "-l", 0.01, "-g", 8, "-o", "run", cwd=tmp_path)
    llmhip("convert", "source", "run/model_00000003.bin")

    llmhip("convert", "run", "export")
    assert_transformers_gives_the_trainers_logits(
        trainer, "run/model_00000020.bin", "export", "data/val_000000.bin", tmp_path
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    assert tokenizer.encode(TEXT) == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT
    assert tokenizer.eos_token_id == load_export("export").config.eos_token_id == 256

    llmhip("convert", "export", "back/model.bin")
    assert Path("back/gpt2_tokenizer.bin").read_bytes() == Path("run/tokenizer.bin").read_bytes()


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("model_type", "llama", "'llama'"),
        ("activation_function", "gelu", "activation_function"),
        ("layer_norm_epsilon", 1e-6, "layer_norm_epsilon"),
        ("n_inner", 50, "n_inner"),
        ("scale_attn_weights", False, "scale_attn_weights"),
        ("scale_attn_by_inverse_layer_idx", True, "scale_attn_by_inverse_layer_idx"),
        ("add_cross_attention", True, "add_cross_attention"),
        ("tie_word_embeddings", False, "tie_word_embeddings"),
        ("n_head", 4, "heads=4"),
        ("n_layer", 3, "h.2.ln_1.weight"),
        ("n_layer", 1, "h.1."),
        ("vocab_size", 66, "wte.weight"),
    ],
)
def test_a_model_that_the_trainer_cannot_compute_is_refused_by_name(setting, value, named):
    path = Path("source/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {setting: value}))
    assert named in llmhip("convert", "source", "a.bin", status=1)
    assert not Path("a.bin").exists()


@pytest.mark.parametrize("name", ["a.bin", "source/config.json", "source/model.safetensors"])
def test_a_file_that_was_cut_short_is_named(name):
    llmhip("convert", "source", "a.bin")
    Path(name).write_bytes(Path(name).read_bytes()[:-10])
    assert f"{name}: is" in llmhip("convert", name.partition("/")[0], "export", status=1)


def test_a_source_that_is_no_model_is_named():
    Path("notes.bin").write_text("notes")
    Path("empty").mkdir()
    assert "notes.bin: is not a model file" in llmhip("convert", "notes.bin", "export", status=1)
    assert "missing.bin: No such file" in llmhip("convert", "missing.bin", "export", status=1)
    assert "empty: holds neither" in llmhip("convert", "empty", "export", status=1)
    assert "neither a folder nor a hub name" in llmhip("convert", "./no/such/folder", "a.bin", status=1)


def test_a_conversion_may_be_repeated_but_replaces_nothing():
    llmhip("convert", "source", "a.bin")
    before = Path("a.bin").read_bytes()
    llmhip("convert", "source", "a.bin")
    assert "a.bin: already exists" in llmhip("convert", "source", "a.bin", "--precision", "bf16", status=1)
    assert Path("a.bin").read_bytes() == before
    assert "source: is not empty" in llmhip("convert", "a.bin", "source", status=1)


def test_another_tokenizer_beside_the_destination_is_kept():
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download(GPT2, name), "source")
    transformers_model(vocab_size=50257).save_pretrained("source")
    Path("out").mkdir()
    Path("out/gpt2_tokenizer.bin").write_text("mine")
    assert "gpt2_tokenizer.bin: already exists" in llmhip("convert", "source", "out/a.bin", status=1)
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"gpt2_tokenizer.bin": "mine"}
