"""Several ranks learn what one process would, over MPI and over a stand-in RCCL, and never hang."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import ROOT, unavailable
from tests.support.tiny_run import TINY, B, DataOrder, Reference, Result, T, wait_for_step


@pytest.fixture(autouse=True)
def _mpi(require_tool):
    require_tool("mpirun")


def weights(tiny, folder, step):
    return np.frombuffer(tiny.saved(folder, step), np.float32, offset=1024)


def assert_same_run(tiny, one, several, step):
    for kind, key in (("step", "loss"), ("step", "norm"), ("val", "loss")):
        assert several.of(kind, key) == pytest.approx(one.of(kind, key), rel=1e-4)
    expected = weights(tiny, "one", step)
    assert np.linalg.norm(weights(tiny, "several", step) - expected) < 1e-4 * np.linalg.norm(expected)


# ---- MPI


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("zero", [0, 1])
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process_on_the_same_tokens(tiny, ranks, zero, optimizer):
    flags = f"-a 1 -x 5 -d {2 * ranks * B * T} -c 0.1 -m 2 --optimizer {optimizer}"
    one = tiny(f"{flags} -b {ranks * B} -o one")
    several = tiny(f"{flags} -z {zero} -s 2 -g 3 -o several", ranks=ranks)
    assert_same_run(tiny, one, several, 5)
    assert (several.of("start", "ranks"), len(several.of("sample", "text"))) == ([ranks], 3)


def test_each_rank_has_llm_cs_order_of_data(tiny):
    reference, orders = Reference(tiny.model), [DataOrder(tiny.shards, rank, 3) for rank in range(3)]
    losses, norms = zip(*(reference.step([order.next() for order in orders]) for _ in range(12)), strict=True)
    result = tiny("-x 12 -z 1", ranks=3)
    assert result.losses == pytest.approx(losses, rel=1e-5)
    assert result.of("step", "norm") == pytest.approx(norms, rel=1e-4)


def test_a_rank_may_have_no_share(tiny):
    flags = "-e layers=1,channels=192,heads=2,vocab=257,context=8 --optimizer muon -a 1 -x 2"
    assert_same_run(
        tiny, tiny(f"{flags} -b 9 -o one"), tiny(f"{flags} -b 1 -z 1 -n 2 -o several", ranks=9), 2
    )
    ranges = [np.fromfile(path, np.uint64, 2, offset=168) for path in tiny.folder.glob("several/state*")]
    assert any(first == end for first, end in ranges)


def test_zero_divides_the_optimizers_memory(tiny):
    plans = [
        json.loads(subprocess.check_output(tiny.command(f"-e d12 --plan --memory 24GiB -pn 8 -z {zero}")))
        for zero in (0, 1)
    ]
    assert [plan["optimizer_bytes"] for plan in plans] == pytest.approx(
        [12 * 124475904, 12 * 124475904 / 8], rel=1e-5
    )


def test_the_emulator_over_mpi(make, tiny):
    flags, trainer = "-a 1 -x 3 -m 1 --precision fp32", make("build/train_gpt2emu")
    several = tiny(f"{flags} -z 1 --offload 1 -o several", ranks=2, trainer=trainer)
    assert_same_run(tiny, tiny(f"{flags} -b 4 -o one"), several, 3)


def test_resuming_with_the_same_ranks_is_exact(tiny):
    whole = tiny("-x 16 -z 1 -o one", ranks=2).losses
    tiny("-x 7 -z 1 -n 7 -o several", ranks=2)
    assert tiny("-x 16 -z 1 -y 1 -o several", ranks=2).losses == whole[7:]
    assert tiny.saved("several", 16) == tiny.saved("one", 16)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_resuming_with_another_number_of_ranks(tiny, optimizer):
    flags, losses = f"-a 1 --optimizer {optimizer}", []
    for steps, ranks, zero in ((2, 2, 1), (4, 3, 1), (6, 1, 0), (8, 2, 0)):
        result = tiny(f"{flags} -x {steps} -b {6 // ranks} -z {zero} -y 1 -o several", ranks=ranks)
        losses += result.losses
    assert "the number of ranks was 1, and is now 2" in result.notes
    assert losses == pytest.approx(tiny(f"{flags} -x 8 -b 6").losses, rel=1e-4)


def test_mpirun_passes_on_a_request_to_stop(tiny):
    process = tiny.start("-x 1000000 -o run", ranks=2)
    wait_for_step(process, 2)
    process.send_signal(signal.SIGUSR1)
    (step,) = re.findall(r'"stopped","step":(\d+)', process.stdout.read())
    Result(process, status=None)
    assert tiny("-x 0 -y 1 -o run").of("start", "first_step") == [int(step)]


@pytest.mark.parametrize("rename", [2, 3, 6, 8])
@pytest.mark.slow
def test_a_rank_killed_in_a_save(require_tool, tiny, rename):
    flags = "-x 6 -n 2 -nk 1 -z 1 -y 1"
    killer = [require_tool("strace"), "-o", "/dev/null", "-e", f"inject=/^rename:signal=KILL:when={rename}"]
    assert tiny(f"{flags} -o several", ranks=2, before=killer, status=None).status != 0
    for folder in ("one", "several"):
        tiny(f"{flags} -o {folder}", ranks=2)
    assert tiny.saved("several", 6) == tiny.saved("one", 6)


def test_ranks_that_share_no_folder_are_warned_and_lose_nothing(tiny):
    flags = "-x 4 -n 2 -nk 1 -o"
    command = [*tiny.command(f"{flags} here", ranks=2), ":", "-n", "1", *tiny.command(f"{flags} there")]
    command[command.index("-n") + 1] = "1"
    result = subprocess.run(command, cwd=tiny.folder, capture_output=True, text=True, timeout=100, check=True)
    assert "here/state_00000004_00001.bin: is not here" in result.stderr
    shutil.copytree(tiny.folder / "there", tiny.folder / "here", dirs_exist_ok=True)
    assert tiny("-x 0 -y 1 -o here").of("start", "first_step") == [4]
    assert "DONE_00000002" in tiny.names("here")


def test_one_of_several_slurm_tasks_can_run_alone(tiny):
    variables = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"}
    assert "add -pn 1" in tiny("-x 1", variables=variables, status=2).stderr
    assert tiny("-x 1 -pn 1", variables=variables).of("start", "ranks") == [1]


# As slurmstepd starts a task: under --pty in a session of its own, and with its own id in the environment.
TASK = ["sh", "-c", 'export SLURM_TASK_PID=$$; exec "$@"', "sh"]
SCRIPT = ["sh", "-c", '"$@"; exit', "sh"]
OWN_GROUP = ["timeout", "99"]  # which a shell with a terminal gives each command
PTY_SHELL = ["setsid", "--wait", *TASK, *SCRIPT, *OWN_GROUP]
STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "4000"}
PMI = {"PMI_RANK": "0", "PMI_SIZE": "4"}


@pytest.mark.parametrize(
    ("before", "variables", "ranks"),
    [
        pytest.param(PTY_SHELL, {}, 1, id="typed in srun --pty bash"),
        pytest.param(PTY_SHELL, PMI, 1, id="the same with --mpi=pmi2"),
        pytest.param([*PTY_SHELL, "setsid", "--wait"], {}, 1, id="in tmux there"),
        pytest.param([*TASK, "bash", "./slurm_script"], PMI, 1, id="sbatch from there"),
        pytest.param([*PTY_SHELL, *TASK], {}, 4, id="srun from there"),
        pytest.param([*TASK, "bash", "./slurm_script", *TASK], {}, 4, id="srun in a batch script"),
        pytest.param(PTY_SHELL, PMI | {"PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}, 2, id="MPICH from there"),
        pytest.param(PTY_SHELL, {"OMPI_COMM_WORLD_SIZE": "2"}, 2, id="Open MPI from there"),
        pytest.param([*TASK, *SCRIPT, *OWN_GROUP], {}, 4, id="srun of a script"),
        pytest.param(["setsid", "--wait", *TASK, *SCRIPT], {}, 4, id="srun --pty of a script"),
    ],
)
def test_a_command_in_a_slurm_shell_is_no_rank(tiny, before, variables, ranks):
    (tiny.folder / "slurm_script").write_text('"$@"; exit\n')
    error = tiny(f"-d {B * T + 1}", before=before, variables=STEP | variables, status=2).stderr
    assert f"multiple of the {ranks * B * T} in a batch" in error


def test_an_mpicc_without_its_header_is_left_out(tmp_path):
    command = ["make", "--dry-run", "train_gpt2", f"BUILD={tmp_path}"]
    for variables, source in (({}, "mpi.c"), ({"OMPI_CPPFLAGS": "-I."}, "mpi_absent.c")):
        assert f"llmc/ranks/{source}" in subprocess.check_output(
            command, cwd=ROOT, env=os.environ | variables, text=True
        )


@pytest.mark.slow
def test_a_rank_that_stalls_ends_the_job(tiny):
    process = tiny.start("-x 1000000 --timeout 8", ranks=2)
    wait_for_step(process, 2)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(children[-1]), signal.SIGSTOP)
    process.stdout.read()
    assert "gave up after 8 s of waiting for the other ranks" in Result(process, 1).stderr


def test_ranks_with_different_jobs_are_refused(tiny):
    command = [*tiny.command("-x 2", ranks=2), ":", "-n", "1", *tiny.command("-x 3")]
    result = subprocess.run(command, cwd=tiny.folder, capture_output=True, text=True, timeout=100)
    assert (result.returncode, "do not all have the same job" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-pi fs -pn 2 -pr 2 -pf meet", "-pr 2 -pn 2: ranks count from 0"),
        ("-pi fs -pn 2", "-pi fs: needs a folder"),
        ("-pi tcp -pn 2", '-ps "": -pi tcp needs the IPv4 address'),
        ("-pi tcp -pn 2 -ps 0.0.0.0", "needs the IPv4 address"),
        ("-pi fs -pn 2 -pf meet --collectives rccl", "is for GPUs"),
        ("-pi fs -pn 2 -pf meet -d 16", "multiple of the 32 in a batch for each rank"),
    ],
)
def test_flags_that_cannot_work(tiny, flags, message):
    assert message in tiny(flags, status=2).stderr


def test_the_cpu_needs_mpirun(tiny):
    error = tiny("-pi fs -pn 2 -pf meet", status=2).stderr
    assert "Start the ranks with mpirun" in error


@pytest.mark.slow
def test_without_mpi_it_builds_and_says_what_is_missing(make, tiny):
    trainer = make("build/no-mpi/train_gpt2", BUILD="build/no-mpi", MPICC="", CFLAGS="-O0")
    assert "libmpi" not in subprocess.check_output(["ldd", trainer], text=True)
    assert tiny("-x 2", trainer=trainer).losses == pytest.approx(tiny("-x 2").losses)
    assert "built without it" in tiny("-x 2", ranks=2, trainer=trainer, status=2).stderr


# ---- RCCL


@pytest.fixture
def gpu(make, tiny):
    """Starts one rank under the emulator, with the stand-in RCCL."""
    library = {"LD_LIBRARY_PATH": str(make("build/rccl/librccl.so.1").parent), "LLMHIP_SKIP_SELF_TEST": "1"}
    started = []

    def start(flags, ranks=1, trainer=None, **variables):
        trainer = trainer or make("build/train_gpt2emu")
        started.append(tiny.start(flags, library | variables, ranks=ranks, trainer=trainer))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def meeting(port):
    return {"fs": "-pi fs -pf meet", "tcp": f"-pi tcp -ps 127.0.0.1 --port {port}"}


def job(gpu, flags, count, status=0, **variables):
    processes = [gpu(f"{flags} -pn {count} -pr {rank}", **variables) for rank in reversed(range(count))]
    first, *others = (Result(process, status) for process in reversed(processes))
    assert not any(other.events for other in others)
    return first


@pytest.mark.parametrize("timing", ["early", "late"])
@pytest.mark.parametrize(
    ("way", "count", "flags"), [("fs", 2, ""), ("tcp", 3, "-z 1"), ("fs", 3, "-z 1 --optimizer muon -sg 9")]
)
def test_rccl_ranks_match_one_process(gpu, tiny, meeting, way, count, flags, timing):
    flags += f" -a 1 -x 2 -m 1 -d {2 * count * B * T}"
    several = job(
        gpu, f"{flags} {meeting[way]} --precision fp32 -o several", count, LLMHIP_STAND_IN_RCCL=timing
    )
    assert_same_run(tiny, tiny(f"{flags} -b {count * B} -o one"), several, 2)
    assert not list(tiny.folder.glob("meet/*"))


def test_in_bf16_zero_changes_nothing(gpu, tiny, meeting):
    plain, sharded = (job(gpu, f"-x 3 {meeting['fs']} -z {zero} -n 3 -o {zero}", 2) for zero in (0, 1))
    assert sharded.losses == pytest.approx(plain.losses, rel=1e-4)
    assert Result(gpu("-x 3 -z 1 --collectives rccl", ranks=2)).losses == sharded.losses  # met through MPI


def test_slurm_gives_the_ranks_their_numbers(gpu, meeting):
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "77"}
    ranks = [gpu(f"-x 1 {meeting['tcp']}", **slurm, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    assert [Result(rank).of("start", "ranks") for rank in ranks] == [[2], []]
    assert Result(gpu("-x 1", SLURM_NTASKS="8", SLURM_PROCID="0")).of("start", "ranks") == [
        1
    ]  # a batch script


@pytest.mark.parametrize("zero", [0, 1])
def test_each_layer_is_sent_while_the_next_is_computed(gpu, tiny, meeting, zero):
    flags = f"-x 1 -d {4 * B * T} --slice {B} -z {zero} {meeting['fs']} -pn 2"  # two passes
    early = {"LLMHIP_STAND_IN_RCCL": "early"}
    for rank in (gpu(f"{flags} -pr 0", **early, LLMHIP_EMU_COUNTS="order"), gpu(f"{flags} -pr 1", **early)):
        Result(rank)
    launches = [json.loads(line) for line in (tiny.folder / "order").read_text().splitlines()]
    marks = {
        "ncclAllReduce": "s",
        "ncclReduce": "s",
        "ncclBroadcast": "b",
        "cross_entropy": "L",
        "embedding_backward": "E",
        "attention_query_gradient": "A",
        "adamw": "U",
    }
    story = "".join(mark for launch in launches for name, mark in marks.items() if name in launch["kernel"])
    assert re.sub(r"(.)\1+", r"\1", story) == "sLAE" + "LsAsAsEs" + ("Ubs" if zero else "Us")

    C, unused_positions = TINY.channels, TINY.context - T
    parameters = (TINY.padded_vocab + TINY.context) * C + TINY.layers * (12 * C * C + 13 * C) + 2 * C
    sent = sum(launch["bytes"] for launch in launches if launch["kernel"].startswith("nccl"))
    assert 0 < sent - 4 * (parameters - unused_positions * C) - 2 * zero * parameters < 100


@pytest.mark.parametrize(
    ("wait", "hiding", "showing"),
    [
        ("make_wait(side_streams[queue], context.stream);", "late", "early"),
        ("make_wait(context.stream, side_streams[queue]);", "early", "late"),
    ],
)
def test_a_missing_wait_between_the_streams_would_be_seen(gpu, tiny, meeting, plant, wait, hiding, showing):
    """Only the timing differs between the two runs. The first collective compares the ranks' jobs."""
    trainer = plant("train_gpt2emu", "gfx1100", "backend.hip", wait, "")
    flags = f"-a 1 -x 2 --precision fp32 {meeting['fs']} --timeout 20"
    hidden = job(gpu, flags, 2, trainer=trainer, LLMHIP_STAND_IN_RCCL=hiding)
    assert hidden.losses == pytest.approx(tiny("-a 1 -x 2 -b 4").losses, rel=1e-6)
    shown = job(gpu, flags, 2, status=1, trainer=trainer, LLMHIP_STAND_IN_RCCL=showing)
    assert shown.stderr.startswith("error: rank 0: the ranks do not all have the same job.")


