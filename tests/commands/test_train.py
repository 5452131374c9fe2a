"""`llmhip train` and the Python API, from files to a model, with the real CPU trainer."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shlex
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboardX.proto.event_pb2 import Event

import llmhip as api
from llmhip._settings import TABLE, Use, flag, names_for
from llmhip._train import launch
from tests.conftest import ROOT
from tests.support.helpers import llmhip, load_export, shard_tokens, transformers_model

TINY = "layers=1,channels=32,heads=2,vocab=257,context=32"
COMMAND = ["train", "notes", "--init", TINY, "-o", "run"]
PROGRAM = [sys.executable, "-m", "llmhip"]
TEXT = (ROOT / "LICENSE").read_text()


@pytest.fixture(autouse=True)
def trainer(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    Path("notes/a.txt").write_text(TEXT)
    Path("notes/b.txt").write_text(TEXT.lower())
    return os.environ["LLMHIP_TRAINER"]


def events(kind, run="run"):
    logged = map(json.loads, Path(run, "events.log").read_text().splitlines())
    return [event for event in logged if event["event"] == kind]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_two_kilobytes_give_a_model_and_commands_that_work():
    output = llmhip(*COMMAND)
    losses = [event["loss"] for event in events("val")]
    assert min(losses) < losses[0] - 1
    assert re.search(r"^step (\d+)/\1 \| loss \d\.\d+ \| [\d,]+ tokens/s \| 0:00:00 left$", output, re.M)
    assert "\x1b" not in output
    sample, export = (shlex.split(line.split(" llmhip ")[1]) for line in output.splitlines()[-2:])
    assert "Once upon a time" in llmhip(*sample)
    llmhip(*export)
    assert load_export("my-model").config.n_embd == 32


def test_the_model_that_is_kept_is_the_best_by_transformers():
    transformers_model(vocab_size=257, n_embd=48).save_pretrained("start")
    Path("short.txt").write_text(TEXT[:400])
    run = api.train(
        Path("short.txt"), init="start", out="run", steps=200, learning_rate=1e-2, precision="fp32"
    )
    losses = [event["loss"] for event in events("val")]
    assert min(losses) < min(losses[0], losses[-1]) - 0.1  # it learns, and then learns by heart
    assert run == (Path("run"), Path("run/best.bin"), 200, pytest.approx(min(losses)))

    (start,) = events("start")
    tokens, model = (
        torch.tensor(shard_tokens("run/data/val_000000.bin")),
        load_export(api.convert("run", "export")),
    )
    logits = torch.cat([model(row[None]).logits[0] for row in tokens[:-1].split(start["seq_len"])])
    expected = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
    assert run.val_loss == pytest.approx(expected, rel=1e-5)

    greedy = load_export("export").generate(torch.tensor([list(b"The ")]), max_new_tokens=8, do_sample=False)
    assert "".join(api.sample(run.folder, "The ", tokens=8, temperature=0)) == bytes(greedy[0, 4:]).decode()


@pytest.mark.parametrize(("number", "kill"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_a_stopped_and_moved_run_ends_with_the_same_bits(number, kill):
    # Unread, the pipe holds the trainer back long before the end.
    command = [*COMMAND, "-x", "2000", "-b", "1", "-t", "4", "--threads", "1"]
    with subprocess.Popen(
        [*PROGRAM, *command, "--json"], stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        next(line for line in job.stdout if json.loads(line)["event"] == "step")
        kill(job.pid, number)
        kill(job.pid, number)  # impatience loses nothing
        ending = job.stdout.read().decode()
    assert job.returncode == 128 + number
    (stopped,) = events("stopped")
    assert 0 < stopped["step"] < 2000
    assert f"Stopped at step {stopped['step']:,}. To resume" in ending
    assert f"run/model_{stopped['step']:08d}.bin." in ending

    moved = "else [where]/*"
    shutil.move("run", moved)
    llmhip(*command)
    shutil.rmtree("notes")
    assert "name no inputs" in llmhip("train", "notes", "-o", moved, status=1)
    assert "Changed" not in llmhip("train", "-o", moved)
    assert events("start", moved)[-1]["first_step"] == stopped["step"]
    for name in ("model_00002000.bin", "best.bin"):
        assert Path(moved, name).read_bytes() == Path("run", name).read_bytes()


def test_running_again_does_nothing_until_the_steps_are_raised():
    llmhip(*COMMAND, "-x", 0)
    llmhip(*COMMAND, "-x", 10, "-l", 0.002)
    assert "has done its 10 steps" in llmhip(*COMMAND, "-x", 10, "-l", 0.002)
    output = llmhip(*COMMAND, "-x", 15)
    assert "--steps was 10, and is now 15" in output
    assert events("step")[-1]["lr"] == pytest.approx(0.002 * 0.1)
    assert [event["step"] for event in events("step")] == list(range(1, 16))

    llmhip("train", "-o", "run", "-d", 7, status=2)  # a refused setting is not remembered
    assert "has done its 15 steps" in llmhip("train", "-o", "run")


@pytest.mark.parametrize(
    ("change", "extra", "message"),
    [
        (lambda: Path("notes/a.txt").write_text(TEXT.swapcase()), [], "notes/a.txt has changed"),
        (lambda: Path("notes/c.txt").write_text("More."), [], "notes/c.txt is new"),
        (Path("notes/b.txt").unlink, [], "notes/b.txt is gone"),
        (lambda: Path("notes/a.txt").rename("notes/z.txt"), [], "another order"),
        (str, ["--init", "d6"], f"--init was {TINY} and is now d6"),
        (str, ["--val-fraction", 0.2], "--val-fraction was 0.1 by default and is now 0.2"),
        (str, ["--lora", 4], "--lora was not given and is now 4"),
    ],
)
def test_other_data_or_another_model_is_never_mixed_in(change, extra, message):
    llmhip(*COMMAND, "-x", 2)
    before = contents("run")
    change()
    assert message in llmhip(*COMMAND, "-x", 4, *extra, status=1)
    assert contents("run") == before


def test_inputs_may_move_and_may_hold_the_run():
    llmhip("train", "notes", "--init", TINY, "-x", 2, "--tensorboard", "-o", "notes/run")
    Path("notes").rename("moved")
    llmhip("train", "moved", "-x", 4, "-o", "moved/run")
    assert [event["first_step"] for event in events("start", "moved/run")] == [0, 2]


def test_piped_input_is_known_by_its_tokens():
    def train(text, steps):
        command = [*PROGRAM, "train", "-", "--init", TINY, "-o", "run", "-x", steps]
        return subprocess.run(command, input=text, text=True, capture_output=True)

    assert train(TEXT, "2").returncode == train(TEXT, "4").returncode == 0
    assert "other tokens" in train(TEXT.swapcase(), "6").stderr
    assert [event["first_step"] for event in events("start")] == [0, 2]


@pytest.mark.parametrize("stage", ["shared_model.fingerprint", "data.write_tokenizer", "data._scored"])
@pytest.mark.parametrize("again", [["notes", "--init", "start", "-x", 3], []])
def test_an_interruption_before_training_is_made_good(stage, again):
    def interrupt(*_):
        raise KeyboardInterrupt

    transformers_model(vocab_size=257).save_pretrained("start")
    command = ["train", "notes", "--init", "start", "-x", 3, "-o"]
    llmhip(*command, "whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"llmhip._train.{stage}", interrupt)
        assert "Run this again" in llmhip(*command, "run", status=130)
    llmhip("train", *again, "-o", "run")
    assert Path("run/model_00000003.bin").read_bytes() == Path("whole/model_00000003.bin").read_bytes()


def test_a_run_that_never_trained_forgets_its_mistakes():
    llmhip(*COMMAND, "-x", 5, "-l", 1e30, status=1)
    Path("notes/b.txt").unlink()
    assert "starts afresh" in llmhip(*COMMAND, "-x", 2, "--val-fraction", 0)
    assert bytes(shard_tokens("run/data/train_000000.bin")[1:]).decode() == TEXT
    assert not list(Path("run").glob("*.1"))


def test_one_epoch_learns_the_end_of_a_text_too():
    """By the losses of a model that does not change, each step's being a mean over its own targets."""
    llmhip(*COMMAND, "--epochs", 1, "-l", 0, "-b", 1, "--val-fraction", 0, "--precision", "fp32")
    tokens = torch.tensor(shard_tokens("run/data/train_000000.bin"))
    model = load_export(api.convert("run", "export"))
    rows = zip(tokens[:-1].split(32), tokens[1:].split(32), strict=True)
    expected = [torch.nn.functional.cross_entropy(model(x[None]).logits[0], y).item() for x, y in rows]
    assert sorted(event["loss"] for event in events("step")) == pytest.approx(sorted(expected), rel=1e-5)
    assert not events("val")


