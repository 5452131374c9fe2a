import gzip
import json
import os
import pty
import signal
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers

from llmhip._base import decoding
from llmhip._base.errors import UserError
from llmhip._formats.shards import read_shard, stream_shard, write_shard
from llmhip._prepare import input_files, splitting, tokenizing
from tests.support.helpers import GPT2, llmhip, shard_tokens
from tests.support.preparing import documents, prepare, split, write

COMMAND = [
    sys.executable,
    "-m",
    "llmhip",
    "prepare",
    "-o",
    "out",
    "--tokenizer",
    "bytes",
    "--val-fraction",
    "0",
]
TEXT = "It's a naïve café:  12,345 €.\n\n\n  Indented\tand trailing  \n<|endoftext| they'll say 日本語 🙂\n"


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_bytes(TEXT.encode())


def outputs():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


@pytest.mark.parametrize("markers", ["token", "text"])
def test_gpt2s_tokens_are_those_of_transformers_wherever_the_blocks_end(markers, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 37)
    Path("a.txt").write_bytes(TEXT.encode() * 40)
    records = ["ends in spaces  ", " 's", "\n", TEXT * 3, "a\0b", "x", "a <|endoftext|> b<|endoftext|>"]
    Path("b.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in records))
    prepare("a.txt", "b.jsonl", *["--markers", "text"] * (markers == "text"), tokenizer="gpt2")
    reference = transformers.AutoTokenizer.from_pretrained(GPT2, split_special_tokens=markers == "text")
    assert split("train") == [
        id_ for text in [TEXT * 40, *records] for id_ in [50256, *reference.encode(text)]
    ]
    assert split("train").count(50256) == 1 + len(records) + 2 * (markers == "token")


@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json"])
def test_a_folders_own_tokenizer(form):
    own = tokenizers.ByteLevelBPETokenizer()
    own.train_from_iterator([Path(__file__).read_text("utf-8")], 400, special_tokens=["<|endoftext|>"])
    Path("model").mkdir()
    own.save("model/tokenizer.json") if form == "tokenizer.json" else own.save_model("model")
    prepare("a.txt", tokenizer="model")
    assert split("train") == [0, *own.encode(TEXT).ids]


def test_a_tokenizer_that_cannot_end_a_text_is_refused():
    other = tokenizers.BertWordPieceTokenizer()
    other.train_from_iterator([TEXT], special_tokens=["[UNK]"])
    other.save("tokenizer.json")
    assert "has no end-of-text token" in prepare("a.txt", tokenizer=".", status=1)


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
    assert split("train") == [256, *TEXT.encode()]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1), ("utf-16-le", 1)])
def test_another_encoding_is_refused_and_earlier_shards_stay(encoding, line, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 5)
    prepare("a.txt")
    before = outputs()
    Path("b.txt").write_bytes("one\ntwo\ncafé\n".encode(encoding))
    message = prepare("a.txt", "b.txt", status=1)
    assert f"b.txt: line {line} is not utf-8" in message
    assert "--encoding" in message
    assert outputs() == before


def test_a_folder_gives_its_text_files_in_order_and_reports_the_rest():
    files = {"b.md": "2", "a.TXT": "1", "c/d.txt": "3", "empty.txt": "", ".git/e.txt": "4", "[red].png": "5"}
    for name, text in files.items():
        Path("notes", name).parent.mkdir(parents=True, exist_ok=True)
        Path("notes", name).write_text(text)
    assert "Skipped 1 file without a text suffix, such as notes/[red].png" in prepare("notes")
    assert split("train") == [256, *b"1", 256, *b"2", 256, *b"3"]


