"""The shapes and files that chats come in, how they are told from texts, and how they are split."""

import gzip
import io
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from click.testing import CliRunner

from llmhip._cli import main
from llmhip._prepare import splitting
from llmhip._records.chat_records import ChatRecord, read_chat
from tests.support.chats import records_in, save_tokenizer, scored_texts, turns, write_lines
from tests.support.helpers import llmhip
from tests.support.plain_chats import plain, texts
from tests.support.preparing import documents, prepare, write

PAIRS = [('Say "é",\nplease', "é; done"), ("[1, 2]\nAdd", "3")]
SHAPES = {
    "messages": [{"messages": turns(*pair)} for pair in PAIRS],
    "parts": [
        {
            "Messages": turns(
                *([{"type": "text", "text": part} for part in (text[:1], text[1:])] for text in pair)
            )
        }
        for pair in PAIRS
    ],
    "sharegpt": [
        {"id": 7, "conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
        for a, b in PAIRS
    ],
    "alpaca": [
        {"instruction": PAIRS[0][0], "input": None, "output": PAIRS[0][1]},
        {"instruction": "[1, 2]", "input": "Add", "output": "3"},
    ],
    "questions": [{"Question": a, "Answer": b} for a, b in PAIRS],
    "dolly": [{"instruction": a, "context": "", "response": b, "category": "qa"} for a, b in PAIRS],
    "responses": [
        {"messages": turns([{"type": "input_text", "text": a}], [{"type": "output_text", "text": b}])}
        for a, b in PAIRS
    ],
    "preference": [{"prompt": a, "chosen": b, "rejected": "no"} for a, b in PAIRS],
    "implicit": [{"chosen": turns(a, b), "rejected": turns(a, "no")} for a, b in PAIRS],
    "completion": [{"prompt": a, "completion": b} for a, b in PAIRS],
    "lists": [{"prompt": turns(a), "completion": turns(a, b)[1:]} for a, b in PAIRS],
}


def as_json_cells(table):
    return table.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)


SAVERS = {
    "lines.jsonl.gz": lambda table, name: table.to_json(name, orient="records", lines=True),
    "array.json": lambda table, name: table.to_json(name, orient="records", indent=2),
    "columns.json": lambda table, name: table.to_json(name),
    "split.json": lambda table, name: table.to_json(name, orient="split"),
    "lists.json": lambda table, name: Path(name).write_text(
        json.dumps(table.astype(object).where(table.notna(), None).to_dict("list"))
    ),
    "printed.csv": lambda table, name: table.to_csv(name),
    "cells.tsv": lambda table, name: as_json_cells(table).to_csv(name, sep="\t", index=False),
    "titled.csv": lambda table, name: write(
        {name: "Conversations\n\n" * (table.shape[1] > 1) + as_json_cells(table).to_csv(sep=";", index=False)}
    ),
    "sheet.xlsx": lambda table, name: table.to_excel(name),
    "numpy.csv": lambda table, name: pd.read_parquet(io.BytesIO(table.to_parquet())).to_csv(name),
    "table.parquet": lambda table, name: table.to_parquet(name),
    "table.feather": lambda table, name: table.to_feather(name),
    "lines-with-no-suffix": lambda table, name: table.to_json(name, orient="records", lines=True),
    "array-with-no-suffix": lambda table, name: table.to_json(name, orient="records", indent=2),
    "table-with-no-suffix": lambda table, name: as_json_cells(table).to_csv(name, index=False),
}


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_chats_in_each_kind_of_file(shape):
    for name, save in SAVERS.items():
        save(pd.DataFrame(SHAPES[shape]), name)
    write({"one.json": json.dumps(SHAPES[shape][0], indent=1)})
    prepare(*SAVERS, "one.json", *["--task", "chat"] * ("rejected" in SHAPES[shape][0]))
    assert texts() == [plain(*pair) for pair in PAIRS * len(SAVERS) + PAIRS[:1]]


