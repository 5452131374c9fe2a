import http.server
import json
import math
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers

from llmhip._use import evaluation
from tests.conftest import ROOT
from tests.support.helpers import GPT2, llmhip
from tests.support.small_model import TEXT, save_small_model


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("train_gpt2")))
    monkeypatch.setattr(evaluation, "_RUN_TOKENS", 50)  # so that small files take several runs too
    monkeypatch.setattr(evaluation, "_RUN_EXAMPLES", 16)


def scores(*arguments):
    return json.loads(llmhip("eval", *arguments, "--json"))


@torch.no_grad()
def losses(model, ids):
    """Of every token but the first."""
    logits = model(torch.tensor([ids[:-1]])).logits[0]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none").tolist()


def made_up_examples(count):
    generator = random.Random(0)

    def words(most):
        return " ".join(generator.choices(TEXT.split(), k=generator.randint(1, most)))

    return [
        {"ind": 7 * i, "ctx": words(12), "endings": [f"{words(2)}{n}" for n in range(4)], "label": i % 4}
        for i in range(count)
    ]


def write_json_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(("text", "T"), [(TEXT * 3, 16), (TEXT * 3, 7), (TEXT, 1), ("A", 16), ("X" * 32, 16)])
def test_perplexity_is_that_of_transformers_over_every_token(text, T):
    model, tokenizer = save_small_model("source")
    Path("a.txt").write_bytes(text.encode())
    ids = [tokenizer.eos_token_id, *tokenizer.encode(text)]
    expected = [
        loss for first in range(0, len(ids) - 1, T) for loss in losses(model, ids[first : first + T + 1])
    ]
    result = scores("source", "a.txt", *(["--seq-len", T] if T < 16 else []))
    assert result["tokens"] == len(expected) == len(ids) - 1
    assert result["loss"] == pytest.approx(np.mean(expected), rel=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(np.mean(expected)), rel=1e-5)


def test_a_shard_and_other_spellings_of_a_text_score_the_same():
    _, tokenizer = save_small_model("source")
    Path("a.txt").write_bytes(TEXT.encode())
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    ids = np.uint16([tokenizer.eos_token_id, *tokenizer.encode(TEXT)])
    Path("a.bin").write_bytes(np.int32([20240520, 1, len(ids)]).tobytes().ljust(1024, b"\0") + ids.tobytes())
    expected = scores("source", "a.txt")
    assert scores("source", "windows.txt", "--encoding", "utf-16") == scores("source", "a.bin") == expected
    assert f"perplexity {expected['perplexity']:.3f}" in llmhip("eval", "source", "a.txt")


def test_a_model_is_scored_whole_though_its_run_removes_it_meanwhile(monkeypatch):
    save_small_model("source")
    llmhip("convert", "source", "run/best.bin")
    Path("a.txt").write_bytes(TEXT.encode() * 3)
    expected = scores("run", "a.txt")

    def remove_after_the_first(parts, _title):
        yield parts[0]
        Path("run/best.bin").unlink()
        yield from parts[1:]

    monkeypatch.setattr(evaluation, "with_progress", remove_after_the_first)
    assert scores("run", "a.txt") == expected
    assert not Path("run/best.bin").exists()


@pytest.mark.parametrize("T", [128, 20])
def test_hellaswag_chooses_the_endings_that_transformers_does(T):
    model, tokenizer = save_small_model("source", n_positions=T)

    def mean_loss(context, ending):
        ending = tokenizer.encode(" " + ending)
        return np.mean(losses(model, (tokenizer.encode(context) + ending)[-T:])[-len(ending) :])

    rows = made_up_examples(40)
    for i, row in enumerate(rows):  # labelled so that any other choice in the first 30 lowers the score
        choice = int(np.argmin([mean_loss(row["ctx"], ending) for ending in row["endings"]]))
        row["label"] = choice if i < 30 else (choice + 1) % 4
    write_json_lines(
        "right.jsonl", [row | {"label": float(row["label"])} for row in rows[:30]]
    )  # as pandas may
    write_json_lines("all.jsonl", rows)
    assert scores("source", "--hellaswag", "right.jsonl")["hellaswag"]["correct"] == 30
    result = scores("source", "--hellaswag", "all.jsonl")["hellaswag"]
    assert (result["correct"], result["total"], result["accuracy"]) == (30, 40, 0.75)
    assert bool(result["shortened"]) == (T == 20)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub that has only HellaSwag's file, with the labels as strings. Yields its rows."""
    rows = made_up_examples(5)
    table = pyarrow.Table.from_pylist([row | {"label": str(row["label"])} for row in rows])
    pyarrow.parquet.write_table(table, "served.parquet")
    content = Path("served.parquet").read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            known = self.path.startswith("/datasets/Rowan/hellaswag/resolve/")
            self.send_response(
                200 if known and self.path.endswith("validation-00000-of-00001.parquet") else 404
            )
            for header in {
                "X-Repo-Commit": "a" * 40,
                "ETag": "b" * 40,
                "Content-Length": len(content),
            }.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield rows, os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub"), "no_proxy": "*"}
        server.shutdown()


