"""What runs keep on disk: one copy of a model between them, and the stated number of checkpoints."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import llmhip as api
from llmhip._base.tasks import TaskName
from llmhip._models import sources
from llmhip._train import shared_model
from tests.support.adapters import with_adapters
from tests.support.chats import turns, write_lines
from tests.support.families import save_family
from tests.support.helpers import llmhip, load_export
from tests.support.small_model import TEXT


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT * 5, "utf-8")
    save_family("base", "llama")


@pytest.fixture
def conversions(monkeypatch):
    written, write = [], shared_model.write_model
    monkeypatch.setattr(shared_model, "write_model", lambda *given: (written.append(given), write(*given)))
    return written


def train(run, init="base", flags="--lora 2"):
    return llmhip("train", "text.txt", "--init", init, "-o", run, *f"-x 1 -b 1 -t 8 {flags}".split())


def base_of(run):
    return Path(run, "init/model.safetensors")


def overwrite_end(path):
    """In place, and with its times and permissions put back."""
    before = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    path.chmod(before.st_mode)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_later_runs_neither_read_the_source_nor_take_the_space(conversions, monkeypatch):
    train("trials/first")
    Path("trials/first").rename("trials/renamed")
    monkeypatch.setattr(
        sources, "require_finite", lambda weights, _: "wte" in weights and pytest.fail("read again")
    )
    assert "shares its disk space with" in train("elsewhere/second")
    train("all-weights", flags="")
    train("continued", init="elsewhere/second", flags="")
    assert len(conversions) == 1
    assert base_of("continued").stat().st_nlink == 4
    assert not base_of("continued").stat().st_mode & 0o222

    for folder in ("trials", "all-weights", "continued", "base", os.environ["XDG_CACHE_HOME"]):
        shutil.rmtree(folder)
    assert base_of("elsewhere/second").stat().st_nlink == 1
    shutil.copytree("elsewhere/second", "copied")
    llmhip("train", "-o", "copied", "-x", 2)


def test_a_run_that_starts_afresh_keeps_its_copy(conversions):
    train("run", flags="-x 0")
    assert "shares" not in train("run")
    assert len(conversions) == 1


@pytest.mark.parametrize("source", ["base", "ours.safetensors"])
def test_a_change_to_the_users_file_reaches_only_later_runs(source):
    llmhip("convert", "base", "ours.safetensors")
    if source == "ours.safetensors":  # so that it ends with weights, not with a tokenizer
        shared_model.write_model(Path(source), sources.load("base").model)
    flags = "--lora 2" + " --tokenizer base" * (source != "base")
    train("before", source, flags)
    kept = base_of("before").read_bytes()
    overwrite_end(Path("base/model.safetensors" if source == "base" else source))
    train("after", source, flags)
    assert base_of("before").read_bytes() == kept != base_of("after").read_bytes()


def test_a_merged_model_is_not_taken_for_its_base():
    with_adapters(load_export("base")).save_pretrained("base")
    train("adapted", flags=""), train("merged", flags="--lora 0"), train("adapted-again", flags="")
    assert base_of("adapted").read_bytes() != base_of("merged").read_bytes()
    assert base_of("adapted").samefile(base_of("adapted-again"))


def test_equal_models_from_different_sources_are_shared():
    shutil.copytree("base", "same")
    train("first"), train("second", "same")
    assert base_of("first").samefile(base_of("second"))
    assert sorted(path.name for path in Path("second/init").glob("*.safetensors")) == ["model.safetensors"]


@pytest.mark.parametrize("harm", [overwrite_end, lambda path: path.chmod(0o644)])
def test_a_copy_that_is_damaged_or_writable_is_not_shared(harm):
    train("first")
    sound = base_of("first").read_bytes()
    harm(base_of("first"))
    train("second")
    assert (base_of("second").read_bytes(), base_of("second").stat().st_nlink) == (sound, 1)


def test_without_a_cache_runs_side_by_side_still_share(monkeypatch, conversions):
    monkeypatch.setenv("XDG_CACHE_HOME", "text.txt")
    train("first"), train("second")
    assert (len(conversions), base_of("second").stat().st_nlink) == (1, 2)


def test_without_links_each_run_has_its_own(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    train("first"), train("second")
    assert base_of("first").read_bytes() == base_of("second").read_bytes()


def test_runs_that_start_together_convert_once(monkeypatch):
    is_converting, is_waiting, write = threading.Event(), threading.Event(), shared_model.write_model

    def write_once_the_other_waits(*given):
        assert not is_converting.is_set()
        is_converting.set()
        assert is_waiting.wait(60)
        write(*given)

    def start(run):
        def watch(event):
            if event.get("text", "").startswith("Waiting"):
                is_waiting.set()

        api.train("text.txt", init="base", out=run, steps=1, batch_size=1, seq_len=8, on_event=watch)

    monkeypatch.setattr(shared_model, "write_model", write_once_the_other_waits)
    with ThreadPoolExecutor() as pool:
        list(pool.map(start, ["first", "second"]))
    assert base_of("first").samefile(base_of("second"))


def test_a_run_that_is_killed_as_it_converts_holds_up_no_other():
    script = (
        "import os, llmhip, llmhip._train.shared_model as shared\n"
        "shared.write_model = lambda path, _: (path.write_text('half'), os._exit(9))\n"
        "llmhip.train('text.txt', init='base', out='killed', steps=1, batch_size=1, seq_len=8)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    train("other")
    llmhip("train", "-o", "killed")
    assert base_of("killed").samefile(base_of("other"))
    assert not list(Path("killed").rglob(".llmhip-scratch-*"))


RECORDS = {
    "text": lambda n: {"text": f"It is number {n}."},
    "chat": lambda n: {"messages": turns(f"Say {n}.", f"{n}")},
    "pair-score": lambda n: {"sentence1": f"one {n}", "sentence2": f"two {n}", "score": n % 5 / 4},
    "pair": lambda n: {"anchor": f"one {n}", "positive": f"two {n}"},
    **dict.fromkeys(["dpo", "orpo"], lambda n: {"prompt": f"Say {n}.", "chosen": f"{n}", "rejected": "No."}),
}


@pytest.mark.parametrize("task", typing.get_args(TaskName))
def test_two_checkpoints_stay_when_the_last_comes_early(task):
    write_lines("data.jsonl", map(RECORDS[task], range(40)))
    llmhip("train", "data.jsonl", "--task", task, "--init", "base", "-x", 7, "-b", 2, "-o", "run")
    for kind in ("DONE", "model", "state"):
        assert [path.stem.split("_")[1] for path in sorted(Path("run").glob(f"{kind}_*"))] == [
            "00000006",
            "00000007",
        ]
