import tracemalloc
from pathlib import Path

import pytest
import tokenizers
import transformers

from llmhip import _prepare, _text
from tests.helpers import GPT2, llmhip, shard_tokens

TEXT = "It's a naïve café:  12,345 €.\n\n\n  Indented\tand trailing  \n<|endoftext|> they'll say 日本語 🙂\n"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_bytes(TEXT.encode())


def prepare(*arguments, tokenizer="bytes", status=0):
    return llmhip("prepare", *arguments, "-o", "out", "--tokenizer", tokenizer, status=status)


def split(name):
    return [token for path in sorted(Path("out").glob(f"{name}_*.bin")) for token in shard_tokens(path)]


def everything():
    return split("val") + split("train")


def outputs():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def test_default_tokens_are_those_of_transformers_wherever_the_blocks_end(monkeypatch):
    monkeypatch.setattr(_text, "BLOCK_CHARACTERS", 37)
    Path("a.txt").write_bytes(TEXT.encode() * 40)
    llmhip("prepare", "a.txt", "-o", "out")
    reference = transformers.AutoTokenizer.from_pretrained(GPT2, split_special_tokens=True)
    assert everything() == [50256, *reference.encode(TEXT * 40)]
    assert everything().count(50256) == 1
    assert len(split("val")) == round(0.1 * len(everything()))


@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json"])
def test_a_folders_own_tokenizer(form):
    own = tokenizers.ByteLevelBPETokenizer()
    own.train_from_iterator([Path(__file__).read_text("utf-8")], 400, special_tokens=["<|endoftext|>"])
    Path("model").mkdir()
    own.save("model/tokenizer.json") if form == "tokenizer.json" else own.save_model("model")
    text = TEXT.replace("<|endoftext|>", "")
    Path("a.txt").write_bytes(text.encode())
    prepare("a.txt", tokenizer="model")
    assert everything() == [0, *own.encode(text).ids]


def test_another_kind_of_tokenizer_is_refused():
    other = tokenizers.BertWordPieceTokenizer()
    other.train_from_iterator([TEXT])
    other.save("tokenizer.json")
    assert "not a byte-level BPE" in prepare("a.txt", tokenizer=".", status=1)


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
    ],
    ids=["BOM", "CRLF", "CR", "UTF-16"],
)
def test_a_file_as_people_save_it_gives_the_clean_tokens(saved, encoding):
    Path("a.txt").write_bytes(saved)
    prepare("a.txt", "--encoding", encoding)
    assert everything() == [256, *TEXT.encode()]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1), ("utf-16-le", 1)])
def test_another_encoding_is_refused_and_earlier_shards_stay(encoding, line, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK_CHARACTERS", 5)
    prepare("a.txt")
    before = outputs()
    Path("b.txt").write_bytes("one\ntwo\ncafé\n".encode(encoding))
    message = prepare("a.txt", "b.txt", status=1)
    assert f"b.txt: line {line} is not utf-8" in message
    assert "--encoding" in message
    assert outputs() == before


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_one_character_fills_both_splits(fraction):
    Path("a.txt").write_text("x")
    prepare("a.txt", "--val-fraction", fraction)
    assert (split("val"), split("train")) == ([256], [ord("x")])


def test_a_folder_gives_its_text_files_in_order_and_reports_the_rest():
    files = {"b.md": "2", "a.TXT": "1", "c/d.txt": "3", "empty.txt": "", ".git/e.txt": "4", "[red].png": "5"}
    for name, text in files.items():
        Path("notes", name).parent.mkdir(parents=True, exist_ok=True)
        Path("notes", name).write_text(text)
    assert "Skipped 1 without a text suffix, such as notes/[red].png" in prepare("notes")
    assert everything() == [256, *b"1", 256, *b"2", 256, *b"3"]


def test_long_splits_become_even_shards_and_a_rerun_leaves_none_stale(monkeypatch):
    monkeypatch.setattr(_prepare, "SHARD_TOKENS", 20)
    prepare("a.txt")
    sizes = [len(shard_tokens(path)) for path in Path("out").glob("train_*.bin")]
    assert len(sizes) > 3
    assert max(sizes) - 1 <= min(sizes) <= max(sizes) <= 20
    assert everything() == [256, *TEXT.encode()]

    Path("a.txt").write_text("new")
    prepare("a.txt")
    assert everything() == [256, *b"new"]


@pytest.mark.parametrize("name", ["tokenizer.bin", "train_mine.bin"])
def test_the_users_files_are_neither_replaced_nor_mixed_in(name):
    Path("out").mkdir()
    Path("out", name).write_bytes(b"mine")
    assert name in prepare("a.txt", status=1)
    assert outputs() == {name: b"mine"}


def test_missing_and_empty_input_and_an_unusable_folder_are_named():
    Path("empty.txt").touch()
    assert "missing.txt: no such file" in prepare("missing.txt", status=1)
    assert "empty.txt: found no text" in prepare("empty.txt", status=1)
    assert "a.txt: cannot write" in llmhip("prepare", "a.txt", "-o", "a.txt", "--tokenizer=bytes", status=1)


@pytest.mark.parametrize("unit", ["word ", "x", " "])
def test_one_endless_line_is_read_in_bounded_memory(unit, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(_prepare, "SHARD_TOKENS", 50_000)
    text = unit * (1_000_000 // len(unit))
    Path("a.txt").write_text(text)
    tracemalloc.start()
    prepare("a.txt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text) / 2
    assert everything() == [256, *text.encode()]
