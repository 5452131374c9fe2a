"""`llmhip doctor` on HIP programs that clang built, and on made-up PyTorch installations that hold them."""

import functools
import importlib.metadata
import os
import random
import re
import shlex
import shutil
import struct
import subprocess
import time
import zlib
from types import SimpleNamespace

import pytest
import zstandard

from llmhip._diagnose.doctor import budget
from tests.diagnose.test_doctor import OVERRIDE, doctor, doctor_process, invoke, machine_with

SITE = "opt/venv/lib/python3.12/site-packages"
ROCM = "__version__ = '2.9.1+rocm6.4'\ncuda: Optional[str] = None\nhip: Optional[str] = '6.4.43484'\n"
# `talks` reads the hidden argument through which the device library's assert and printf reach the host.
SOURCE = """
extern "C" int hipLaunchKernel(...);
extern "C" __attribute__((global)) void NAME(int *x) {
    if (TALKS) **(int *volatile **)((char *)__builtin_amdgcn_implicitarg_ptr() + 80) = x;
    *x = 1;
}
"""
TARGETS = ("gfx90a:xnack-", "gfx1030", "gfx1100")
COMPRESS = "--offload-compress"


@pytest.fixture(scope="module")
def build(require_tool, tmp_path_factory):
    @functools.cache
    def build(*flags, kernel="quiet", targets=TARGETS):
        path = tmp_path_factory.mktemp("hip") / f"{kernel}.o"
        source = path.with_suffix(".hip")
        source.write_text(SOURCE)
        command = [require_tool("clang++-19"), "-x", "hip", "-O3", "-nogpulib", "-nogpuinc", "-c", "-fPIC"]
        command += ["-fno-hip-new-launch-api", f"-DNAME={kernel}", f"-DTALKS={int(kernel == 'talks')}"]
        command += [*flags, *(f"--offload-arch={target}" for target in targets), source, "-o", path]
        subprocess.run(command, check=True)
        return path

    return build


def link(output, *inputs):
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-Wl,--no-as-needed", *inputs, "-o", output], check=True)
    return output


def compressed(bundle, version, method):
    """By the layouts in clang's documentation of the offload bundler."""
    data = zstandard.compress(bundle) if method else zlib.compress(bundle)
    sizes = {
        1: struct.pack("<I", len(bundle)),
        2: struct.pack("<II", 24 + len(data), len(bundle)),
        3: struct.pack("<QQ", 32 + len(data), len(bundle)),
    }
    return b"CCOB" + struct.pack("<HH", version, method) + sizes[version] + bytes(8) + data


def install_torch(machine, version=ROCM, library=None, site=SITE):
    machine.write(f"{site}/torch/version.py", version + "raise SystemExit('imported')\n")
    if library:
        shutil.copy(library, machine.write(f"{site}/torch/lib/libtorch_hip.so"))


# ---- --binary


@pytest.mark.parametrize("flags", [(), (COMPRESS,)])
def test_targets_and_hostcall_kernels_are_those_that_llvm_lists(build, require_tool, tmp_path, flags):
    targets, hostcall = [], {}
    for kernel in ("quiet", "talks"):
        bundler = [require_tool("clang-offload-bundler-19"), "--type=o", f"--input={tmp_path}/bundle"]
        section = f"--dump-section=.hip_fatbin={tmp_path}/bundle"
        subprocess.run(["objcopy", section, build(*flags, kernel=kernel), tmp_path / "copy"], check=True)
        for entry in re.findall(r"hip\S+", subprocess.check_output([*bundler, "--list"], text=True)):
            extract = ["--unbundle", f"--targets={entry}", f"--output={tmp_path}/code"]
            subprocess.run([*bundler, *extract], check=True)
            notes = subprocess.check_output([require_tool("llvm-readelf-19"), "--notes", tmp_path / "code"])
            targets.append(entry.partition("--")[2])
            if b"hidden_hostcall_buffer" in notes:
                hostcall[targets[-1]] = [kernel]
    assert hostcall == {target: ["talks"] for target in TARGETS}

    library = link(tmp_path / "both.so", build(*flags), build(*flags, kernel="talks"))
    assert (b"CCOB" in library.read_bytes()) == bool(flags)
    binary = doctor(machine_with(tmp_path, "gfx1100"), "--binary", library)["binary"]
    assert set(binary["targets"]) == set(targets)
    assert (binary["hostcall_kernels"], binary["complete"]) == (hostcall, True)


