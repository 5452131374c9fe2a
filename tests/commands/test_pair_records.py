"""`llmhip prepare` on pairs of texts: reading, scores and the validation split."""

import gzip
import json
import random
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from llmhip._prepare import splitting
from tests.support.chats import write_lines
from tests.support.helpers import llmhip
from tests.support.pair_data import pairs_in
from tests.support.preparing import prepare, write

PAIRS = [("a cat", 'a "kitten", é', 0.75), (" two\nlines", "b;c", -1.5), ("x", "y", 2.0)]
TABLE = pd.DataFrame(PAIRS, columns=["sentence1", "sentence2", "score"])
SAVERS = {
    "clean.csv": TABLE.to_csv,
    "german.csv": lambda name: TABLE.to_csv(name, sep=";", decimal=",", encoding="utf-8-sig"),
    "quoted_commas.csv": lambda name: TABLE.to_csv(name, decimal=",", index=False),
    "titled.tsv": lambda name: write({name: "My pairs\n\n" + TABLE.to_csv(sep="\t", index=False) + "\t\t\n"}),
    "respelled.csv": lambda name: TABLE.to_csv(name, header=["Sentence 1", "SENTENCE_2", " Label"]),
    "no_suffix": TABLE.to_csv,
    "lines.jsonl.gz": lambda name: write(
        {name: gzip.compress(TABLE.to_json(orient="records", lines=True).encode())}
    ),
    "a.parquet": TABLE.to_parquet,
    "a.xlsx": TABLE.to_excel,
    "a.feather": TABLE.to_feather,
    "lists.json": lambda name: write({name: json.dumps(TABLE.to_dict("list"))}),
    **{
        f"{orient}.json": lambda name, orient=orient: TABLE.to_json(name, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
}


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(split="train"):
    """Of shards that were made with the bytes tokenizer."""
    return [(*(bytes(ids).decode() for ids in texts), *score) for texts, *score in pairs_in("out", split)]


def scored(*arguments, status=0):
    return prepare(*arguments, "--task", "pair-score", status=status)


def save(name, rows, columns=("sentence1", "sentence2", "score")):
    pd.DataFrame(rows, columns=columns[: len(rows[0])]).to_csv(name, index=False)


@pytest.mark.parametrize("name", SAVERS)
def test_a_table_as_people_save_it_gives_the_same_pairs(name):
    SAVERS[name](name)
    assert "in 3 pairs" in scored(name)
    assert read() == PAIRS


def test_a_data_set_and_a_folder_with_other_files(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write({"set/README.md": "About"})
    TABLE.to_parquet("set/train.parquet")
    scored("hf:set")
    assert read() == PAIRS
    write({"set/budget.csv": "item,cost\npens,3\n"})
    summary = scored("set")
    assert read() == PAIRS
    assert "Skipped set/README.md" in summary
    assert "Skipped set/budget.csv" in summary
    write({"set/more.jsonl": '{"sentence1": "a", "sentence2": "b"}'})  # which is meant to be pairs
    assert "more.jsonl: line 1 has no column for the score" in scored("set", status=1)


def test_columns_by_option_and_hard_negatives():
    write_lines(
        "a.jsonl", [{"q": {"body": a}, "query": "no", "Solution": b, "grade": c} for a, b, c in PAIRS]
    )
    scored("a.jsonl", "--first-column", "q.body", "--second-column", "solution", "--score-column", "grade")
    assert read() == PAIRS

    rows = [("a", "b", "c", "d", 1), ("e", "f", "g", "h", 1)]
    save("b.csv", rows, ["query", "answer", "negative_1", "negative_2", "label"])
    for options, count in (([], 4), (["--negative-column", "negative_2"], 3), (["--negative-column", ""], 2)):
        Path("out/tokenizer.bin").unlink()
        prepare("b.csv", "--task", "pair", *options)
        assert read() == [(*row[:2], *row[6 - count : 4]) for row in rows]


@pytest.mark.parametrize(
    ("cells", "scores"),
    [
        (["3,800", "0,5", " 1.234,5 "], [3.8, 0.5, 1234.5]),
        (["3.800", "1,234.5", "1 000"], [3.8, 1234.5, 1000]),
        (["50 %", "\u22122.5E-1", "+.5", "TRUE", "false", "4."], [0.5, -0.25, 0.5, 1, 0, 4]),
    ],
)
def test_scores_as_spreadsheets_write_them(cells, scores):
    save("a.csv", [("a", "b", cell) for cell in cells])
    scored("a.csv")
    assert [score for _, _, score in read()] == pytest.approx(scores)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        *((cell, "no score in 'score'") for cell in ("", " ")),
        *(
            (cell, "which is not a number")
            for cell in ("n/a", "NaN", "inf", "-", ".", "1_0", "3/5", "1.2.3", "1,2,3")
        ),
        ("1e99", "too large"),
        ("1,250", "decimals or thousands"),
    ],
)
def test_a_bad_score_is_named_by_file_and_line(cell, cause):
    save("folder.csv", [("a\nb", "c", "1"), ("d", "e", cell), ("f", "g", "900")])
    message = scored(".", status=1)
    assert "folder.csv: line 4 has" in message
    assert cause in message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (
            '{"text1":"a","text2":"b","score":1}\n{"text1":"a","text2":"b","score":null}',
            "",
            "line 2 has no score",
        ),
        (
            "a,b,c\n1,2,3",
            "",
            "no column for the first text; it has 'a', 'b', 'c'. Name it with --first-column",
        ),
        ("premise,hypothesis,label\na,b,0\nc,d,2", "", "no column for the first text"),  # 2 is unlike
        ("text1,text2,label\na,b,0\nc,d,2\ne,f,1", "", "line 3 has 2 in 'label'. In NLI"),
        ("text1,text2,score\na,b,0\nc,d,4.5", "--task pair", "not every pair seems to match"),
        ("text1,text2,score\na,['b' 'c'],1", "", "line 2 has a list of texts, but one score"),
        ("text1,text2\na,b", "", "no column for the score; it has 'text1', 'text2'"),
        ("text1,text2,score\na,b,1", "--score-column grade", "no column 'grade'"),
        ("text1,text2,score\na,b,1\nc,d,1.0", "", "every score is 1"),
        ("text1,text2,score\na,b,1\n,d,2", "", "fewer than 2 pairs"),
        ("text1,text2,score\n", "", "has no pairs"),
        ("text1,text2,score\na,b,1", "--column text1", "--first-column"),
        ("text1,text2,score\na,b,1", "--negative-column score", "is for --task pair."),
        ("query,answer\nab,yes\nb,yes", "--task pair", "every second text has the same tokens"),
        ("query,answer\nab,c\nad,e", "--task pair -t 1", "every first text has the same tokens"),
        ("query,pos,neg\na,b,c\nd,e,", "--task pair", "line 3 has 0 hard negatives, but a: line 2 has 1"),
    ],
)
def test_what_cannot_be_learned_is_refused(content, options, cause):
    write({"a": content})
    assert cause in prepare("a", "--task", "pair-score", *options.split(), status=1)


