"""Checkpoints: resuming is exact, llm.c's resume too, and no run mixes with another."""

import signal
import struct
import subprocess
import zlib

import numpy as np
import pytest

from llmhip._formats.model import Model
from llmhip._formats.model_file import read_model, write_model
from llmhip._formats.shards import write_shard
from tests.support.tiny_run import TINY, DataOrder, Reference, Result, llm_c_state, wait_for_step


def rewind(tiny, folder, step):
    """As if the run had died just after that step's checkpoint."""
    for path in (tiny.folder / folder).glob("*_000*"):
        if int(path.stem.split("_")[1]) > step:
            path.unlink()


def steps_saved(tiny, folder):
    return [int(name[5:]) for name in tiny.names(folder) if name.startswith("DONE")]


def test_resuming_after_any_step_gives_the_same_bits(tiny):
    flags = "-x 30 -u 4 -q 0.1 -c 0.1 -n 1 -o run"  # more than one pass over shards of unequal size
    whole, final = tiny(flags).losses, tiny.saved("run", 30)
    for step in range(29, 0, -1):
        rewind(tiny, "run", step)
        resumed = tiny(f"{flags} -n 0 -y 1 -e absent.bin")
        assert (resumed.losses, resumed.of("start", "first_step")) == (whole[step:], [step])
        assert tiny.saved("run", 30) == final
        assert "Changed" not in resumed.notes


@pytest.mark.parametrize(
    ("trainer", "flags"),
    [
        ("train_gpt2", "--optimizer muon"),
        ("train_gpt2", "-d 48 --slice 1"),
        ("train_gpt2", "-a 1"),
        ("train_gpt2emu", ""),
        ("train_gpt2emu", "--offload 1 -sl 5"),
        ("train_gpt2emu", "--offload 1 --precision fp32"),
    ],
)
def test_resuming_in_every_mode(make, tiny, trainer, flags):
    flags, trainer = f"{flags} -x 4 -n 2 -o run -y 1", make(f"build/{trainer}")
    whole, final = tiny(flags, trainer=trainer).losses, tiny.saved("run", 4)
    rewind(tiny, "run", 2)
    assert tiny(flags, trainer=trainer).losses == whole[2:]
    assert tiny.saved("run", 4) == final


def test_the_z_scores_survive(tiny):
    flags = "-x 200 -l 1e-5 -sl 1 -n 140 -o run -y 1"
    skipped = tiny(flags).of("skipped", "step")
    rewind(tiny, "run", 140)
    assert tiny(flags).of("skipped", "step") == [step for step in skipped if step > 140] != []


@pytest.mark.parametrize(
    ("first", "second"), [("train_gpt2", "train_gpt2emu"), ("train_gpt2emu", "train_gpt2")]
)
def test_resuming_on_another_device(make, tiny, first, second):
    flags = "-x 6 -n 3 -o run -y 1 --precision fp32"
    whole = tiny(flags, trainer=make(f"build/{first}")).losses
    rewind(tiny, "run", 3)
    resumed = tiny(flags, trainer=make(f"build/{second}"))
    assert resumed.losses == pytest.approx(whole[3:], rel=1e-5)
    assert "Changed since the checkpoint: the device was" in resumed.notes


def test_a_bf16_checkpoint_resumes_from_its_master_weights(make, tiny):
    tiny("-x 2 -n 2 -o run", trainer=make("build/train_gpt2emu"))
    count = (len(tiny.saved("run", 2)) - 1024) // 2
    master = (tiny.folder / "run/state_00000002_00000.bin").read_bytes()[1024 + 8 * count :][: 4 * count]
    tiny("-x 3 -l 0 -y 1 -o run")
    assert tiny.saved("run", 3)[1024:] == master


