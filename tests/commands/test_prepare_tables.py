"""`llmhip prepare` on records: JSON, CSV, Parquet and data sets."""

import csv
import gzip
import io
import json
import sys
import tracemalloc
from pathlib import Path

import datasets
import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from llmhip._base import decoding
from llmhip._prepare import tokenizing
from llmhip._records import records
from tests.support.preparing import documents, prepare, write

TEXTS = ["Hello, café; 🙂", ' Two "lines"\n\n\tand <|a|> ', "007", "NA", "a\u2028b\x0cc\\n"]
ROWS = [{"id": number, "text": text, "score": number / 2} for number, text in enumerate(TEXTS)]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_csv(rows=ROWS, header=None, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header or rows[0], *(row.values() for row in rows)])
    return file.getvalue()


def as_lines(rows=ROWS, end="\n", **options):
    return "".join(json.dumps(row, **options) + end for row in rows)


def as_parquet(rows=ROWS, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def in_two_frames(compress, text):
    return compress(text.encode()[:30]) + compress(text.encode()[30:])


SAVED = {
    "clean.csv": as_csv(),
    "tabs.tsv": as_csv(delimiter="\t"),
    "tabs.csv": as_csv(delimiter="\t"),
    "bom-semicolons.CSV": "\ufeff" + as_csv(delimiter=";"),
    "crlf-inside.csv": as_csv(lineterminator="\n").replace("\n", "\r\n"),
    "all-quoted.csv ": as_csv(quoting=csv.QUOTE_ALL),
    "header.csv": as_csv(header=[" ID", " Text ", " Score"]),
    "title.csv": "My export, 2024\n\n" + as_csv(),
    "padded-title.csv": "My export;;\n;;\n" + as_csv(delimiter=";"),
    "title-is-the-column.csv": "Text\n" + as_csv(delimiter=";"),
    "sep-line.csv": "sep=;\n" + as_csv(delimiter=";"),
    "blank-rows.csv": "\n" + as_csv(lineterminator="\r\n\r\n  \r\n,,\r\n"),
    "trailing-separator.csv": as_csv(lineterminator=",\r\n"),
    "unnamed-index.csv": as_csv(header=["", "text", "score"]),
    "one-column.csv": as_csv([{"text": text} for text in TEXTS]),
    "clean.jsonl": as_lines(ensure_ascii=False),
    "escaped.ndjson": as_lines(),
    "bom-blank-crlf.JSONL": "\ufeff" + as_lines(end="\r\n \r\n\ufeff"),
    "keys.jsonl": as_lines([{"Text ": text, "score": float("nan")} for text in TEXTS]),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": as_lines(indent=1),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "clean.parquet": as_parquet(row_group_size=2),
    "parquet-without-suffix": as_parquet([{"TEXT": text} for text in TEXTS]),
    "packed.parquet.gz": gzip.compress(as_parquet()),
    "packed.csv.GZ": in_two_frames(gzip.compress, as_csv()),
    "packed.jsonl.zst": in_two_frames(zstandard.compress, as_lines()),
    "unpacked-by-a-browser.jsonl.gz": as_lines(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_text(name, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 7)
    write({f"folder/{name}": SAVED[name]})
    prepare(f"folder/{name}")
    assert documents() == TEXTS


def test_json_is_read_alike_wherever_a_block_ends(monkeypatch):
    rows = [{"a": [-1.5e-7, True, None, float("-inf")], "text": "🙂\\"}] * 2
    write({"a.json": json.dumps(rows)})
    for size in range(1, 70):
        monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", size)
        prepare("a.json")
        assert documents() == ["🙂\\"] * 2


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('id, text\n1, "a, b"\n2, c\n', [], ["a, b", "c"]),
        ("text\na, b; c\n", [], ["a, b; c"]),
        ("id;text\n1;a, b, c, d\n", [], ["a, b, c, d"]),
        ('id\ttext\n1\t"Hi," I said\n2\t"so\n', ["--format", "unquoted"], ['"Hi," I said', '"so']),
        ("id,text\n1,a\n", ["--format", "text"], ["id,text\n1,a\n"]),
        ("id\ttext\r\n1\té\r\n".encode("utf-16"), ["--encoding", "utf-16"], ["é"]),
        ("id,text\n1," + "x" * 200_000, [], ["x" * 200_000]),
        ("text,Text\na,b\n", ["--column", "Text"], ["b"]),
    ],
    ids=["padded", "one column", "commas", "unquoted", "as text", "UTF-16", "long cell", "exact name"],
)
def test_other_kinds_of_csv(content, options, expected):
    write({"a.csv": content})
    prepare("a.csv", *options)
    assert documents() == expected


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("suffix", [True, False])
def test_a_template_joins_columns(name, suffix):
    rows = [{"The prompt": "{n}", "n": 1.5, "a.b": r"\n"}, {"The prompt": "2", "n": None, "a.b": "x"}]
    content = {"a.csv": as_csv, "a.jsonl": as_lines, "a.parquet": as_parquet}[name](rows)
    name = name if suffix else "a"
    write({name: content})
    prepare(name, "--template", r"Q: {the prompt}\n{{{n}}}\t\\n{a.b}")
    assert documents() == ["Q: {n}\n{1.5}\t\\n\\n", "Q: 2\n{}\t\\nx"]


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", as_lines), ("a.parquet", as_parquet)])
def test_a_dot_reaches_into_an_object(name, save):
    write({name: save([{"post": {"Body": "a"}}, {"post": None}, {"post": {"Body": "b"}}])})
    prepare(name, "--column", "post.body")
    assert documents() == ["a", "b"]


def test_what_is_left_out_is_reported():
    write({"a.csv": "Title\nid,text\n1,a\n2,\n", "b.jsonl": '{"text": null}\n{"text": NaN}\n{"text": "b"}'})
    summary = prepare("a.csv", "b.jsonl")
    assert documents() == ["a", "b"]
    assert "a.csv: took line 2 as the header" in summary
    assert "Skipped 3 records without any text, such as a.csv: line 4" in summary
    write({"c.txt": "id,body"})
    assert "No columns were read" in prepare("c.txt", "--column", "body")


def test_a_folder_passes_over_tables_without_text_unless_a_column_is_asked_for():
    write({"n/a.md.gz": gzip.compress(b"a"), "n/b.jsonl": '{"text": "b"}'})
    write({"n/budget.csv": "item,cost\nink,3\n", "n/tsconfig.json": "// comment\n{}"})
    summary = prepare("n")
    assert documents() == ["a", "b"]
    assert "Skipped n/budget.csv: line 1 has no column 'text'" in summary
    assert "Skipped n/tsconfig.json: line 1" in summary
    assert "n/budget.csv: line 1 has no column" in prepare("n", "--column", "text", status=1)

    write({"n/c.json": '[{"text": "c"},\n{"text"]', "only/a.csv": "q,a\n1,2\n"})
    assert "n/c.json: line 2" in prepare("n", status=1)
    assert "only/a.csv: line 1 has no column 'text'; it has 'q', 'a'" in prepare("only", status=1)


REFUSED = [
    ("a.csv", "Title\n\nq;a\n1;2\n", "line 3 has no column 'text'; it has 'q', 'a'. Choose with --column"),
    ("a.csv", "id,kind,body\n1,text,a\n2,code,b\n", "line 1 has no column 'text'"),
    ("a.csv", 'id,body\n1,"a\ntext\nb"\n', "line 1 has no column 'text'"),
    ("a.csv", "text,text\na,b\n", "line 1 has several columns"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4 does not fit the 2 columns"),
    ("a.csv", "id,text,\n1,a, b\n", "line 2 does not fit the 2 columns"),
    ("a.csv", "id,text,score\n1,a\nb,3\n", "line 2 does not fit the 3 columns"),
    ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3 starts a quoted cell"),
    ("a.tsv", 'id\ttext\n1\t"Hi," I said\n', "--format unquoted"),
    ("a.csv", "id,text\n1,a\n2,café\n".encode("cp1252"), "line 3 is not utf-8"),
    ("a.csv", "id,text\n", "found no text"),
    ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}\n', "line 3 has no column 'text'; it has 'body'"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2 is not valid"),
    ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not valid"),
    ("a.jsonl", '{"text": "a"}\n12\n', "line 2 is not valid"),
    ("a.jsonl", '{"text": ["a"]}', "line 1 has a list in 'text'"),
    ("a.jsonl", '{"text": {"en": "a"}}', "--column, as in 'text.en'"),
    ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "line 2 holds an unpaired surrogate"),
    ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3 is not valid"),
    ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3 is not valid"),
    ("a.json", '{"data": [{"text": "a"}, {"body": "b"}]}', "line 1, item 2 has no column"),
    ("a.json", '{"a":' * 100_000, "line 1 is not valid"),
    ("a.parquet", as_parquet([{"body": "a"}]), "has no column 'text'; it has 'body'"),
    ("a.parquet", as_parquet()[:-20], "cannot be read as Parquet"),
    ("a.parquet", b"", "cannot be read as Parquet"),
    ("a.txt.gz", gzip.compress(as_lines().encode())[:-4], "cannot be unpacked as gzip"),
    ("a.txt.gz", gzip.compress(b"a")[:-8] + bytes(8), "cannot be unpacked as gzip"),
    ("a.txt.zst", zstandard.compress(as_lines().encode())[:-4], "cannot be unpacked as zstd"),
]


