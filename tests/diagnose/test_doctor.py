"""`llmhip doctor` on real KFD trees, and on a made-up machine for each fault."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from llmhip._cli import main
from tests.diagnose.machines import NODES, Machine

ROCR, HIP, CUDA = (f"{prefix}_VISIBLE_DEVICES" for prefix in ("ROCR", "HIP", "CUDA"))
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
VARIABLES = re.compile(r"HSA_|.*_VISIBLE_DEVICES|ROCM_PATH|HIPCC|VIRTUAL_ENV|CONDA_PREFIX")
# Root would open any file.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


class Answer(dict):
    """The JSON object, checked against the contract."""

    def __init__(self, text, status):
        super().__init__(json.loads(text))
        for finding in self["findings"]:
            assert list(finding) == ["id", "severity", "cause", "evidence", "fix"]
            assert all(finding.values())
            assert subprocess.run(["sh", "-n", "-c", finding["fix"]]).returncode == 0
        severities = [finding["severity"] for finding in self["findings"]]
        assert severities == sorted(severities, key=["error", "warning", "note"].index)
        assert status == ("error" in severities)
        self.verdicts = [f"{finding['severity']} {finding['id']}" for finding in self["findings"]]

    def only(self, verdict):
        assert self.verdicts == [verdict]
        return self["findings"][0]

    def of_gpus(self, key):
        return [gpu[key] for gpu in self["gpus"]]


def invoke(machine, *flags, **variables):
    environment = dict.fromkeys(filter(VARIABLES.match, os.environ)) | variables
    arguments = ["doctor", "--sysroot", str(machine.root), *map(str, flags)]
    return CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)


def doctor(machine, *flags, **variables):
    result = invoke(machine, "--json", *flags, **variables)
    return Answer(result.output, result.exit_code)


def doctor_process(machine, *flags, python_flags=(), **variables):
    environment = {name: value for name, value in os.environ.items() if not VARIABLES.match(name)} | variables
    command = [*UNPRIVILEGED, sys.executable, *python_flags, "-m", "llmhip", "doctor", "--json"]
    command += ["--sysroot", machine.root, *flags]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    answer = Answer(result.stdout, result.returncode)
    answer.stderr = result.stderr
    return answer


def install_rocm(machine, folder="opt/rocm", version="6.4.3-128"):
    machine.write(f"{folder}/.info/version", f"{version}\n")
    for path in ("lib/libamdhip64.so", "include/hip/hip_runtime_api.h", "llvm/bin/clang++"):
        machine.write(f"{folder}/{path}")
    machine.write(f"{folder}/llvm/lib/clang/19/include/stddef.h")


def machine_with(folder, *targets):
    machine = Machine(folder / "machine")
    install_rocm(machine)
    for target in targets:
        machine.add_gpu(target)
    return machine


def append(path, text):
    path.write_text(path.read_text() + text)


def real_machine(folder, test_data, tree):
    machine = machine_with(folder)
    machine.unpack(test_data / "kfd" / f"{tree}.tar.gz")
    machine.write("dev/kfd")
    for minor in range(128, 192):
        machine.write(f"dev/dri/renderD{minor}")
    return machine


# ---- Healthy machines


@pytest.mark.parametrize(
    ("tree", "count", "last"),
    [  # the last node's files, decoded by the rules in the kernel's kfd_topology.c
        ("mi210", 8, ["gfx90a", None, False, True, "0000:a3:00.0"]),
        ("mi308", 32, ["gfx942", 51522830336, False, True, "0001:c9:00.3"]),
        ("vega10-old-kernel", 2, [None, 17163091968, None, None, "0000:19:00.0"]),
    ],
)
def test_real_trees(tmp_path, test_data, tree, count, last):
    answer = doctor(real_machine(tmp_path, test_data, tree))
    assert answer.verdicts == []
    assert answer.of_gpus("index") == list(range(count))
    assert answer.of_gpus("target") == last[:1] * count
    keys = ("target", "memory_bytes", "integrated", "pcie_atomics", "pci_address")
    assert [answer["gpus"][-1][key] for key in keys] == last


def test_it_is_quick_imports_no_torch_and_changes_nothing(tmp_path, test_data):
    machine = real_machine(tmp_path, test_data, "mi308")
    before = {path: path.stat().st_mtime_ns for path in machine.root.rglob("*")}
    start = time.monotonic()
    answer = doctor_process(machine, python_flags=["-X", "importtime"])
    assert time.monotonic() - start < 3
    imported = {line.split("|")[-1].strip() for line in answer.stderr.splitlines()}
    assert "elftools" in imported
    assert not imported & {"torch", "numpy"}
    assert before == {path: path.stat().st_mtime_ns for path in machine.root.rglob("*")}


def test_this_machines_kernel_is_read_from_the_real_proc():
    assert json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)["kernel"] == os.uname().release


def test_the_summary(tmp_path):
    machine = machine_with(tmp_path, "gfx1100")
    machine.write("proc/sys/kernel/osrelease", "6.12.1\n")
    machine.write("sys/module/amdgpu/version", "6.10.5\n")
    machine.write(".dockerenv")
    assert invoke(machine).output.splitlines() == [
        "System    Linux 6.12.1, amdgpu 6.10.5, container",
        "AMD GPUs  gpu:0  gfx1100, 24.0 GiB, discrete, PCIe atomics, 0000:03:00.0",
        "ROCm      6.4.3, in /opt/rocm",
        "Compiler  clang 19, /opt/rocm/llvm/bin/clang++",
        "PyTorch   none found",
        "",
        "No fault was found.",
    ]


# ---- Driver and devices


@pytest.mark.parametrize(("path", "container"), [("/dev/kfd", False), ("/dev/dri/renderD129", True)])
def test_no_permission(tmp_path, path, container):
    machine = machine_with(tmp_path, "gfx1100", "gfx1100")
    device = machine.root / path[1:]
    device.chmod(0)
    if container:
        machine.write(".dockerenv")
    answer = doctor_process(machine)
    finding = answer.only("error device-permission")
    assert f"{path}: permission denied" in finding["evidence"]
    assert (f"--group-add {device.stat().st_gid} " if container else "usermod -aG render") in finding["fix"]
    assert answer.of_gpus("index") == [None, None]


@pytest.mark.parametrize("path", ["dev/kfd", "dev/dri/renderD128"])
def test_a_missing_device(tmp_path, path):
    machine = machine_with(tmp_path, "gfx1100")
    (machine.root / path).unlink()
    assert path in doctor(machine).only("error device-missing")["evidence"]
    machine.write("run/.containerenv")
    assert "--device /dev/kfd --device /dev/dri" in doctor(machine).only("error device-not-passed")["fix"]


def test_a_container_with_one_gpu_of_two_counts_it_as_0(tmp_path):
    machine = machine_with(tmp_path, "gfx1100", "gfx1100")
    machine.write(".dockerenv")
    (machine.root / "dev/dri/renderD128").unlink()
    answer = doctor(machine)
    assert (answer.verdicts, answer.of_gpus("index")) == (["note device-not-passed"], [None, 0])
    assert doctor(machine, **{HIP: "1"}).verdicts[0] == "error gpus-hidden"


@pytest.mark.parametrize(("count", "severity"), [(1, "error"), (2, "note")])
def test_a_gpu_withheld_by_a_cgroup(tmp_path, count, severity):
    machine = machine_with(tmp_path, *["gfx1100"] * count)
    machine.add_pci_device("amd", driver="amdgpu")
    (machine.root / NODES / "1/properties").chmod(0)
    doctor_process(machine).only(f"{severity} gpu-withheld")


@pytest.mark.parametrize(
    ("vendor", "kind", "driver", "verdict"),
    [
        ("amd", 0x030000, None, "error driver-missing"),
        ("amd", 0x120000, None, "error driver-missing"),
        ("amd", 0x030000, "vfio-pci", "error driver-other"),
        ("amd", 0x030000, "amdgpu", "error gpu-not-in-kfd"),
        ("amd", 0x040300, None, "warning no-gpu"),  # sound
        ("nvidia", 0x030000, None, "error nvidia-unusable"),
    ],
)
def test_a_device_on_the_bus_alone(tmp_path, vendor, kind, driver, verdict):
    machine = machine_with(tmp_path)
    machine.add_pci_device(vendor, kind=kind, driver=driver)
    doctor(machine, **{HIP: "", OVERRIDE: "left over"}).only(verdict)


@pytest.mark.parametrize(("bus", "verdicts"), [(3, []), (9, ["warning gpu-not-in-kfd"])])
def test_a_second_card_that_the_driver_left_out(tmp_path, bus, verdicts):
    machine = machine_with(tmp_path)
    machine.add_gpu("gfx1100", bus=bus)
    machine.add_pci_device("amd", driver="amdgpu")
    assert doctor(machine).verdicts == verdicts


@pytest.mark.parametrize(("path", "verdict"), [("dxg", "warning wsl2"), ("nvidiactl", "note nvidia-gpu")])
def test_a_gpu_behind_another_driver(tmp_path, path, verdict):
    machine = machine_with(tmp_path)
    machine.write(f"dev/{path}")
    doctor(machine).only(verdict)


def test_wsl2_without_rocm_is_not_sent_to_a_distributions_packages(tmp_path):
    machine = Machine(tmp_path / "bare")
    machine.write("dev/dxg")
    answer = doctor(machine)
    assert answer.verdicts == ["warning wsl2", "warning rocm-missing", "warning compiler-missing"]
    assert all("--usecase=wsl" in finding["fix"] for finding in answer["findings"][1:])
    machine.write("usr/lib/wsl/lib/libcuda.so.1")
    assert doctor(machine).verdicts == ["warning wsl2", "note nvidia-gpu"]


def test_rocm_as_wheels(tmp_path):
    machine = Machine(tmp_path / "bare")
    machine.add_gpu("gfx1201")
    core = "env/lib/python3.12/site-packages/_rocm_sdk_core"
    machine.write(f"{core}/.info/version", "7.13.0\n")
    for path in ("lib/libamdhip64.so.7", "include/hip/hip_runtime_api.h", "lib/llvm/bin/clang++"):
        machine.write(f"{core}/{path}")
    machine.write(f"{core}/lib/llvm/lib/clang/23/include/stddef.h")
    assert doctor(machine).verdicts == ["warning rocm-missing", "warning compiler-missing"]
    answer = doctor(machine, VIRTUAL_ENV="/env")
    assert answer.verdicts == []
    assert [(rocm["path"], rocm["version"]) for rocm in answer["rocm"]] == [(f"/{core}", "7.13.0")]
    assert [compiler["clang_version"] for compiler in answer["compilers"]] == [23]


# ---- The GPU itself


@pytest.mark.parametrize(("beside", "severity"), [([], "warning"), (["gfx1100"], "note")])
def test_a_target_that_llmhip_has_no_kernels_for(tmp_path, beside, severity):
    answer = doctor(machine_with(tmp_path, "gfx1170", *beside))
    assert "no kernels for gfx1170" in answer.only(f"{severity} target-undescribed")["cause"]
    assert answer.of_gpus("integrated")[0] is None


@pytest.mark.parametrize(
    ("kind", "flags", "atomics"),
    [(2, 1, True), (2, 13, False), (2, 15, False), (2, 5, True), (2, 0, None), (2, 12, None), (11, 0, True)],
)
def test_atomics_are_read_from_the_gpus_link_to_the_cpu(tmp_path, kind, flags, atomics):
    machine = machine_with(tmp_path, "gfx1100", "gfx1100")
    machine.write_properties(f"{NODES}/0/io_links/0", type=2, node_to=1, flags=13)
    machine.write_properties(f"{NODES}/2/io_links/0", type=2, node_to=1, flags=13)
    machine.write_properties(f"{NODES}/2/io_links/1", type=kind, node_to=0, flags=flags)
    answer = doctor(machine)
    assert answer.of_gpus("pcie_atomics") == [True, atomics]
    assert answer.verdicts == (["warning no-pcie-atomics"] if atomics is False else [])


def test_memory_that_others_hold(tmp_path):
    machine = machine_with(tmp_path, "gfx1100")
    machine.write("proc/77/comm", "ollama\n")
    machine.write("sys/class/kfd/kfd/proc/77/vram_5000", f"{1 << 30}\n")
    assert doctor(machine).verdicts == []
    machine.write("sys/class/kfd/kfd/proc/77/vram_5000", f"{20 << 30}\n")
    assert "ollama (pid 77, 20,480 MiB)" in doctor(machine).only("warning memory-held")["evidence"]


@pytest.mark.parametrize(
    ("targets", "severity", "card"),
    [(["gfx1036", "gfx1100"], "warning", "1"), (["gfx1100", "gfx1036"], "note", "0")],
)
def test_an_integrated_gpu_beside_a_card(tmp_path, targets, severity, card):
    machine = machine_with(tmp_path, *targets)
    assert doctor(machine).only(f"{severity} integrated-gpu-visible")["fix"].endswith(f"{ROCR}={card}")
    assert doctor(machine, **{ROCR: card}).verdicts == []


def test_an_mi300a_is_integrated_and_that_is_no_fault(tmp_path):
    machine = machine_with(tmp_path, "gfx942")
    append(machine.root / NODES / "1/properties", "device_id 29856\n")
    answer = doctor(machine)
    assert (answer.verdicts, answer.of_gpus("integrated")) == ([], [True])


# ---- The environment

HIDDEN, CUT = "error gpus-hidden", "warning visibility-cut-short"


@pytest.mark.parametrize(
    ("variables", "order", "verdict"),
    [
        *(
            ({name: value}, order, verdict)
            for name in (ROCR, HIP, CUDA)
            for value, order, verdict in [
                ("2,0", "CA", None),
                ("GPU-bb", "B", None),
                ("1,3,0", "B", CUT),
                ("1,x,0", "B", CUT),
                ("", "", HIDDEN),
                ("-1", "", HIDDEN),
                ("9" * 5000, "", HIDDEN),
            ]
        ),
        ({ROCR: "0, 1"}, "AB", None),
        ({HIP: "0, 1"}, "A", CUT),
        ({ROCR: "0,0,1"}, "A", CUT),
        ({HIP: "0,0,1"}, "AB", None),
        ({ROCR: "gpu-BB"}, "B", None),
        ({HIP: "GPU-BB"}, "", HIDDEN),
        ({ROCR: "GPU-b"}, "", HIDDEN),  # B's and C's both start so
        ({ROCR: "2,1", HIP: "1"}, "B", None),
        ({ROCR: "1", CUDA: "1"}, "", HIDDEN),
        ({HIP: "2", CUDA: "0"}, "C", "warning visibility-conflict"),
        ({HIP: "2", CUDA: "2"}, "C", None),
    ],
)
def test_visibility(tmp_path, variables, order, verdict):
    machine = machine_with(tmp_path, *["gfx1100"] * 3)
    for node, prefix in enumerate((0xAA, 0xBB, 0xBC), 1):
        append(machine.root / NODES / f"{node}/properties", f"unique_id {prefix << 56}\n")
    answer = doctor(machine, **variables)
    assert answer.of_gpus("index") == [order.index(name) if name in order else None for name in "ABC"]
    assert answer.verdicts == ([verdict] if verdict else [])


@pytest.mark.parametrize(
    ("variables", "indices"),
    [({HIP: "1, 0"}, [1, 0]), ({ROCR: "1", CUDA: "1"}, [None, 0]), ({HIP: "", CUDA: "7"}, [0, 1])],
)
def test_a_pasted_fix_works(tmp_path, variables, indices):
    machine = machine_with(tmp_path, "gfx1100", "gfx1100")
    fix = doctor(machine, **variables)["findings"][0]["fix"]
    lines = subprocess.check_output(["/bin/sh", "-c", f"{fix}; /usr/bin/env"], env=variables, text=True)
    answer = doctor(machine, **dict(re.findall(r"(\w+_VISIBLE_DEVICES)=(.*)", lines)))
    assert (answer.verdicts, answer.of_gpus("index")) == ([], indices)


@pytest.mark.parametrize(
    ("verdict", "reals", "value"),
    [
        ("note override-redundant", "90a", "9.0.10"),
        ("note override-safe", "1031 1032 1033 1034 1035 1036", "10.3.0"),
        ("note override-safe", "1200", "12.0.1"),
        ("note override-safe", "1201", "12.0.0"),
        ("note override-safe", "1152", "11.5.0"),
        ("note override-safe", "1011 1012", "10.1.0"),
        ("note override-safe", "1101 1151", "11.0.0"),
        ("note override-safe", "1103", "11.0.2"),
        ("warning override-risky", "1102 1103 1150 1152", "11.0.0"),
        ("warning override-risky", "1102 1103 1150 1152", "11.5.1"),
        ("error override-unsafe", "1010 1012 90a 1100", "10.3.0"),
        ("error override-unsafe", "1030 1201", "11.0.0"),
        ("error override-unsafe", "906 908 942", "9.0.10"),
        ("warning override-unknown", "90c", "9.0.0"),
        *(("error override-malformed", "1100", value) for value in ("", "gfx1100", "11.0", "11.0.0.0")),
    ],
)
def test_overrides(tmp_path_factory, verdict, reals, value):
    for real in reals.split():
        answer = doctor(machine_with(tmp_path_factory.mktemp(real), f"gfx{real}"), **{OVERRIDE: value})
        assert answer.only(verdict)["fix"] == f"unset {OVERRIDE}"
        assert answer.of_gpus("target") == [f"gfx{real}"]


def test_an_override_on_a_machine_with_two_kinds_of_gpu(tmp_path):
    machine = machine_with(tmp_path, "gfx1101", "gfx1036")
    assert doctor(machine, **{OVERRIDE: "11.0.0"}).verdicts[0] == "warning override-unsafe"
    assert doctor(machine, **{OVERRIDE: "11.0.0", HIP: "0"}).verdicts == ["note override-safe"]
    answer = doctor(machine, **{OVERRIDE: "11.0.0", f"{OVERRIDE}_2": "10.3.0"})
    assert answer.of_gpus("effective_target") == ["gfx1100", "gfx1030"]


# ---- ROCm and compilers


def test_a_distributions_toolchain(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.add_gpu("gfx1201")
    assert doctor(machine).verdicts == ["warning rocm-missing", "warning compiler-missing"]
    header = "#define HIP_VERSION_MAJOR 5\n#define HIP_VERSION_MINOR 7\n#define HIP_VERSION_PATCH 1\n"
    machine.write("usr/include/hip/hip_version.h", header)
    machine.write("usr/include/hip/hip_runtime_api.h")
    machine.write("usr/lib/x86_64-linux-gnu/libamdhip64.so")
    machine.write("usr/bin/clang++-15")
    assert doctor(machine).verdicts == ["warning compiler-missing", "warning rocm-too-old"]
    machine.write("usr/bin/clang++-19")
    assert "5.7.1" in doctor(machine).only("warning rocm-too-old")["evidence"]


def test_which_rocm_counts(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.add_gpu("gfx1201")
    for version in ("6.2.0", "10.1.0"):
        install_rocm(machine, f"opt/rocm-{version}", version)
    answer = doctor(machine)
    assert (answer.verdicts, [rocm["version"] for rocm in answer["rocm"]]) == ([], ["10.1.0", "6.2.0"])
    doctor(machine, ROCM_PATH="/opt/rocm-6.2.0").only("warning rocm-too-old")
    assert doctor(machine, ROCM_PATH="/nowhere")["findings"][0]["fix"] == "unset ROCM_PATH"
    (machine.root / "opt/rocm").symlink_to("/opt/rocm-6.2.0")
    assert [rocm["path"] for rocm in doctor(machine)["rocm"]] == ["/opt/rocm", "/opt/rocm-10.1.0"]


def test_rocblas_without_the_target(tmp_path):
    machine = machine_with(tmp_path, "gfx1031")
    machine.write("opt/rocm/lib/rocblas/library/TensileLibrary_lazy_gfx1030.dat")
    doctor(machine).only("warning rocblas-no-code")
    doctor(machine, **{OVERRIDE: "10.3.0"}).only("note override-safe")


# ---- Odd files


@pytest.mark.parametrize("damage", ["bytes", "pipe", "folder", "loop", "absent"])
def test_a_damaged_node_is_not_taken_for_no_gpu(tmp_path, damage):
    machine = machine_with(tmp_path, "gfx1100")
    path = machine.root / NODES / "1/properties"
    path.unlink()
    {
        "bytes": lambda: path.write_bytes(b"\xff\0\nsimd_count " + b"9" * 5000),
        "pipe": lambda: os.mkfifo(path),
        "folder": path.mkdir,
        "loop": lambda: path.symlink_to("properties"),
        "absent": lambda: None,
    }[damage]()
    assert "nodes/1/properties" in doctor(machine).only("warning topology-unreadable")["evidence"]
    assert "AMD GPUs  could not tell" in invoke(machine).output


@pytest.mark.parametrize("relative", [False, True])
def test_links_stay_inside_the_sysroot(tmp_path, relative):
    outside = machine_with(tmp_path, "gfx1100")
    machine = Machine(tmp_path / "other")
    target = "../machine/sys" if relative else f"{outside.root}/sys"
    (machine.root / "sys").symlink_to(target)
    assert (machine.root / NODES).exists()
    assert doctor(machine)["gpus"] == []
    inside = machine.root / target.lstrip("./")
    inside.parent.mkdir(parents=True)
    (outside.root / "sys").rename(inside)
    assert doctor(machine).of_gpus("target") == ["gfx1100"]


def test_control_codes_never_reach_the_terminal(tmp_path):
    machine = machine_with(tmp_path, "gfx1100")
    machine.write("proc/sys/kernel/osrelease", "6\x1b]0;title\x07\x9b\u202e.1")
    output = invoke(machine, **{HIP: "\x1b[2J\r\udcff"}).output
    assert output.replace("\n", "").isprintable()
    assert r"6\x1b]0;title\x07\x9b\u202e.1" in output
    assert r"\x1b[2J\r\udcff" in output


def test_a_sysroot_that_is_not_there(tmp_path):
    machine = Machine(tmp_path / "gone")
    machine.root.rmdir()
    result = invoke(machine)
    assert result.exit_code == 1
    assert "gone: is not a folder" in result.output


def test_a_command_that_repairs_nothing_is_not_called_a_fix(tmp_path):
    assert "\n  check:    lspci " in invoke(Machine(tmp_path / "root")).output
