import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

from llmhip._base.errors import UserError
from llmhip._formats.model import require_finite
from tests.support.helpers import (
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
    tokens = torch.arange(16)[None] % expected.config.vocab_size
    assert torch.equal(model(tokens).logits, expected(tokens).logits)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("vocab", [1, 65, 128, 129, 70001])
def test_a_round_trip_is_exact(precision, dtype, vocab):
    model = transformers_model(vocab_size=vocab)
    model.save_pretrained("split", max_shard_size="10KB")
    assert len(list(Path("split").glob("*.safetensors"))) > 1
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


def test_a_run_folder_exports_its_best_model_if_it_has_one():
    llmhip("convert", "source", "run/best.bin")
    transformers_model(n_layer=1).save_pretrained("later")
    llmhip("convert", "later", "run/model_00000009.bin")
    llmhip("convert", "run", "export")
    assert_same_logits(load_export("export"), transformers_model())


def test_a_run_keeps_its_tokenizer_when_the_model_has_far_more_ids(make, tmp_path):
    Path("a.txt").write_bytes(TEXT.encode() * 100)
    llmhip("prepare", "a.txt", "-o", "data", "--tokenizer", "bytes")
    flags = ["-i", "data/train_*.bin", "-e", "layers=1,channels=8,heads=1,context=8", "-x", 1, "-s", 0]
    train(make("train_gpt2"), *flags, "-o", "run", cwd=tmp_path)
    llmhip("convert", "run", "export")
    assert load_export("export").config.vocab_size == 50257
    assert transformers.AutoTokenizer.from_pretrained("export").encode(TEXT) == list(TEXT.encode())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["whole", "sharded", "before zip archives"])
