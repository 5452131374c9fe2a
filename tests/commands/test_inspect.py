import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.helpers import llmhip, shard_tokens, train, transformers_model

SIZES = {"layers": 2, "channels": 18, "heads": 3, "vocab": 65, "context": 16}


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inspect(path):
    return json.loads(llmhip("inspect", path, "--json"), parse_constant=pytest.fail)


def write_file(path, header, payload=()):
    Path(path).write_bytes(np.int32(header).tobytes().ljust(1024, b"\0") + np.uint16(payload).tobytes())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_is_described_in_both_of_its_forms(precision):
    model = transformers_model()
    model.save_pretrained("source")
    llmhip("convert", "source", "a.bin", "--precision", precision)
    assert inspect("source") == {"path": "source", "kind": "Hugging Face folder", **SIZES}
    assert inspect("a.bin") == {
        "path": "a.bin",
        "kind": "model file",
        "bytes": Path("a.bin").stat().st_size,
        "precision": precision,
        "parameters": model.num_parameters(),
        "padded_vocab": 128,
        **SIZES,
    }
    assert f"{model.num_parameters():,}" in llmhip("inspect", "a.bin")


def test_data_and_a_run_on_it_are_described(make, tmp_path):
    Path("a.txt").write_text("\x1b[2Jone two\n" * 200)
    llmhip("prepare", "a.txt", "-o", "data", "--tokenizer", "bytes")
    (val_shard,), (train_shard,) = (Path("data").glob(f"{split}_*.bin") for split in ("val", "train"))
    data, shard = inspect("data"), inspect(val_shard)
    assert data["train_tokens"] == len(shard_tokens(train_shard))
    assert data["val_tokens"] == shard["tokens"] == len(shard_tokens(val_shard))
    assert (data["tokenizer"]["vocab"], data["tokenizer"]["end_of_text"]) == (257, 256)
    assert shard["first_ids"] == shard_tokens(val_shard)[:16]
    assert "\\x1b[2Jone two\\n" in llmhip("inspect", val_shard)

    flags = ["-i", train_shard, "-j", val_shard, "-e", "layers=1,channels=8,heads=1,vocab=257,context=8"]
    flags += ["-x", 4, "-v", 1, "-l", 0.5, "-s", 0, "-o", "run", "--dump-state", "debug.bin"]
    flags += ["-n", 2, "--keep-best"]
    events = train(make("train_gpt2"), *flags, cwd=tmp_path)
    losses = [event["loss"] for event in events if event["event"] == "val"]
    run = inspect("run")
    assert (run["kind"], run["steps"], run["saved_steps"]) == ("run folder", 4, [2, 4])
    assert run["checkpoint_steps"] == [2, 4]
    assert inspect("run/state_00000002_00000.bin").items() >= {"step": 2, "rank": 0, "ranks": 1}.items()
    assert run["val_loss"] == pytest.approx(losses[-1], abs=1e-4)
    assert run["best_step"] == run["model"]["step"] == np.argmin(losses)
    assert run["model"]["val_loss"] == pytest.approx(min(losses))
    assert run["model"] == inspect("run/best.bin")
    assert inspect("debug.bin").items() >= {"kind": "debug state", "batch_size": 4, "seq_len": 8}.items()


def test_several_runs_are_one_table_of_results_and_of_the_settings_that_differ():
    Path("a.txt").write_text("one two three\n" * 200)
    job = ["train", "a.txt", "--init", "layers=1,channels=8,heads=1,vocab=257,context=8", "-v", 1, "--json"]
    expected = [["run", "steps", "last loss", "kept step", "val loss", "lora", "learning_rate"]]
    for name, steps, rate, lora in (("slow", 3, "0.001", "-"), ("wild", 6, "30", "2")):
        flags = ["-o", name, "-x", steps, "-l", rate, "-c", 0, *["--lora", lora] * (lora != "-")]
        events = list(map(json.loads, llmhip(*job, *flags).splitlines()))
        last = [each["loss"] for each in events if each["event"] == "step"][-1]
        loss, kept = min((x["loss"], x["step"]) for x in events if x["event"] == "val" and x["step"])
        expected.append([name, str(steps), f"{last:.4f}", str(kept), f"{loss:.4f}", lora, rate])
    lines = llmhip("inspect", "slow", "wild").splitlines()
    assert [re.split("  +", line) for line in lines] == expected
    assert len({line.rindex(" ") for line in lines}) == 1
    assert len(llmhip("inspect", "slow", "wild", "--json").splitlines()) == 2
    assert "slow: run folder" in llmhip("inspect", "slow", "wild/best.safetensors")


def test_the_other_files_of_llm_c_are_described():
    record = [65535, 34, 0, 2, 4, 2, 10, 11, 1, 20, 2, 21, 22, 1, 23, 1, 24]
    write_file("eval.bin", [20240522, 1, 1, 34], record)
    write_file("state.bin", [20240527, 1, 8, 3, 1, 1, 0, 0, 0, 0, 5000])
    Path("main.log").write_text("s:0 tel:5.0\ns:0 trl:nan\ns:1 tel:inf\n")
    described = llmhip("inspect", "eval.bin", "state.bin", "main.log", "--json")
    examples, state, log = (json.loads(line).items() for line in described.splitlines())
    assert examples >= {"examples": 1, "longest_tokens": 4}.items()
    assert state >= {"step": 5000, "rank": 3, "ranks": 8, "master_weights": True}.items()
    assert log >= {"steps": 1, "loss": None, "val_loss": None, "best_val_loss": 5}.items()


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        ([], "is none of the files"),
        ([20240520, 1, 100], "is cut short"),
        ([20240326, 3, 16, 65, 2, 3, 18, 128], "is cut short"),
        ([20240326, 3, 16, 65, 2, 0, 18, 128], "its header describes no possible model"),
        ([20240328, 2, 100, 0], "is cut short"),
        ([20240522, 1, 1, 34], "is cut short"),
        ([20240527, 9], "is an optimizer state of version 9"),
    ],
)
def test_a_file_that_is_damaged_or_not_ours_is_named(header, problem):
    write_file("a.bin", header)
    assert f"a.bin: {problem}" in llmhip("inspect", "a.bin", status=1)


def test_a_folder_with_nothing_of_ours_is_named():
    Path("empty").mkdir()
    assert "empty: holds no run" in llmhip("inspect", "empty", status=1)