def test_epochs_count_passes_through_a_change_of_batch():
    llmhip(*COMMAND, "--epochs", 0.5, "-b", 1, "--val-fraction", 0)  # of 68 rows
    for _ in range(2):
        llmhip("train", "-o", "run", "--epochs", 2.5, "-b", 4)
    assert [event["steps"] for event in events("start")] == [34, 34 + 2 * 17, 34 + 2 * 17]
    assert "Give one of them" in llmhip(*COMMAND, "--epochs", 1, "-x", 1, status=2)


@pytest.mark.parametrize("batches", [0, 1, 3])
def test_no_more_is_held_out_than_is_scored(batches):
    Path("notes/a.txt").write_text("".join(f"line {number}\n" for number in range(5000)))
    llmhip(*COMMAND, "-x", 1, "-m", batches)
    held = [len(shard_tokens(path)) for path in Path("run/data").glob("val_*.bin")]
    assert len(held) == bool(batches)
    assert batches * 128 / 2 <= sum(held) <= batches * 128


def test_given_validation_data_is_scored_whole_and_may_not_change():
    Path("held.txt").write_text(TEXT.upper() * 3)
    run = api.train("notes", init=TINY, out="run", val_data="held.txt", steps=2, precision="fp32")
    assert run.val_loss == pytest.approx(json.loads(llmhip("eval", "run", "held.txt", "--json"))["loss"])
    Path("held.txt").rename("moved.txt")
    llmhip(*COMMAND, "-x", 3, "--val-data", "moved.txt")
    assert "notes/a.txt is new" in llmhip(*COMMAND, "--val-data", "notes/a.txt", status=1)