@pytest.mark.parametrize("way", ["fs", "tcp"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_starts(gpu, meeting, way, rank):
    error = Result(gpu(f"{meeting[way]} -pn 2 -pr {rank} --timeout 1"), 1).stderr
    assert f"rank {rank}: gave up after 1 s of waiting for rank {1 - rank} at " in error


def test_stale_rendezvous_files_fool_no_one(gpu, tiny, meeting):
    flags = f"-x 1 {meeting['fs']}"
    for rank in (1, 0, 1):  # each finds what the one before it left
        assert "gave up" in Result(gpu(f"{flags} -pn 2 -pr {rank} --timeout 1"), 1).stderr
    assert len(list(tiny.folder.glob("meet/*"))) == 2
    assert len(job(gpu, flags, 2).losses) == 1


@pytest.mark.slow
def test_a_rank_that_dies(gpu, meeting):
    first, second = (gpu(f"-x 1000000 {meeting['fs']} -pn 2 -pr {rank} --timeout 8") for rank in (0, 1))
    wait_for_step(first, 1)
    second.kill()
    first.stdout.read()
    assert "gave up after 8 s of waiting for the other ranks" in Result(first, 1).stderr


def test_a_signal_to_one_rank_saves_them_all(gpu, tiny, meeting):
    first, second = (gpu(f"-x 1000000 {meeting['fs']} -pn 2 -pr {rank} -z 1 -o run") for rank in (0, 1))
    wait_for_step(first, 1)
    second.terminate()
    (step,) = re.findall(r'"stopped","step":(\d+)', first.stdout.read())
    assert (first.wait(), second.wait()) == (143, 143)
    assert tiny("-x 0 -y 1 -o run").of("start", "first_step") == [int(step)]


def connect(address, port):
    for _ in range(600):
        try:
            return socket.create_connection((address, port))
        except ConnectionRefusedError:
            time.sleep(0.05)
    pytest.fail("rank 0 never listened")


def test_tcp_serves_only_its_address_and_its_job(gpu, meeting, port):
    flags = f"-x 1 {meeting['tcp']} -pn 2"
    first = gpu(f"{flags} -pr 0", LLMHIP_JOB_KEY="ours")
    with connect("127.0.0.1", port) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 8)
        assert set(stranger.recv(1000)[8:]) == {0}
    listening = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    assert [row[1] for row in listening if row[1].endswith(f":{port:04X}") and row[3] == "0A"] == [
        f"0100007F:{port:04X}"
    ]
    for other_flags, key in (("-l 0.5", "ours"), ("", "theirs")):
        assert (
            "belongs to another job"
            in Result(gpu(f"{flags} -pr 1 {other_flags}", LLMHIP_JOB_KEY=key), 1).stderr
        )
    with connect("127.0.0.1", port):  # and says nothing
        Result(gpu(f"{flags} -pr 1", LLMHIP_JOB_KEY="ours"))
    assert Result(first).stderr.count("refused a connection") == 4


@pytest.mark.parametrize(
    ("fault", "status", "phrases"),
    [
        ("ncclCommInitRank=2", 3, ["RCCL: ncclCommInitRank: ", "--shm-size", "NCCL_SOCKET_IFNAME"]),
        ("ncclCommInitRank=5", 3, ["two ranks are on one GPU"]),
        ("ncclGroupEnd=1", 3, ["RCCL: ncclGroupEnd: ", "no code for this card", "--collectives mpi"]),
        ("ncclAllReduce=3", 3, ["a bug in llmhip or in the library"]),
        ("ncclCommGetAsyncError=6", 1, ["RCCL: a collective: ", "Another rank has ended"]),
    ],
)
def test_rccls_own_failures_are_explained(gpu, meeting, fault, status, phrases):
    error = job(gpu, f"-x 1 {meeting['fs']}", 2, status, LLMHIP_STAND_IN_RCCL=fault).stderr
    assert [phrase for phrase in phrases if phrase not in error] == []


def test_rccls_log_goes_to_standard_error(gpu, meeting):
    ranks = [gpu(f"-x 1 {meeting['fs']} -pn 2 -pr {rank}", NCCL_DEBUG="INFO") for rank in (0, 1)]
    assert [Result(rank).stderr for rank in ranks] == ["NCCL INFO rank 0\n", "NCCL INFO rank 1\n"]


def test_without_rccl(gpu, tiny, meeting):
    (tiny.folder / "librccl.so.1").touch()  # found before any real one
    error = Result(gpu(f"{meeting['fs']} -pn 2", LD_LIBRARY_PATH=str(tiny.folder)), 3).stderr
    assert "Several GPUs need RCCL: install ROCm's rccl package" in error


def test_our_declarations_are_nccl_hs(require_tool, tmp_path):
    folder = os.environ.get("NCCL_INCLUDE") or unavailable("NCCL_INCLUDE does not name the folder of nccl.h")
    command = [require_tool("nvcc"), "-std=c++17", f"-I{folder}", f"-I{ROOT}", "-c", "-o", tmp_path / "out.o"]
    result = subprocess.run(
        [*command, ROOT / "tests/trainer/nccl_declarations.cpp"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
