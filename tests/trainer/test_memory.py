"""The memory plan: it tells the truth, it makes a job fit, and fitting changes nothing that is learned."""

import json
import os
import re
import subprocess

import numpy as np
import pytest

from llmhip._formats.model import Config
from llmhip._formats.model_file import read_model, write_model
from llmhip._formats.shards import write_shard
from llmhip._parity.synthetic import random_model, random_tokens
from llmhip._trainer import read_debug_state
from tests.conftest import ROOT, slow_except
from tests.support.adapters import random_records, write_records
from tests.support.helpers import train

MIB, GIB = 2**20, 2**30
SMALL = Config(layers=3, channels=32, heads=2, vocab=300, context=40)
LEANEST = ["--slice", 1, "--head-chunk", 128, "-r", 3]


@pytest.fixture
def run(make, tmp_path):
    write_shard(tmp_path / "data.bin", random_tokens(SMALL.vocab, 2000))
    write_model(tmp_path / "model.bin", random_model(SMALL), "bf16")

    def start(*flags, trainer="train_gpt2", **variables):
        command = [make(f"build/{trainer}"), *map(str, flags)]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )

    return start


@pytest.fixture
def plan(run):
    def ask(*flags, **settings):
        result = run("--plan", "--json", *flags, **settings)
        answer = json.loads(result.stdout)
        assert result.returncode == (0 if answer["fits"] else 3)
        return answer

    return ask


@pytest.fixture
def stand_in(make):
    runtime = make("build/stand_in/libamdhip64.so").parent
    return {"trainer": "train_gpt2amd", "LD_LIBRARY_PATH": str(runtime), "LLMHIP_SKIP_SELF_TEST": "1"}


@pytest.fixture
def spy(tmp_path):
    source, library = ROOT / "tests/trainer/allocation_spy.c", tmp_path / "spy.so"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def test_gpt2_124m_takes_little_for_activations(plan):
    flags = ["-e", "d12", "-b", 4, "-t", 1024, "--memory", "24GiB"]
    usual = plan(*flags)
    assert (usual["precision"], usual["slice"], usual["host_bytes"]) == ("bf16", 4, 0)
    assert usual["activation_bytes"] <= 1300 * MIB
    assert usual["total_bytes"] - usual["activation_bytes"] == 124_475_904 * (2 + 4 * 4)
    assert plan(*flags, "--head-chunk", 128, "-r", 3)["activation_bytes"] <= 400 * MIB


@pytest.mark.parametrize(("model", "gib", "offload"), [("d12", 4, False), ("d48", 12, True)])
def test_a_batch_of_64_fits_a_small_card(plan, model, gib, offload):
    answer = plan("-e", model, "-b", 64, "-t", 1024, "--memory", f"{gib}GiB")
    assert answer["fits"]
    assert answer["total_bytes"] + answer["headroom_bytes"] <= gib * GIB
    assert (answer["host_bytes"] > 0) == offload


def test_memory_is_linear_in_the_context(plan):
    flags = ["-e", "d12,context=8192", "-b", 1, "--head-chunk", 1024, "--memory", "1TiB"]
    totals = [plan(*flags, "-t", T)["total_bytes"] for T in (2048, 4096, 6144, 8192)]
    assert len(set(np.diff(totals))) == 1


def test_choices_are_made_in_order(plan):
    flags = ["-e", "d12", "-b", 4, "-t", 1024]
    seen, size = [], 4000 * MIB
    while (answer := plan(*flags, "--memory", f"{size}B"))["fits"] and not answer["offload"]:
        seen.append((answer["slice"], answer["head_chunk"], answer["recompute"]))
        size = (answer["total_bytes"] - 1) * 16 // 15  # just too little, after the headroom
    assert seen[:6] == [(4, 2048, 1), (2, 2048, 1), *((1, rows, 1) for rows in (1024, 512, 256, 128))]
    levels = [level for _, _, level in seen[6:]]
    assert levels == sorted(levels)
    assert (levels[0], seen[-1]) == (2, (1, 128, 3))
    assert seen[6 + levels.index(3)][1] > 128  # recomputing gave room back to the head
    assert answer["fits"]