def test_flags_pass_through_and_win_over_the_file(trainer):
    Path("a.toml").write_text(
        f'inputs = "notes"\ninit = "{TINY}"\nout = "run"\nsteps = 9\noptimizer = "muon"\n'
    )
    passed = [
        "-b",
        "2",
        "-t",
        "8",
        "-l",
        "0.01",
        "-u",
        "2",
        "-q",
        "0.5",
        "-c",
        "0.3",
        "--seed",
        "7",
        "-x",
        "4",
    ]
    llmhip("train", "--config", "a.toml", "-nk", 2, "-m", -1, "--", *passed)
    direct = ["-e", TINY, "-i", "run/data/train_*.bin", "--optimizer", "muon", "-o", "direct", *passed]
    subprocess.run(
        [trainer, *direct, "--precision", "auto", "--save-masters"], check=True, capture_output=True
    )
    llmhip("train", "--config", "run/settings.yaml", "-o", "copy")
    assert len({Path(run, "model_00000004.bin").read_bytes() for run in ("run", "direct", "copy")}) == 1
    assert yaml.safe_load(Path("run/settings.yaml").read_text())["steps"] == 4


def test_a_value_that_is_only_spelled_otherwise_is_no_change():
    llmhip(*COMMAND, "-x", 2, "-c", "0.10", "--seed", "07")
    assert "keeps its earlier" not in llmhip(*COMMAND, "-x", 2, "-c", "1e-1", "--seed", 7)
    assert "keeps its earlier --weight-decay." in llmhip(*COMMAND, "-x", 2, "-c", 0.2)


