"""Preferences from their records to a model that chats, against TRL where it takes the same."""

import json
import math
import re
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from trl import DPOConfig, DPOTrainer

import llmhip as api
from llmhip._prepare import splitting
from tests.support.chats import records_in, save_chat_model, scored_texts, turns, write_lines
from tests.support.helpers import llmhip, load_export
from tests.support.plain_chats import plain, texts
from tests.support.preparing import prepare, write

ASKED = turns("q", "wrong", "again")
RIGHT, WORSE = ({"role": "assistant", "content": text} for text in ("right", "worse"))
PAIRS = [{"prompt": f"Say {n}.", "chosen": "The cat sat.", "rejected": f"No {n}."} for n in range(48)]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return folder, save_chat_model(folder, "smollm2")[1]


def train(*inputs, **settings):
    events = []
    api.train(*inputs, threads=1, precision="fp32", on_event=events.append, **settings)
    return lambda kind, key: [event[key] for event in events if event["event"] == kind]


# ---- Records

SHAPES = {
    "strings": {"prompt": "again", "history": [["q", "wrong"]], "chosen": "right", "rejected": "worse"},
    "explicit": {"prompt": ASKED, "chosen": [RIGHT], "rejected": [WORSE]},
    "implicit": {"chosen": [*ASKED, RIGHT], "rejected": [*ASKED, WORSE]},
    "mixed": {"prompt": "q", "chosen": [*ASKED, RIGHT], "rejected": [*ASKED, WORSE]},
    "sharegpt": {
        "conversations": ASKED,
        "chosen": {"from": "gpt", "value": "right"},
        "rejected": {"from": "gpt", "value": "worse"},
    },
    "swift": {"messages": [*ASKED, RIGHT], "rejected_response": "worse"},
    "swift whole": {"messages": [*ASKED, RIGHT], "rejected_messages": [*ASKED, WORSE]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_recognised_in_each_kind_of_file(shape):
    table = pd.DataFrame([SHAPES[shape]])
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_csv("a.csv", index=False)
    table.to_parquet("a.parquet")
    summary = prepare("a.jsonl", "a.csv", "a.parquet")
    assert "in 3 pairs" in summary
    assert "a.jsonl: line 1 has a rejected reply, so the task is dpo" in summary
    assert (
        ("Ignored other columns or keys: 'prompt' (" in summary)
        if shape == "mixed"
        else ("Ignored other" not in summary)
    )
    before = "User:\nq\n\nAssistant:\nwrong]\n\n"
    assert texts() == [before + plain("again", reply) for reply in ("right", "worse")] * 3


def test_a_folder_of_preferences_may_have_a_readme():
    write({"set/README.md": "About it."})
    write_lines("set/a.jsonl", PAIRS[:2])
    assert "in 2 pairs" in prepare("set")


def test_a_mark_in_rejected_is_no_preference():
    write_lines("a.jsonl", [{"prompt": "q", "completion": "a", "rejected": False}])
    assert "in 1 chat" in prepare("a.jsonl")


@pytest.mark.parametrize("replies", [("chosen", "rejected"), ("response", "rejected_response")])
def test_true_and_false_may_be_the_replies(replies):
    write({"a.csv": f"prompt,{','.join(replies)}\nq,True,False\nr,False,True\n"})
    prepare("a.csv")
    assert texts() == [plain("q", "True"), plain("q", "False"), plain("r", "False"), plain("r", "True")]


def test_a_blank_leaves_out_its_record_and_does_not_decide_the_task():
    write({"a.csv": "prompt,chosen,rejected\nq,right,\n,right,worse\nq,,worse\nr,right,worse\n"})
    assert "no prompt or no reply: 3 records, first at a.csv: line 2" in prepare("a.csv")
    assert texts() == [plain("r", "right"), plain("r", "worse")]


def test_one_side_may_go_on_where_the_other_ends(base):
    records = [{"chosen": turns("q", "a"), "rejected": turns("q", "a", "more", "b")}]
    records += [{"chosen": f"Bot: {one}", "rejected": "Bot: No, fool"} for one in ("No", "")]
    write_lines("a.jsonl", records)
    assert "no prompt or no reply: 1 record, at a.jsonl: line 3" in prepare("a.jsonl", tokenizer=base[0])
    chosen, rejected, short, long = (scored_texts(record, base[1]) for record in records_in("out"))
    assert (chosen, rejected) == (["a<|im_end|>"], ["a<|im_end|>", "b<|im_end|>"])
    assert (short, long) == (["o</s>"], ["o, fool</s>"])


def test_chats_with_different_prompts_and_formatted_prompts_are_pointed_out(base):
    write_lines("a.jsonl", SHAPES.values())
    assert not re.search("different prompts|already formatted", prepare("a.jsonl", tokenizer=base[0]))
    formatted = PAIRS[0] | {"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"}
    write_lines("a.jsonl", [formatted, {"chosen": turns("q", "a"), "rejected": turns("r", "b")}])
    summary = prepare("a.jsonl", tokenizer=base[0])
    assert "its two chats have different prompts: 1 record, at a.jsonl: line 2" in summary
    assert "If the prompts are already formatted, give --chat-template none" in summary


def test_named_columns_take_the_place_of_the_usual_ones():
    write({"a.csv": "text,good,chosen,input,system\nq,right,worse,other,Be kind.\n"})
    named = "--prompt-column", "text", "--chosen-column", "good", "--rejected-column", "chosen"
    assert "Ignored other columns or keys: 'input' (" in prepare("a.csv", "--task", "orpo", *named)
    assert texts() == [f"System:\nBe kind.\n\n{plain('q', reply)}" for reply in ("right", "worse")]


def trl_trainer(folder, tokenizer, records, **settings):
    config = DPOConfig("trl", use_cpu=True, bf16=False, report_to="none", save_strategy="no", **settings)
    tokenizer.pad_token = tokenizer.eos_token
    data = datasets.Dataset.from_list(records)
    return DPOTrainer(str(folder), args=config, train_dataset=data, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("record", "flags", "line_ends"),
    [
        ({"prompt": "The c", "chosen": "at sat.</s>", "rejected": " dog"}, ["--chat-template", "none"], 0),
        ({"chosen": "Human: Who? Bot: The cat", "rejected": "Human: Who? Bot: A dog"}, [], 0),
        (SHAPES["explicit"], [], 1),
        (SHAPES["implicit"], [], 1),
    ],
)
def test_the_tokens_are_trls_but_for_what_follows_the_end_of_a_turn(base, record, flags, line_ends):
    write_lines("a.jsonl", [record])
    prepare("a.jsonl", "--task", "dpo", *flags, tokenizer=base[0])
    (theirs,) = trl_trainer(*base, [record]).train_dataset
    replies = [theirs[key][: len(theirs[key]) - line_ends] for key in ("chosen_ids", "rejected_ids")]
    prompt = theirs["prompt_ids"]
    assert records_in("out") == [(prompt + ids, [False] * len(prompt) + [True] * len(ids)) for ids in replies]


def test_what_is_cut_or_left_out_is_counted():
    replies = [("a", "b" * 30), ("same", "same"), ("a", " "), ("a", None), ("c" * 30 + "a", "c" * 30 + "b")]
    write_lines("a.jsonl", [{"prompt": "q", "chosen": one, "rejected": other} for one, other in replies])
    summary = prepare("a.jsonl", "--task", "dpo", "--seq-len", 24)
    assert texts() == [plain("q", "a"), plain("q", "bbbb")[:-1]]
    for note in (
        "Cut at 24 tokens: 1 record, at a.jsonl: line 1",
        "its two replies are the same: 1 record, at a.jsonl: line 2",
        "no prompt or no reply: 2 records, first at a.jsonl: line 3",
        "do not differ within 24 tokens: 1 record, at a.jsonl: line 5",
        "To keep all, give --seq-len 52",
    ):
        assert note in summary


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        (
            [PAIRS[0], turns("q", "a")],
            "",
            "line 2 is a chat with no 'rejected' reply, which --task dpo needs",
        ),
        ([{"prompt": "q", "completion": "a", "label": True}], "--task dpo", "with no 'rejected' reply"),
        ([{"a": "q", "b": "r"}], "--task orpo", "line 1 is not a preference pair: it has 'a', 'b'"),
        ([{"text": "q"}], "--task dpo", "is plain text, but --task dpo needs two replies"),
        (
            PAIRS,
            "--task dpo --chosen-column best",
            "is not a preference pair: it has 'prompt', 'chosen', 'rejected'",
        ),
        ([SHAPES["implicit"]], "--task dpo --chat-template none", "has messages in 'chosen'"),
        (PAIRS, "--chat-template none", "--chat-template none is for --task dpo or orpo"),
        (PAIRS, "--chosen-column chosen", "--chosen-column is for --task dpo or orpo"),
        (PAIRS, "--task dpo --column chosen", "make plain text, not preferences"),
    ],
)
def test_refusals(records, flags, message):
    write_lines("a.jsonl", records)
    assert message in prepare("a.jsonl", *flags.split(), status=1)


