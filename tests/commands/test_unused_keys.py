"""The summary names each column and key that held something and was not read."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.support.chats import turns, write_lines
from tests.support.preparing import documents, prepare, write

TABLES = {
    "text": {"Text": ["a", "b"]},
    "chat": {"question": ["a", "b"], "answer": ["c", "d"], "system": ["e", ""]},
    "pair": {"query": ["a", "b"], "positive": ["c", "d"], "negative": ["e", "f"]},
    "pair-score": {"text1": ["a", "b"], "text2": ["c", "d"], "score": [0, 1]},
}
SAVERS = {
    "a.csv": lambda table, name: table.to_csv(name, index=False),
    "a.jsonl": lambda table, name: table.to_json(name, orient="records", lines=True),
    "a.json": pd.DataFrame.to_json,
    "a.parquet": pd.DataFrame.to_parquet,
    "a.feather": pd.DataFrame.to_feather,
    "a.xlsx": lambda table, name: table.to_excel(name, index=False),
    "hf:set": lambda table, _: datasets.Dataset.from_pandas(table).to_parquet("set/train.parquet"),
}


@pytest.fixture(autouse=True)
def _work_offline_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize("task", TABLES)
def test_every_task_names_the_other_columns_of_every_format(task):
    for name, save in SAVERS.items():
        save(pd.DataFrame({"id": [1, 2], **TABLES[task], "source": [None, "web"]}), name)
        assert "Ignored other columns or keys: 'id', 'source' (first at " in prepare(name, "--task", task)
    SAVERS["a.csv"](pd.DataFrame(TABLES[task]), "a.csv")
    assert "Ignored other" not in prepare("a.csv", "--task", task)


def test_keys_inside_a_record_are_named_with_what_holds_them():
    write({"a.json": json.dumps({"version": 2, "data": [{"post": {"body": "a", "title": "b"}, "id": ""}]})})
    summary = prepare("a.json", "--column", "post.body")
    assert (
        "Ignored other columns or keys: 'version' in the object around the table, 'title' in 'post' (first"
        in summary
    )


def test_what_a_chat_leaves_is_named():
    asked = {"role": "user", "content": [{"type": "text", "text": "a", "cache": 1}], "weight": 1}
    write_lines(
        "a.jsonl",
        [
            turns("a", "b"),
            {"messages": [asked, *turns("a", "b")[1:]]},
            {"problem": "a", "solution": "b", "answer": "c"},
            {"prompt": "a", "chosen": "b", "rejected": "c"},
        ],
    )
    names = "'weight' in a user message, 'cache' in a content part, 'answer', 'rejected'"
    assert f"Ignored other columns or keys: {names} (first at a.jsonl: line 2)." in prepare("a.jsonl")


def test_parquet_is_not_read_beyond_the_columns_in_use():
    pd.DataFrame({"text": ["a"], "html": ["b" * 100]}).to_parquet("a.parquet")
    html = pq.ParquetFile("a.parquet").metadata.row_group(0).column(1)
    with Path("a.parquet").open("r+b") as file:
        file.seek(html.dictionary_page_offset)
        file.write(b"\xff" * html.total_compressed_size)
    assert "Ignored other columns or keys: 'html'" in prepare("a.parquet")
    assert documents() == ["a"]