def test_the_state_file_is_llm_cs_with_a_checksum(tiny):
    tiny("-x 12 -n 12 -o run")
    reference, order = Reference(tiny.model), DataOrder(tiny.shards)
    for _ in range(12):
        reference.step([order.next()])
    arrays = reference.arrays()
    ours, theirs = (tiny.folder / "run/state_00000012_00000.bin").read_bytes(), llm_c_state(arrays, 12, order)
    assert ours[:160] == theirs[:160]
    end = len(theirs) - len(order.stored())
    for stored, array in zip(np.frombuffer(ours[1024:end], np.float32).reshape(3, -1), arrays, strict=True):
        expected = np.concatenate(array)
        assert np.linalg.norm(stored - expected) < 1e-3 * np.linalg.norm(expected)
    assert ours[end : len(theirs)] == theirs[end:].replace(struct.pack("<Q", 0xDEAD), bytes(8))
    assert struct.unpack("<I", ours[-4:]) == (zlib.crc32(ours[:-4]),)
    assert struct.unpack("<I", ours[188:192]) == (zlib.crc32(tiny.saved("run", 12)),)
    assert (tiny.folder / "run/DONE_00000012").read_bytes() == b""


@pytest.mark.parametrize(
    ("ranks", "zero", "master", "steps"),
    [
        (1, False, True, 12),
        (1, False, True, 5),
        (1, False, False, 12),
        (2, False, True, 7),
        (2, True, True, 7),
    ],
)
def test_a_checkpoint_of_llm_cs_resumes(require_tool, tiny, ranks, zero, master, steps):
    require_tool("mpirun")
    reference, orders = Reference(tiny.model), [DataOrder(tiny.shards, rank, ranks) for rank in range(ranks)]
    for _ in range(steps):
        reference.step([order.next() for order in orders])
    folder = tiny.folder / "run"
    folder.mkdir()
    weights = {name: weight.detach().float().numpy() for name, weight in reference.weights.items()}
    write_model(folder / f"model_{steps:08}.bin", Model(TINY, weights), "bf16" if master else "fp32")
    for order in orders:
        state = llm_c_state(reference.arrays()[: 2 + master], steps, order, zero)
        (folder / f"state_{steps:08}_{order.rank:05}.bin").write_bytes(state)
    (folder / f"DONE_{steps:08}").touch()
    expected = [reference.step([order.next() for order in orders])[0] for _ in range(30 - steps)]
    assert tiny(f"-x 30 -y 1 -o run -w {master:d}", ranks=ranks).losses == pytest.approx(expected, rel=1e-5)


def flip(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


@pytest.mark.parametrize("name", ["model_00000008.bin", "state_00000008_00000.bin"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: None,
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        *(
            lambda data, offset=offset: flip(data, offset)
            for offset in (0, 4, 8, 40, 128, 160, 900, 5000, -2)
        ),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tiny, name, damage):
    flags = "-x 10 -n 4 -o run -y 1"
    whole, final, path = tiny(flags).losses, tiny.saved("run", 10), tiny.folder / "run" / name
    rewind(tiny, "run", 8)
    sound = path.read_bytes()
    path.unlink() if damage(sound) is None else path.write_bytes(damage(sound))
    resumed = tiny(flags)
    assert resumed.stderr.startswith(f"warning: run/{name}: ")
    assert "Going back to the checkpoint of step 4." in resumed.stderr
    assert (resumed.losses, tiny.saved("run", 10), path.read_bytes()) == (whole[4:], final, sound)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_with_only_damaged_checkpoints_it_does_not_start_again(tiny):
    tiny("-x 4 -n 4 -o run")
    (tiny.folder / "run/state_00000004_00000.bin").write_bytes(b"")
    before = contents(tiny.folder / "run")
    assert "no earlier checkpoint" in tiny("-x 8 -y 1 -o run", status=1).stderr
    assert contents(tiny.folder / "run") == before


def test_changed_settings_are_named(tiny):
    tiny("-x 4 -n 4 -o run")
    notes = tiny("-x 6 -l 0.002 --optimizer muon -m 1 -y 1 -o run").notes
    changes = [line.split(": ")[1] for line in notes.split("\n") if line.startswith("Changed")]
    assert changes.pop().startswith("the validation data was 0 tokens")
    assert changes == [
        "-x was 4, and is now 6.",
        "-l was 0.001, and is now 0.002.",
        "-m was 0, and is now 1.",
        "--optimizer was adamw, and is now muon.",
    ]
    assert "order of the data" not in notes


def test_changed_data_is_named(tiny):
    tiny("-x 4 -n 4 -o run")
    tiny.shards[1][100] ^= 1
    write_shard(tiny.folder / "train_1.bin", tiny.shards[1])
    assert "the training data was 403 tokens in 3 shards with checksum" in tiny("-x 6 -y 1 -o run").notes


def test_with_another_batch_size_it_goes_on_after_as_many_tokens(tiny):
    tiny("-x 6 -n 6 -l 0 -o run")
    resumed = tiny("-x 9 -b 4 -l 0 -y 1 -o run")
    reference, order = Reference(tiny.model), DataOrder(tiny.shards, batch_tokens=32)
    assert resumed.losses == pytest.approx(
        [reference.loss([order.next()]).item() for _ in range(6)][3:], rel=1e-5
    )
    assert "continues 96 tokens into that order" in resumed.notes


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("-x 10 -n 4", [4, 8, 10]),
        ("-x 12 -n 2 -nk 2", [10, 12]),
        ("-x 13 -n 2 -nk 1", [13]),
        ("-x 7 -n 3 -nk 2", [6, 7]),
        ("-x 9 -n 3 -nk 2 --stop-at 7", [6, 7]),
        ("-x 12 -n 2 -nk 1 -nm 4", [4, 8, 12]),
    ],
)
def test_pruning(tiny, flags, kept):
    tiny(f"{flags} -o run")
    kinds = ("DONE_{:08}", "model_{:08}.bin", "state_{:08}_00000.bin")
    assert tiny.names("run") == sorted(["main.log", *(kind.format(step) for kind in kinds for step in kept)])