# ---- Validation


def prompts_in(split):
    return [text.split("User:\n")[1].split("\n")[0].casefold() for text in texts(split)[::2]]


def test_no_prompt_is_on_both_sides_and_no_pair_in_two_shards(monkeypatch):
    monkeypatch.setattr(splitting, "SHARD_TOKENS", 500)
    variants = [{"prompt": f"Say {n}."} for n in range(40)] + [{"prompt": f"SAY {n}."} for n in range(40)]
    variants += [{"prompt": f"Say {n}.", "system": "Be kind."} for n in range(40)]
    write_lines(
        "a.jsonl", [each | {"chosen": f"a{n}", "rejected": f"b{n}"} for n, each in enumerate(variants)]
    )
    llmhip("prepare", "a.jsonl", "-o", "out", "--tokenizer", "bytes")
    assert (len(prompts_in("train")), len(prompts_in("val"))) == (108, 12)
    assert not set(prompts_in("train")) & set(prompts_in("val"))
    assert [text.replace("[a", "[b") for text in texts()[::2]] == texts()[1::2]


def test_the_prompts_of_given_validation_are_left_out_of_training():
    write_lines("a.jsonl", PAIRS[:4])
    write_lines("b.jsonl", [PAIRS[1] | {"chosen": "Another.", "rejected": "And another."}])
    assert "Left 1 pairs out of training" in prepare("a.jsonl", "--val-data", "b.jsonl")
    assert (prompts_in("train"), prompts_in("val")) == (["say 0.", "say 2.", "say 3."], ["say 1."])


