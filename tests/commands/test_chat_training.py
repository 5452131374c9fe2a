"""`llmhip train` and `llmhip eval` on chats."""

import json
import random
from collections import Counter
from datetime import date
from pathlib import Path

import pytest
import transformers
import yaml
from click.testing import CliRunner

from llmhip import UserError
from llmhip._chat import template as chat_template
from llmhip._cli import main
from llmhip._tasks import TASKS, Start
from llmhip._tasks.rows import count_rows
from llmhip._train.recipe import defaults
from llmhip._trainer import ask
from tests.support.chats import records_in, reply_loss, save_chat_model, scored_texts, turns, write_lines
from tests.support.helpers import llmhip
from tests.support.helpers import train as run_trainer

NEW = "layers=1,channels=32,heads=2,vocab=257,context=128"
CHATS = [turns(f"Say {i}", f"{i} " * (i % 7) + "done", *["More", "No"] * (i % 2)) for i in range(30)]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)
    write_lines("chats.jsonl", CHATS)


def train(*arguments, out="run", status=0):
    return llmhip("train", *arguments, "-o", out, "--threads", 1, status=status)


def events(kind, run="run"):
    return [
        e for e in map(json.loads, Path(run, "events.log").read_text().splitlines()) if e["event"] == kind
    ]


def test_eval_scores_the_replies_of_a_file_or_a_shard():
    expected = reply_loss(*save_chat_model("model", "smollm2"), CHATS)
    llmhip("prepare", "chats.jsonl", "--tokenizer", "model", "--val-fraction", 0, "-o", "[data]")
    for name in ("chats.jsonl", "[data]/train_000000.bin"):
        assert json.loads(llmhip("eval", "model", name, "--json"))["loss"] == pytest.approx(
            expected, rel=1e-5
        )


def test_a_run_shows_a_chat_first_and_ends_with_what_to_do_next():
    write_lines("chats.jsonl", [turns("a\x1b[2J", "b")])
    shown = "User:\n    a\\x1b[2J\n\n    Assistant:\n    «b<|endoftext|>»"
    output = train("chats.jsonl", "--init", NEW, "-x", 1)
    assert output.index(shown) < output.index("step 1/1")
    assert "llmhip chat run" in output
    assert "llmhip convert run my-model.gguf" in output
    lines = train("chats.jsonl", "--init", NEW, "-x", 1, "--json", out="other").splitlines()
    assert any(shown in event.get("text", "") for event in map(json.loads, lines))


@pytest.mark.parametrize("flags", [[], ["-t", 100, "-b", 2], ["-t", 77, "-b", 1, "-d", 231]])
def test_epochs_are_the_trainers_passes(flags, make):
    train("chats.jsonl", "--init", NEW, "--epochs", 2, *flags)
    (start,) = events("start")
    sizes = ["-b", start["batch_size"], "-t", start["seq_len"], "-d", start["tokens_per_step"]]
    own = run_trainer(
        make("build/train_gpt2"), "-e", NEW, "-i", "run/data/train_*.bin", "-m", 0, "-s", 0, *sizes, cwd="."
    )
    assert start["steps"] == 2 * next(event["steps"] for event in own if event["event"] == "start") > 2
    train("--epochs", 3)
    assert 2 * events("start")[1]["steps"] == 3 * start["steps"]


def test_rows_are_counted_as_best_fit_decreasing_fills_them():
    draw = random.Random(0)
    for _ in range(300):
        seq_len, rooms = draw.randint(1, 60), []
        lengths = draw.choices(
            draw.choices(range(1, seq_len + 4), k=draw.randint(1, 20)), k=draw.randint(1, 80)
        )
        for length in sorted(lengths, reverse=True):
            if fitting := [room for room in rooms if room >= length]:
                rooms[rooms.index(min(fitting))] -= length
            else:
                rooms.append(seq_len - length)
        assert count_rows(Counter(lengths), seq_len) == len(rooms)


