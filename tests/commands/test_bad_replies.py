"""A reply that the data marks as bad is never scored, in whichever tool's way it does so."""

import pandas as pd
import pytest

from tests.support.chats import records_in, turns, write_lines
from tests.support.preparing import prepare

ASKED = turns("q", "wrong", "again")
RIGHT, WORSE = ({"role": "assistant", "content": text} for text in ("right", "worse"))


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored():
    """Of each chat, with | for the token that ends a reply."""
    return [
        "".join("|" if id_ == 256 else chr(id_) for id_, is_scored in zip(*record, strict=True) if is_scored)
        for record in records_in("out")
    ]


def marked(**keys):
    return [ASKED[0], ASKED[1] | keys, ASKED[2], RIGHT]


def test_only_the_right_reply_is_scored():
    marks = [{key: 0} for key in ("weight", "loss_scale", "loss_weight", "loss_mask")]
    marks += [{key: False} for key in ("train", "training", "loss", "label")]
    marks += [{"masked": True}, {"rejected": True}]
    marks += [{"content": [{"type": "text", "text": "wrong", "train": False}]}]
    records = [{"messages": marked(**keys)} for keys in marks] + [
        {"conversations": ASKED, "chosen": {"from": "gpt", "value": "right"}, "rejected": WORSE},
        {"messages": ASKED, "chosen": "right"},
        {"messages": [*ASKED, WORSE], "chosen": RIGHT, "rejected": WORSE},
        {"messages": [*ASKED, RIGHT], "rejected_response": "worse"},
        {"messages": [*ASKED, RIGHT], "label": True},
        {"prompt": ASKED, "chosen": [RIGHT], "rejected": [WORSE]},
        {"prompt": "q", "chosen": [*ASKED, RIGHT], "rejected": [*ASKED, WORSE]},
        {"instruction": "again", "history": [["q", "wrong"]], "chosen": "right", "rejected": "worse"},
        {"instruction": "q", "output": "worse", "chosen_response": "right", "rejected_response": "worse"},
    ]
    write_lines("a.jsonl", records)
    prepare("a.jsonl")
    assert scored() == ["right|"] * len(records)


@pytest.mark.parametrize(
    "reply",
    [
        {"content": [{"type": "text", "text": "wrong", "train": False}, {"type": "text", "text": "right"}]},
        {"content": [{"type": "text", "text": "wrong", "weight": 0}, {"text": "right", "weight": 1}]},
        {"content": "wrongright", "train_detail": [{"begin_offset": 5, "end_offset": 9, "train": True}]},
    ],
)
def test_only_the_right_part_of_a_reply_is_scored(reply):
    write_lines("a.jsonl", [[*turns("q"), RIGHT | reply]])
    prepare("a.jsonl")
    assert scored() == ["right|"]


@pytest.mark.parametrize(
    ("column", "marks"),
    [
        ("label", [True, False]),
        ("Label", ["good", "bad"]),
        ("kto_tag", [1, 0]),
        ("weight", [None, 0]),
        ("trainable", [1, 0]),
        ("loss", [True, False]),
        ("chosen", [True, False]),
        ("rejected", [False, True]),
    ],
)
def test_a_record_that_is_marked_as_bad_is_left_out_and_counted(column, marks):
    table = pd.DataFrame({"prompt": "q", "completion": ["right", "wrong"], column: marks})
    table.to_csv("a.csv", index=False)
    table.to_parquet("b.parquet")
    table.to_json("c.json", orient="records")
    summary = prepare("a.csv", "b.parquet", "c.json")
    assert scored() == ["right|"] * 3
    assert f"Left out 3 records marked as bad, such as by {column!r} at a.csv: line 3." in summary
    assert "Ignored other" not in summary


@pytest.mark.parametrize("key", ["label", "loss"])
def test_a_column_of_classes_or_measurements_marks_nothing(key):
    write_lines("a.jsonl", [{"prompt": "q", "completion": str(n), key: n} for n in range(3)])
    assert f"Ignored other columns or keys: {key!r}" in prepare("a.jsonl")
    assert scored() == ["0|", "1|", "2|"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "q", "completion": "a", "label": 0}, "has '0' in 'label', which may mark a bad reply"),
        ({"prompt": "q", "completion": "a", "weight": 0.5}, "has '0.5' in 'weight'"),
        ({"messages": marked(), "loss_mask": [0, 0, 0, 1]}, "has '[0, 0, 0, 1]' in 'loss_mask'"),
        (marked(loss_scale=2), "has a 'loss_scale' in message 2"),
        (marked(mask=True), "has a 'mask' in message 2"),
        (marked(train_detail=[[0, 3]]), "has a 'train_detail' in message 2"),
        (marked(reasoning=[{"type": "text", "text": "t", "train": False}]), "marks some reasoning"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(record, cause):
    write_lines("a.jsonl", [record])
    assert f"a.jsonl: line 1 {cause}" in prepare("a.jsonl", status=1)


def test_a_chosen_text_with_no_prompt_is_no_chat():
    write_lines("a.jsonl", [{"chosen": "Human: q", "rejected": "Human: r"}])
    assert "line 1 has text in 'chosen', but no prompt" in prepare("a.jsonl", "--task", "chat", status=1)