def test_a_target_whose_triple_names_an_environment_as_in_llvm_23(require_tool, tmp_path):
    command = [
        require_tool("clang-19"),
        "-x",
        "cl",
        "--target=amdgcn-amd-amdhsa-unknown",
        "-mcpu=gfx90a:xnack-",
    ]
    command += ["-nogpulib", "-", "-o", tmp_path / "code"]
    subprocess.run(command, input=b"kernel void empty() {}", check=True)
    assert b"amdhsa-unknown-gfx90a" in (tmp_path / "code").read_bytes()
    binary = doctor(machine_with(tmp_path), "--binary", tmp_path / "code")["binary"]
    assert binary["targets"] == ["gfx90a:xnack-"]


@pytest.mark.parametrize("method", [0, 1])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_form_of_compression(build, tmp_path, version, method):
    bundles = [build("--cuda-device-only"), build("--cuda-device-only", kernel="talks", targets=("gfx906",))]
    path = tmp_path / "bundles"
    path.write_bytes(bytes(99).join(compressed(each.read_bytes(), version, method) for each in bundles))
    binary = doctor(machine_with(tmp_path), "--binary", path)["binary"]
    assert set(binary["targets"]) == {*TARGETS, "gfx906"}
    assert binary["hostcall_kernels"] == {"gfx906": ["talks"]}


@pytest.mark.parametrize(
    ("kernel", "atomics", "verdicts"),
    [
        ("talks", False, ["error hostcall-refused", "warning no-pcie-atomics"]),
        ("talks", True, ["note hostcall-needed"]),
        ("quiet", False, ["warning no-pcie-atomics"]),
    ],
)
def test_hostcall_needs_atomics(build, tmp_path, kernel, atomics, verdicts):
    machine = machine_with(tmp_path)
    machine.add_gpu("gfx1100", atomics=atomics)
    assert doctor(machine, "--binary", build(kernel=kernel)).verdicts == verdicts


@pytest.mark.parametrize(
    ("gpu", "variables", "verdicts"),
    [
        ("gfx1030", {}, []),
        ("gfx1031", {}, ["error binary-no-code"]),
        ("gfx1031", {OVERRIDE: "10.3.0"}, ["note override-safe"]),
        ("gfx1030", {OVERRIDE: "10.3.1"}, ["error binary-no-code", "note override-safe"]),
        ("gfx90a", {}, ["note binary-unknown"]),  # it depends on xnack
    ],
)
def test_code_for_the_gpu(build, tmp_path, gpu, variables, verdicts):
    assert doctor(machine_with(tmp_path, gpu), "--binary", build(), **variables).verdicts == verdicts


@pytest.mark.parametrize(("gpu", "verdicts"), [("gfx1151", []), ("gfx1201", ["error binary-no-code"])])
def test_a_generic_target(build, tmp_path, gpu, verdicts):
    path = build(
        "-mcode-object-version=6", "-mllvm", "--amdhsa-code-object-version=6", targets=("gfx11-generic",)
    )
    assert doctor(machine_with(tmp_path, gpu), "--binary", path).verdicts == verdicts


def test_a_bare_code_object(build, tmp_path):
    path = build("--cuda-device-only", "--no-gpu-bundle-output", targets=("gfx1100",))
    output = invoke(machine_with(tmp_path, "gfx1100"), "--binary", path).output
    assert "has code for gfx1100\n          no kernel needs a hostcall buffer" in output