@pytest.mark.parametrize(
    ("flags", "lines", "message"),
    [
        ([], "5 1\n", "Give --seq-len"),
        (["-t", "8"], "5 1\n9 1\n", "a length of 9"),
        (["-t", "8"], "0 1\n", "a length of 0"),
        (["-t", "8"], "5 x\n", "a count of x"),
        (["-t", "8"], "5 2000000000\n4 2000000000\n", "a count of 2000000000"),
    ],
)
def test_rows_are_not_counted_from_bad_lines(make, flags, lines, message):
    with pytest.raises(UserError, match=message):
        ask(make("build/train_gpt2"), "--count-rows", *flags, lines=lines)


def test_the_default_rows_hold_every_chat_and_few_chats_get_many_steps():
    draw = random.Random(0)
    for count, usual, context in [
        (1, 9, 64),
        (200, 55, 8192),
        (200, 55, 100),
        (30_000, 300, 2**17),
        (50, 3000, 8192),
    ]:
        lengths = Counter(min(draw.randint(usual * 4 // 5, usual * 6 // 5), context) for _ in range(count))
        chosen = defaults(
            TASKS["chat"], {}, Start(135 * 10**6, context, True), lengths, Counter([usual * 3 // 2])
        )
        seq_len, rows = chosen["seq_len"], count_rows(lengths, chosen["seq_len"])
        assert max(*lengths, usual * 3 // 2) <= seq_len <= min(context, 8192)
        assert sum(lengths.elements()) > (0.85 if count > 1 and context > 100 else 0.5) * rows * seq_len
        assert chosen["steps"] >= min(count, 200)


@pytest.mark.parametrize(("parameters", "rate"), [(135e6, 1e-3), (8e9, 2e-4)])
def test_lora_learns_faster_and_does_not_decay(parameters, rate):
    chosen = defaults(TASKS["text"], {"lora": 16}, Start(int(parameters), 1024, True), 10**6, 10**4)
    assert (chosen["learning_rate"], chosen["weight_decay"]) == (rate, 0)


def test_a_long_chat_loses_whole_replies_and_never_in_silence():
    _, tokenizer = save_chat_model("model", "qwen2.5", context=64)
    chats = [turns("a", "b"), turns("a", "c", "d", "e" * 99), turns("a", "f" * 150), turns("g" * 99, "h")]
    write_lines("chats.jsonl", chats)
    output = train("chats.jsonl", "--init", "model", "-x", 0, "--val-fraction", 0)
    assert "Cut after the last reply that fits in 64 tokens: 1 record, at chats.jsonl: line 2" in output
    assert "Left out, as no reply fits in 64 tokens: 2 records, first at chats.jsonl: line 3" in output
    assert [scored_texts(record, tokenizer) for record in records_in("run/data")] == [
        ["b<|im_end|>"],
        ["c<|im_end|>"],
    ]
    assert "starts afresh" not in train("-x", 0)

    needed = len(tokenizer.apply_chat_template(chats[2], return_dict=False)) - 1
    assert f"give --seq-len {needed} " in output
    assert "Left out" in train("-x", 0, "-t", needed - 2)  # the last is a line end
    assert "fits" not in train("-x", 0, "-t", needed)
    assert len(records_in("run/data")) == 4
    assert "has no reply to score. Left out, as no reply fits in 4" in train("-x", 0, "-t", 4, status=1)


def test_one_long_chat_leaves_the_steps_as_many_and_as_cheap():
    write_lines("long.jsonl", [turns("a " * 1000, "b")])
    model = NEW.replace("context=128", "context=4096")
    for out, more in (("short", []), ("long", ["long.jsonl"])):
        train("chats.jsonl", *more, "--init", model, "--epochs", 1, "--val-fraction", 0, out=out)
    short, long = (
        sorted(round(e["tokens_per_second"] * e["ms"] / 1000) for e in events("step", run))
        for run in ("short", "long")
    )
    assert len(short) < len(long) <= 2 * len(short)
    assert long[-2] < 200 < 2000 < long[-1]
    assert sum(long) == pytest.approx(
        sum(len(ids) - 1 for ids, _ in records_in("long/data", "train")), rel=0.01
    )


def test_a_run_that_has_trained_takes_no_length_that_its_chats_do_not_suit():
    train("chats.jsonl", "--init", NEW, "-t", 60, "-x", 2)
    assert "cut or left out to fit --seq-len 60" in train("-t", 128, status=1)
    assert "has a chat that needs --seq-len" in train("-t", 16, status=1)


def test_until_it_has_trained_the_rate_follows_lora():
    train("chats.jsonl", "--init", NEW, "-x", 0)
    whole = yaml.safe_load(Path("run/settings.yaml").read_text())
    train("--lora", 2, "-x", 2)
    adapted = yaml.safe_load(Path("run/settings.yaml").read_text())
    assert (adapted["learning_rate"], adapted["weight_decay"]) == (
        pytest.approx(10 * whole["learning_rate"]),
        0,
    )
    train("--lora", 2, "--lora-alpha", 2, "--base-bits", 16, "-x", 3)


def test_eval_knows_chats_whatever_their_name():
    save_chat_model("model", "smollm2")
    write_lines("chats.data", CHATS)
    assert llmhip("eval", "model", "chats.data") == llmhip("eval", "model", "chats.jsonl")


def test_a_run_resumes_and_repeats_on_another_day_but_not_on_other_chats(monkeypatch):
    _, tokenizer = save_chat_model("model", "llama3")

    def on_day(day, *arguments, piped=CHATS):
        today = type("Day", (date,), {"today": staticmethod(lambda: date(2031, 5, day))})
        monkeypatch.setattr(chat_template, "date", today)
        lines = "".join(json.dumps({"messages": chat}) + "\n" for chat in piped)
        return (
            CliRunner()
            .invoke(main, ["train", *map(str, arguments)], input=lines, catch_exceptions=False)
            .output
        )

    command = ["-", "--init", "model", "-o", "run", "--threads", 1, "-x"]
    on_day(1, *command, 2)
    assert "It is 01 May 2031." in tokenizer.decode(records_in("run/data")[0][0])
    assert "step 4/4" in on_day(2, *command, 4)
    on_day(3, "--config", "run/settings.yaml", "-o", "again")
    assert [event["loss"] for event in events("step", "again")] == [event["loss"] for event in events("step")]
    assert "the piped input gives other tokens" in on_day(1, *command, 5, piped=CHATS[1:])
    assert "--task was chat and is now text" in on_day(1, *command, 5, "--task", "text")


@pytest.mark.parametrize("base", ["bytes", "gpt2", "own", "gemma2"])
def test_an_export_keeps_the_template_and_stops_where_a_turn_ends(base):
    if base in ("own", "gemma2"):
        save_chat_model("model", None if base == "own" else base)
        init = ["model"]
    else:
        init = ["layers=1,channels=8,heads=1,context=128", "--tokenizer", base]
    output = train("chats.jsonl", "--init", *init, "-x", 1, "--val-fraction", 0)
    assert ("has no chat template" in output) == (base != "gemma2")
    llmhip("convert", "run", "export")
    tokenizer, records = transformers.AutoTokenizer.from_pretrained("export"), records_in("run/data")
    assert [ids for ids, _ in records] == [
        tokenizer.apply_chat_template(chat, return_dict=False) for chat in CHATS
    ]
    last_scored = [id_ for id_, is_scored in zip(*records[0], strict=True) if is_scored][-1]
    stops = transformers.AutoModelForCausalLM.from_pretrained("export").generation_config.eos_token_id
    assert last_scored in (stops if isinstance(stops, list) else [stops])
