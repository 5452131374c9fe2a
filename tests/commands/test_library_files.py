"""`llmhip prepare` on what pandas, pyarrow and datasets write, and under any locale."""

import json
import os
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

from llmhip._base import decoding
from llmhip._readers import json_records
from llmhip._records import records
from tests.support.preparing import documents, prepare, write

TEXTS = ["first row é", 'second, "quoted"\nrow', "007", "fourth\trow 😀"]
FRAME = pd.DataFrame({"id": range(5), "text": [*TEXTS[:2], None, *TEXTS[2:]], "score": 0.5})
TABLE = pa.Table.from_pandas(FRAME)


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 50)


@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [range(5), list("abcde"), pd.date_range("2024", periods=5)], ids=range(3))
@pytest.mark.parametrize("kind", ["frame", "one column", "series"])
def test_every_layout_of_to_json(kind, index, orient):
    frame = FRAME.set_axis(index)
    saved = {"frame": frame, "one column": frame[["text"]], "series": frame["text"]}[kind]
    saved.to_json("a.json", orient=orient, date_format="iso")
    if kind == "series" and orient in (None, "index") and "a" in index:  # which is also a record
        message = prepare("a.json", status=1)
        assert "has no column 'text'; it has 'a', 'b'" in message
        assert "pandas Series" in message
        return
    prepare("a.json")
    assert documents() == TEXTS


def test_one_row_with_a_label():
    FRAME[:1].set_axis(["a"]).to_json("a.json")
    prepare("a.json")
    assert documents() == TEXTS[:1]


@pytest.mark.parametrize("orient", ["index", "columns"])
def test_a_label_that_is_the_columns_name_leaves_the_layout_in_doubt(orient):
    FRAME.set_axis(["a", "text", "c", "d", "e"]).to_json("a.json", orient=orient)
    assert "a.json: line 1 has 'text' both as a column and as a row's label" in prepare("a.json", status=1)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list"])
def test_json_tables_joined_with_cat(orient):
    frame = FRAME.set_axis(list("abcde"))
    write(
        {
            "a.json": 2
            * (json.dumps(frame.to_dict(orient)) if orient == "list" else frame.to_json(orient=orient))
        }
    )
    prepare("a.json")
    assert documents() == TEXTS * 2


def test_bare_values_go_by_their_numbers():
    FRAME.to_json("a.json", orient="values")
    assert "a.json: line 1 has no column 'text'; it has '0', '1', '2'" in prepare("a.json", status=1)
    prepare("a.json", "--column", 1)
    assert documents() == TEXTS
    FRAME[["text"]].to_json("a.json", orient="values")
    prepare("a.json")
    assert documents() == TEXTS


@pytest.mark.parametrize("orient", ["list", "dict"])
def test_a_dict_of_columns_with_a_template(orient):
    write({"a.json": json.dumps(FRAME.dropna().to_dict(orient), indent=1)})
    prepare("a.json", "--template", "{ID}: {text}")
    assert documents() == [f"{id_}: {text}" for id_, text in zip([0, 1, 3, 4], TEXTS, strict=True)]


def test_columns_of_unequal_length_are_no_table():
    write({"a.json": json.dumps({"text": ["a", "b"], "id": [1]})})
    assert "a.json: line 1 has a list in 'text'" in prepare("a.json", status=1)


def test_a_table_in_one_object_may_be_larger_than_a_record(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100)
    pd.concat([FRAME] * 20, ignore_index=True).to_json("a.json")
    prepare("a.json")
    assert documents() == TEXTS * 20
    monkeypatch.setattr(json_records, "MAX_TABLE_CHARACTERS", 1000)
    assert "a.json: line 1 starts a record of more than 1,000" in prepare("a.json", status=1)


def pack_with_arrow(name):
    codec = {"br": "brotli"}.get(suffix := name.rpartition(".")[2], suffix)
    with pa.CompressedOutputStream(name, codec) as stream:
        pyarrow.csv.write_csv(TABLE, stream)


def as_bytes(kind):
    return TABLE.set_column(1, "text", TABLE["text"].cast(pa.large_binary()).cast(kind))