def test_pytorch_model_bin_is_read(layout, dtype):
    model = transformers_model().to(dtype)
    state = model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 16, 16, dtype=torch.bool)}
    Path("source/model.safetensors").unlink()
    if layout == "sharded":
        places = {key: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, key in enumerate(state)}
        Path("source/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        for name in set(places.values()):
            torch.save({key: state[key] for key in state if places[key] == name}, f"source/{name}")
    else:
        torch.save(state, "source/pytorch_model.bin", _use_new_zipfile_serialization=layout == "whole")
    llmhip("convert", "source", "export")
    assert {x.dtype for x in safetensors.torch.load_file("export/model.safetensors").values()} == {dtype}
    assert_same_logits(load_export("export").float(), model.float())


def test_a_file_that_keeps_only_the_heads_name_for_the_embedding_is_read():
    safetensors.torch.save_model(transformers_model(), "source/model.safetensors")
    assert "transformer.wte.weight" not in safetensors.torch.load_file("source/model.safetensors")
    llmhip("convert", "source", "export")
    assert_same_logits(load_export("export"), transformers_model())


def save_nanogpt(path, model, prefix="", bias=True, **options):
    """As its train.py does. Its blocks hold nn.Linear, whose matrices are (out, in)."""
    state = {}
    for key, values in model.state_dict().items():
        if key.endswith(".bias") and not bias:
            values.zero_()
        else:
            state[prefix + key] = values.t() if ".h." in key else values
    sizes = {name: getattr(model.config, name) for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
    checkpoint = {
        "model": state,
        "optimizer": torch.optim.AdamW(model.parameters()).state_dict(),
        "model_args": sizes | {"block_size": 16, "bias": bias, "dropout": 0.1} | options,
        "iter_num": 5,
        "best_val_loss": torch.tensor(1.5),
        "config": {"dataset": "openwebtext"},
    }
    torch.save(checkpoint, path)


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
@pytest.mark.parametrize("bias", [True, False])
def test_a_nanogpt_checkpoint_is_read(prefix, bias):
    model = transformers_model()
    save_nanogpt("ckpt.pt", model, prefix, bias)
    assert "GELU" in llmhip("convert", "ckpt.pt", "a.bin")
    llmhip("convert", "a.bin", "export")
    assert_same_logits(load_export("export"), model)


def test_nanogpts_padded_vocabulary_is_kept_and_gets_gpt2s_tokenizer():
    model = transformers_model(vocab_size=50304)
    Path("out").mkdir()
    save_nanogpt("out/ckpt.pt", model)
    llmhip("convert", "out", "export")
    assert_same_logits(load_export("export"), model)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, ["export", GPT2])
    assert ours.encode(TEXT) == theirs.encode(TEXT)


def test_a_checkpoint_that_is_not_plain_nanogpts_is_refused_by_name():
    save_nanogpt("ckpt.pt", transformers_model(), use_rmsnorm=True)
    assert "use_rmsnorm" in llmhip("convert", "ckpt.pt", "a.bin", status=1)
    save_nanogpt("ckpt.pt", transformers_model(tie_word_embeddings=False))
    assert "lm_head.weight" in llmhip("convert", "ckpt.pt", "a.bin", status=1)
    Path("ckpt.pt").write_bytes(Path("ckpt.pt").read_bytes()[:-100])
    assert "ckpt.pt: is cut short" in llmhip("convert", "ckpt.pt", "a.bin", status=1)
    torch.save(transformers_model().state_dict(), "ckpt.pt")
    assert "has no model_args" in llmhip("convert", "ckpt.pt", "a.bin", status=1)


class TouchesAFileWhenLoaded:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize("name", ["ckpt.pt", "source/pytorch_model.bin"])
def test_pickled_code_never_runs(name, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    Path("source/model.safetensors").unlink()
    torch.save({"model": TouchesAFileWhenLoaded()}, name)
    assert "open' when loaded" in llmhip("convert", name.partition("/")[0], "a.bin", status=1)
    assert not Path("touched").exists()


def test_a_pickle_needs_a_pytorch_that_can_read_it_safely(monkeypatch):
    save_nanogpt("ckpt.pt", transformers_model())
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1+rocm6.2"))
    assert "Upgrade to 2.6" in llmhip("convert", "ckpt.pt", "a.bin", status=1)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install torch" in llmhip("convert", "ckpt.pt", "a.bin", status=1)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantized_model_is_refused(dtype):
    state = safetensors.torch.load_file("source/model.safetensors")
    safetensors.torch.save_file({key: state[key].to(dtype) for key in state}, "source/model.safetensors")
    assert "is quantized" in llmhip("convert", "source", "a.bin", status=1)


def test_a_missing_shard_is_named():
    transformers_model().save_pretrained("split", max_shard_size="10KB")
    shard = min(Path("split").glob("*.safetensors"))
    shard.unlink()
    assert shard.name in llmhip("convert", "split", "a.bin", status=1)


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("model_type", "mpnet", "'mpnet'"),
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
        ("n_layer", 10**9, "layers=1000000000"),
        ("n_layer", "2", "layers='2'"),
        ("num_attention_heads", 4, "heads=4"),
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
    assert "missing.pt: No such file" in llmhip("convert", "missing.pt", "a.bin", status=1)
    assert "Give its folder, source" in llmhip("convert", "source/model.safetensors", "a.bin", status=1)
    assert "no such file or folder" in llmhip("convert", "./no/such/folder", "a.bin", status=1)


def test_a_conversion_may_be_repeated_but_replaces_nothing():
    llmhip("convert", "source", "a.bin")
    before = Path("a.bin").read_bytes()
    llmhip("convert", "source", "a.bin")
    assert "a.bin: already exists" in llmhip("convert", "source", "a.bin", "--precision", "bf16", status=1)
    assert Path("a.bin").read_bytes() == before
    assert "source: already holds a model" in llmhip("convert", "a.bin", "source", status=1)
    assert ".: is not empty" in llmhip("convert", "a.bin", ".", status=1)


def test_another_tokenizer_beside_the_destination_is_kept():
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download(GPT2, name), "source")
    transformers_model(vocab_size=50257).save_pretrained("source")
    Path("out").mkdir()
    Path("out/gpt2_tokenizer.bin").write_text("mine")
    assert "gpt2_tokenizer.bin: already exists" in llmhip("convert", "source", "out/a.bin", status=1)
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"gpt2_tokenizer.bin": "mine"}


@pytest.mark.parametrize("kind", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_only_infinities_and_nans_are_refused_in_any_type(kind):
    largest = ml_dtypes.finfo(kind).max
    require_finite({"w": np.array([[largest, 0], [-largest, -0.0]], kind).T}, "model")
    for value in (np.inf, -np.inf, np.nan):
        with pytest.raises(UserError, match=f"the weight w holds {value}"):
            require_finite({"w": np.array([[1, value], [2, 3]], kind)[:, 1:]}, "model")
