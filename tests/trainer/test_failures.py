"""What goes wrong on users' machines, replayed against the real binaries.

The AMD binary loads the stand-in runtime, whose launches are checked but compute nothing.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llmhip._train.launch import Launcher
from tests.conftest import ROOT
from tests.diagnose.machines import NODES, Machine

SHORT_RUN = ["-x", "3", "-b", "1", "-t", "8", "-m", "0", "-s", "0"]
GPU_VARIABLES = re.compile(r"LLMHIP_|HSA_|.*_VISIBLE_DEVICES")
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
# Root would open any file.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "machine")


@pytest.fixture
def run(machine, tmp_path):
    def start(binary, *flags, **variables):
        environment = {name: value for name, value in os.environ.items() if not GPU_VARIABLES.match(name)}
        environment |= {"LLMHIP_SYSROOT": str(machine.root), **variables}
        program = shutil.copy(
            binary, tempfile.mkdtemp(dir=tmp_path)
        )  # out of a home folder that may not be root's
        command = [*UNPRIVILEGED, program, *SHORT_RUN, *flags]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert "HIP stand-in:" not in result.stderr
        return result

    return start


@pytest.fixture
def amd(make, run, tmp_path):
    trainer = make("build/train_gpt2amd")
    runtime = shutil.copytree(make("build/stand_in/libamdhip64.so").parent, tmp_path / "runtime")

    def start(*flags, gpus="target=gfx1100", faults="", binary=trainer, **variables):
        stand_in = {"LLMHIP_STAND_IN_DEVICES": gpus, "LLMHIP_STAND_IN_FAULTS": faults}
        settings = {"LD_LIBRARY_PATH": str(runtime), "LLMHIP_SKIP_SELF_TEST": "1", **stand_in, **variables}
        return run(binary, *flags, **settings)

    return start


def objects(vendor, without):
    """Those of a trainer, but for one file of llmc/gpu."""
    names = [
        path.relative_to(ROOT).with_suffix(".o") for path in ROOT.glob("llmc/**/*.c") if path.stem != "absent"
    ]
    host = [ROOT / "build/host" / name for name in ("train_gpt2.o", "builtin_text.o", *names)]
    kernels = [
        ROOT / f"build/{vendor}/{path.stem}.o" for path in ROOT.glob("llmc/gpu/*.hip") if path.stem != without
    ]
    mpi = (ROOT / "build/mpi.command").read_text().split()
    return [*filter(Path.exists, host), *kernels, *mpi]  # some host code is for other CPUs


def assert_stops(result, *phrases):
    assert result.returncode == 3, result.stdout + result.stderr
    for phrase in (*phrases, "--device cpu"):
        assert phrase in result.stderr
    assert "total average" not in result.stdout


def assert_trains_on(result, device):
    assert result.returncode == 0, result.stderr
    assert f"device: {device}" in result.stdout
    assert "step    3/3" in result.stdout


# ---- The runtime has no GPU


@pytest.mark.parametrize("other_device", [False, True])
def test_no_gpu_is_one_line_and_the_cpu(amd, machine, other_device):
    if other_device:
        machine.add_pci_device("amd", kind=0x040300)  # sound
    result = amd(gpus="", HIP_VISIBLE_DEVICES="", **{OVERRIDE: "left over"})
    assert_trains_on(result, "CPU")
    assert "No GPU was found, so this run uses the CPU.\n" in result.stdout
    assert result.stderr == ""


def test_no_gpu_when_one_was_asked_for(amd):
    assert_stops(amd("--device", "gpu", gpus=""), "No GPU was found")


@pytest.mark.parametrize("path", ["/dev/kfd", "/dev/dri/renderD129"])
@pytest.mark.parametrize("container", [False, True])
def test_no_permission(amd, machine, path, container):
    machine.add_gpu("gfx1100")
    machine.add_gpu("gfx1100")
    device = machine.root / path[1:]
    device.chmod(0)
    if container:
        machine.write(".dockerenv")
    fix = f"--group-add {device.stat().st_gid}," if container else "usermod -aG render,video"
    assert_stops(amd(gpus=""), f"{path}: permission denied", fix)
    assert_trains_on(amd("--device", "cpu", gpus=""), "CPU")


@pytest.mark.parametrize("path", ["/dev/kfd", "/dev/dri/renderD128"])
def test_a_device_not_passed_into_a_container(amd, machine, path):
    machine.add_gpu("gfx1100")
    (machine.root / path[1:]).unlink()
    assert_stops(amd(gpus=""), f"{path}: No such file", "dmesg")
    machine.write("run/.containerenv")
    assert_stops(amd(gpus=""), f"{path} was not passed", "--device /dev/kfd --device /dev/dri")


def test_a_gpu_withheld_by_a_cgroup(amd, machine):
    machine.add_gpu("gfx1100")
    (machine.root / NODES / "1/properties").chmod(0)
    assert_stops(amd(gpus=""), "not passed into this container or job")


def test_wsl2(amd, machine):
    machine.write("dev/dxg")
    assert_stops(amd(gpus=""), "WSL2", "WSL build of ROCm")
    assert_trains_on(amd(), "Stand-in GPU")


def test_wsl2s_runtime_is_sent_to_librocdxg_only_if_that_is_there(amd, machine, tmp_path):
    source = """#include <stdio.h>
    #include <stdlib.h>
    __attribute__((destructor)) static void tell(void) {
        printf("[%s]", getenv("HSA_ENABLE_DXG_DETECTION") ?: "");
    }"""
    spy = tmp_path / "spy.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", spy], input=source, text=True, check=True)
    machine.write("dev/dxg")
    assert amd(LD_PRELOAD=str(spy)).stdout.endswith("[]")
    shutil.copy(spy, tmp_path / "runtime/librocdxg.so")
    assert amd().stdout.endswith("[1]")
    assert amd(HSA_ENABLE_DXG_DETECTION="0").stdout.endswith("[0]")


@pytest.mark.parametrize(
    ("kind", "driver", "phrase"),
    [
        (0x030000, None, "driver is missing"),
        (0x120000, None, "driver is missing"),
        (0x030000, "vfio-pci", "driver is vfio-pci"),
        (0x030000, "amdgpu", "left it out of compute"),
    ],
)
def test_a_card_without_a_compute_driver(amd, machine, kind, driver, phrase):
    machine.add_pci_device("amd", kind=kind, driver=driver)
    assert_stops(amd(gpus=""), phrase, "dmesg")


def test_the_other_vendors_card(amd, machine):
    machine.write("dev/nvidiactl")
    assert_stops(amd(gpus=""), "make train_gpt2cu")


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"HIP_VISIBLE_DEVICES": ""}, 'HIP_VISIBLE_DEVICES="" hides'),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 'CUDA_VISIBLE_DEVICES="-1" hides'),
        ({"ROCR_VISIBLE_DEVICES": "2"}, 'ROCR_VISIBLE_DEVICES="2" hides'),
        ({"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, 'error: HIP_VISIBLE_DEVICES="2" hides'),
        ({"ROCR_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "1"}, "the second counts from 0"),
        ({"HIP_VISIBLE_DEVICES": "%s%n\x1b[2J" + "9" * 999}, r'"%s%n\x1b[2J999'),
    ],
)
def test_variables_that_hide_every_gpu(amd, machine, variables, phrase):
    machine.add_gpu("gfx1100")
    machine.add_gpu("gfx1100")
    assert_stops(amd(gpus="name=A;name=B", **variables), phrase)


@pytest.mark.parametrize(
    ("tree", "target"), [("mi210", "gfx90a"), ("mi308", "gfx942"), ("vega10-old-kernel", "old kernel")]
)
def test_real_topologies(amd, machine, test_data, tree, target):
    machine.unpack(test_data / "kfd" / f"{tree}.tar.gz")
    machine.write("dev/kfd")
    assert_stops(amd(gpus=""), "/dev/dri/renderD128: No such file")
    machine.write("dev/dri/renderD129")
    assert_stops(
        amd(gpus=""), target, "HIP 6.2.0 finds none (hipErrorNoDevice)", "install a ROCm that supports"
    )


# ---- Choosing a GPU that there is code for


@pytest.mark.parametrize("reported", ["gfx1201", "gfx942:sramecc+:xnack-"])
def test_a_target_missing_from_the_binary(amd, reported):
    target = reported.partition(":")[0]
    result = amd(gpus=f"target={reported},name=Card")
    assert_stops(
        result, f"Card is {target}", "only for gfx1100", f"make train_gpt2amd AMDGPU_TARGETS={target}\n"
    )


@pytest.mark.parametrize("target", ["gfx803", "gfx1170", "gfx110", "gfx11000"])
def test_an_undescribed_target_is_not_sent_to_rebuild(amd, target):
    result = amd(gpus=f"target={target},name=Card")
    assert_stops(result, f"Card is {target}, which llmhip has no kernels for")
    assert "make" not in result.stderr


def test_an_undescribed_target_under_an_override(amd, machine):
    machine.add_gpu("gfx1170")
    assert_stops(
        amd(gpus="target=gfx1170", **{OVERRIDE: "11.0.0"}), "gfx1170, which llmhip has no kernels for"
    )


@pytest.mark.parametrize("version", ["60200000", "70000000"])
@pytest.mark.parametrize("first", ["gfx1036", "gfx1030", "gfx1170"])
def test_a_first_gpu_without_code_is_hidden_from_the_runtime(amd, machine, first, version):
    machine.add_gpu(first, bus=18, memory_gib=64)
    machine.add_gpu("gfx1100", bus=3)
    settings = {"gpus": f"target={first},memory=65536;name=Discrete", "LLMHIP_STAND_IN_VERSION": version}
    assert_trains_on(amd(**settings), "Discrete")
    assert_trains_on(amd("--device", "gpu:1", **settings), "Discrete")


def test_a_first_gpu_without_code_that_the_user_keeps_visible(amd, machine):
    machine.add_gpu("gfx1036")
    machine.add_gpu("gfx1100")
    result = amd(gpus="target=gfx1036;name=Discrete", HIP_VISIBLE_DEVICES="0,1")
    assert_stops(result, "hipErrorInvalidDeviceFunction (98)", "leave only this one in HIP_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("gpus", "chosen"),
    [
        ("name=A,integrated=1,memory=65536;name=B", "B"),
        ("name=A;name=B,integrated=1,memory=65536", "A"),
        ("name=A;name=B,target=gfx1030,memory=65536", "A"),
        ("name=A,memory=20480;name=B", "B"),
        ("name=A,memory=24560;name=B", "A"),
        ("name=A,integrated=1", "A"),
    ],
)
def test_the_best_gpu_is_chosen(amd, gpus, chosen):
    assert_trains_on(amd(gpus=gpus), f"{chosen},")


def test_an_integrated_gpu_does_not_stand_in_for_a_card_without_code(amd):
    gpus = "name=Integrated,integrated=1;target=gfx1201"
    assert_stops(amd(gpus=gpus), "AMDGPU_TARGETS=gfx1201")
    assert_trains_on(amd("--device", "gpu:0", gpus=gpus), "Integrated")


def test_a_gpu_number_past_the_last(amd):
    result = amd("--device", "gpu:1", gpus="name=A;name=B", HIP_VISIBLE_DEVICES="1")
    assert_stops(result, 'the last GPU is gpu:0, given HIP_VISIBLE_DEVICES="1"')


@pytest.mark.parametrize("real", ["gfx1030", "gfx1102", "gfx1201", "gfx90a"])
def test_a_harmful_override(amd, machine, real):
    machine.add_gpu(real)
    result = amd(gpus=f"target={real}", **{OVERRIDE: "11.0.0"})
    assert_stops(result, f"{real} pose as gfx1100", f"unset {OVERRIDE}", f"AMDGPU_TARGETS={real}")


@pytest.mark.parametrize("value", ["", "gfx1100", "11.0", "11.0.0.0"])
def test_a_malformed_override(amd, machine, value):
    machine.add_gpu("gfx1100")
    assert_stops(amd(**{OVERRIDE: value}), f'{OVERRIDE}="{value}"', "three numbers")


def test_a_harmless_override_does_not_disguise_the_integrated_gpu(amd, machine):
    machine.add_gpu("gfx1036")
    machine.add_gpu("gfx1101")
    result = amd(gpus="target=gfx1036,memory=65536;target=gfx1101,name=Discrete", **{OVERRIDE: "11.0.0"})
    assert_trains_on(result, "Discrete")


def test_an_override_meant_for_other_programs_is_ignored(amd, machine):
    machine.add_gpu("gfx1100")
    result = amd(**{OVERRIDE: "10.3.0"})
    assert_trains_on(result, "Stand-in GPU")
    assert f"{OVERRIDE}=10.3.0 is ignored" in result.stderr


@pytest.mark.parametrize(("units", "peak"), [(48, 123e12), (42, 103e12), (7, None)])
def test_utilisation_is_of_the_cards_own_peak(amd, units, peak):
    output = amd(gpus=f"units={units}").stdout
    percent, rate = map(float, re.search(r"(\S+)% bf16 MFU \| (\d+) tok/s", output).groups())
    parameters, layers, channels = map(
        int, re.search(r"(\d+) parameters \((\d+) layers, (\d+)", output).groups()
    )
    flops = rate * 6 * (parameters + layers * channels * 8)
    assert percent == pytest.approx(100 * flops / peak if peak else -100, abs=0.051)


@pytest.mark.parametrize("units", [48, 7])
def test_a_profile_gives_each_operations_share_of_the_cards_roofline(amd, units):
    lines = amd("--profile", "--json", gpus=f"units={units}").stdout.splitlines()
    rows = [event for event in map(json.loads, lines) if event["event"] == "profile"]
    shares = [100 * max(row["gflops"] / 123e3, row["gbytes_per_second"] / 960) for row in rows]
    assert rows
    assert [row.get("percent_of_roofline") for row in rows] == (
        pytest.approx(shares, rel=1e-4) if units == 48 else [None] * len(rows)
    )


# ---- Memory


def test_memory_held_by_other_processes(amd, machine):
    machine.add_gpu("gfx1100")
    machine.write("sys/class/kfd/kfd/proc/812/vram_5000", f"{24540 << 20}\n")
    machine.write("sys/class/kfd/kfd/proc/813/vram_5001", f"{1 << 30}\n")  # on another GPU
    machine.write("proc/812/comm", "ollama\x1b\n")
    result = amd(gpus="held=24575")
    assert result.returncode == 3
    assert (
        r"hold 24575 of the 24576 MiB on Stand-in GPU: ollama\x1b (pid 812, 24540 MiB). Stop" in result.stderr
    )
    assert "nothing fits" in result.stderr
    assert amd(gpus="held=900").stderr == ""  # a desktop


def test_a_little_held_memory_is_blamed_only_if_it_makes_the_difference(amd):
    least = int(re.search(r"needs at least (\d+) MiB", amd("-e", "d6", "--plan", gpus="memory=9").stderr)[1])
    enough = least * 16 // 15 + 1  # with the runtime's headroom
    assert amd("-e", "d6", "--plan", gpus=f"memory={enough}").returncode == 0
    assert "other programs hold 4 of" in amd("-e", "d6", "--plan", gpus=f"memory={enough},held=4").stderr
    result = amd("-e", "d6", "--plan", gpus=f"memory={enough - 4},held=4")
    assert "nothing fits" in result.stderr
    assert "other programs" not in result.stderr


@pytest.mark.parametrize("skip_self_test", ["1", ""])
def test_out_of_memory_at_each_allocation(amd, skip_self_test):
    assert_stops(amd(faults="hipHostMalloc:1:2"), "hipHostMalloc", "hipErrorOutOfMemory (2)", "pinned")
    for call in range(1, 100):
        result = amd(faults=f"hipMalloc:{call}+:2", LLMHIP_SKIP_SELF_TEST=skip_self_test)
        if result.returncode == 0 or "disagrees with the CPU" in result.stderr:
            break  # it made fewer calls than that
        assert result.returncode == 3
        assert "has no room" in result.stderr
    assert 1 < call < 99


# ---- Failing calls


@pytest.mark.parametrize("version", ["60200000", "70000000"])
@pytest.mark.parametrize(("call", "kernel"), [(1, "embedding_forward"), (3, "linear_forward")])
def test_one_refused_launch_is_not_erased_by_later_calls(amd, version, call, kernel):
    result = amd(faults=f"hipLaunchKernel:{call}:401", LLMHIP_STAND_IN_VERSION=version)
    assert_stops(result, f"of {kernel}: hipErrorIllegalState (401)", "PCIe atomics", "AMD_LOG_LEVEL=1")


def test_without_atomics_only_a_kernel_with_a_hostcall_buffer_is_refused(amd, machine, tmp_path):
    machine.add_gpu("gfx1100", atomics=False)
    assert_trains_on(amd(gpus="atomics=0"), "Stand-in GPU")

    compiler = (ROOT / "build/amd.command").read_text().strip()
    unoptimised = f"{compiler} -O0 -c llmc/gpu/sum_partials.hip -o {tmp_path}/slow.o"
    subprocess.run(unoptimised, shell=True, cwd=ROOT, check=True)
    link = [
        "cc",
        *objects("amd", without="sum_partials"),
        "slow.o",
        "runtime/libamdhip64.so",
        "-lm",
        "-pthread",
    ]
    subprocess.run(link, cwd=tmp_path, check=True)
    assert_trains_on(amd(binary=tmp_path / "a.out"), "Stand-in GPU")
    result = amd(binary=tmp_path / "a.out", gpus="atomics=0")
    assert_stops(result, "of sum_partials: hipErrorIllegalState (401)", "slot has no PCIe atomics", "-O0")


@pytest.mark.parametrize(
    ("fault", "phrases"),
    [
        ("hipLaunchKernel:1+:209", ["hipErrorNoBinaryForGpu (209)", "AMDGPU_TARGETS=gfx1100"]),
        ("hipLaunchKernel:1+:98", ["hipErrorInvalidDeviceFunction (98)", "AMDGPU_TARGETS=gfx1100"]),
        ("hipLaunchKernel:1:9", ["hipErrorInvalidConfiguration (9)", "Lower -b"]),
        ("hipGetDeviceProperties:1:101", ["hipGetDeviceProperties(", "(101)", "does not know this error"]),
        ("hipSetDevice:1:46", ["hipSetDevice(", "Another program"]),
        ("hipMemGetInfo:1:1", ["hipMemGetInfo(", "hipErrorInvalidValue (1)"]),
        ("hipStreamCreate:1:2", ["hipStreamCreate(", "ran out of GPU memory"]),
        ("hipMalloc:1:719", ["hipMalloc: hipErrorLaunchFailure (719)"]),
        ("hipMemsetAsync:1:214", ["hipMemsetAsync(", "memory is faulty"]),
        ("hipMemcpyAsync:2:702", ["hipMemcpyAsync(", "hipErrorLaunchTimeOut (702)", "dmesg"]),
        ("hipStreamSynchronize:2:700", ["(700)", "last kernel launched was adamw", "LLMHIP_SYNC=1"]),
        ("hipStreamSynchronize:2:abort", ["runtime aborted", "launched was adamw", "LLMHIP_SYNC=1"]),
        ("hipGetDeviceCount:1:abort", ["runtime aborted", "no code object", "make train_gpt2amd"]),
    ],
)
def test_each_failure_has_its_call_cause_and_next_step(amd, fault, phrases):
    assert_stops(amd(faults=fault), *phrases)


def test_a_gpu_lost_in_mid_run(amd):
    result = amd(faults="hipStreamSynchronize:3++:719")  # the first wait is the tuner's
    assert_stops(result, "hipStreamSynchronize(", "hipErrorLaunchFailure (719)", "left the bus", "dmesg")
    assert "step    1/3" in result.stdout
    assert "step    2/3" not in result.stdout


@pytest.mark.parametrize("error", ["700", "abort"])
@pytest.mark.parametrize(("call", "kernel"), [(2, "layernorm_forward"), (4, "attention_forward")])
def test_synchronising_names_the_faulting_kernel(amd, error, call, kernel):
    result = amd(faults=f"hipStreamSynchronize:{call}:{error}", LLMHIP_SYNC="1")
    assert_stops(result, f"The kernel that was running is {kernel}.", "--self-test")


def test_without_atomics_rccls_kernels_can_be_refused_where_ours_are_not(amd, make, machine, tmp_path):
    machine.add_gpu("gfx1100", atomics=False)
    libraries = f"{tmp_path / 'runtime'}:{make('build/rccl/librccl.so.1').parent}"
    flags = ["-pi", "fs", "-pf", "meet", "-pn", "2"]
    variables = {"LD_LIBRARY_PATH": libraries, "LLMHIP_STAND_IN_RCCL": "ncclAllReduce=1"}
    with ThreadPoolExecutor() as pool:
        refused, _ = pool.map(lambda rank: amd(*flags, "-pr", rank, gpus="atomics=0", **variables), "01")
    assert refused.returncode == 3
    assert "RCCL: ncclAllReduce" in refused.stderr
    assert "slot has no PCIe atomics" in refused.stderr


@pytest.fixture
def rank(amd, tmp_path):
    """One of four, which gets as far as loading RCCL. Its GPU is the one that it warns is half full."""
    (tmp_path / "runtime/librccl.so.1").touch()

    def start(number, gpus, *flags, **variables):
        gpus = ";".join(f"{gpu},held=12000" for gpu in gpus.split(";"))
        return amd("-pi", "fs", "-pf", "meet", "-pn", "4", "-pr", str(number), *flags, gpus=gpus, **variables)

    return start


@pytest.mark.parametrize(
    ("gpus", "taken"),
    [
        ("name=I,integrated=1;name=A;name=B", "AB"),
        ("name=A;name=I,target=gfx1036;name=B", "AB"),
        ("name=A,integrated=1;name=B,integrated=1", "AB"),  # as in a node of MI300As
        ("name=A", "AA"),  # the scheduler gives each its own
    ],
)
def test_ranks_pass_over_an_integrated_gpu(rank, gpus, taken):
    for number, name in enumerate(taken):
        assert f"MiB on {name}." in rank(number, gpus).stderr


def test_ranks_see_each_others_gpus_but_not_one_without_code(rank, machine):
    for target, bus in (("gfx1036", 18), ("gfx1100", 3), ("gfx1100", 4)):
        machine.add_gpu(target, bus=bus)
    for number, name in enumerate("AB"):
        error = rank(
            number, "target=gfx1036;name=A;name=B", LLMHIP_STAND_IN_SHOW="ROCR_VISIBLE_DEVICES"
        ).stderr
        assert "ROCR_VISIBLE_DEVICES=1,2\n" in error
        assert f"MiB on {name}." in error


def test_an_integrated_gpu_makes_no_room_for_another_rank_unless_it_is_named(rank):
    gpus = "name=A;name=I,integrated=1"
    assert_stops(rank(1, gpus), "rank 1: This machine has 1 GPU to use, not counting any that is integrated")
    assert "MiB on I." in rank(1, gpus, "--device", "gpu:1").stderr


@pytest.mark.parametrize(
    ("target", "flags", "given", "read"),
    [
        ("gfx942", [], {}, "1"),
        ("gfx950", [], {}, "1"),
        ("gfx90a", [], {}, "1"),
        ("gfx942", [], {"HSA_NO_SCRATCH_RECLAIM": "0"}, "0"),
        ("gfx942", ["--collectives", "mpi"], {}, "unset"),
        ("gfx942", ["-pn", "1"], {}, "unset"),
        ("gfx1100", [], {}, "unset"),
    ],
)
def test_the_runtime_starts_with_the_scratch_memory_that_rccl_needs(
    rank, machine, target, flags, given, read
):
    machine.add_gpu(target)
    result = rank(0, f"target={target}", *flags, LLMHIP_STAND_IN_SHOW="HSA_NO_SCRATCH_RECLAIM", **given)
    assert f"HSA_NO_SCRATCH_RECLAIM={read}\n" in result.stderr


def test_llmhip_trains_own_ranks_get_both(amd, make, machine, tmp_path, monkeypatch):
    """Its launcher leaves them to the trainer."""
    for target in ("gfx1036", "gfx942"):
        machine.add_gpu(target)
    monkeypatch.setenv("LLMHIP_SYSROOT", str(machine.root))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "runtime"))
    monkeypatch.setenv("LLMHIP_STAND_IN_DEVICES", "target=gfx1036;target=gfx942")
    monkeypatch.setenv("LLMHIP_STAND_IN_SHOW", "HSA_NO_SCRATCH_RECLAIM")
    started = []
    monkeypatch.setattr(Launcher, "run_together", lambda _, commands: started.extend(commands))
    Launcher(print).run([str(make("build/train_gpt2amd")), *SHORT_RUN], 2, on_cpu=False)
    first, second = (subprocess.run(each, cwd=tmp_path, capture_output=True, text=True) for each in started)
    assert "HSA_NO_SCRATCH_RECLAIM=1\n" in first.stderr
    assert "is gfx942, but this binary has code only for" in first.stderr
    assert "rank 1: This machine has 1 GPU to use" in second.stderr


def test_more_ranks_than_gpus(amd):
    result = amd("-pi", "fs", "-pf", "meet", "-pn", "4", "-pr", "2", gpus="target=gfx1100;target=gfx1100")
    assert_stops(result, "rank 2: This machine has 2 GPUs to use")


def test_the_status_line_reads_amdgpus_sensors(amd, machine):
    machine.add_gpu("gfx1100")
    sensors = {
        "pwm1": 102,
        "freq1_input": 2482 * 10**6,
        "power1_input": 301 * 10**6,
        "power1_cap": 339 * 10**6,
    }
    sensors |= {"temp1_input": 64000, "temp2_input": 80000, "temp1_crit": 100000}
    files = {
        "gpu_busy_percent": 99,
        "mem_busy_percent": 41,
        "pp_dpm_sclk": "0: 500Mhz\n1: 2482Mhz *\n2: 2526Mhz",
    }
    for name, value in (files | {f"hwmon/hwmon4/{name}": value for name, value in sensors.items()}).items():
        machine.write(f"sys/bus/pci/devices/0000:03:00.0/{name}", f"{value}\n")
    line = "compute 99.0% | memory: 41.0% | fan: 40% | 2482 MHz / 2526 MHz | 301 W / 339 W | 64°C / 100°C\n"
    assert amd("-lg", "2").stdout.count(line) == 1


# ---- The other binaries


def test_the_cpu_only_binary_says_that_it_is(make, run, machine):
    machine.add_gpu("gfx1100")
    result = run(make("build/train_gpt2"))
    assert_trains_on(result, "CPU")
    assert "This binary has no GPU code (make train_gpt2amd" in result.stdout


@pytest.fixture(scope="session")
def cuda_trainers(make, require_tool, tmp_path_factory):
    """The real one, and one whose driver and GPU are made up."""
    nvcc = require_tool("nvcc")
    real, fake = make("build/train_gpt2cu"), tmp_path_factory.mktemp("cuda") / "fake"
    backend = fake.with_name("backend.o")
    compiler = re.sub(r"sm_\d+", "sm_86", (ROOT / "build/cu.command").read_text().strip())
    subprocess.run(f"{compiler} -c llmc/gpu/backend.hip -o {backend}", shell=True, cwd=ROOT, check=True)
    calls = ["DriverGetVersion", "GetDeviceCount", "GetDeviceProperties", "GetDeviceProperties_v2"]
    wraps = [f"-Xlinker=--wrap=cuda{call}" for call in calls]
    inputs = [ROOT / "tests/trainer/fake_cuda.cpp", backend, *objects("cu", without="backend")]
    subprocess.run([nvcc, "-arch=sm_86", *inputs, *wraps, "-o", fake], check=True)
    return real, fake


def test_nvidia(cuda_trainers, run, machine):
    real, fake = cuda_trainers
    hidden = {"CUDA_VISIBLE_DEVICES": ""}  # in case this machine has a card
    assert_trains_on(run(real, **hidden), "CPU")
    machine.add_pci_device("nvidia")
    assert_stops(run(real, **hidden), "no driver is loaded")
    machine.write(".dockerenv")
    assert_stops(run(real, **hidden), "--gpus all")

    machine.write("dev/nvidiactl")
    assert_stops(run(fake, FAKE_DRIVER="0", FAKE_SM="86"), "missing or too old", "with no driver")
    assert_stops(run(fake, FAKE_DRIVER="10020", FAKE_SM="86"), "a driver for CUDA 10.2", "Update the driver")
    new = {"FAKE_DRIVER": "99000"}
    assert_stops(run(fake, FAKE_SM="0", **new, **hidden), 'CUDA_VISIBLE_DEVICES="" hides')
    assert_stops(run(fake, FAKE_SM="75", **new), "Fake GPU is sm_75", "sm_80 or later")
    assert_stops(run(fake, FAKE_SM="80", **new), "only for sm_86", "make train_gpt2cu CUDA_ARCH=80")