PACKINGS = ["gz", "bz2", "xz", "zst", "zip", "tar", "tar.gz", "tar.bz2", "tar.xz"]
WRITERS = {
    **{f"pandas.csv.{suffix}": FRAME.to_csv for suffix in PACKINGS},
    **{f"pandas.json.{suffix}": FRAME.to_json for suffix in ("xz", "zip")},
    **{f"arrow.csv.{suffix}": pack_with_arrow for suffix in ("bz2", "lz4", "br")},
    **{
        f"{codec}.parquet": lambda name, codec=codec: FRAME.to_parquet(name, compression=codec)
        for codec in ("snappy", "gzip", "brotli", "lz4", "zstd")
    },
    "pages.parquet.br": lambda name: FRAME.to_parquet(name, compression="brotli"),
    "default-layout.jsonl": FRAME.to_json,
    "binary.parquet": lambda name: pyarrow.parquet.write_table(as_bytes(pa.binary()), name),
    "large-binary.arrow": lambda name: pyarrow.feather.write_feather(as_bytes(pa.large_binary()), name),
    "categories.parquet": FRAME.astype({"text": "category"}).to_parquet,
    "pandas.feather": FRAME.to_feather,
    "datasets.json": lambda name: datasets.Dataset(TABLE).to_json(name),
    "datasets.jsonl.bz2": lambda name: datasets.Dataset(TABLE).to_json(name, compression="bz2"),
    "datasets.csv": lambda name: datasets.Dataset(TABLE).to_csv(name),
    "break-in-header.csv": FRAME.rename(columns={"id": "The\nid", "score": 'a "b"\n\nc'}).to_csv,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("named", [True, False], ids=["named", "in a folder"])
def test_a_file_gives_the_same_text_however_it_was_written(name, named):
    Path("n").mkdir()
    WRITERS[name](f"n/{name}")
    prepare(f"n/{name}" if named else "n")
    assert documents() == TEXTS


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith((".csv", ".tar"))])
def test_a_file_that_is_cut_short_is_named(name):
    WRITERS[name](name)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    assert prepare(name, status=1).startswith(f"error: {name}: ")


@pytest.mark.parametrize("name", ["a.zip", "a.gz", "a.dat"])
@pytest.mark.parametrize(
    "save",
    [FRAME.to_csv, FRAME["text"].to_csv, FRAME.to_json, partial(FRAME.to_json, orient="records", lines=True)],
    ids=["csv", "series", "json", "lines"],
)
def test_a_table_whose_name_has_no_format_is_known_by_its_text_column(name, save):
    save(name)
    prepare(name)
    assert documents() == TEXTS


@pytest.mark.parametrize("text", ["text, and more text\n", "Plain, text\n", "Text\nA note\n", '{"a": 1}\n'])
def test_other_files_with_no_format_stay_text(text):
    write({"a": text})
    prepare("a")
    assert documents() == [text]


@pytest.mark.parametrize(
    "texts", [["a\rb", "c"], [" lead", " two"], ["Hello", "Text", "TEXT", " text"]], ids=repr
)
@pytest.mark.parametrize("others", [{}, {"n": 1}], ids=["alone", "with another column"])
def test_cells_that_pandas_does_not_quote_are_kept(texts, others):
    pd.DataFrame({"text": texts} | others).to_csv("a.csv", index=False)
    prepare("a.csv")
    assert documents() == texts


def test_a_row_that_holds_the_columns_name_is_no_header():
    pd.DataFrame({"text": [None, "text", "a"], "type": "text"}).to_csv("a.csv", index=False)
    prepare("a.csv")
    assert documents() == ["text", "a"]


def test_rows_may_end_in_carriage_returns_alone():
    FRAME.to_csv("a.csv", lineterminator="\r")
    prepare("a.csv")
    assert documents() == TEXTS


def test_an_archive_goes_by_its_one_file():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("rows/a.csv", FRAME.to_csv())
        archive.writestr("__MACOSX/rows/._a.csv", "")
    prepare("a.zip")
    assert documents() == TEXTS
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("b.csv", "")
    assert "a.zip: holds 2 files" in prepare("a.zip", status=1)