def test_every_flag_of_the_trainer_is_passed_or_ours_to_set(trainer):
    """A new flag goes in _settings/table.py, or here if `train` has no use for it."""
    ours = "train-data val-data model output tokenizer resume keep-best save-masters eval-hellaswag json "
    ours += "rendezvous "
    ours += "ranks rank gpus-per-node rendezvous-folder server port headerless stream self-test "
    ours += "stored-in-bf16 "
    ours += "epochs stop-at earlier-steps markers base converse stop-tokens roofline task embed "
    ours += "tensors count-rows pooling prompts weights"
    listed = re.findall(
        r"^  (-\w+)? +--([\w-]+)", subprocess.check_output([trainer, "--help"], text=True), re.M
    )
    theirs = {f"--{name}": [short] * bool(short) for short, name in listed if name not in ours.split()}
    assert theirs == {flag(name): TABLE[name].spellings[:-1] for name in names_for(Use.FLAG)}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("notes", 2, "name the run folder with -o"),
        ("-o run", 1, "holds no run to resume"),
        ("missing.txt -o run", 1, "missing.txt"),
        ("notes -o notes/a.txt", 1, "is a file"),
        ("notes -o run --config missing.yaml", 1, "missing.yaml: No such file"),
        ("notes -o run --warmpu 3", 2, "--warmup"),
        ("notes -o run --lr 3", 2, "Did you mean --learning-rate?"),
        ("notes -o run -e d12", 2, "Did you mean --init?"),
        ("notes -o run --hellaswag missing.jsonl", 1, "missing.jsonl: No such file"),
        ("notes -o run -h 1", 2, "use --hellaswag FILE"),
        (f"notes -o run --init {TINY} -l 1e30", 1, "\nerror: step 2: the loss is nan"),
        ("notes -o run --optimizer sgd", 2, "expected one of adamw|muon"),
        ("notes -o run --init d13", 1, "--init d13: neither"),
        ("notes -o run --init layers=1,heads=5", 1, "5 heads do not divide"),
        ("notes -o run --init layers=1,vocab=100", 1, "the tokenizer has 257 tokens"),
        ("notes -o run --init missing.bin", 1, "missing.bin"),
        ("notes -o run --gpus 2 --device gpu:1", 2, "HIP_VISIBLE_DEVICES"),
        (f"notes -o run --init {TINY} --device gpu", 3, "--device cpu"),
    ],
)
def test_a_mistake_gets_a_message(arguments, status, message):
    assert message in llmhip("train", *arguments.split(), status=status)


def test_a_folder_with_other_work_or_another_run_in_it_is_left_alone():
    llmhip("prepare", "notes", "--tokenizer", "bytes", "-o", "run/data")
    before = contents("run")
    assert "run/data: is not from `llmhip train`" in llmhip(*COMMAND, status=1)
    assert contents("run") == before
    with Path("run/train.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another `llmhip train` is using it" in llmhip(*COMMAND, status=1)


def test_a_terminal_gets_a_live_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*PROGRAM, *COMMAND[:-1], "[red]\x1b[31m", "-x", "20"], stdout=theirs) as job:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    assert job.returncode == 0
    assert re.search(
        r"━.*epoch \d+\.\d\d \| step 20/20 \| loss \d\.\d+ \| [\d,]+ tokens/s \| 0:00:00 left", shown.decode()
    )
    assert rb"[red]\x1b[31m/settings.yaml" in shown


def test_tensorboard_gets_the_trainers_numbers():
    llmhip(*COMMAND, "-x", 6, "--tensorboard")
    (file,) = Path("run/tensorboard").iterdir()
    records, scalars = file.read_bytes(), {}
    while records:  # each is a length, a checksum, the event and a checksum
        (length,) = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        for value in event.summary.value:
            scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    for tag, kind in {"train/loss": "step", "val/loss": "val"}.items():
        assert scalars[tag] == pytest.approx({event["step"]: event["loss"] for event in events(kind)})


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    llmhip(*COMMAND, "-x", 10)
    model = Path("run/model_00000010.bin").read_bytes()
    for path in Path("run").glob("*_0000*"):
        path.unlink()
    with Path("run/best.bin").open("r+b") as best:  # which was then from an early step
        best.seek(32)
        best.write(struct.pack("<i", 3))
    llmhip("train", "-o", "run")
    assert Path("run/model_00000010.bin").read_bytes() == model


def test_a_damaged_checkpoint_is_named_and_an_earlier_one_used():
    llmhip(*COMMAND, "-x", 10, "-n", 5, "-nk", 2)
    os.truncate("run/state_00000010_00000.bin", 2000)
    assert re.search(r"warning: run/state_00000010.* step 5", llmhip("train", "-o", "run"))


def test_an_interrupted_change_of_inputs_does_not_fall_back_on_the_old_ones():
    transformers_model(vocab_size=257).save_pretrained("start")
    command = ["--init", "start", "--val-fraction", 0, "-x", 0, "-o", "run"]
    llmhip("train", "notes/b.txt", *command)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmhip._train.shared_model.fingerprint", lambda *_: signal.raise_signal(signal.SIGINT))
        llmhip("train", "notes/a.txt", *command, status=130)
    llmhip("train", "-x", 1, "-o", "run")
    assert bytes(shard_tokens("run/data/train_000000.bin")[1:12]) == b"MIT License"