def test_pruning_spares_the_newest_whatever_their_spacing(tiny):
    tiny("-x 40 -n 10 -o run")
    tiny("-x 41 -n 1 -nk 3 -y 1 -o run")
    assert steps_saved(tiny, "run") == [30, 40, 41]


def test_pruning_counts_the_checkpoints_of_stops(tiny):
    for step in (1, 2, 3):
        tiny(f"-x 9 -nk 2 -y 1 -o run --stop-at {step}")
    assert steps_saved(tiny, "run") == [2, 3]


def test_a_finished_run_prunes_but_never_down_to_a_damaged_checkpoint(tiny):
    tiny("-x 6 -n 2 -o run")
    tiny("-x 0 -nk 1 -y 1 -o run")
    assert steps_saved(tiny, "run") == [2, 4, 6]
    tiny("-x 6 -nk 2 -y 1 -o run")
    assert steps_saved(tiny, "run") == [4, 6]
    (tiny.folder / "run/state_00000006_00000.bin").write_bytes(b"")
    tiny("-x 4 -nk 1 -y 1 -o run")
    assert steps_saved(tiny, "run") == [4, 6]


def test_adamw_cannot_take_over_from_muon(tiny):
    tiny("-x 2 -n 2 --optimizer muon -o run")
    assert "Add --optimizer muon" in tiny("-x 4 -y 1 -o run", status=2).stderr


def test_a_checkpoint_is_not_trained_on_the_built_in_text(tiny):
    tiny("-x 2 -n 2 -o run")
    result = subprocess.run(
        [tiny.trainer, "-y", "1", "-o", "run"], cwd=tiny.folder, capture_output=True, text=True
    )
    assert (result.returncode, "with -i for its data" in result.stderr) == (2, True)


def test_models_that_reached_no_checkpoint_are_set_aside(tiny):
    no_room_for_state = ["prlimit", "--fsize=60000"]
    tiny("-x 4 -m 1 -v 2 --keep-best -y 1 -o run", before=no_room_for_state, status=1)
    before = contents(tiny.folder / "run")
    tiny("-x 5 -y 1 -o run")
    after = contents(tiny.folder / "run")
    for name in ("model_00000004.bin", "best.bin"):
        assert (name in after, after[f"{name}.1"]) == (False, before[name])