def test_with_no_file_hellaswag_is_downloaded(hub):
    rows, environment = hub
    save_small_model("source", n_positions=128)
    write_json_lines("a.jsonl", rows)
    command = [sys.executable, "-m", "llmhip", "eval", "source", "--hellaswag", "--json"]
    assert json.loads(subprocess.check_output(command, env=environment)) == scores(
        "source", "--hellaswag", "a.jsonl"
    )


def test_the_script_writes_llm_cs_eval_file():
    rows = made_up_examples(3)
    write_json_lines("a.jsonl", rows)
    shutil.copy(ROOT / "dev/data/hellaswag.py", "hellaswag.py")  # it writes beside itself
    subprocess.run([sys.executable, "hellaswag.py", "--input", "a.jsonl"], check=True)

    tokenizer, records = transformers.AutoTokenizer.from_pretrained(GPT2), []
    for index, row in enumerate(rows):
        record = [65535, 0, index, row["label"], 4]
        for ids in map(tokenizer.encode, [row["ctx"], *(" " + ending for ending in row["endings"])]):
            record += [len(ids), *ids]
        record[1] = 2 * len(record)
        records.append(np.uint16(record).tobytes())
    header = np.int32([20240522, 1, 3, max(map(len, records))]).tobytes().ljust(1024, b"\0")
    assert Path("hellaswag/hellaswag_val.bin").read_bytes() == header + b"".join(records)

    save_small_model("source")
    assert "knows only 280" in llmhip(
        "eval", "source", "--hellaswag", "hellaswag/hellaswag_val.bin", status=1
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"label": ""}, "line 2 has no `label`"),
        ({"label": 4}, "line 2 has no `label`"),
        ({"ctx": ""}, "line 2 lacks"),
        ({"endings": ["a", "b", "c"]}, "line 2 lacks"),
        ({"endings": ["a", "b", "c", None]}, "line 2 lacks"),
        ({"endings": ["a", "b", "c", "X" * 30]}, "example 2 has an ending of 31 tokens"),
    ],
)
def test_a_bad_example_is_named(change, problem):
    save_small_model("source")
    row = {"ctx": "A cat", "endings": ["a", "b", "c", "d"], "label": 0}
    write_json_lines("a.jsonl", [row, row | change])
    assert f"a.jsonl: {problem}" in llmhip("eval", "source", "--hellaswag", "a.jsonl", status=1)


def test_what_cannot_be_scored_is_named():
    save_small_model("source")
    Path("empty.txt").touch()
    write_json_lines("a.jsonl", [{"text": TEXT}])
    Path("latin.txt").write_bytes("one\ncafé".encode("cp1252"))
    for arguments, problem in [
        (["empty.txt"], "empty.txt: holds no text"),
        (["a.jsonl"], "a.jsonl: is jsonl"),
        (["latin.txt"], "latin.txt: line 2 is not utf-8"),
        (["latin.txt", "--seq-len", 17], "reads at most 16"),
        (["--hellaswag", "empty.txt"], "empty.txt: holds no examples"),
        (["--hellaswag", "latin.txt"], "latin.txt: line 1 is not JSON"),
    ]:
        assert problem in llmhip("eval", "source", *arguments, status=1)
    assert "Give a FILE" in llmhip("eval", "source", status=2)
    save_small_model("wide", n_embd=514, n_head=1)
    Path("a.txt").write_text("A cat")
    refusal = llmhip("eval", "wide", "a.txt", status=1)
    assert refusal.startswith("error: wide: ")
    assert "a head has 514 channels" in refusal
