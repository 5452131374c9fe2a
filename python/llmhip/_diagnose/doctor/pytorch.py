"""Which build of PyTorch is installed and whether it can use the GPU, without importing it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from shlex import quote

from llmhip._diagnose.doctor.binary import Targets, read_targets
from llmhip._diagnose.doctor.environments import environments
from llmhip._diagnose.doctor.machine import Gpu, Machine
from llmhip._diagnose.doctor.override import OVERRIDE, effective_target, variable_for, verdict
from llmhip._diagnose.doctor.sysroot import Sysroot, natural_order
from llmhip._diagnose.doctor.targets import target_version
from llmhip._diagnose.doctor.toolchain import check_rocblas
from llmhip._diagnose.findings import Check, Finding

WHEELS_ROCM = "7.1"  # a release that pytorch.org has wheels for
BUILDS = {"hip": "ROCm", "cuda": "CUDA", "xpu": "XPU"}  # by their names in version.py


@dataclass(frozen=True)
class Torch:
    path: str
    version: str | None
    build: str | None
    runtime_version: str | None
    targets: Targets
    python: str
    sites: list[str]  # the folders of packages that are installed beside it

    def __str__(self) -> str:
        if not self.build:
            return f"unknown build, in {self.path}"
        runtime = f" ({self.runtime_version})" if self.runtime_version else ""
        return f"{self.version}, {self.build} build{runtime}, in {self.path}"

    @property
    def pip(self) -> str:
        return f"{quote(self.python)} -m pip"


def find_torch(root: Sysroot) -> Torch | None:
    for python, sites in environments(root):
        for path in (f"{site}/torch" for site in sites):
            if root.exists(f"{path}/version.py") or root.exists(f"{path}/__init__.py"):
                return _read_torch(root, path, python, sites)
    return None


def check_torch(root: Sysroot, torch: Torch, machine: Machine, gpus: list[Gpu]) -> Iterator[Finding]:
    if not torch.build:
        cause = "Could not tell which build of PyTorch this is. Its installation may be damaged."
        evidence = f"{torch.path}/version.py is unreadable or states no version"
        yield Finding("torch-unknown", "warning", cause, evidence, Check(f"{torch.pip} show torch"))
    elif torch.build == "ROCm":
        yield from _check_code(torch, machine, gpus)
        served = [gpu for gpu in gpus if torch.targets.cover(effective_target(gpu))]
        yield from check_rocblas(root, f"{torch.path}/lib", served)
        if machine.wsl2:
            yield from _check_wsl2_runtime(root, torch)
    elif gpus:
        cause = f"PyTorch is a {torch.build} build, which cannot use an AMD GPU. llmhip trains without it."
        yield Finding(f"torch-{torch.build.lower()}-build", "warning", cause, str(torch), _reinstall(torch))


def _check_code(torch: Torch, machine: Machine, gpus: list[Gpu]) -> Iterator[Finding]:
    evidence = f"{torch.path}/lib/libtorch_hip.so: {torch.targets}"
    for target, gpu in {effective_target(gpu): gpu for gpu in gpus}.items():
        covered = torch.targets.cover(target)
        if covered is None:
            yield Finding(
                "torch-unknown",
                "warning" if torch.targets.damaged else "note",
                f"Could not tell whether PyTorch has code for {gpu}.",
                evidence,
                Check(f"{quote(torch.python)} -c 'import torch; print(torch.ones(1).cuda() + 1)'"),
            )
        elif not covered:
            advice, fix = _way_to_code(torch, machine, gpu)
            cause = f'PyTorch has no code for {target}: expect "invalid device function". {advice}'
            yield Finding("torch-no-code", "error", cause, evidence, fix)


def _way_to_code(torch: Torch, machine: Machine, gpu: Gpu) -> tuple[str, str]:
    """Advice and its command, the cheapest that may work."""
    if torch.targets.cover(gpu.target):
        return f"It has code for the real {gpu.target}.", f"unset {variable_for(gpu)}"
    for built in torch.targets.names:
        if re.fullmatch(r"gfx[0-9a-f]{3,4}", built) and verdict(gpu.target, built) == "safe":
            alike = all(other.target == gpu.target for other in machine.gpus)
            name = variable_for(gpu) if alike else f"{OVERRIDE}_{gpu.node}"
            return f"This GPU can safely run its {built} code.", f"export {name}={target_version(built)}"
    if natural_order(torch.runtime_version or "") < natural_order(WHEELS_ROCM):
        return "A later build may have it.", _reinstall(torch)
    advice = "Find a build that has it, or build PyTorch from source for it."
    return advice, f"export PYTORCH_ROCM_ARCH={gpu.target or effective_target(gpu)}"


def _reinstall(torch: Torch) -> str:
    index = f"https://download.pytorch.org/whl/rocm{WHEELS_ROCM}"
    return f"{torch.pip} install --force-reinstall torch --index-url {index}"


def _check_wsl2_runtime(root: Sysroot, torch: Torch) -> Iterator[Finding]:
    bundled, system = (f"{folder}/lib/libhsa-runtime64.so" for folder in (torch.path, "/opt/rocm"))
    if not root.exists(bundled):
        return
    try:
        replaced = root.locate(bundled).stat().st_size == root.locate(system).stat().st_size
    except OSError:
        replaced = False
    if not replaced:
        yield Finding(
            "torch-wsl2-runtime",
            "warning",
            "PyTorch brings its own HSA runtime, which may not see a GPU under WSL2. If it sees none, "
            "replace that with the one from the WSL build of ROCm.",
            f"{bundled} is not a copy of {system}",
            f"cp --backup {system} {quote(bundled)}",
        )


def _read_torch(root: Sysroot, path: str, python: str, sites: list[str]) -> Torch:
    source = root.text(f"{path}/version.py")
    values = dict(re.findall(r"""^(\w+)(?::[^=\n]*)? *= *['"]([^'"\n]+)['"]""", source, re.MULTILINE))
    version = values.get("__version__")
    runtime = next((name for name in BUILDS if name in values), "")
    build = BUILDS.get(runtime, "CPU" if version else None)
    targets = Targets()
    if build == "ROCm":
        try:
            targets = read_targets(root.locate(f"{path}/lib/libtorch_hip.so"))
        except OSError as error:
            targets = Targets(gap=error.strerror, damaged=True)
    return Torch(path, version, build, values.get(runtime), targets, python, sites)