LISTS = pd.DataFrame({"query": ["q", "r"], "pos": [["a", "it's"], ["c"]], "neg": [["x", "y"], ["z", "w"]]})


@pytest.mark.parametrize(
    "save_as",
    [
        lambda name: LISTS.to_csv(f"{name}.csv"),
        lambda name: LISTS.map(
            lambda cell: np.array(cell, object) if isinstance(cell, list) else cell
        ).to_csv(f"{name}.tsv", sep="\t"),
        lambda name: LISTS.to_json(f"{name}.jsonl", orient="records", lines=True),
        lambda name: LISTS.to_json(f"{name}.json"),
        lambda name: LISTS.to_parquet(f"{name}.parquet"),
    ],
)
def test_lists_of_positives_and_negatives(save_as):
    save_as("a")
    prepare("a.*", "--task", "pair")
    assert read() == [("q", "a", "x", "y"), ("q", "it's", "x", "y"), ("r", "c", "z", "w")]


def test_lists_of_negatives_may_differ_in_length_and_lose_none():
    lists = {"q": ["x", "y"], "r": ["z"], "s": ["u", "v", "w"]}
    write_lines("a.jsonl", [{"query": q, "positive": f"[{q}]", "negatives": lists[q]} for q in lists])
    assert "to give each 2: 2 pairs, first at a.jsonl: line 2" in prepare("a.jsonl", "--task", "pair")
    assert ["".join(pair) for pair in read()] == ["q[q]xy", "r[r]zz", "s[s]uv", "s[s]wu"]


def save_classes(names, ids):
    Path("set").mkdir(exist_ok=True)
    rows = {"sentence1": [f"a{i}" for i in ids], "sentence2": [f"b{i}" for i in ids], "label": ids}
    table = datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=names))
    table.to_parquet("set/train.parquet")
    table.save_to_disk("saved")