def test_long_splits_become_even_shards_and_a_rerun_leaves_none_stale(monkeypatch):
    monkeypatch.setattr(splitting, "SHARD_TOKENS", 20)
    prepare("a.txt")
    sizes = [len(shard_tokens(path)) for path in Path("out").glob("train_*.bin")]
    assert len(sizes) > 3
    assert max(sizes) - 1 <= min(sizes) <= max(sizes) <= 20
    assert split("train") == [256, *TEXT.encode()]

    Path("a.txt").write_text("new")
    prepare("a.txt")
    assert split("train") == [256, *b"new"]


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
    monkeypatch.setattr(decoding, "BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizing, "CORES", 2)
    prepare("a.txt")  # imports what it needs
    text = unit * (1_000_000 // len(unit))
    Path("a.txt").write_text(text)
    tracemalloc.start()
    prepare("a.txt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text) / 2
    assert split("train") == [256, *text.encode()]


def test_a_long_run_of_spaces_does_not_overflow_the_tokenizers_stack():
    text = "a" + " " * 1_100_000 + "b"
    write({"a.jsonl": json.dumps({"text": text})})
    prepare("a.jsonl")
    assert documents() == [text]


def test_globs_match_as_in_a_shell_and_a_real_name_wins():
    write({"n/b.txt": "b", "n/a.txt": "a", "n/.h.txt": "h", "n/d/c.txt": "c", "[n].txt": "odd", "n.txt": "n"})
    prepare("n/*.txt", "[n].txt", "n/**", "n/**/c.*")
    assert documents() == ["a", "b", "odd", "c"]
    assert input_files(["n/*.txt", "-", "hf:squad"]) == [Path("n/a.txt"), Path("n/b.txt")]


@pytest.mark.parametrize("name", ["*.nothing", "out/missing", "nowhere/a.txt", "a/b/c"])
def test_a_mistyped_path_is_not_taken_for_a_data_set(name):
    Path("out").mkdir()
    assert prepare(name, status=1) == f"error: {name}: no such file or folder. Check the path.\n"


def test_control_codes_in_a_name_do_not_reach_the_terminal():
    write({"n/a.txt": "a", "n/\x1b]0;x\a.png": ""})
    assert r"such as n/\x1b]0;x\x07.png" in prepare("n")


@pytest.mark.parametrize(
    ("piped", "options", "expected"),
    [
        (b'{"text": "a"}\r\n', ["-"], "a"),
        (b'{"text": "a"}\r\n', ["-", "--format", "text"], '{"text": "a"}\n'),
        (b"a", ["/dev/stdin"], "a"),
        (gzip.compress(b'{"text": "a"}'), ["-", "--format", "jsonl"], "a"),
    ],
    ids=["dash", "as text", "device", "gzip"],
)
def test_standard_input(piped, options, expected):
    result = subprocess.run([*COMMAND, *options], input=piped, capture_output=True, check=True)
    assert documents() == [expected]
    assert not result.stderr


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "TTY_COMPATIBLE"}
    with subprocess.Popen([*COMMAND, "a.txt"], stderr=terminal, env=environment | {"TERM": "xterm"}):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a terminal says that the other side has closed
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"100%" in shown
    assert f"{1 + len(TEXT.encode())} tokens".encode() in shown


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_the_earlier_shards_and_no_others(stop):
    prepare("a.txt")
    before = {path: path.read_bytes() for path in Path("out").rglob("*_*.bin")}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    with subprocess.Popen(
        [*COMMAND, "-"], preexec_fn=heed, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdin.write(b"word " * 400_000)  # returns once most of it has been read
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert {path: path.read_bytes() for path in Path("out").rglob("*_*.bin")} == before


def test_an_unfinished_shard_is_not_a_shard():
    def chunks():
        yield np.arange(9, dtype=np.uint16)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stream_shard(Path("a.bin"), chunks())
    with pytest.raises(UserError, match="not a token shard"):
        read_shard(Path("a.bin"))


@pytest.mark.parametrize("renames", range(4))
def test_a_half_replaced_set_has_no_validation_split_and_can_be_made_again(renames, monkeypatch):
    write({"a.csv": "text\n" + "\n".join(map(str, range(100)))})
    prepare("a.csv", "--val-fraction", 0.1)
    replace, done = Path.replace, []

    def replace_until_stopped(path, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(replace(path, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_stopped)
        prepare("a.csv", "--val-fraction", 0.2, status=1)
    assert not split("val")
    prepare("a.csv", "--val-fraction", 0.2)
    assert sorted(documents() + documents("val"), key=int) == list(map(str, range(100)))


def test_ids_are_stored_whatever_their_type_and_never_wrapped():
    write_shard(Path("a.bin"), np.array([0, 65535], np.int64))
    assert shard_tokens("a.bin") == [0, 65535]
    for id_ in (65536, -1):
        with pytest.raises(UserError, match=f"id {id_:,} does not fit"):
            write_shard(Path("a.bin"), np.array([1, id_]))


def test_an_exported_model_among_the_notes_is_not_read_as_text():
    write({"n/a.txt": "notes", "n/export/merges.txt": "a b", "n/export/vocab.json": "{}"})
    write({"n/git/merges.txt": "on merges"})
    assert "Skipped n/export, which holds a model." in prepare("n")
    assert documents() == ["notes", "on merges"]


def test_a_second_column_is_not_dropped():
    write({"a.jsonl": '{"prompt": "a", "solution": "b"}'})
    assert "--template" in prepare("a.jsonl", "--column", "prompt", "--column=solution", status=2)


def test_with_no_network_it_names_the_tokenizer_that_needs_none(tmp_path):
    write({"a.txt": "a"})
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    result = subprocess.run(
        [*COMMAND, "--tokenizer", "gpt2", "a.txt"], env=offline, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.endswith("`--tokenizer bytes` needs no download.\n")