def test_files_that_say_nothing(build, tmp_path):
    machine, path = machine_with(tmp_path, "gfx1100"), tmp_path / "it's odd"
    answer = doctor(machine, "--binary", shutil.which("sh"))
    assert (answer.verdicts, answer["binary"]["targets"]) == (["warning binary-unknown"], None)
    cut = [build("--cuda-device-only", *flags).read_bytes()[:-100] for flags in ((), (COMPRESS,))]
    for contents in (b"", b"#!/bin/sh\n", build().read_bytes()[:5000], *cut):
        path.write_bytes(contents)
        fix = doctor(machine, "--binary", path).only("error binary-unreadable")["fix"]
        assert shlex.split(fix)[-1] == str(path)
    os.mkfifo(tmp_path / "pipe")
    for name, reason in (("absent", "No such file"), ("pipe", "Not a regular file")):
        result = invoke(machine, "--binary", tmp_path / name)
        assert result.exit_code == 1
        assert f"{name}: {reason}" in result.output


@pytest.mark.parametrize("flags", [(), (COMPRESS,), ("--cuda-device-only",)])
def test_damage_is_never_a_traceback(build, tmp_path, flags):
    machine, path, generator = machine_with(tmp_path, "gfx1100"), tmp_path / "damaged", random.Random(0)
    whole = build(*flags).read_bytes()
    places = [place for place, byte in enumerate(whole) if any(whole[max(place - 8, 0) : place + 1])]
    assert doctor(machine, "--binary", build(*flags)).verdicts == []
    noticed = 0
    for _ in range(20):
        data = bytearray(whole)
        for place in generator.sample(places, 20):
            data[place] = generator.randrange(256)
        path.write_bytes(data)
        noticed += "No fault" not in invoke(machine, "--binary", path).output
    assert noticed


def test_running_out_of_time_is_not_taken_for_no(build, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0)
    answer = doctor(machine_with(tmp_path, "gfx1201"), "--binary", build())
    assert answer.verdicts == ["warning hostcall-unknown", "note binary-unknown"]
    assert not answer["binary"]["complete"]


# ---- PyTorch


@pytest.mark.parametrize(
    ("version", "kind", "verdict"),
    [
        ("__version__ = '2.3.0+cu121'\ncuda = '12.1'\nhip = None\n", "CUDA", "warning torch-cuda-build"),
        ("__version__ = '2.13.0'\ncuda: Optional[str] = None\n", "CPU", "warning torch-cpu-build"),
        (ROCM, "ROCm", "warning torch-unknown"),  # it lacks its library
        ("\0", None, "warning torch-unknown"),
    ],
)
def test_builds_of_torch(tmp_path, version, kind, verdict):
    machine = machine_with(tmp_path, "gfx1100")
    install_torch(machine, version)
    answer = doctor(machine)
    assert (answer["torch"]["build"], answer.verdicts) == (kind, [verdict])


def test_the_installed_torch_is_found():
    torch = importlib.metadata.distribution("torch")
    found = doctor(SimpleNamespace(root="/"))["torch"]
    assert found["path"] == str(torch.locate_file("torch"))
    assert found["version"].startswith(torch.version)


def test_the_fix_names_the_active_environments_python(tmp_path):
    machine = machine_with(tmp_path, "gfx1100")
    install_torch(machine)
    install_torch(machine, "__version__ = '2.9.0'\n", site="my [env]/lib/python3.10/site-packages")
    machine.write("my [env]/bin/python3")
    fix = doctor(machine, VIRTUAL_ENV="/my [env]").only("warning torch-cpu-build")["fix"]
    assert shlex.split(fix)[:3] == ["/my [env]/bin/python3", "-m", "pip"]


@pytest.mark.parametrize(
    ("gpus", "fix"),
    [
        (["gfx1100"], None),
        (["gfx1100", "gfx1103"], None),  # the card is the one to train on
        (["gfx1031"], f"export {OVERRIDE}=10.3.0"),
        (["gfx1100", "gfx1031"], f"export {OVERRIDE}_2=10.3.0"),
        (["gfx1102"], "pip install"),  # 11.0.0 would be risky
    ],
)
def test_torch_has_code_for_the_gpu(build, tmp_path, gpus, fix):
    machine = machine_with(tmp_path, *gpus)
    install_torch(machine, library=link(tmp_path / "library.so", build(COMPRESS)))
    answer = doctor(machine)
    assert answer["torch"]["targets"] == list(TARGETS)
    if fix:
        assert fix in answer.only("error torch-no-code")["fix"]
    else:
        assert set(answer.verdicts) <= {"note integrated-gpu-visible"}