@pytest.mark.parametrize(("name", "content", "expected"), REFUSED, ids=range(len(REFUSED)))
def test_a_doubtful_file_is_refused_with_the_place_and_the_cause(name, content, expected):
    write({name: content})
    message = prepare(name, status=1)
    assert message.startswith(f"error: {name}: ")
    assert expected in message
    assert not Path("out").exists()


def test_a_template_needs_a_column_and_excludes_the_other_option():
    write({"a.csv": as_csv()})
    assert "--template names no column" in prepare("a.csv", "--template", "text", status=1)
    assert "Give one of them" in prepare("a.csv", "--template", "{id}", "--column", "id", status=1)


@pytest.mark.parametrize(
    ("name", "save", "place"),
    [("a.csv", as_csv, "line 3"), ("a.jsonl", as_lines, "line 2"), ("a.parquet", as_parquet, "row 2")],
)
@pytest.mark.parametrize("unit", ["x", "\n"])
@pytest.mark.parametrize("block", [64, 2**18])
def test_a_record_past_the_limit_is_refused(name, save, place, unit, block, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", block)
    write({name: save([{"text": "x" * 980}] * 3)})
    prepare(name)
    assert documents() == ["x" * 980] * 3
    write({name: save([{"text": "a"}, {"text": unit * 1001}])})
    assert f"{name}: {place} starts a record of more than 1,000 characters" in prepare(name, status=1)


@pytest.mark.parametrize(
    ("name", "save", "status"),
    [
        ("a.json", json.dumps, 0),
        ("a.csv.gz", lambda rows: gzip.compress(as_csv(rows).encode()), 0),
        ("a.parquet", as_parquet, 0),
        ("endless.json", lambda rows: '{"text": "' + "word " * 400_000, 1),
        ("endless.csv", lambda rows: "text\n" + "word " * 400_000, 1),
    ],
)
def test_a_large_file_is_never_held_whole(name, save, status, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 10_000)
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 4000)
    monkeypatch.setattr(tokenizing, "CORES", 2)
    write({name: save([{"text": "word " * 400}])})
    prepare(name, status=status)  # imports what it needs
    write({name: save([{"text": "word " * 400}] * 1000)})
    tracemalloc.start()
    prepare(name, status=status)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000  # half of the text


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("offline")
def test_a_data_set_by_subset_and_split():
    files = [{"split": "train", "path": "a.parquet"}, {"split": "test", "path": "b.parquet"}]
    subsets = [{"config_name": "en", "data_files": files}, {"config_name": "fr", "data_files": "b.parquet"}]
    write({"set/README.md": f"---\nconfigs: {json.dumps(subsets)}\n---\n"})
    write({"set/a.parquet": as_parquet(), "set/b.parquet": as_parquet(ROWS[:1])})
    prepare("hf:set", "--subset", "en")
    assert documents() == TEXTS
    prepare("hf:set", "--subset", "en", "--split", "test", "--template", "{ID}: {text}")
    assert documents() == [f"0: {TEXTS[0]}"]
    assert "['en', 'fr']" in prepare("hf:set", status=1)
    assert "it has 'id', 'text', 'score'" in prepare("hf:set", "--subset", "fr", "--column", "a", status=1)


@pytest.mark.usefixtures("offline")
def test_a_hub_name_needs_the_hub_and_the_extra(monkeypatch):
    assert "owner/name: no such file or folder here" in prepare("owner/name", status=1)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install datasets" in prepare("owner/name", status=1)