def test_chats_come_from_a_pipe_and_from_a_data_set(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("set").mkdir()
    pd.DataFrame(SHAPES["sharegpt"]).to_parquet("set/train.parquet")
    piped = gzip.compress(json.dumps({"prompt": "a" * 9000, "completion": "b"}).encode())
    command = ["prepare", "-", "hf:set", "-o", "out", "--tokenizer", "bytes", "--val-fraction", "0"]
    assert CliRunner().invoke(main, command, input=piped, catch_exceptions=False).exit_code == 0
    assert texts() == [plain("a" * 9000, "b"), *(plain(*pair) for pair in PAIRS)]


def test_the_optional_parts_of_each_shape():
    call = {"name": "f", "arguments": {"n": 1}}
    speakers = {"human": "a", "function_call": json.dumps(call), "observation": "2", "gpt": "b"}
    write_lines(
        "a.jsonl",
        [
            {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "", "output": 4.50},
            {"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]},
            [*turns("a"), {"role": "assistant", "content": "b", "weight": 0}, *turns("c", "d")],
            {
                "conversations": [{"from": k, "value": v} for k, v in speakers.items()],
                "tools": '[{"name": "f"}]',
            },
        ],
    )
    prepare("a.jsonl")
    calling = plain("a", f"Call: {json.dumps(call)}")
    unscored = f"User:\na\n\nAssistant:\nb]\n\n{plain('c', 'd')}"
    assert texts() == [
        f"System:\nS\n\n{plain('a', 'b')}\n\n{plain('c', '4.5')}",
        unscored,
        unscored,
        f'Tools:\n{{"name": "f"}}\n\n{calling}\n\nTool:\n2\n\nAssistant:\n[b]',
    ]


_CALL = {"name": "f", "arguments": {"n": 1}}
_FLIGHTS = '[{"from": "Paris", "to": "Rome"}]'


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "a", "input": "b", "completion": "c"}, plain("a\nb", "c")),
        (
            {"system_prompt": "S", "instruction": "a", "context": "b", "output": "c"},
            "System:\nS\n\n" + plain("a\nb", "c"),
        ),
        ({"system": "S", "messages": turns("a", "b", system="")}, "System:\nS\n\n" + plain("a", "b")),
        ({"system": "S", "messages": turns("a", "b", system="T")}, "System:\nS\n\nT\n\n" + plain("a", "b")),
        ({"prompt": "a", "completion": _FLIGHTS}, plain("a", _FLIGHTS)),
        (
            {"messages": [{"Role": "user", "Content": "a"}, {"Role": "assistant", "Content": "b"}]},
            plain("a", "b"),
        ),
        (turns("a", "b"), plain("a", "b")),
        ({"System Prompt": "S", "Instruction": "a", "Output": "b"}, "System:\nS\n\n" + plain("a", "b")),
        ({"instruction": "Add", "prompt": "1, 2", "completion": "3"}, plain("Add\n1, 2", "3")),
        ({"instruction": "Add", "prompt": "Add 1, 2", "completion": "3"}, plain("Add 1, 2", "3")),
        ({"instruction": "Add", "prompt": "### Add\n### 3", "output": "3"}, plain("Add", "3")),
        (
            {"instruction": "Add", "prompt": turns("1, 2"), "completion": "3"},
            "System:\nAdd\n\n" + plain("1, 2", "3"),
        ),
        ({"instruction": "Add", "prompt": "Add 1, 2", "output": "3"}, plain("Add 1, 2", "3")),
        ({"instruction": "Add", "prompt": "Add\n3", "output": "3"}, plain("Add", "3")),
        ({"instruction": "Add", "input": "1", "prompt": "Add: 1", "output": "3"}, plain("Add\n1", "3")),
        ({"Question": "a", "Complex_CoT": "t", "Response": "b"}, plain("a", "<think>\nt\n</think>\n\nb")),
        ({"messages": turns("a", "b"), "reasoning": "t"}, plain("a", "<think>\nt\n</think>\n\nb")),
        ({"input": "a", "output": "b"}, plain("a", "b")),
        ({"messages": turns("a"), "response": "b"}, plain("a", "b")),
        *(
            (record | {"history": history}, f"System:\nS\n\n{plain('a', 'b')}\n\n{plain('c', 'd')}")
            for record in (
                {"messages": turns("c", "d", system="S")},
                {"system": "S", "query": "c", "response": "d"},
            )
            for history in ([["a", "b"]], turns("a", "b"), "[array(['a', 'b'], dtype=object)]")
        ),
        *(
            ({"system": "S", "text": cell}, "System:\nS\n\n" + plain("a", "b"))
            for cell in (turns("a", "b"), str(turns("a", "b")), json.dumps({"messages": turns("a", "b")}))
        ),
        ([turns("a", "b")], plain("a", "b")),
        (
            {
                "functions": [{"name": "f"}],
                "messages": [*turns("a"), {"role": "assistant", "content": "", "function_call": _CALL}],
            },
            'Tools:\n{"type": "function", "function": {"name": "f"}}\n\n'
            + plain("a", f"Call: {json.dumps(_CALL)}"),
        ),
        *(
            (
                [*turns("a"), {"role": "assistant", **reply}, *turns("c", "d")],
                f"User:\na\n\nAssistant:\n{reply['content']}]\n\n{plain('c', 'd')}",
            )
            for reply in ({"content": "b", "weight": "0"}, {"content": "b", "train": False}, {"content": " "})
        ),
    ],
)
def test_no_part_of_a_record_is_lost_or_misread(record, expected):
    Path("a.jsonl").write_text(json.dumps(record) + "\n")
    prepare("a.jsonl")
    assert texts() == [expected]


