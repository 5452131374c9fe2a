"""The Python API: it has every command, takes records and runs for paths, and names a wrong argument."""

import json
import re
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pytest

import llmhip as api
from llmhip._cli import main
from tests.support.helpers import invoke, llmhip

TINY = "layers=1,channels=16,heads=2,vocab=257,context=128"
TEXTS = [{"text": f"The number after {n} is {n + 1}."} for n in range(40)]
JOB = {"init": TINY, "steps": 3, "device": "cpu", "on_event": len}


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)


def as_file(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def test_every_command_is_a_function():
    assert [name for name in main.commands if not callable(getattr(api, name.replace("-", "_"), None))] == []


@pytest.mark.parametrize("form", [list, iter, pandas.DataFrame, pyarrow.Table.from_pylist])
def test_records_train_as_their_file_does(form):
    files = api.train(as_file("a.jsonl", TEXTS), val_data=as_file("b.jsonl", TEXTS[:5]), out="files", **JOB)
    run = api.train(form(TEXTS), val_data=form(TEXTS[:5]), out="run", **JOB)
    assert run.model.read_bytes() == files.model.read_bytes()
    assert api.train(form(TEXTS), out=run, steps=4, on_event=len).step == 4
    assert api.train(out=run, steps=5, on_event=len).step == 5
    with pytest.raises(api.UserError, match="with other data or settings: inputs is new"):
        api.train(form(TEXTS[1:]), out=run, steps=6)


def test_records_are_prepared_and_scored_as_their_file_is():
    turns = [[("user", f"After {n}?"), ("assistant", str(n + 1))] for n in range(20)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    arrays = [{"messages": np.array(chat["messages"])} for chat in chats]  # as pandas reads Parquet
    file = as_file("chats.jsonl", chats)
    assert api.prepare(arrays, "a", tokenizer="bytes") == api.prepare(file, "b", tokenizer="bytes")
    assert api.prepare([x["messages"] for x in chats], "b", tokenizer="bytes")[0] > 0
    assert Path("a/train_000000.bin").read_bytes() == Path("b/train_000000.bin").read_bytes()
    run = api.train(chats, out="run", **JOB)
    assert api.eval(run, chats) == json.loads(llmhip("eval", "run", file, "--json"))
    with pytest.raises(api.UserError, match=r"^inputs\[1\] has the role 'wizard'"):
        api.prepare([chats[0], {"messages": [{"role": "wizard", "content": "Hi"}]}], "c", tokenizer="bytes")


def test_generate_takes_texts_chats_records_or_a_file():
    run, options = api.train(TEXTS, out="run", **JOB), {"tokens": 4, "temperature": 0, "on_note": len}
    records = [{"prompt": "One"}, {"messages": [{"role": "user", "content": "Two"}]}, {"prompt": "Three"}]
    printed = invoke("generate", "run", as_file("a.jsonl", records), "--tokens", 4, "--temperature", 0).stdout
    expected = list(map(json.loads, printed.splitlines()))
    assert [each["prompt"] for each in expected] == ["One", "Two", "Three"]
    for prompts in ("a.jsonl", [Path("a.jsonl")], records, ["One", records[1]["messages"], records[2]]):
        assert api.generate(run, prompts, **options) == expected
    assert api.generate(run, [{"ask": "One"}], column="ask", **options) == expected[:1]
    assert api.generate(run, []) == []


def test_notes_name_records_and_not_their_temporary_file():
    unused = {"price": Decimal("1.5"), "wait": timedelta(1)}
    chats, events, notes = [{"prompt": "One", "completion": "Two", **unused}] * 2, [], []
    run = api.train(chats, out="run", **JOB | {"on_event": events.append})
    api.generate(run, chats, tokens=1, on_note=notes.append)
    for said, name in ((json.dumps(events), "inputs"), (str(notes), "prompts")):
        assert re.search(rf"Ignored other columns or keys: 'price'.* {name}\[0\]", said)
        assert ".jsonl" not in said


def test_runs_on_records_are_told_apart_by_their_data():
    for name, texts in (("a", TEXTS), ("b", TEXTS), ("c", TEXTS[::-1])):
        api.train(texts, out=name, **JOB)
    api.train(as_file("texts.jsonl", TEXTS), out="d", **JOB)
    assert llmhip("inspect", "a", "b").splitlines()[0].endswith("val loss")
    heading, *rows = llmhip("inspect", "a", "b", "c", "d").splitlines()
    assert heading.split()[-3:] == ["inputs", "data", "checksum"]
    names, (a, b, c, d) = zip(*(row.split()[-2:] for row in rows), strict=True)
    assert names == ("records", "records", "records", "texts.jsonl")
    assert a == b == d != c


def test_a_run_stands_for_its_folder():
    run = api.train(TEXTS, out="run", **JOB)
    assert list(api.sample(run, "The", tokens=5, seed=1)) == list(api.sample("run", "The", tokens=5, seed=1))
    assert list(api.chat(run, "Hi", tokens=3, seed=1)) == list(api.chat("run", "Hi", tokens=3, seed=1))
    assert api.inspect(run) == json.loads(llmhip("inspect", "run", "--json"))
    assert api.convert(run, "model.bin").exists()
    second = api.train(TEXTS, out="second", **JOB | {"init": run})
    assert api.plot(run).exists()
    assert "second" in api.plot([run, second], "both.svg").read_text()
    assert api.plan(run, device="cpu")["fits"]


def test_the_other_commands_return_what_they_print(capfd):
    llmhip("plan", "d12", "--lora", 4, "--memory", "8GiB", "--json")
    assert api.plan("d12", lora=4, memory="8GiB") == json.loads(capfd.readouterr().out)
    assert api.plan("d48", memory="100MiB")["fits"] is False
    with pytest.raises(api.UserError, match="--optimizer sgd"):
        api.plan("d12", optimizer="sgd")

    Path("log.txt").write_text("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.\n")
    assert api.explain("log.txt") == json.loads(llmhip("explain", "log.txt", "--json")) != {"findings": []}
    Path("machine").mkdir()
    printed = llmhip("doctor", "--sysroot", "machine", "--json", status=None)
    assert json.loads(json.dumps(api.doctor(sysroot="machine"))) == json.loads(printed)
    assert api.bench(model=TINY, device="cpu", seq_len=8)["seq_len"] == 8
    assert str(api.parity(steps=1, seq_len=8, device="cpu", plot="parity.png")).count("PASS") == 1
    assert Path("parity.png").exists()


def test_the_self_test_returns_its_report_or_raises(monkeypatch):
    Path("trainer").write_text('#!/bin/sh\n[ -e off ] && { echo "error: is off" >&2; exit 1; }\necho "$@"\n')
    Path("trainer").chmod(0o755)
    monkeypatch.setenv("LLMHIP_TRAINER", str(Path("trainer").absolute()))
    assert api.self_test(device="cpu") == "--self-test --device cpu\n"
    Path("off").touch()
    with pytest.raises(api.UserError, match="is off"):
        api.self_test(device="cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.train(7, out="run"), r"inputs must be paths or records, and is 7 \(int\)"),
        (lambda: api.train(b"a.txt", out="run"), "inputs must be paths or records"),
        (
            lambda: api.train(["Some words. " * 99], out="run"),
            "there is no file named .* If it is a text, give it as",
        ),
        (lambda: api.train([7], out="run"), r"inputs\[0\] must be a path or a record"),
        (lambda: api.train(["a.txt", TEXTS[0]], out="run"), r"inputs\[1\] must be a path, as the first is"),
        (lambda: api.train([TEXTS[0], "a.txt"], out="run"), r"inputs\[1\] must be a record"),
        (lambda: api.train([{"text": {1}}], out="run"), r"inputs\[0\] is not plain data: it holds \{1\}"),
        (lambda: api.train(TEXTS, out=3), "out must be a path, a name or a Run"),
        (lambda: api.train(TEXTS, out="run", init=object()), "init must be a path"),
        (lambda: api.train(TEXTS, out="run", config={"steps": 3}), "config must be a path"),
        (lambda: api.train(TEXTS, out="run", on_event=True), "on_event must be a function"),
        (lambda: api.train(TEXTS, out="run", column=len), "column: takes a text or a number"),
        (
            lambda: api.train(TEXTS, out="run", val_data=pandas.DataFrame()),
            "val_data is a table with no rows",
        ),
        (
            lambda: api.train({"test": pyarrow.table({})}, out="run"),
            r"has splits. Give one, as in data\['test",
        ),
        (lambda: api.evaluate("run", "a.txt", as_json=True), "there is no setting as_json"),
        (lambda: api.prepare([], "out"), "inputs is empty"),
        (lambda: api.prepare(TEXTS, None), "out must be a path"),
        (lambda: api.sample(None), "model must be a path"),
        (lambda: api.sample("a\0"), "model holds a NUL"),
        (lambda: api.sample("run", ["Hi"]), "prompt must be a string"),
        (lambda: api.chat("run", 3), "prompt must be a string or a list of messages"),
        (lambda: api.chat("run", "Hi", tools=3), "tools must be a list"),
        (lambda: api.chat("run", "Hi", chat_template_kwargs="{}"), "chat_template_kwargs must be a dict"),
        (
            lambda: api.generate("run", "Hi there"),
            "there is no file named 'Hi there'. If it is a prompt, put it in a list",
        ),
        (lambda: api.generate("run", ["Hi", " "]), "1 of the 2 prompts are empty"),
        (lambda: api.generate("run", ["Hi", 3]), r"prompts\[1\] must be a string, a list of messages or"),
        (lambda: api.embed("run", None), "texts must be a string or a list"),
        (lambda: api.evaluate("run"), "give one file or a list of records"),
        (lambda: api.convert("run", None), "destination must be a path"),
        (lambda: api.plan("d12", lora="many"), "lora: 'many' is not a valid integer"),
        (lambda: api.inspect(["a", "b"]), "path must be a path"),
        (lambda: api.plot(3), "runs must be a run or a list"),
        (lambda: api.plot("run", "a.doc"), "must end in .png"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(api.UserError, match=rf"^llmhip\.\w+: .*{message}"):
        call()
    assert not list(Path().iterdir())