def test_worker_processes_change_no_token(base, monkeypatch):
    write_lines("a.jsonl", [*PAIRS[:20], {"chosen": "The cat", "rejected": "The dog"}, *PAIRS[20:]])
    prepare("a.jsonl", tokenizer=base[0])
    alone = records_in("out")
    monkeypatch.setattr("llmhip._base.decoding.BLOCK_CHARACTERS", 1000)
    prepare("a.jsonl", tokenizer=base[0])
    assert records_in("out") == alone
    assert scored_texts(alone[-1], base[1]) == ["No 47.<|im_end|>"]


# ---- Runs


@pytest.mark.parametrize("settings", [{}, {"task": "orpo", "lora": 4, "base_bits": 4, "beta": 2}])
def test_a_run_learns_the_preference_and_resumes_to_the_same_bits(base, settings):
    write_lines("a.jsonl", PAIRS)
    settings = settings | {"init": str(base[0]), "steps": 12, "learning_rate": 1e-2, "checkpoint_every": 4}
    whole = train("a.jsonl", out="run", **settings)
    assert whole("start", "task") == [settings.get("task", "dpo")]
    assert whole("val", "step")[0] == 0
    assert whole("val", "loss")[-1] < whole("val", "loss")[0]
    assert whole("val", "accuracy")[-1] == 1
    assert "«The cat sat.<|im_end|>»\n  Rejected:" in "".join(whole("note", "text"))

    last = Path("run/model_00000012.safetensors").read_bytes()
    for path in Path("run").glob("*_00000012*"):
        path.unlink()
    assert train(out="run")("step", "loss") == whole("step", "loss")[8:]
    assert Path("run/model_00000012.safetensors").read_bytes() == last
    assert "".join(api.chat("run", "Say 1.", tokens=4, temperature=0))
    assert "perplexity" in llmhip("eval", "run", "a.jsonl")


def test_an_autotrain_job_gives_the_weights_that_trl_trains(base):
    """One batch, so that the order of the data does not matter."""
    records = [{key: f" {text}" for key, text in pair.items()} for pair in PAIRS[:5]]
    Path("data").mkdir()
    pd.DataFrame(records).set_axis(["ask", "text", "bad"], axis=1).to_csv("data/train.csv", index=False)
    columns = {"prompt_text_column": "ask", "text_column": "text", "rejected_text_column": "bad"}
    params = {"epochs": 4, "batch_size": 5, "gradient_accumulation": 1, "lr": 1e-3, "warmup_ratio": 0}
    job = {"task": "llm-dpo", "base_model": str(base[0]), "project_name": "out"}
    job |= {"data": {"path": "data", "column_mapping": columns}, "params": params | {"dpo_beta": 0.2}}
    Path("job.yml").write_text(yaml.safe_dump(job))
    losses = train(config="job.yml")("step", "loss")

    settings = {"num_train_epochs": 4, "per_device_train_batch_size": 5, "learning_rate": 1e-3, "beta": 0.2}
    trainer = trl_trainer(*base, records, logging_steps=1, **settings)
    trainer.train()
    assert losses[0] == pytest.approx(math.log(2), abs=1e-9)
    assert losses == pytest.approx([step["loss"] for step in trainer.state.log_history[:4]], rel=1e-3)
    first, ours, theirs = (
        torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        for model in (load_export(base[0]), load_export("out"), trainer.model)
    )
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs - first)


def test_the_plan_needs_no_data_and_keeps_a_pair_together(base, capfd):
    def planned(memory, status=0):
        llmhip("plan", base[0], "--task", "dpo", "-t", 256, "--json", "--memory", memory, status=status)
        return json.loads(capfd.readouterr().out)

    assert planned("8GiB")["tokens_per_pass"] == 16 * 2 * 256
    assert planned("64KiB", status=3)["tokens_per_pass"] == 2 * 256


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task chat --beta 0.2", "--beta is for --task dpo or orpo"),
        ("--task dpo --pack 8", "--pack is for texts"),
    ],
)
def test_a_setting_of_another_task_is_refused(base, flags, message):
    write_lines("a.jsonl", PAIRS)
    assert message in llmhip("train", "a.jsonl", "--init", base[0], "-o", "run", *flags.split(), status=2)