@pytest.mark.parametrize("gib", [10, 12, 15])
def test_no_more_blocks_are_recomputed_than_must_be(plan, gib):
    llama_8b = (
        "layers=32,channels=4096,heads=32,kv_heads=8,mlp=14336,gated=1,vocab=128256,context=8192,rope=5e5"
    )
    flags = ["-e", llama_8b, "-b", 1, "-t", 4096, "--lora", 16, "--base-bits", 4, "--memory", f"{gib}GiB"]
    answer = plan(*flags)
    assert answer["recompute"] == 3
    pins = ["-r", 3, "--slice", 1, "--head-chunk", answer["head_chunk"], "--offload", 0, "--stream-blocks", 0]
    same, more = (plan(*flags, *pins, "--keep-blocks", answer["kept_blocks"] + extra) for extra in (0, 1))
    assert (same["total_bytes"], more["fits"]) == (answer["total_bytes"], False)
    assert answer["kept_blocks"] > 0


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        ("cpu", []),
        ("cpu", [*LEANEST, "--keep-blocks", 1]),
        ("cpu", LEANEST),
        ("gpu", []),
        ("gpu", ["--offload", 1, "--optimizer", "muon"]),
        ("gpu", ["--memory", "2MiB"]),
        ("cpu", ["--lora", 4, "--base-bits", 4, "--optimizer", "adamw8"]),
        ("gpu", ["--lora", 16, "--base-bits", 4, "--optimizer", "adamw8", "--offload", 2, "-r", 3]),
        ("gpu", ["--lora", 4, "--base-bits", 4, "--stream-blocks", 3]),
        (
            "gpu",
            ["--lora", 4, "-e", "layers=9,channels=512,heads=8,vocab=300,context=40", "--memory", "64MiB"],
        ),
    ],
)
def test_the_plan_is_what_the_run_allocates(run, stand_in, spy, device, flags):
    settings = {"LD_PRELOAD": str(spy), **(stand_in if device == "gpu" else {})}
    flags = [
        "-e",
        "model.bin",
        "-i",
        "data.bin",
        "-b",
        8,
        "-x",
        2,
        "-s",
        0,
        "--device",
        device,
        "--json",
        *flags,
    ]
    dry = run(*flags, "--plan", **settings)
    assert (dry.returncode, dry.stderr) == (0, "")
    answer, allocations = json.loads(dry.stdout), run(*flags, **settings).stderr.splitlines()
    uploads = [f"pinned {16 * MIB}"] * (device == "gpu")  # the buffer that batches pass through
    offloaded = [f"pinned {answer['host_bytes']}"] * (answer["host_bytes"] > 0)
    assert allocations == [f"{device} {answer['total_bytes']}", *offloaded, *uploads]


@pytest.mark.parametrize("flags", ["", "-z 1 --optimizer muon"])
def test_the_plan_for_three_ranks_is_what_the_fullest_allocates(tiny, require_tool, spy, flags):
    require_tool("mpirun")
    flags += " -e layers=7,channels=200,heads=2,vocab=257,context=8 --lora 4 --base-bits 4 --device cpu -x 1"

    def plan(more):
        return json.loads(subprocess.check_output(tiny.command(f"{flags} --plan -pn 3 {more}")))

    cap = f"--memory {plan('-r 3 --slice 1')['total_bytes'] * 16 // 15 - 2**18}B"
    answer = plan(cap)
    assert answer["sharded_blocks"] > 0
    allocations = tiny(f"{flags} {cap}", ranks=3, before=["env", f"LD_PRELOAD={spy}"]).stderr
    sizes = sorted(map(int, re.findall(r"cpu (\d+)", allocations)))[-3:]  # MPI makes small ones
    assert sizes[2] == answer["total_bytes"]
    assert (sizes[0] == sizes[2]) == ("-z" not in flags)