def test_messages_may_stand_in_a_column_of_any_name():
    write_lines("a.jsonl", [{"dialog": turns(*pair)} for pair in PAIRS])
    assert "--task chat --column NAME" in prepare("a.jsonl", status=1)
    prepare("a.jsonl", "--task", "chat", "--column", "dialog")
    assert texts() == [plain(*pair) for pair in PAIRS]


_THOUGHT = {"type": "thinking", "thinking": "t"}


@pytest.mark.parametrize(
    "record",
    [
        *({"messages": [*turns("a"), {"role": "assistant", **reply}]} for reply in (
            {"content": "b", "reasoning": "t", "reasoning_content": "t"},
            {"content": "b", "Thinking": [{"type": "text", "text": "t"}]},
            {"content": [_THOUGHT, {"type": "text", "text": "b"}]},
            {"content": [{"type": "reasoning", "value": "t"}, {"type": "text", "value": "b"}]},
        )),
        {"question": "a", "reasoning": "t", "answer": "b"},
    ],
)  # fmt: skip
def test_reasoning_is_one_key_wherever_it_stood(record):
    assert read_chat(ChatRecord("", record, is_columnar=False)).messages == [
        *turns("a"),
        {"role": "assistant", "content": "b", "reasoning_content": "t"},
    ]