def test_a_newer_torch_is_not_told_to_downgrade(build, tmp_path):
    machine = machine_with(tmp_path, "gfx1010")
    install_torch(machine, ROCM.replace("6.4", "7.14"), build())
    assert doctor(machine).only("error torch-no-code")["fix"] == "export PYTORCH_ROCM_ARCH=gfx1010"


@pytest.mark.parametrize("compress", [False, True])
def test_a_huge_library_is_only_sampled(tmp_path, compress):
    """16 GiB of code, in a sparse file or compressed, with the GPU's target in the last bundle alone."""
    machine, size = machine_with(tmp_path, "gfx1201"), 64 << 20
    install_torch(machine)

    @functools.cache
    def bundle(target):
        name = f"hipv4-amdgcn-amd-amdhsa--{target}".encode()
        table = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<4Q", 1, 4096, size - 4096, len(name)) + name
        start = table + random.Random(0).randbytes(1 << 17) * compress
        return compressed(start.ljust(size, b"\0"), 3, 1) if compress else start

    with machine.write(f"{SITE}/torch/lib/libtorch_hip.so").open("wb") as file:
        for target in ["gfx1100"] * 255 + ["gfx1201"]:
            file.write(bundle(target))
            file.seek(0 if compress else size - len(bundle(target)), os.SEEK_CUR)
        file.truncate()
    start = time.monotonic()
    answer = doctor_process(machine)
    assert time.monotonic() - start < 3
    assert (answer.verdicts, answer["torch"]["targets"]) == ([], ["gfx1100", "gfx1201"])


def test_torchs_own_runtime_under_wsl2(build, tmp_path):
    machine = machine_with(tmp_path)
    machine.write("dev/dxg")
    install_torch(machine, library=build())
    bundled = machine.write(f"{SITE}/torch/lib/libhsa-runtime64.so", "for native Linux")
    system = machine.write("opt/rocm/lib/libhsa-runtime64.so", "for WSL")
    assert doctor(machine).verdicts == ["warning wsl2", "warning torch-wsl2-runtime"]
    shutil.copy(system, bundled)
    doctor(machine).only("warning wsl2")


def test_extensions_that_link_cuda(build, tmp_path):
    machine = machine_with(tmp_path, "gfx1100")
    install_torch(machine, library=build())
    source = tmp_path / "extension.c"
    source.write_text('const char *mentioned = "libcudart.so.12";')
    for path, needed in {
        "flash_attn_2_cuda.abi3.so": "libc10_cuda.so",
        "cupy/core/_core.so": "libcudart.so.12",
        "bitsandbytes/cuda.so": "libcublas.so.12",
        "bitsandbytes/rocm.so": "libamdhip64.so.6",
        "pycurl/_curl.so": "libcurl.so.4",
    }.items():
        link(
            machine.root / SITE / path, source, link(tmp_path / "needed.so", source, f"-Wl,-soname,{needed}")
        )
    machine.write(f"{SITE}/flash_attn-2.8.3.dist-info/RECORD", "flash_attn_2_cuda.abi3.so,sha256=x,1\n")
    (machine.root / SITE / "outside.so").symlink_to(machine.root / SITE / "flash_attn_2_cuda.abi3.so")
    machine.write(f"{SITE}/broken/half.so", "\x7fELF libcudart.so.12")
    answer = doctor(machine)
    assert answer.verdicts == ["error cuda-extension", "warning cuda-extension", "note extensions-unknown"]
    assert [finding["fix"].split()[-1] for finding in answer["findings"][:2]] == ["flash_attn", "cupy"]
    assert answer["findings"][0]["evidence"].endswith("links libc10_cuda.so")
    install_torch(machine, "__version__ = '2.9.0'\ncuda = '12.8'\n")
    doctor(machine).only("warning torch-cuda-build")
