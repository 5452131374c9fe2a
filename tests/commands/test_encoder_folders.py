"""BERT, its relatives and bidirectional decoders, from sentence-transformers' folders and back to them."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import transformers
from sentence_transformers import SentenceTransformer

import llmhip as api
from llmhip._base.errors import UserError
from tests.support.chats import write_lines
from tests.support.encoders import save_encoder
from tests.support.helpers import llmhip
from tests.support.pair_data import topic_pairs

TEXTS = ["a", "", " To BE,  or é\t你 ", "that is the question " * 9]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    write_lines("pairs.jsonl", topic_pairs(12))


def train(model, *flags, status=0):
    command = "train pairs.jsonl --task pair-score -b 12 --val-fraction 0 --threads 1 --precision fp32 -o run"
    return llmhip(*command.split(), "--init", model, *flags, status=status)


def theirs(folder):
    return SentenceTransformer(str(folder), device="cpu")


def ours(model, texts=TEXTS, **settings):
    return api.embed(model, texts, precision="fp32", on_note=lambda _: None, **settings)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def update(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


@pytest.mark.parametrize(
    ("family", "pooling", "flags"),
    [
        ("bert", "first", []),
        ("roberta", "last", []),
        ("xlm-roberta", "mean", ["--lora", 2]),
        ("gemma3_text", "mean", []),
        ("qwen2", "last", ["--lora", 2]),
    ],
)
def test_vectors_are_those_of_sentence_transformers_before_and_after_training(family, pooling, flags):
    model = save_encoder("model", family, pooling, prompts={"topic": "to "})
    assert_close(ours("model"), before := model.encode(TEXTS))
    scored = api.evaluate("model", "pairs.jsonl", task="pair-score", precision="fp32")

    train("model", "-x", 2, "-l", 0.01, *flags)
    events = map(json.loads, Path("run/events.log").read_text().splitlines())
    assert next(x["loss"] for x in events if x["event"] == "step") == pytest.approx(scored["loss"], rel=1e-4)
    after = ours("run")
    assert np.abs(after - before).max() > 1e-3
    for export in ["whole", "adapter"][: 1 + bool(flags)]:
        assert_close(theirs(api.convert("run", export, adapter=export == "adapter")).encode(TEXTS), after)
        assert_close(ours(export), after)


def test_an_old_checkpoint_with_a_head_and_only_a_word_list_keeps_all_its_tensors():
    save_encoder("model", "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    whole = transformers.BertForPreTraining.from_pretrained("base")
    whole.save_pretrained("old")
    state = safetensors.torch.load_file("old/model.safetensors")
    renamed = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): x for key, x in state.items()}
    safetensors.torch.save_file(renamed, "old/model.safetensors", {"format": "pt"})
    Path("old/vocab.txt").write_text("\n".join(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))) + "\n")
    Path("old/tokenizer_config.json").write_text('{"do_lower_case": false}')

    assert_close(ours("old"), theirs("old").encode(TEXTS))
    exported = transformers.BertForPreTraining.from_pretrained(api.convert("old", "export"))
    assert all(x.equal(whole.state_dict()[key]) for key, x in exported.state_dict().items())
    train("old", "-x", 1)
    assert_close(theirs(api.convert("run", "trained")).encode(TEXTS), ours("run"))


def test_do_lower_case_is_taken_where_the_tokenizer_lowers_the_case_anyway():
    """As BGE's folders have it."""
    save_encoder("model", "bert", "first")
    update("model/sentence_bert_config.json", do_lower_case=True)
    assert_close(ours("model"), theirs("model").encode(TEXTS))
    update("model/tokenizer_config.json", do_lower_case=False)
    with pytest.raises(UserError, match="embeds with do_lower_case"):
        ours("model")


def test_a_model_file_from_before_its_pooling_was_known_says_how_to_renew_it(monkeypatch):
    model = save_encoder("model", "bert", "first")
    with monkeypatch.context() as earlier:
        earlier.setattr("llmhip._tokenizers.embedder_folder._POOLINGS", {"mean": "mean"})
        api.convert("model", "old.safetensors")
    with pytest.raises(UserError, match="Convert it to a folder"):
        ours("old.safetensors")
    assert_close(ours(api.convert("old.safetensors", "renewed")), model.encode(TEXTS))


def test_prepare_names_the_flag_for_a_pooling_that_shards_do_not_hold():
    save_encoder("model", "bert", "last")
    command = "prepare pairs.jsonl --task pair-score --tokenizer model -o data"
    assert "--pooling last" in llmhip(*command.split())


def test_a_new_encoder_exports_as_bert():
    train("bert:layers=1,channels=32,heads=2,vocab=257,context=24", "-x", 1)
    model = theirs(api.convert("run", "export"))
    assert type(model[0].auto_model) is transformers.BertModel
    assert_close(model.encode(TEXTS[2:]), ours("run", TEXTS[2:]))


def test_what_cannot_be_computed_is_refused_by_name(capfd):
    save_encoder("model", "bert")
    assert "base: has bidirectional attention" in llmhip("sample", "base", "--prompt", "a", status=1)
    on_text = "train pairs.jsonl --column sentence1 --init model -o run"
    for command in (on_text, "plan model"):
        assert "error: model: is an encoder" in llmhip(*command.split(), status=1)
    llmhip("plan", "model", "--task", "pair", "--memory", "8GiB")
    assert "It fits" in capfd.readouterr().out
    original = Path("model/config.json").read_text()
    for key, value, named in [
        ("position_embedding_type", "relative_key", "position_embedding_type"),
        ("is_decoder", True, "is_decoder"),
        ("model_type", "mpnet", "'mpnet'"),
    ]:
        Path("model/config.json").write_text(original)
        update("model/config.json", **{key: value})
        assert named in train("model", status=1)
    assert not Path("run").exists()


@pytest.mark.slow
def test_all_minilm_gives_the_vectors_of_sentence_transformers():
    texts = [*TEXTS, "[CLS] naïve [SEP] café", "A cat sleeps. " * 100]
    assert_close(ours(MINILM, texts), theirs(MINILM).encode(texts))