def test_cpu_ranks_stop_and_resume_together(require_tool, monkeypatch):
    require_tool("mpirun")
    for name in ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"):
        monkeypatch.setenv(f"OMPI_{name}", "1")
    settings = {"init": TINY, "steps": 10**6, "batch_size": 1, "seq_len": 8, "device": "cpu"}

    def interrupt(event):
        if event["event"] == "step" and event["step"] == 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        api.train("notes", out="run", gpus=2, on_event=interrupt, **settings)
    step = events("stopped")[0]["step"]
    assert len(list(Path("run").glob(f"state_{step:08d}_*.bin"))) == 2
    assert "on 2 x CPU" in llmhip("train", "-o", "run", "-x", step + 2)
    assert events("start")[1].items() >= {"first_step": step, "ranks": 2, "tokens_per_step": 16}.items()


def test_the_export_that_is_offered_has_a_free_name():
    output = llmhip("train", "notes", "--init", TINY, "-x", 1, "-o", "my-model")
    assert output.endswith("llmhip convert my-model my-model-2\n")


def test_as_one_of_sruns_tasks_it_trains_and_samples_alone(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    llmhip(*COMMAND, "-x", 1)
    assert events("start")[0]["ranks"] == 1
    assert llmhip("sample", "run", "--prompt", "Alone", "--tokens", 1).startswith("Alone")


def test_each_gpu_gets_a_rank():
    launch.Launcher(print).run(["sh", "-c", 'echo "$@" >> ranks', "sh"], 3, on_cpu=False)
    lines = sorted(Path("ranks").read_text().splitlines())
    folder = lines[0].split()[3]
    assert lines == [f"-pi fs -pf {folder} -pn 3 -pg 3 -pr {rank}" for rank in range(3)]


def test_a_dead_rank_ends_the_others_and_is_named(monkeypatch):
    monkeypatch.setattr(launch, "GRACE_SECONDS", 0)
    with pytest.raises(api.UserError, match=r"rank 1 .*\nno such GPU") as caught:
        launch.Launcher(print).run_together([["sleep", "1000"], ["sh", "-c", "echo no such GPU >&2; exit 3"]])
    assert caught.value.status == 3


def test_the_api_saves_before_it_raises(capsys):
    def interrupt(event):
        if event["event"] == "step" and event["step"] == 1:
            signal.raise_signal(signal.SIGINT)

    def fail(event):
        if event["event"] == "step":
            raise ZeroDivisionError

    with pytest.raises(KeyboardInterrupt):
        api.train("notes", init=TINY, out="run", steps=10**6, checkpoint_every=10**6, on_event=interrupt)
    with pytest.raises(ZeroDivisionError):
        api.train(out="run", on_event=fail)
    saved = max(Path("run").glob("DONE_*"))
    assert int(saved.name[5:]) > events("stopped")[0]["step"] == events("start")[1]["first_step"]
    assert capsys.readouterr().out == ""


def test_the_api_prepares_and_checks_its_arguments():
    counts = api.prepare([Path("notes/a.txt")], "data", tokenizer="bytes", val_fraction=0.25)
    assert counts == tuple(len(shard_tokens(f"data/{split}_000000.bin")) for split in ("train", "val"))
    assert len(TEXT) / 6 < counts[1] < len(TEXT) / 4
    with pytest.raises(api.UserError, match="Did you mean warmup"):
        api.train("notes", out="run", warmpu=3)
    with pytest.raises(api.UserError, match="batch_size: 0 is not in the range"):
        api.train("notes", out="run", batch_size=0)


def test_hellaswag_may_be_json_lines_and_scores_as_in_eval():
    rows = [{"ctx": "the", "endings": ["same", "QX#", "~^Z", "%|{"], "label": label} for label in (0, 0, 1)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    llmhip(*COMMAND, "-x", 20, "-t", 16, "--hellaswag", "rows.jsonl")
    assert events("hellaswag")[-1].items() >= {"correct": 2, "total": 3}.items()
    assert "(2 of 3)" in llmhip("eval", "run", "--hellaswag", "rows.jsonl")
    assert json.loads(llmhip("inspect", "run/events.log", "--json"))["events"]["step"] == 20
    assert "folder, not a .onnx file" in llmhip("convert", "run", "model.onnx")