@pytest.fixture
def learned(make, run, tmp_path, monkeypatch):
    """The losses, samples, first gradients and final weights of a short run."""
    monkeypatch.setenv("LLMHIP_EMU_ARCH", "gfx942")

    def learn(target, *flags):
        folder = f"run{len(list(tmp_path.glob('run*')))}"
        flags = ["-e", "model.bin", "-i", "data.bin", "-j", "data.bin", "-b", 4, "-d", 320, "-x", 2, *flags]
        flags += ["-m", 1, "-g", 5, "-l", 1e-3, "-c", 0.1, "-o", folder, "--dump-state", f"{folder}/state"]
        trainer = make("train_gpt2" if target == "cpu" else "train_gpt2emu")
        events = train(trainer, *flags, "--precision", "bf16" if target == "bf16" else "fp32", cwd=tmp_path)
        state = read_debug_state(tmp_path / folder / "state", SMALL)
        weights = read_model(tmp_path / folder / "model_00000002.bin").weights
        return {
            "losses": np.array([event["loss"] for event in events if "loss" in event]),
            "sample": np.array(next(event["tokens"] for event in events if "tokens" in event)),
            "logits": state.logits,
            "weights": np.concatenate(
                [weights[name].astype(float).ravel() for name in weights if name[:4] != "qkvb"]
            ),
            **state.gradients,
        }

    return learn


def assert_same(lean, plain, tolerance):
    for name, expected in plain.items():
        assert np.linalg.norm(lean[name] - expected) <= tolerance * np.linalg.norm(expected), name


@pytest.mark.parametrize("target", ["cpu", "fp32", "bf16"])
def test_slices_and_chunks_change_only_the_order_of_sums(learned, target):
    plain = learned(target)
    for flags in (["--slice", 2], ["--head-chunk", 48], ["--slice", 1, "--head-chunk", 7, "-r", 3]):
        assert_same(learned(target, *flags), plain, 2**-8 if target == "bf16" else 1e-5)


@pytest.mark.parametrize(
    ("job", "tokens"),
    [
        ("-d 524288 --memory 192GiB", 32768),
        ("-d 53248 --memory 192GiB", 53248),  # 13 batches are one pass, and not 8 and 5
        ("-d 77824 --memory 192GiB", 40960),
        ("-d 16384 --memory 192GiB", 16384),
        ("-d 524288 --memory 8GiB", 20480),
        ("-d 524288 --memory 4GiB", 4096),
        ("-d 524288 --memory 192GiB --device cpu", 4096),
    ],
)
def test_a_gpu_merges_a_steps_batches_as_far_as_memory_allows(plan, job, tokens):
    answer = plan("-e", "d12", "-b", 4, "-t", 1024, *job.split())
    assert (answer["tokens_per_pass"], answer["recompute"]) == (tokens, 1)


@pytest.mark.parametrize(("trainer", "merging"), [("train_gpt2", "--slice 6"), ("train_gpt2emu", "")])
@pytest.mark.parametrize("data", ["train_*.bin", "records.bin"])
def test_merged_batches_have_the_same_data_and_loss(make, tiny, trainer, merging, data):
    """Seven batches a step cross the ends of shards and of passes, and make uneven passes of three."""
    write_records(tiny.folder / "records.bin", random_records([3, 9, 4, 4, 7, 4, 2, 6, 5] * 5))
    flags, trainer = f"-i {data} -d 112 -x 5 -m 5 -v 2 --precision fp32 -y 1", make(f"build/{trainer}")
    apart, merged = (
        tiny(f"{flags} {how}", trainer=trainer) for how in ("--slice 2 -o apart", f"{merging} -o merged")
    )
    assert merged.of("start", "total_bytes") > apart.of("start", "total_bytes")
    for key in (("step", "loss"), ("step", "norm"), ("val", "loss")):
        assert merged.of(*key) == pytest.approx(apart.of(*key), rel=1e-5)
    tiny(f"{flags} {merging} -o resumed --stop-at 2", trainer=trainer)
    assert tiny(f"{flags} {merging} -o resumed", trainer=trainer).losses == merged.losses[2:]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("target", slow_except(["cpu", "fp32", "bf16"], "cpu", "bf16"))