def test_bytes_take_the_encoding_that_is_named():
    pyarrow.parquet.write_table(pa.table({"text": [b"a", "é".encode("cp1252")]}), "a.parquet")
    assert "a.parquet: row 2 has bytes in 'text' that are not utf-8" in prepare("a.parquet", status=1)
    prepare("a.parquet", "--encoding", "cp1252")
    assert documents() == ["a", "é"]


def test_the_column_itself_may_have_a_line_break_in_its_name():
    write({"a.csv": "My title\n" + FRAME.rename(columns={"text": "The\ntext"}).to_csv(sep=";") + "1;2\n"})
    assert "a.csv: line 10 does not fit" in prepare("a.csv", "--column", "the text", status=1)
    write({"a.csv": Path("a.csv").read_text().removesuffix("1;2\n")})
    prepare("a.csv", "--column", "the text")
    assert documents() == TEXTS


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "BOM"])
@pytest.mark.parametrize("quoting", [0, 1], ids=["minimal", "all quoted"])
@pytest.mark.parametrize(
    "columns", [("text", "text"), ("id text", "id text"), ("text id", "id text")], ids=range(3)
)
def test_tables_joined_with_cat(columns, quoting, mark):
    write(
        {
            "a.csv": "".join(
                mark + FRAME[each.split()].to_csv(index=False, quoting=quoting) for each in columns
            )
        }
    )
    assert "skipped 1 more copies of its header" in prepare("a.csv")
    assert documents() == TEXTS * 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "tables",
    [
        (FRAME.to_csv(), FRAME.reset_index().to_csv(index=False)),
        (FRAME["text"].to_csv(), FRAME["text"].reset_index().to_csv(index=False)),
        (FRAME.to_csv(), FRAME.assign(more=1).to_csv(index=False)),
        ("\ufeff" + FRAME["text"].to_csv(index=False)[:-1],) * 2,
        ("\ufeff" + FRAME.to_csv()[:-1],) * 2,
    ],
    ids=["named index", "series", "more columns", "no last line end", "the same in a wide table"],
)
def test_joined_tables_may_differ(tables, order):
    write({"a.csv": "".join(tables[::order])})
    prepare("a.csv")
    assert documents() == TEXTS * 2


def test_texts_joined_with_cat_lose_their_byte_order_marks():
    write({"a.txt": ("\ufeff" + "x" * 48 + "\n") * 3})
    prepare("a.txt")
    assert documents() == [("x" * 48 + "\n") * 3]


def test_a_fault_while_reading_names_the_file():
    assert prepare("/proc/self/mem", status=1).startswith("error: /proc/self/mem: Input/output error")


def test_the_locale_changes_nothing(make):
    """Python also warns, as an error, wherever our code would take the locale's encoding."""

    def run(*arguments):
        plain = {
            "LC_ALL": "C",
            "PYTHONUTF8": "0",
            "PYTHONCOERCECLOCALE": "0",
            "PYTHONWARNDEFAULTENCODING": "1",
        }
        start = "import warnings, llmhip._cli as c; "
        start += "warnings.filterwarnings('error', category=EncodingWarning, module='llmhip'); c.main()"
        environment = os.environ | plain | {"LLMHIP_TRAINER": str(make("build/train_gpt2"))}
        result = subprocess.run(
            [sys.executable, "-c", start, *arguments], env=environment, capture_output=True
        )
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    write({"é.csv": "clé\n" + "中\n" * 200, "a.yaml": "inputs: é.csv\ncolumn: clé\nout: ré\n"})
    run("prepare", "é.csv", "--template", "{clé}ü", "--tokenizer", "bytes", "-o", "out")
    assert documents() == ["中ü"] * 200
    run(
        "train",
        "--config",
        "a.yaml",
        "--init",
        "layers=1,channels=16,heads=1,vocab=257,context=8",
        "-l",
        "0.02",
    )
    assert "Resuming from ré/model_" in run("train", "é.csv", "--column", "clé", "-o", "ré")
    assert run("sample", "ré", "--temperature", "0") == "中\n"
    assert run("sample", "ré", "--prompt", "é", "--tokens", "1").startswith("é")
    run("convert", "ré", "export")
