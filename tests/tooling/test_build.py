"""The Makefile's choice of compiler, headers, runtime and targets, on made-up installations."""

import os
import re
import shutil
import subprocess

import pytest

from tests.conftest import ROOT
from tests.diagnose.machines import Machine

ALL = {"gfx906", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1151", "gfx1201"}
INSTALL_LINE = "sudo apt install clang-19 lld-19 libamdhip64-dev"
TOOLS = "sh make cc as ld awk cat cmp cp find getconf grep mkdir mktemp mv od rm sed seq sort tr uname"


class Computer(Machine):
    """A machine with the C compiler, and no other until one is installed."""

    def __init__(self, folder):
        super().__init__(folder / "machine")
        self.build = folder / "build"
        self.path = self.root / "usr/bin"
        self.path.mkdir(parents=True)
        for tool in TOOLS.split():
            (self.path / tool).symlink_to(shutil.which(tool))

    def install_runtime(self, root, folder="lib"):
        return self.write(f"{root}/{folder}/libamdhip64.so").parent

    def install_compiler(self, path, rejects="nothing"):
        """It writes empty objects, unless it is given the flag that it `rejects`."""
        script = f"""#!/bin/sh
            case "$*" in *{rejects}*) echo "unknown {rejects}"; exit 1;; esac
            [ "$HIP_PLATFORM" = amd ] || exit 1
            for last; do :; done; : > "$last"
        """
        compiler = self.write(path, script)
        compiler.chmod(0o755)
        return compiler

    def install_rocm(self, root="opt/rocm", **settings):
        self.install_runtime(root)
        return self.install_compiler(f"{root}/llvm/bin/clang++", **settings)

    def make(self, *arguments):
        command = ["make", f"BUILD={self.build}", *map(str, arguments)]
        environment = {"PATH": str(self.path), "LLMHIP_SYSROOT": str(self.root)}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    def plan(self, *variables):
        """The command that would compile a kernel, and the one that would link."""
        result = self.make("--dry-run", "train_gpt2amd", *variables)
        assert result.returncode == 0, result.stderr
        lines = result.stdout.splitlines()
        compile_line = next(line for line in lines if "-c llmc/gpu/backend.hip" in line)
        return compile_line, next(line for line in lines if "-lamdhip64" in line)

    def targets(self, *variables):
        command, _ = self.plan(*variables)
        targets = re.findall(r"--offload-arch=(\S+)", command)
        assert f"-DLLMHIP_TARGETS={','.join(targets)} " in command
        return set(targets)

    def reuse_host_objects(self):
        shutil.copytree(ROOT / "build/host", self.build / "host", ignore=shutil.ignore_patterns("*.d"))
        return [f"--old-file={path}" for path in (self.build / "host").rglob("*.o")]


@pytest.fixture
def computer(tmp_path):
    return Computer(tmp_path)


def assert_uses(plan, compiler, root, libraries):
    compile_line, link_line = plan
    assert f"HIP_PLATFORM=amd {compiler} " in compile_line
    assert f"-isystem{root}/include " in compile_line
    assert f"-L{libraries} -Xlinker -rpath={libraries} " in link_line


@pytest.mark.parametrize(
    "compiler", ["llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/amdclang++", "bin/hipcc"]
)
def test_rocm_path_comes_before_every_other_installation(computer, compiler):
    computer.install_rocm()
    libraries = computer.install_runtime("home/rocm")
    chosen = computer.install_compiler(f"home/rocm/{compiler}")
    assert_uses(computer.plan(f"ROCM_PATH={libraries.parent}"), chosen, libraries.parent, libraries)


def test_the_newest_rocm_that_works_is_found(computer):
    computer.install_rocm("opt/rocm-6.4.0")
    chosen = computer.install_rocm("opt/rocm-6.10.0")
    computer.install_rocm("opt/rocm-7.0.0", rejects="gfx1100")
    root = computer.root / "opt/rocm-6.10.0"
    assert_uses(computer.plan(), chosen, root, root / "lib")


@pytest.mark.parametrize("folder", ["lib", "lib64", f"lib/{os.uname().machine}-linux-gnu"])
def test_a_distributions_packages(computer, folder):
    libraries, root = computer.install_runtime("usr", folder), computer.root / "usr"
    hipcc = computer.install_compiler("usr/bin/hipcc")
    computer.install_compiler("usr/bin/clang++", rejects="gfx1100")
    assert_uses(computer.plan(), hipcc, root, libraries)
    computer.install_compiler("usr/bin/clang++-19")
    assert_uses(computer.plan(), "clang++-19", root, libraries)
    assert_uses(computer.plan(f"HIPCC={hipcc}"), hipcc, root, libraries)


@pytest.mark.parametrize(
    ("gpus", "setting", "targets"),
    [
        ([], "", {"gfx1100"}),
        (["gfx90a", "gfx90a"], "", {"gfx90a"}),
        (["gfx1036", "gfx1201"], "", {"gfx1036", "gfx1201"}),
        (["gfx1031"], "all", ALL),
        ([], "all gfx1102", ALL | {"gfx1102"}),
        ([], "gfx1101;gfx950,gfx90a:xnack-", {"gfx1101", "gfx950", "gfx90a:xnack-"}),
    ],
)
def test_targets(computer, gpus, setting, targets):
    computer.install_rocm()
    for gpu in gpus:
        computer.add_gpu(gpu)
    assert computer.targets(f"AMDGPU_TARGETS={setting}") == targets


@pytest.mark.parametrize(("tree", "target"), [("mi210", "gfx90a"), ("mi308", "gfx942")])
def test_targets_of_real_machines(computer, test_data, tree, target):
    computer.install_rocm()
    computer.unpack(test_data / "kfd" / f"{tree}.tar.gz")
    assert computer.targets() == {target}


def test_an_unknown_integrated_gpu_is_left_out(computer):
    computer.install_rocm(rejects="gfx1153")
    computer.add_gpu("gfx1153")
    assert computer.make("--dry-run", "train_gpt2amd").returncode != 0  # while it is the only one
    computer.add_gpu("gfx1100")
    assert computer.targets() == {"gfx1100"}
    assert "Leaving out the integrated gfx1153" in computer.make("--dry-run", "train_gpt2amd").stdout


def test_an_unknown_discrete_gpu_is_not_left_out(computer):
    computer.install_rocm(rejects="gfx1201")
    computer.add_gpu("gfx1036")
    computer.add_gpu("gfx1201")
    result = computer.make("train_gpt2amd")
    assert result.returncode != 0
    assert "No HIP compiler can build for gfx1201" in result.stderr
    assert "unknown gfx1201" in (computer.build / "hip_probe.log").read_text()


@pytest.mark.parametrize("reason", ["a GPU", "AMDGPU_TARGETS=gfx942", "HIPCC=absent"])
def test_no_compiler_stops_a_build_that_is_meant_for_a_gpu(computer, reason):
    if reason == "a GPU":
        computer.add_gpu("gfx1100")
    result = computer.make("--dry-run", "train_gpt2amd", *([reason] if "=" in reason else []))
    assert result.returncode != 0
    assert INSTALL_LINE in result.stderr


def test_no_compiler_and_no_gpu_builds_for_the_cpu_until_a_gpu_appears(computer, make):
    make("build/train_gpt2")
    result = computer.make(computer.build / "train_gpt2amd", *computer.reuse_host_objects())
    assert result.returncode == 0, result.stderr
    assert "building the CPU back end alone" in result.stdout

    def train():
        command = [computer.build / "train_gpt2amd", "-x", "1", "-m", "0", "-s", "0"]
        environment = {"LLMHIP_SYSROOT": str(computer.root)}
        return subprocess.run(command, cwd=computer.root, env=environment, capture_output=True, text=True)

    assert "step    1/1" in train().stdout
    computer.add_gpu("gfx1100")
    result = train()
    assert result.returncode == 3
    for phrase in ("built without a HIP compiler", INSTALL_LINE, "--device cpu"):
        assert phrase in result.stderr


def test_a_change_of_variables_rebuilds(computer):
    computer.install_rocm()
    other = computer.install_compiler("usr/bin/other")
    kernel = computer.build / "amd/adamw.o"

    def rebuilds(*variables):
        result = computer.make("train_gpt2amd", "--old-file=train_gpt2amd", kernel, *variables)
        assert result.returncode == 0, result.stderr
        return f"compile {kernel}" in result.stdout

    for variables in ([], ["AMDGPU_TARGETS=gfx942"], ["HIPFLAGS=-g"], [f"HIPCC={other}"], []):
        assert rebuilds(*variables)
        assert not rebuilds(*variables)


def test_the_binary_finds_the_runtime_and_headers_of_its_own_installation(computer, make, tmp_path):
    """With the real compiler, against an installation whose runtime is the stand-in."""
    make("build/train_gpt2amd")
    compiler = (ROOT / "build/amd.command").read_text().split()[1]
    root = computer.root / "rocm"
    shutil.copytree(make("build/stand_in/libamdhip64.so").parent, root / "lib")
    computer.write("rocm/include/hip/hip_runtime_api.h", "#include_next <hip/hip_runtime_api.h>\n")
    shutil.copytree(
        ROOT / "build/amd", computer.build / "amd", ignore=shutil.ignore_patterns("backend.*", "*.d")
    )
    reused = [f"--old-file={path}" for path in (computer.build / "amd").glob("*.o")]
    computer.path = os.environ["PATH"]

    binary = computer.build / "train_gpt2amd"
    variables = [f"ROCM_PATH={root}", f"HIPCC={compiler}", "HIPFLAGS=-H"]
    result = computer.make(binary, *variables, *reused, *computer.reuse_host_objects())
    assert result.returncode == 0, result.stderr
    assert f"{root}/include/hip/hip_runtime_api.h" in result.stderr
    environment = {"LLMHIP_SYSROOT": str(computer.root), "LLMHIP_SKIP_SELF_TEST": "1"}
    output = subprocess.check_output([binary, "-x", "0", "-s", "0"], cwd=tmp_path, env=environment, text=True)
    assert "device: Stand-in GPU" in output


@pytest.mark.parametrize(
    ("capability", "arch"), [("8.9", 89), ("12.0", 120), ("7.5", 80), ("No devices", 80)]
)
def test_the_nvidia_target_is_the_cards(computer, capability, arch):
    computer.write("usr/bin/nvidia-smi", f"#!/bin/sh\necho {capability}\n").chmod(0o755)
    assert f"-arch=sm_{arch} " in computer.make("--dry-run", "train_gpt2cu").stdout