def test_recomputing_and_offloading_change_no_bit(learned, target, optimizer):
    plain = learned(target, "--optimizer", optimizer, "-r", 0)
    for flags in (["-r", 2], ["-r", 3], *[["--offload", 1], ["--offload", 2]] * (target != "cpu")):
        lean = learned(target, "--optimizer", optimizer, *flags)
        if flags == ["-r", 3] and target == "bf16":  # a sample without a cache goes through other kernels
            lean["sample"] = plain["sample"]
        assert_same(lean, plain, 0)


def test_a_run_says_how_it_was_fitted(run, plan):
    flags = ["-e", "model.bin", "-i", "data.bin", "-b", 8, "-x", 1, "-s", 0, "--device", "cpu"]
    assert "To fit" not in run(*flags).stdout
    result = run(*flags, "--memory", f"{plan(*flags)['total_bytes']}B")
    assert re.search(r"^To fit in memory.*\n  --slice 4 .* 4 of a batch's 8 sequences$", result.stdout, re.M)
    assert "1 step of 320 tokens, in batches of 8 x 40" in result.stdout


def test_a_refused_allocation_is_planned_again(run, stand_in):
    flags = ["-e", "model.bin", "-i", "data.bin", "-b", 8, "-x", 1, "-s", 0, "--json"]
    sizes = []
    for faults in ("", "hipMalloc:1:2"):
        result = run(*flags, LLMHIP_STAND_IN_FAULTS=faults, **stand_in)
        assert result.returncode == 0, result.stderr
        sizes.append(int(re.search(r'"total_bytes":(\d+)', result.stdout)[1]))
    assert sizes[1] <= 0.9 * sizes[0]
    assert "To fit in memory" in result.stdout


def test_when_nothing_fits_every_way_out_works_and_is_the_largest(run, plan):
    flags = ["-e", "d12,context=8192", "-b", 1, "-t", 8192, "--memory", "1GiB"]
    error = run("--plan", *flags).stderr
    need = plan(*flags)["total_bytes"]
    assert f"needs at least {-(-need // MIB)} MiB on a GPU of that size, which has 1024 MiB free" in error
    T = int(re.search(r"longest context that fits is -t (\d+)", error)[1])
    assert [plan(*flags, "-t", t)["fits"] for t in (T, T + 1)] == [True, False]
    most, has = map(
        int, re.search(r"up to about (\d+)M parameters fits. This one has (\d+)M", error).groups()
    )
    layer = 12 * 768**2 / 1e6  # in millions
    L = 12 - round((has - most) / layer)
    assert has == 130  # 124M, and 7,168 more positions
    assert [plan(*flags, "-e", f"d12,context=8192,layers={n}")["fits"] for n in (L, L + 1)] == [True, False]
    assert "The largest GPT-2 that fits is d36." in run("--plan", "-e", "d48", "--memory", "8GiB").stderr
    assert "It fits without --slice" in run("--plan", "-e", "d48", "--memory", "12GiB", "--offload", 0).stderr


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "files",
    [
        {"proc/meminfo": "MemTotal: 99999999 kB\nMemAvailable: 716800 kB\n"},
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": f"{1000 * MIB}\n",
            "sys/fs/cgroup/pod/memory.current": f"{500 * MIB}\n",
            "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {150 * MIB}\nactive_file {50 * MIB}\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{800 * MIB}\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{100 * MIB}\n",
        },
    ],
    ids=["machine", "cgroup2", "cgroup1"],
)
def test_the_cpu_respects_its_container(run, tmp_path, files):
    write_files(tmp_path / "root", {"proc/meminfo": "MemAvailable: 99999999 kB\n"} | files)
    result = run("-e", "d12", "-i", "data.bin", "-t", 64, "-o", "out", LLMHIP_SYSROOT=str(tmp_path / "root"))
    assert result.returncode == 3
    assert "which has 700 MiB free" in result.stderr
    assert not (tmp_path / "out").exists()


