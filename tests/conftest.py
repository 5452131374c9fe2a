"""Fixtures shared by every test: builds, tools and reference data."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.tiny_run import Run

ROOT = Path(__file__).resolve().parent.parent
FAMILIES = ["gfx906", "gfx942", "gfx1030", "gfx1100", "gfx1201", "sm80"]  # that the emulator plays
# Which it also plays. They differ little from gfx942, and get fewer tests.
OTHER_MFMAS = ["gfx908", "gfx950"]
QUICK_FAMILIES = {"gfx942", "gfx1100"}  # which dev.mk builds when the slow tests are left out
CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())


def slow_except(cases, *quick):
    """Parameters for a test that `make test` runs on a few cases, and CI on all."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


# For whole models; each operation is tested on every family in both precisions. In fp32 only the wave's size
# and the registers tell families apart.
_CPUS = ["cpu-fp32", *["cpu-bf16"] * ("avx512_bf16" in CPU_FLAGS)]
_GPUS = ["gfx906-fp32", "gfx942-fp32", "gfx1100-fp32", *(f"{family}-bf16" for family in FAMILIES)]
TARGETS = _CPUS + slow_except(_GPUS, "gfx942-fp32", "gfx1100-bf16")

# These test our use of tinygrad, which is the contributor's to supply and no part of CI.
collect_ignore = [] if os.environ.get("TINYGRAD") else ["kernels/test_machine_code.py"]

# Or Transformers and bitsandbytes may ask the hub for code to run.
os.environ["USE_HUB_KERNELS"], sys.modules["kernels"] = "0", None

# Each test has a cache of its own, so every run on an emulated GPU would be a first one.
os.environ["LLMHIP_BRIEF_SELF_TEST"] = "1"

torch.set_num_threads(1)  # each core has a worker, and more threads only spin


def emulates_a_slow_family(item):
    words = set(re.findall(r"\w+", item.name.partition("[")[2]))
    names_one = words & {*FAMILIES, *OTHER_MFMAS} - QUICK_FAMILIES
    return names_one and "LLMHIP_EMU_ARCH" in item.path.read_text()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "test_data" in item.fixturenames:
            item.add_marker("reference_data")
        if {"plant", "cuda_trainers"} & set(item.fixturenames) or emulates_a_slow_family(item):
            item.add_marker("slow")


def unavailable(reason):
    """Skip the test, except in CI, which must install everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def require_tool():
    def require(name):
        return shutil.which(name) or unavailable(f"{name} is not installed")

    return require


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("LLMHIP_TEST_DATA")
    if not folder:
        unavailable("LLMHIP_TEST_DATA does not name the folder of reference data")
    return Path(folder).resolve()


def run_make(folder, *arguments):
    # Under "make test" these would hand down its variables, and take away the parallel build. And a test's
    # made-up machine has no compiler.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("MAKEFLAGS", "MAKELEVEL", "LLMHIP_SYSROOT")
    }
    result = subprocess.run(
        ["make", *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    if "No AMD GPU and no HIP compiler" in result.stdout or "No HIP compiler can build" in result.stderr:
        unavailable("there is no HIP compiler")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="session")
def make():
    """Build a target of the Makefile and return its path."""
    built = set()

    def build(target, **variables):
        command = (target, *(f"{name}={value}" for name, value in variables.items()))
        if command not in built:
            folder = ROOT / variables.get("BUILD", "build")
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # test processes share the folder
                run_make(ROOT, *command)
            built.add(command)
        return ROOT / target

    return build


@pytest.fixture
def plant(make, tmp_path):
    """Build an emulated program in a copy of the project, with one mistake planted in llmc/gpu.

    With `only`, a pattern, a mistake in a header reaches just those files of kernels. They share
    templates, of which the linker keeps the first, so name all that use the same one.
    """

    def build(program, family, source, right, wrong, only=""):
        make(f"build/{program}")
        for name in (
            "llmc",
            "dev",
            "docs",
            "build/host",
            "build/emu",
        ):  # with their times, so little rebuilds
            shutil.copytree(
                ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.bin", "__pycache__")
            )
        for pattern in ("Makefile", "README.md", "train_gpt2.hip", "build/*.command", "build/*.c"):
            for path in ROOT.glob(pattern):
                shutil.copy2(path, tmp_path / path.relative_to(ROOT))
        path = tmp_path / "llmc/gpu" / source
        assert right in path.read_text()
        path.write_text(path.read_text().replace(right, wrong, 1))
        for built in (tmp_path / "build/emu" / family).glob("*.o"):
            if not re.match(only, built.stem):
                built.touch()
        run_make(tmp_path, f"build/{program}", f"EMU_FAMILIES={family}")
        return tmp_path / "build" / program

    return build


@pytest.fixture(scope="session", autouse=True)
def _trainer(make):
    """Any model is read through a trainer. With a cache for each test, each would build its own."""
    os.environ["LLMHIP_TRAINER"] = str(make("build/train_gpt2"))


@pytest.fixture(scope="session", autouse=True)
def _signals():
    """As in a terminal. A background job inherits these as ignored, and hands that on."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def tile_cache(tmp_path_factory, monkeypatch):
    """Keeps the tuner's choices out of the user's cache, and the hub's models in it."""
    hub = os.environ.get(
        "HF_HOME", Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"
    )
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HF_HOME", str(hub))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "llmhip/tiles.txt"


@pytest.fixture
def tiny(make, tmp_path):
    """Runs the CPU trainer on a tiny model."""
    return Run(make("build/train_gpt2"), tmp_path)