@pytest.mark.parametrize(
    ("names", "scores"),
    [
        (["entailment", "neutral", "contradiction"], [1, 0.5, 0]),
        (["entailment", "not_entailment"], [1, 0]),
        (["not_duplicate", "duplicate"], [0, 1]),
        (["0", "1"], [0, 1]),
    ],
)
def test_classes_are_scored_by_their_names(names, scores, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    save_classes(names, [*range(len(names)), -1])
    rows = [(f"a{i}", f"b{i}", name) for i, name in enumerate([*names, "-"])]
    save("words.csv", rows, ["sentence1", "sentence2", "gold_label"])
    for name in ("set", "hf:set", "saved", "words.csv"):
        assert "Left out for having no class" in scored(name)
        assert [score for _, _, score in read()] == scores


def test_classes_that_tell_no_likeness_are_refused():
    save_classes(["sport", "news"], [0, 1])
    assert "row 1 has the class 'sport' in 'label'" in scored("set", status=1)


@pytest.mark.parametrize(
    "labels", [[1, 0, 1], [True, False, True], ["entailment", "neutral", "entailment"], [1.0, -1.0, None]]
)
def test_a_mismatch_is_not_learned_as_a_match(labels):
    save("a.csv", list(zip("abc", "def", labels, strict=True)), ["text1", "text2", "label"])
    assert "mismatches, according to 'label': 1 pair, at a.csv: line 3" in prepare("a.csv", "--task", "pair")
    assert read() == [("a", "d"), ("c", "f")]


def test_whatever_is_cut_or_left_out_is_counted():
    save("a.csv", [("abc", "d", 1), ("e", " ", 2), ("fghi", "jklmn", 3)])
    summary = scored("a.csv", "-t", 3)
    assert read() == [("abc", "d", 1), ("fgh", "jkl", 3)]
    assert "Cut to 3 tokens: 2 texts, first at a.csv: line 4. To keep all, give --seq-len 5" in summary
    assert "Left out for an empty text: 1 pair, at a.csv: line 3" in summary


def texts_in(split, columns=(0, 1)):
    return {pair[column] for pair in read(split) for column in columns}


def test_pairs_that_share_a_text_stay_on_one_side_in_any_order(monkeypatch):
    monkeypatch.setattr(splitting, "SHARD_TOKENS", 100)
    chains = [(f"{i}:{j}", f"{i}:{j + 1}", j) for i in range(70) for j in range(1 + i % 5)]
    held = []
    for _ in range(2):
        save("a.csv", chains)
        scored("a.csv", "--val-fraction", 0.1)
        assert sorted(read() + read("val")) == sorted(chains)
        assert not texts_in("train") & texts_in("val")
        held.append(read("val"))
        random.Random(0).shuffle(chains)
    assert held[0] == held[1]
    assert len(held[0]) == 21


@pytest.mark.parametrize(
    ("sizes", "shared", "apart"),
    [((50, 4), "second texts", [0]), ((4, 50), "first texts", [1]), ((6, 6), "texts", [])],
)
def test_texts_that_link_everything_are_shared_as_little_as_can_be(sizes, shared, apart):
    save("a.csv", [(f"q{i}", f"a{j}", i + j) for i in range(sizes[0]) for j in range(sizes[1])])
    assert f"validation shares {shared} with" in scored("a.csv", "--val-fraction", 0.1)
    assert read("val")
    assert not texts_in("train", apart) & texts_in("val", apart)


def test_validation_that_would_tell_nothing_is_dropped():
    save("a.csv", [(f"q{i}", f"a{i}", 0) for i in range(50)] + [("q", "a", 1)] * 20)
    assert "There is no validation" in scored("a.csv", "--val-fraction", 0.1)
    assert (len(read()), read("val")) == (70, [])


def test_given_validation_is_mixed_and_is_not_trained_on():
    given = [(f"v{i}", f"w{i}", i // 32) for i in range(64)]
    save("val.csv", given)
    save("a.csv", [*PAIRS, ("w0", "v0", 0), ("v1", "other", 1)])
    summary = scored("a.csv", "--val-data", "val.csv")
    assert read() == [*PAIRS, ("v1", "other", 1)]
    assert "1 of 64 validation pairs share a text" in summary
    assert sorted(read("val")) == sorted(given)
    assert {score for _, _, score in read("val")[:32]} == {0, 1}


def test_inspect_describes_a_shard_and_a_folder():
    TABLE.to_csv("a.csv")
    scored("a.csv")
    shard, folder = map(json.loads, llmhip("inspect", "out/train_000000.bin", "out", "--json").splitlines())
    assert (shard["pairs"], shard["least_seq_len"], shard["lowest_score"]) == (3, 14, -1.5)
    assert shard["first_pair"] == {"first": PAIRS[0][0], "second": PAIRS[0][1]}
    assert (folder["pairs"], folder["tokenizer"]["embedder"]["task"]) == (3, "pair-score")