def test_threads_follow_the_containers_quota(plan, tmp_path):
    write_files(tmp_path, {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"})
    assert plan(LLMHIP_SYSROOT=str(tmp_path))["device"].endswith(", 1 thread)")


def test_offloading_needs_room_on_the_host(run, stand_in, tmp_path):
    write_files(tmp_path, {"proc/meminfo": "MemAvailable: 8388608 kB\n"})
    result = run(
        "--plan",
        "-e",
        "d48",
        LLMHIP_SYSROOT=str(tmp_path),
        LLMHIP_STAND_IN_DEVICES="memory=12288",
        **stand_in,
    )
    assert result.returncode == 3
    assert "takes 17827 MiB there, but only 7168 can be spared" in result.stderr


def test_streaming_needs_room_on_the_host_and_more_gpus_need_less(run, stand_in, tmp_path):
    write_files(tmp_path, {"proc/meminfo": f"MemAvailable: {GIB // 1024} kB\n"})
    machine = {"LLMHIP_SYSROOT": str(tmp_path), "LLMHIP_STAND_IN_DEVICES": "memory=2048", **stand_in}
    flags = ["--plan", "-e", "d48", "--lora", 4, "-t", 128]
    error = run(*flags, **machine).stderr
    assert re.search(r"in host memory takes 1\d{3} MiB there, but only 896 can be spared", error)
    gpus = int(re.search(r"It fits (\d) such GPUs", error)[1])
    assert [run(*flags, "-pn", count, **machine).returncode for count in (gpus - 1, gpus)] == [3, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "8"], "--memory 8: expected a size with its unit"),
        (["--memory", "-1GiB"], "expected a size"),
        (["--memory", "nanGiB"], "expected a size"),
        (["--slice", 3], "--slice 3: must divide the 16 sequences"),
        (["--offload", 1], "this run is on the CPU"),
    ],
)
def test_bad_flags(run, flags, message):
    result = run(*flags)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("text", "size"), [("8GiB", 8 * GIB), ("1.5 gib", 3 * GIB // 2), ("12GB", 12e9), ("500M", 500 * MIB)]
)
def test_sizes(plan, text, size):
    assert plan("--memory", text)["free_bytes"] == size


@pytest.mark.parametrize("job", ["-e d12", "-e d48 --lora 4"])
def test_an_integrated_gpu_gains_nothing_by_offloading(plan, stand_in, job):
    for integrated, fits in ((0, True), (1, False)):
        card = f"memory=1500,integrated={integrated}"
        assert plan(*job.split(), LLMHIP_STAND_IN_DEVICES=card, **stand_in)["fits"] == fits


@pytest.mark.parametrize(
    ("integrated", "host", "vram", "free"),
    [(1, 100, 1, 62), (1, 20, 1, 20), (1, 20, 49, 48), (0, 20, 1, 62)],
    ids=["the total", "the host", "set aside by the firmware", "discrete"],
)
def test_the_plan_takes_only_memory_that_exists(plan, stand_in, tmp_path, integrated, host, vram, free):
    files = {"proc/meminfo": f"MemAvailable: {host * MIB} kB\n"}
    for name, size in (("total", vram), ("used", 1)):
        files[f"sys/bus/pci/devices/0000:03:00.0/mem_info_vram_{name}"] = f"{size * GIB}\n"
    write_files(tmp_path, files)
    card = f"memory={62 * 1024},imagined={58 * 1024},integrated={integrated}"
    answer = plan(LLMHIP_SYSROOT=str(tmp_path), LLMHIP_STAND_IN_DEVICES=card, **stand_in)
    assert answer["free_bytes"] == free * GIB


def test_any_card_can_be_asked_about_beside_an_unusable_one(plan, stand_in):
    assert plan("-e", "d12", "--memory", "8GiB", LLMHIP_STAND_IN_DEVICES="target=gfx1030", **stand_in)["fits"]
