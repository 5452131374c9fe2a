"""ROCm and its compilers, looked for where llmc/gpu/find_hip.sh does."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from shlex import quote

from llmhip._diagnose.doctor.environments import environments
from llmhip._diagnose.doctor.machine import Gpu, Machine
from llmhip._diagnose.doctor.override import effective_target
from llmhip._diagnose.doctor.sysroot import Sysroot, search_path
from llmhip._diagnose.doctor.targets import DESCRIBED
from llmhip._diagnose.findings import Finding

INSTALL = "sudo apt install clang-19 lld-19 libamdhip64-dev"
INSTALL_UNDER_WSL2 = "sudo amdgpu-install --usecase=wsl,rocm --no-dkms"
OLDEST_CLANG = 17
WHEELS = ("_rocm_sdk_core*", "_rocm_sdk_devel*")
ROCM_COMPILERS = ("llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/amdclang++")
# The ROCm release whose support list first has each of the newer targets.
FIRST_RELEASE = {"gfx942": (6, 0), "gfx1200": (6, 4), "gfx1201": (6, 4), "gfx950": (7, 0)}


@dataclass(frozen=True)
class Rocm:
    path: str
    version: str | None
    hip_version: str | None  # a distribution's packages state only this
    can_build: bool


@dataclass(frozen=True)
class Compiler:
    path: str
    clang_version: int | None


@dataclass(frozen=True)
class Toolchain:
    installations: list[Rocm]  # the one that a build tries first comes first
    compilers: list[Compiler]


def read_toolchain(root: Sysroot) -> Toolchain:
    versioned = [*reversed(root.glob("/opt/rocm", "core-*")), *reversed(root.glob("/opt", "rocm-*"))]
    sites = (site for _, sites in environments(root) for site in sites)
    wheels = [folder for site in sites for name in WHEELS for folder in root.glob(site, name)]
    folders = (
        [chosen] if (chosen := os.environ.get("ROCM_PATH")) else ["/opt/rocm", *versioned, *wheels, "/usr"]
    )
    installations = [rocm for folder in _distinct(root, folders) if (rocm := _rocm(root, folder))]

    if chosen := os.environ.get("HIPCC"):
        programs = [chosen] if "/" in chosen else [f"{folder}/{chosen}" for folder in search_path()]
    else:
        programs = [f"{folder}/{name}" for folder in folders for name in ROCM_COMPILERS]
        programs += [path for folder in search_path() for path in reversed(root.glob(folder, "clang++*"))]
        programs += [f"{folder}/bin/hipcc" for folder in folders]
    return Toolchain(installations, [_compiler(root, path) for path in _distinct(root, programs)])


def check_toolchain(
    root: Sysroot, toolchain: Toolchain, machine: Machine, gpus: list[Gpu]
) -> Iterator[Finding]:
    """No errors: a program that was built elsewhere, or that brings its own runtime, runs all the same."""
    may_have_amd = machine.wsl2 and (toolchain.installations or not machine.nvidia_driver)
    if not gpus and not may_have_amd:
        return
    install = INSTALL_UNDER_WSL2 if machine.wsl2 else INSTALL  # a distribution's runtime sees no GPU there
    if not any(rocm.can_build for rocm in toolchain.installations):
        chosen = os.environ.get("ROCM_PATH")
        yield Finding(
            "rocm-missing",
            "warning",
            "HIP's library and headers were not found, so the trainer cannot be built for the GPU here.",
            "no libamdhip64.so with hip_runtime_api.h under "
            + (
                f"ROCM_PATH={quote(chosen)}"
                if chosen
                else "/opt/rocm*, /usr or a Python environment's _rocm_sdk_core"
            ),
            "unset ROCM_PATH" if chosen else install,
        )
    if all((compiler.clang_version or OLDEST_CLANG) < OLDEST_CLANG for compiler in toolchain.compilers):
        chosen = os.environ.get("HIPCC")
        places = f"at HIPCC={quote(chosen)}" if chosen else "in ROCm or on PATH"
        yield Finding(
            "compiler-missing",
            "warning",
            f"Building the trainer for the GPU needs clang {OLDEST_CLANG} or later, and none was found.",
            "\n".join(f"{each.path} is clang {each.clang_version}" for each in toolchain.compilers)
            or f"no compiler {places}",
            "unset HIPCC" if chosen else install,
        )
    for rocm in toolchain.installations[:1]:
        yield from _check_release(rocm, gpus)
        yield from check_rocblas(root, f"{rocm.path}/lib", gpus)


def check_targets(gpus: list[Gpu]) -> Iterator[Finding]:
    """As the Makefile decides. Other programs may well have code for such a GPU."""
    if unknown := [gpu for gpu in gpus if gpu.target and gpu.target not in DESCRIBED]:
        has_card = any(gpu.target in DESCRIBED and not gpu.integrated for gpu in gpus)
        yield Finding(
            "target-undescribed",
            "note" if has_card else "warning",
            f"llmhip has no kernels for {', '.join(map(str, unknown))}, so its build "
            + ("leaves that GPU out." if has_card else "stops."),
            f"llmhip's targets are {', '.join(DESCRIBED)}",
            "make train_gpt2amd" if has_card else "make train_gpt2",
        )


def check_rocblas(root: Sysroot, libraries: str, gpus: list[Gpu]) -> Iterator[Finding]:
    folder = f"{libraries}/rocblas/library"
    files = root.glob(folder, "TensileLibrary*gfx*")
    shipped = {target for path in files for target in re.findall(r"gfx[0-9a-f]{3,4}", path[len(folder) :])}
    if shipped and (missing := sorted({t for gpu in gpus if (t := effective_target(gpu))} - shipped)):
        real = " ".join(sorted({gpu.target for gpu in gpus if gpu.target} or missing))
        yield Finding(
            "rocblas-no-code",
            "warning",
            f"This rocBLAS has no kernels for {', '.join(missing)}, so programs that use it abort at their "
            "first matrix multiply. They need a release that has them. llmhip does not use rocBLAS.",
            f"{folder} has {', '.join(sorted(shipped))}",
            f"make train_gpt2amd AMDGPU_TARGETS={quote(real)}",
        )


def _check_release(rocm: Rocm, gpus: list[Gpu]) -> Iterator[Finding]:
    version = rocm.version or rocm.hip_version
    if not version:
        return
    release = tuple(map(int, version.split(".")[:2]))
    for target, first in FIRST_RELEASE.items():
        if release < first and any(gpu.target == target for gpu in gpus):
            yield Finding(
                "rocm-too-old",
                "warning",
                f"AMD supports {target} from ROCm {first[0]}.{first[1]}, and an older runtime may not see "
                "it. Install a later one, or use AMD's image.",
                f"{rocm.path} holds version {version}",
                "docker run -it --device /dev/kfd --device /dev/dri rocm/dev-ubuntu-24.04",
            )


def _distinct(root: Sysroot, paths: list[str]) -> list[str]:
    """Those that exist, each under the first of its names."""
    names: dict[object, str] = {}
    for path in filter(root.exists, paths):
        names.setdefault(root.resolve(path), path)
    return list(names.values())


def _rocm(root: Sysroot, folder: str) -> Rocm | None:
    version = re.match(r"\d{1,9}\.\d{1,9}(\.\d+)?", root.text(f"{folder}/.info/version"))
    header = root.text(f"{folder}/include/hip/hip_version.h")
    hip_version = ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR|PATCH) (\d{1,9})", header))
    libraries = root.glob(folder, "lib*/libamdhip64.so*") + root.glob(
        folder, "lib/*-linux-gnu/libamdhip64.so*"
    )
    if not (version or hip_version or libraries):
        return None
    linkable = any(path.endswith(".so") or path.startswith(f"{folder}/lib/libamdhip64") for path in libraries)
    can_build = linkable and root.exists(f"{folder}/include/hip/hip_runtime_api.h")
    return Rocm(folder, version[0] if version else None, hip_version or None, can_build)


def _compiler(root: Sysroot, path: str) -> Compiler:
    """clang keeps its own headers in a folder that is named after its version."""
    program = root.resolve(path)
    hints = [path, program.name]
    if "clang" in program.name:
        hints += reversed(root.glob(str(program.parent.parent), "lib/clang/*"))
    versions = (re.search(r"clang(?:\+\+)?[-/](\d{1,3})[\d.]*$", hint) for hint in hints)
    return Compiler(path, next((int(match[1]) for match in versions if match), None))