@pytest.mark.parametrize("name", ["lines.jsonl.gz", "printed.csv", "table.parquet"])
def test_each_record_gives_the_template_its_own_variables(name):
    template = (
        "{{ mood | default('calm') }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    tokenizer = save_tokenizer("model", template)
    chat, variables = turns("a", "b"), [{"mood": "glad"}, None]
    SAVERS[name](
        pd.DataFrame({"messages": [chat] * 2, "chat_template_kwargs": variables, "images": [[], []]}), name
    )
    prepare(name, tokenizer="model")
    assert [ids for ids, _ in records_in("out")] == [
        tokenizer.apply_chat_template(chat, return_dict=False, **each or {}) for each in variables
    ]


def test_messages_in_a_text_column_are_chats_in_each_kind_of_file():
    table = pd.DataFrame({"text": [json.dumps(turns("a", reply)) for reply in "bc"], "label": [True, False]})
    for name in ("lines.jsonl.gz", "printed.csv", "table.parquet", "sheet.xlsx"):
        SAVERS[name](table, name)
        prepare(name)
        assert texts() == [plain("a", "b")]
    Path("out").rename("chats")
    prepare("printed.csv", "--task", "text")
    assert documents() == list(table.text)


def test_a_data_set_with_pictures_is_refused_before_any_is_decoded(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    picture = {"bytes": b"no PNG", "path": None}
    rows = datasets.Dataset.from_dict({"question": ["a"], "answer": ["b"], "images": [[picture]]})
    rows.cast_column("images", [datasets.Image()]).to_parquet("set/train.parquet")
    for name in ("hf:set", "set"):
        assert "row 1 has 'images', and llmhip reads only text" in prepare(name, status=1)


def test_the_space_after_each_comma_is_no_part_of_a_reply():
    write({"a.csv": 'id, question, answer\n1,"a, b", c\n'})
    prepare("a.csv")
    assert texts() == [plain("a, b", "c")]


def test_the_nulls_that_parquet_adds_are_dropped():
    def calling(**arguments):
        return [*turns("a"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]

    chats = [calling(x=1), calling(y="z"), turns("a", "b")]
    pd.DataFrame({"messages": chats}).to_parquet("a.parquet")
    write_lines("a.jsonl", chats)
    prepare("a.parquet", "a.jsonl")
    assert texts()[:3] == texts()[3:]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "a", "output": ["red", "green"]}, "has something other than text"),
        ({"instruction": "a", "output": {"text": "x", "label": "y"}}, "has something other than text"),
        ([*turns("a"), {"role": "assistant", "content": "b", "weight": 0.5}], "has a 'weight'"),
        ({"messages": "hello"}, "has no list in 'messages'"),
        ([{"content": "a"}], "has no 'role' or 'from' in message 1"),
        ([*turns("a"), {"role": "assistent", "content": "b"}], "has the role 'assistent' in message 2"),
        ([{"role": "user<|endoftext|>", "content": "b"}], "has the role 'user<|endoftext|>'"),
        (turns("a", None), "has no 'content' in message 2"),
        (turns([{"type": "tool_use"}], "b"), "has a part of the type 'tool_use' in message 1"),
        (turns("\ud83d", "b"), "holds an unpaired surrogate"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "has a tool call with no 'name'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "has a 'history' that is not pairs"),
        ({"messages": turns("a", "b"), "tools": ["f"]}, "has 'tools' that are not JSON objects"),
        ({"prompt": "a", "title": "b"}, "is not a chat: it has 'prompt', 'title'"),
        ({"prompt": "[{'role': 'user', 'content': 'a'} ...]", "completion": "b"}, "has messages in 'prompt'"),
        ({"question": "a", "choices": ["b", "c"], "answer": 1}, "has 'choices', which the model would not"),
        ({"messages": turns("a", "b"), "chat_template_kwargs": "on"}, "has 'chat_template_kwargs' that"),
        ({"messages": turns("<image>", "b"), "images": ["a.jpg"]}, "has 'images', and llmhip reads only"),
        ({"question": "a", "answer": "b", "Audio URL": "a.wav"}, "has 'Audio URL'"),
        (turns([{"type": "image_url", "image_url": {}}], "b"), "has a part with 'image_url' in message 1"),
        (turns([{"video": "a.mp4"}], "b"), "has a part with 'video' in message 1"),
        ([{"role": "user", "content": "a", "images": ["AAAA"]}], "has 'images' in message 1"),
        ({"text": "a"}, "is plain text, but a.jsonl: line 1 is not"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, cause):
    write_lines("a.jsonl", [turns("a", "b"), turns("c", "d"), record])
    assert f"a.jsonl: line 3 {cause}" in prepare("a.jsonl", status=1)
    assert not Path("out").exists()


def test_a_table_that_is_neither_is_told_what_a_chat_needs():
    write({"a.csv": "title,body\na,b\n"})
    for options in ([], ["--task", "chat"]):
        assert "rename two columns to 'prompt' and 'completion'" in prepare("a.csv", *options, status=1)


def test_chats_with_no_reply_are_counted_and_never_all_that_there_is():
    unanswered = [turns("a"), {"prompt": "a", "completion": ""}, {"messages": None}]
    write_lines("a.jsonl", [turns("a", "b"), *unanswered])
    assert "Left out for having no prompt or no reply: 3 records, first at a.jsonl: line 2" in prepare(
        "a.jsonl"
    )
    write_lines("a.jsonl", unanswered)
    assert "a.jsonl: has no reply to score" in prepare("a.jsonl", status=1)
    assert texts() == [plain("a", "b")]


def test_a_table_with_texts_and_chats_gives_what_suits_the_model_and_says_so():
    write({"a.csv": "instruction,output,text\na,b,whole\n"})
    assert "Took the text; for the other, give --task chat" in prepare("a.csv")
    assert documents() == ["whole"]
    prepare("a.csv", "--column", "output")
    assert documents() == ["b"]
    assert "Leave out --template or --task" in prepare(
        "a.csv", "--template", "{output}", "--task", "chat", status=1
    )
    llmhip("prepare", "a.csv", "--task", "chat", "--tokenizer", "bytes", "-o", "forced")
    assert len(records_in("forced")) == 1

    tokenizer = save_tokenizer("model", "smollm2")
    assert "Took the chats; for the other, give --task text" in llmhip(
        "prepare", "a.csv", "--tokenizer", "model", "-o", "chats"
    )
    assert scored_texts(records_in("chats")[0], tokenizer) == ["b<|im_end|>"]
    llmhip("prepare", "a.csv", "--tokenizer", "model", "--task", "text", "-o", "texts")
    assert "token shard" in llmhip("inspect", "texts/train_000000.bin")


def test_texts_and_chats_are_never_mixed():
    chat = json.dumps({"messages": turns("a", "b")})
    write({"set/README.md": "About", "set/chats.jsonl": chat, "notes/a.jsonl": chat, "notes/b.txt": "note"})
    assert "b.txt is plain text, but set/chats.jsonl: line 1 is not" in prepare(
        "set/chats.jsonl", "notes/b.txt", status=1
    )
    assert "line 1 is a chat, but notes/b.txt is not" in prepare("notes/b.txt", "set/chats.jsonl", status=1)
    assert "line 1 is a chat, but --task is text" in prepare("set/chats.jsonl", "--task", "text", status=1)
    assert "Skipped notes/a.jsonl: line 1 is a chat" in prepare("notes")
    assert documents() == ["note"]
    Path("out").rename("texts")
    for arguments, skipped in ((["set"], "set/README.md"), (["notes", "--task", "chat"], "notes/b.txt")):
        assert f"Skipped {skipped} is plain text" in prepare(*arguments)
        assert texts() == [plain("a", "b")]


def test_whole_chats_are_held_out_with_their_twins_whatever_their_order(monkeypatch):
    monkeypatch.setattr(splitting, "SHARD_TOKENS", 1000)
    pairs = [(f"q{i % 50}", "r" * (5000 if i == 0 else 9)) for i in range(100)]
    held = []
    for order in (pairs, pairs[::-1]):
        write_lines("a.jsonl", [turns(*pair) for pair in order])
        prepare("a.jsonl", "--val-fraction", 0.1)
        assert sorted(texts() + texts("val")) == sorted(plain(*pair) for pair in pairs)
        assert not {*texts()} & {*texts("val")}
        held.append(sorted(texts("val")))
    assert held[0] == held[1]
    assert 20 < len(held[0]) < 28  # of 33 tokens each, in a tenth of 8,300
    assert len(list(Path("out").glob("train_*.bin"))) > 1
    facts = json.loads(llmhip("inspect", "out", "--json"))
    assert (facts["records"], facts["tokens"]) == (100, sum(len(text) - 1 for text in texts() + texts("val")))


def test_given_validation_is_left_out_of_training():
    Path("set").mkdir()
    for name, replies in {"train": "abc", "valid": "cd", "test": "e"}.items():
        write_lines(f"set/{name}.jsonl", [turns("q", reply) for reply in replies])
    for arguments in (["set"], ["set/train.jsonl", "--val-data", "set/valid.jsonl"]):
        assert "Left 1 records out" in llmhip("prepare", *arguments, "--tokenizer", "bytes", "-o", "out")
        assert [texts(), texts("val")] == [[plain("q", reply) for reply in each] for each in ("ab", "cd")]
    facts = json.loads(llmhip("inspect", "out/val_000000.bin", "--json"))
    assert (facts["records"], facts["scored_tokens"], facts["least_seq_len"]) == (2, 4, 21)
    assert facts["first_record"] == "User:\nq\n\nAssistant:\n«c<|endoftext|>»"
