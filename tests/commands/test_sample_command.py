import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch

from llmhip import UserError, sample
from tests.support.families import save_family
from tests.support.helpers import llmhip, train, transformers_model
from tests.support.small_model import save_small_model

LEARNED = "é🙂\x1b[2J\a\x9b中\tend\n"
SHOWN = "é🙂[2J中\tend\n"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("train_gpt2")))


@pytest.fixture(scope="module")
def run(make, tmp_path_factory):
    """Has learned one short document by heart, a byte to a token."""
    folder = tmp_path_factory.mktemp("learned")
    for i in range(100):
        (folder / f"{i}.txt").write_bytes(LEARNED.encode())
    llmhip("prepare", folder, "-o", folder / "data", "--tokenizer", "bytes")
    flags = ["-i", "data/train_*.bin", "-e", "layers=1,channels=32,heads=2,vocab=257,context=32", "-x", 300]
    train(make("train_gpt2"), *flags, "-l", 0.01, "-s", 0, "--threads", 1, "-o", "run", cwd=folder)
    return folder / "run"


def shown(text):
    return "".join(c for c in text if c in "\n\t" or (unicodedata.category(c) != "Cc" and c != "\ufffd"))


@pytest.mark.parametrize("prompt", ["they'll say 🙂", '-x 1 $(a) "', ""])
def test_greedy_text_is_that_of_transformers_for_every_form_of_a_model(prompt):
    model, tokenizer = save_small_model("source", n_positions=256, n_embd=48)
    ids = torch.tensor([tokenizer.encode(prompt) or [tokenizer.eos_token_id]])
    drawn = model.generate(ids, max_new_tokens=200, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    expected = shown(tokenizer.decode(drawn[0], skip_special_tokens=True))
    assert len(set(expected.removeprefix(prompt))) > 8  # a text that repeats itself would hide a fault

    llmhip("convert", "source", "run/model_00000001.bin")
    shutil.copy("run/model_00000001.bin", "run/COPY.BIN")
    for source in ("source", "run", "run/model_00000001.bin", "run/COPY.BIN"):
        assert (
            llmhip("sample", source, "--prompt", prompt, "--tokens", 200, "--temperature", 0)
            == expected + "\n"
        )


def test_a_seed_repeats_a_sample_and_the_narrowest_filters_are_greedy():
    save_small_model("source")

    def draw(*flags):
        return llmhip("sample", "source", "--tokens", 50, "--past-end", *flags)

    assert draw("--seed", 1) == draw("--seed", 1) != draw("--seed", 2)
    assert draw() != draw()
    assert draw("--top-k", 1) == draw("--top-p", 1e-6) == draw("--temperature", 0)


def test_characters_come_whole_and_without_control_codes(run):
    assert list(sample(run, temperature=0)) == list(SHOWN)
    assert list(sample(run, "é", tokens=3, temperature=0)) == []  # three of the next character's four bytes
    assert llmhip("sample", run, "--prompt", LEARNED[:4], "--temperature", 0) == SHOWN + "\n"


def test_a_terminal_that_lacks_a_character_gets_a_question_mark(run, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    output = subprocess.check_output([sys.executable, "-m", "llmhip", "sample", run, "--temperature", "0"])
    assert output.decode("latin-1") == "é?[2J?\tend\n\n"


def test_it_can_go_past_the_end_of_a_document_and_of_the_context(run):
    text = "".join(sample(run, tokens=3 * (len(LEARNED.encode()) + 1), temperature=0, past_end=True))
    assert text == (SHOWN + "<|endoftext|>") * 3


def test_text_arrives_as_it_is_drawn_and_a_closed_pipe_ends_the_trainer(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    endless = ["--tokens", str(10**8), "--past-end", "--temperature", "0"]
    command = [sys.executable, "-X", "importtime", "-m", "llmhip", "sample", run, *endless]
    with (
        Path("errors").open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        assert process.stdout.readline().decode() == SHOWN
    imported = {line.split("|")[-1].strip() for line in Path("errors").read_text().splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "Traceback (most recent call last):"}
    assert not list(tmp_path.glob("llmhip-*"))


def test_what_cannot_be_sampled_is_named(run):
    assert "has 33 tokens" in llmhip("sample", run, "--prompt", "a" * 33, status=1)
    transformers_model().save_pretrained("bare")
    assert llmhip("sample", "bare", "--prompt", "a", status=1).startswith(
        "error: bare: came with no tokenizer"
    )
    assert "'--top-p'" in llmhip("sample", run, "--top-p", 0, status=2)


def test_the_trainers_own_error_is_shown_once(run):
    output = llmhip("sample", run, "--device", "gpu", status=3)
    assert output.count("error:") == 1
    assert "--device cpu" in output


def test_a_hugging_face_model_is_not_copied_to_disk(tmp_path):
    save_family(tmp_path / "model", "llama", hidden_size=192)
    assert (tmp_path / "model/model.safetensors").stat().st_size > 2**18
    command = f"ulimit -f 128; {sys.executable} -m llmhip sample model --tokens 1"
    subprocess.run(["bash", "-c", command], cwd=tmp_path, check=True)


def test_a_fault_on_the_way_to_the_trainer_is_the_users_error(tmp_path, monkeypatch):
    model, _ = save_family(tmp_path, "llama")
    model.model.norm.weight.data[3] = float("inf")
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"^{tmp_path}: the weight lnfw holds inf"):
        list(sample(tmp_path))

    def unreadable(values):
        raise UserError("cannot be read")

    monkeypatch.setattr("llmhip._use.weight_pipe.in_pieces", unreadable)
    with pytest.raises(UserError, match=r"^cannot be read"):
        list(sample(tmp_path))