def test_a_finished_run_only_validates(tiny):
    first, before = tiny("-x 4 -m 2 -y 1 -o run"), contents(tiny.folder / "run")
    for flags in ("-x 4", "-x 0"):
        again = tiny(f"{flags} -m 2 -y 1 -o run")
        assert (again.losses, again.of("val", "loss")) == ([], first.of("val", "loss")[-1:])
    after = contents(tiny.folder / "run")
    assert after.pop("main.log").startswith(before.pop("main.log"))
    assert after == before


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [("-n 2", "", "Resume it with -y 1"), ("", "-y 1", "and no checkpoint to resume")],
)
def test_a_fresh_start_leaves_an_earlier_run_alone(tiny, first, second, message):
    tiny(f"-x 4 -o run {first}")
    before = contents(tiny.folder / "run")
    assert message in tiny(f"-x 4 -l 0.1 -o run {second}", status=1).stderr
    assert contents(tiny.folder / "run") == before


def test_the_log_of_a_run_that_saved_nothing_is_set_aside(tiny):
    tiny("-x 9 -l 1e30 -o run", status=1)
    log = (tiny.folder / "run/main.log").read_text()
    tiny("-x 2 -o run")
    assert (tiny.folder / "run/main.log.1").read_text() == log != ""
    assert len((tiny.folder / "run/main.log").read_text().splitlines()) == 2


@pytest.mark.parametrize("flags", ["", "-y 1"])
def test_two_runs_cannot_share_a_folder(tiny, flags):
    with tiny.start("-x 1000000 -o run") as first:
        wait_for_step(first, 1)
        if flags:
            (tiny.folder / "run/main.log").unlink()
        second = tiny(f"-x 2 -o run {flags}", status=None)
        first.kill()
    assert (second.status, second.stderr.split(".")[0]) == (1, "error: run: another run is using it")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_finishes_the_step_and_saves(tiny, name):
    number = signal.Signals[name]
    process = tiny.start("-x 1000000 -o run")
    wait_for_step(process, 3)
    for _ in range(3):
        process.send_signal(number)
    *_, last_step, _, stopped, _ = process.stdout.read().splitlines()
    Result(process, 128 + number)
    (step,) = steps_saved(tiny, "run")
    assert stopped == f'{{"event":"stopped","step":{step}}}'
    assert last_step.startswith(f'{{"event":"step","step":{step},')
    tiny(f"-x {step + 5} -y 1 -o run")
    tiny(f"-x {step + 5} -o whole")
    assert tiny.saved("run", step + 5) == tiny.saved("whole", step + 5)


def test_it_saves_when_nothing_reads_its_output(tiny):
    with tiny.start("-x 1000000 -o run") as process:
        wait_for_step(process, 3)
        process.stdout.close()
        assert process.wait(60) == 128 + signal.SIGPIPE
    assert len(steps_saved(tiny, "run")) == 1


def test_the_save_comes_before_validation_can_fail(tiny):
    tiny("-x 2 -n 2 -o run")
    tiny.val[5] = 300
    write_shard(tiny.folder / "val.bin", tiny.val)
    assert "val.bin: the token at offset 5" in tiny("-x 9 -n 2 -m 1 -v 4 -y 1 -o run", status=1).stderr
    assert steps_saved(tiny, "run") == [2, 4]


def test_the_best_model_is_kept_across_resumes(tiny):
    flags = "-l 0.004 -v 5 -m 4 -n 5 --keep-best -y 1 -o run"
    runs = [tiny(f"{flags} -x {steps}") for steps in (30, 60)]
    loss, step = min(
        pair for run in runs for pair in zip(run.of("val", "loss"), run.of("val", "step"), strict=True)
    )
    best = (tiny.folder / "run/best.bin").read_bytes()
    assert 0 < step <= 30
    assert struct.unpack("<if", best[32:40]) == (step, pytest.approx(loss))
    assert best[40:] == tiny.saved("run", step)[40:]
    assert read_model(tiny.folder / "run/best.bin").config == TINY
