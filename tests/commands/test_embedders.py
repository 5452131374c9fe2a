"""Training embedders, running them and exporting them, against sentence-transformers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import yaml
from click.testing import CliRunner
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

import llmhip as api
from llmhip._cli import main
from llmhip._formats.run_log import read_log
from llmhip._tasks import TASKS, Start
from llmhip._train.recipe import defaults
from llmhip._use.plotting import draw
from tests.support.chats import write_lines
from tests.support.families import save_family
from tests.support.helpers import llmhip, transformers_model
from tests.support.llama_cpp import llama_cpp
from tests.support.pair_data import pairs_in, topic_pairs

NEW = "layers=1,channels=32,heads=2,vocab=257,context=24"
PAIRS = topic_pairs(200)
TEXTS = ["a", " To be, or é ", "<s>x</s><|endoftext|>", "that is the question " * 9]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    write_lines("pairs.jsonl", PAIRS)


def train(*arguments, task="pair-score", out="run", status=0):
    return llmhip(
        "train", "pairs.jsonl", "--task", task, *arguments, "-o", out, "--threads", 1, status=status
    )


def events(kind, run="run"):
    lines = Path(run, "events.log").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def theirs(folder):
    return SentenceTransformer(folder, device="cpu", local_files_only=True)


def assert_close(ours, expected):
    assert ours.shape == expected.shape
    assert np.abs(ours - expected).max() < 1e-5 * np.abs(expected).max()


def save_embedder(folder, pooling="mean", *more):
    """As sentence-transformers saves one: with no head."""
    _, tokenizer = save_family("base", "qwen3")
    tokenizer.chat_template, tokenizer.pad_token = None, "</s>"
    tokenizer.save_pretrained("base")
    Path("base/chat_template.jinja").unlink(missing_ok=True)
    body = Transformer("base", max_seq_length=12)
    model = SentenceTransformer(modules=[body, Pooling(66, pooling), *more], device="cpu")
    model.save(folder, create_model_card=False)
    return model


@pytest.mark.parametrize(
    ("template", "side"), [("$A", "right"), ("<s> $A </s>", "right"), ("<s> $A", "left")]
)
def test_ids_are_those_of_sentence_transformers(template, side):
    _, tokenizer = save_family("model", "llama")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.init_kwargs["truncation_side"] = tokenizer.truncation_side = side
    tokenizer.save_pretrained("model")
    plain = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    body = Transformer(
        "model", max_seq_length=9, modality_config=plain, module_output_name="token_embeddings"
    )
    body.tokenizer.pad_token = "</s>"
    write_lines("pairs.jsonl", [{"anchor": text, "positive": text[::-1]} for text in TEXTS])
    api.prepare("pairs.jsonl", "data", task="pair", tokenizer="model", seq_len=9)
    expected = [
        [body.preprocess([each])["input_ids"][0].tolist() for each in (text, text[::-1])] for text in TEXTS
    ]
    assert [texts for (texts,) in pairs_in("data")] == expected


def test_a_run_learns_with_its_defaults_and_reports_sentence_transformers_spearman():
    output = train("--init", NEW, "--tensorboard")
    best, first = min(events("val"), key=lambda event: event["loss"]), events("val")[0]
    held = sorted(score for _, score in pairs_in("run/data", "val"))
    perfect = np.corrcoef(held, range(len(held)))[0, 1]  # which ties keep under 1
    assert first["spearman"] < perfect / 2
    assert best["spearman"] == pytest.approx(perfect)
    assert f"Its Spearman correlation is {best['spearman']:.4f}, and was {first['spearman']:.4f} at" in output
    assert f"validation loss {first['loss']:.4f}, Spearman correlation {first['spearman']:.4f}" in output
    assert "steps of 16 pairs" in output
    assert "llmhip embed run" in output
    assert json.loads(llmhip("inspect", "run", "--json"))["spearman"] == round(
        events("val")[-1]["spearman"], 4
    )
    assert "Spearman correlation" in [axes.get_title() for axes in draw([read_log(Path("run"))]).axes]
    assert b"val/spearman" in next(Path("run/tensorboard").iterdir()).read_bytes()
    assert f"{best['spearman']:.4f} (loss" in llmhip("eval", "run", "run/data/val_000000.bin")

    api.convert("run", "export")
    write_lines("test.jsonl", tests := topic_pairs(50, seed=1))
    evaluator = EmbeddingSimilarityEvaluator(*zip(*(pair.values() for pair in tests), strict=True))
    scores = json.loads(llmhip("eval", "export", "test.jsonl", "--json").splitlines()[-1])
    assert scores["spearman"] == pytest.approx(evaluator(theirs("export"))["spearman_cosine"], abs=1e-4)
    assert_close(api.embed("run", TEXTS), theirs("export").encode(TEXTS))


def test_matching_pairs_learn_to_retrieve():
    words = [f"{a}{b}{c}" for a in "abcdefg" for b in "hijklmn" for c in "opqrstu"]
    write_lines("pairs.jsonl", [{"query": word, "answer": word.upper()} for word in words])
    assert "Its accuracy is" in train("--init", NEW, task="pair")
    assert events("val")[0]["accuracy"] < 0.3 < 0.8 < events("val")[-1]["accuracy"]


@pytest.mark.parametrize(
    ("family", "flags"),
    [("gemma3_text", ["--markers", "text"]), ("qwen3", ["--lora", 4]), ("gpt2", ["--lora", 4])],
)
def test_exports_give_our_vectors_in_sentence_transformers(family, flags):
    """Each base has a chat template, no pad token, and pads on the left."""
    _, tokenizer = save_family("base", family.replace("gpt2", "llama"))
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side = "left"
    tokenizer.save_pretrained("base")
    if family == "gpt2":
        transformers_model(vocab_size=len(tokenizer), n_positions=32).save_pretrained("base")
    train("--init", "base", "-x", 3, "-l", 0.02, "-t", 20, "--val-fraction", 0, "--precision", "fp32", *flags)
    notes = []
    ours = api.embed("run", TEXTS, on_note=notes.append)
    assert notes[-1].startswith("Cut to 20 tokens: ")
    with pytest.raises(AssertionError):  # so adapters that were not loaded would show
        assert_close(ours, api.embed("base", TEXTS, seq_len=20, on_note=notes.append))
    assert any("not trained as an embedder" in note for note in notes)
    for export, adapter in [("whole", False), *[("adapter", True)] * ("--lora" in flags)]:
        api.convert("run", export, adapter=adapter)
        model = theirs(export)
        assert model.tokenizer.chat_template is None
        assert_close(ours, model.encode(TEXTS))
        assert_close(api.embed(export, TEXTS), ours)
        train("--init", export, "-x", 0, "--precision", "fp32", out=f"{export}-run")
        assert_close(api.embed(f"{export}-run", TEXTS), ours)
    file = api.convert("run", "one/model.bin" if family == "gpt2" else "model.safetensors")
    assert_close(api.embed(file, TEXTS), ours)


def test_llama_cpp_gives_our_vectors(require_tool):
    _, tokenizer = save_family("base", "llama", size="aligned", pad_token_id=None)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.save_pretrained("base")
    train("--init", "base", "-x", 0)
    assert "--embeddings" in llmhip("convert", "run", "model.gguf", "--precision", "fp32")
    with llama_cpp(require_tool("llama-server"), "model.gguf", "--embeddings") as server:
        answers = server.ask("/v1/embeddings", input=TEXTS[:2])["data"]
    assert_close(
        api.embed("run", TEXTS[:2], normalize=True), np.array([each["embedding"] for each in answers])
    )


def test_a_folder_of_sentence_transformers_own():
    expected = save_embedder("theirs", "mean", Normalize()).encode(TEXTS)
    assert_close(api.embed("theirs", TEXTS), expected)
    train("--init", "theirs", "-x", 0, "--precision", "fp32")
    assert_close(theirs(str(api.convert("run", "export"))).encode(TEXTS), expected)
    assert "--task pair-score or" in llmhip("eval", "theirs", "pairs.jsonl", status=1)

    save_embedder("max", "max")
    assert "with max pooling" in llmhip("embed", "max", "pairs.jsonl", "--column", "sentence1", status=1)
    assert "with max pooling" in llmhip("convert", "max", "max.gguf", status=1)
    assert "with max pooling" in train("--init", "max", "-x", 0, out="other", status=1)


def test_embed_prints_a_line_for_each_record_without_torch():
    train("--init", NEW, "-x", 0)
    texts = ["" if i == 64 else f"text {i}" for i in range(130)]  # past a batch, to the trainer's limit
    expected = api.embed("run", texts)
    assert not expected[64].any()
    assert_close(api.embed("run", texts[129]), expected[129])
    assert api.embed("run", []).shape == (0, 32)

    code = "import sys; sys.modules['torch'] = None; from llmhip._cli import main; main()"
    command = [sys.executable, "-c", code, "embed", "run", "-"]
    piped = subprocess.run(command, input="\r\n".join(texts), capture_output=True, text=True, check=True)
    assert piped.stderr.splitlines() == [
        "The model is run/model_00000000.bin, from step 0, as the run was given no steps.",
        "Empty texts got a vector of zeros: 1.",
    ]
    write_lines("test.jsonl", [{"body": text or None} for text in texts])
    table = CliRunner().invoke(main, ["embed", "run", "test.jsonl", "--column", "body"])
    Path("a.csv").write_text("text\n\n" + "".join(f'"{text}"\n' for text in texts))
    for output in (piped.stdout, table.stdout, CliRunner().invoke(main, ["embed", "run", "a.csv"]).stdout):
        assert np.array_equal(np.array(list(map(json.loads, output.splitlines())), np.float32), expected)
    write_lines("chats.jsonl", [{"prompt": "a", "completion": "b"}])
    assert "Choose the one to embed with --column" in llmhip("embed", "run", "chats.jsonl", status=1)
    with pytest.raises(api.UserError, match=r"texts\[1\] is None"):
        api.embed("run", ["a", None])


def test_an_embedder_writes_no_text_until_it_is_trained_on_text():
    train("--init", NEW, "-x", 0)
    for command in ("sample", "chat"):
        assert "run: is an embedder" in llmhip(command, "run", "--prompt", "a", status=1)
    assert "no perplexity and no HellaSwag" in llmhip("eval", "run", "--hellaswag", "pairs.jsonl", status=1)
    llmhip("train", "pairs.jsonl", "--column", "sentence1", "--init", "run", "-x", 0, "-o", "again")
    assert llmhip("sample", "again", "--prompt", "ab", "--tokens", 1).startswith("ab")


@pytest.mark.parametrize(
    ("task", "flags", "cause"),
    [
        ("pair-score", ["-b", 1], "always be 0"),
        ("pair", ["-b", 1], "always be 0"),
        ("pair", ["--sample-every", 5], "--sample-every is for texts"),
    ],
)
def test_senseless_settings_are_refused_and_leave_nothing(task, flags, cause):
    assert cause in train("--init", NEW, *flags, task=task, status=2)
    assert not Path("run").exists()


def test_a_run_resumes_and_repeats_from_its_settings():
    flags = "--init", NEW, "-b", 7, "-t", 12, "-d", 2 * 7 * 12, "-k", "constant", "-u", 0
    assert "Cut to 12 tokens" in train(*flags, "--epochs", 1)
    assert len(events("step")) == 13  # 180 pairs, 14 at a time
    assert "--seq-len 12" in train("-t", 16, status=1)
    assert "--task was pair-score" in train(task="pair", status=1)
    train("--epochs", 2)
    assert yaml.safe_load(Path("run/settings.yaml").read_text())["steps"] == 26
    train(*flags, "--epochs", 2, out="whole")
    llmhip("train", "--config", "run/settings.yaml", "-o", "repeat")
    losses = [[event["loss"] for event in events("step", run)] for run in ("run", "whole", "repeat")]
    assert losses[0] == losses[1] == losses[2]


def test_a_batch_of_pairs_is_that_of_all_gpus():
    given = {"task": "pair", "epochs": 1}
    one, four = (
        defaults(TASKS["pair"], given | {"gpus": n}, Start(10**8, 2**17, True), 1000, 0) for n in (1, 4)
    )
    assert one == four
    assert (one["batch_size"], one["seq_len"], one["steps"]) == (32, 8192, 32)


def test_plan_takes_a_task(capfd):
    llmhip("plan", "llama:layers=2", "--task", "pair-score", "--memory", "20GiB", "--json")
    assert json.loads(capfd.readouterr().out)["logit_bytes"] == 0
