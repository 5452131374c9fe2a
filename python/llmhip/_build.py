"""Builds the trainer that suits this machine, through the Makefile, in a per-user cache."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from llmhip._base.errors import UserError
from llmhip._base.files import user_cache, writing
from llmhip._base.native import NATIVE
from llmhip._diagnose.doctor.environments import own_sites
from llmhip._diagnose.doctor.machine import Machine, read_machine
from llmhip._diagnose.doctor.sysroot import Sysroot
from llmhip._diagnose.doctor.targets import DESCRIBED
from llmhip._diagnose.doctor.toolchain import read_toolchain

CPU, AMD, NVIDIA = "train_gpt2", "train_gpt2amd", "train_gpt2cu"

_SOURCE_PATTERNS = ("Makefile", "train_gpt2.hip", "llmc/**/*")
# Set for other purposes, these would move the build, slow it or turn its warnings into errors.
_NOT_FOR_MAKE = ("BUILD", "CI", "MAKEFLAGS", "MAKELEVEL", "SANITIZE")


def trainer(device: str = "auto") -> Path:
    """The program in LLMHIP_TRAINER, or else one that is built for `device`, a value of --device."""
    if named := os.environ.get("LLMHIP_TRAINER"):
        if not shutil.which(Path(named).absolute()):
            raise UserError(f"LLMHIP_TRAINER={named}: is not a program. Correct it, or unset it.")
        return Path(named).absolute()

    machine = _this_machine()
    target = CPU if device == "cpu" else make_target(machine)
    sources = _read_sources()
    cards = sorted({gpu.target or "" for gpu in machine.gpus}) if target == AMD else []
    folder = user_cache() / "-".join([target, _key(sources), *cards])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("ab")
    except OSError as error:
        raise UserError(
            f"{folder}: the trainer cannot be built there ({error.strerror}). "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / target).exists():
            print(f"Building {target}, once, in {folder}. This takes a minute or more.", file=sys.stderr)
            with writing(folder, "set XDG_CACHE_HOME to another folder"):
                _write_sources(sources, folder)
        _make(target, folder, machine)  # every time, as only the Makefile knows when a toolchain matters
    return folder / target


def any_trainer() -> Path:
    """For a question that needs no device: one that is already built, if there is one."""
    if not os.environ.get("LLMHIP_TRAINER"):
        key = _key(_read_sources())
        for target in (CPU, AMD, NVIDIA):
            for built in user_cache().glob(f"{target}-{key}*/{target}"):
                if _starts(built):
                    return built
    return trainer("cpu")


def _starts(program: Path) -> bool:
    """It may be half written, or its GPU's runtime may be gone."""
    try:
        return not subprocess.run([program, "--tensors", "-e", "d6"], capture_output=True).returncode
    except OSError:
        return False


def make_target(machine: Machine) -> str:
    """A card that is out of order still gets its own trainer, which names the fault."""
    cards = [gpu for gpu in machine.gpus if not gpu.integrated and gpu.target in (*DESCRIBED, None)]
    if cards or machine.withheld or os.environ.get("AMDGPU_TARGETS"):
        return AMD
    if os.environ.get("CUDA_ARCH"):
        return NVIDIA
    # WSL2 does not say whose GPU it has, and a driver outlives its card. Nobody has ROCm there by chance.
    if machine.nvidia_driver and not (machine.wsl2 and _has_rocm()):
        return NVIDIA
    vendors = {card.vendor for card in machine.bus}
    if machine.gpus or machine.wsl2 or "AMD" in vendors:
        return AMD
    return NVIDIA if vendors else CPU


def means_cpu(device: str) -> bool:
    return device == "cpu" or (device == "auto" and make_target(_this_machine()) == CPU)


def _sysroot() -> Sysroot:
    return Sysroot(Path(os.environ.get("LLMHIP_SYSROOT") or "/"))


def _this_machine() -> Machine:
    return read_machine(_sysroot())


def _has_rocm() -> bool:
    return any(rocm.can_build for rocm in read_toolchain(_sysroot()).installations)


def _key(sources: dict[str, bytes]) -> str:
    return hashlib.sha256(repr((sources, platform.machine())).encode()).hexdigest()[:16]


def _read_sources() -> dict[str, bytes]:
    files = sorted(file for pattern in _SOURCE_PATTERNS for file in NATIVE.glob(pattern) if file.is_file())
    return {str(file.relative_to(NATIVE)): file.read_bytes() for file in files}


def _write_sources(sources: dict[str, bytes], folder: Path) -> None:
    """With a copy, make sees only relative paths: it cannot take one that has a space in it."""
    for name, content in sources.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        if file.suffix == ".sh":
            file.chmod(0o755)


def _make(target: str, folder: Path, machine: Machine) -> None:
    if not (shutil.which("make") and (os.environ.get("CC") or shutil.which("cc"))):
        raise UserError(
            "building the trainer needs make and a C compiler. Install them (sudo apt install "
            "build-essential), or name a built trainer in LLMHIP_TRAINER."
        )
    if target == NVIDIA and not (os.environ.get("NVCC") or shutil.which("nvcc")):
        raise UserError(
            "this machine has an NVIDIA GPU, but no nvcc on its PATH. Install the CUDA toolkit, or set NVCC. "
            "To train on the CPU, use --device cpu.",
            status=3,
        )
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_MAKE}
    environment["LLMHIP_SITES"] = os.pathsep.join(own_sites())  # where ROCm's wheels may be
    if machine.wsl2:  # a trainer without GPU code would only refuse to start
        environment["REQUIRE_HIP"] = "1"
    result = subprocess.run(
        ["make", target],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if result.returncode:
        ending = "\n".join(result.stderr.strip().splitlines()[-20:])
        way_out = "" if target == CPU else "\n`llmhip doctor` checks the toolchain; --device cpu needs none."
        raise UserError(f"`make {target}` failed in {folder}:\n{ending}{way_out}", 1 if target == CPU else 3)
