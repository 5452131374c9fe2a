"""What GPU code a program or library holds, and whether this machine can launch it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from shlex import quote

from llmhip._base.errors import UserError
from llmhip._diagnose.code_objects import iter_code_objects, iter_targets
from llmhip._diagnose.doctor.budget import OutOfTime, in_time
from llmhip._diagnose.doctor.machine import Gpu
from llmhip._diagnose.doctor.override import effective_target, variable_for
from llmhip._diagnose.doctor.sysroot import natural_order, regular_file
from llmhip._diagnose.doctor.targets import has_code, is_for
from llmhip._diagnose.findings import Check, Finding

MOST_KERNELS_SHOWN = 10


@dataclass
class Targets:
    names: list[str] = field(default_factory=list)
    gap: str | None = None  # why there may be more
    damaged: bool = False

    def __str__(self) -> str:
        found = f"has code for {', '.join(self.names)}" if self.names else None
        return "; ".join(filter(None, [found, self.gap]))

    def cover(self, target: str | None) -> bool | None:
        found = has_code(self.names, target) if target else None
        return found or (None if self.gap else found)


@dataclass(frozen=True)
class Binary:
    path: Path
    targets: Targets
    hostcall_kernels: dict[str, list[str]]  # by target
    kernels_gap: str | None  # why there may be more


def read_targets(path: Path) -> Targets:
    targets, names = Targets(), set()
    try:
        for name in in_time(iter_targets(regular_file(path))):
            names.add(name)
        if not names:
            targets.gap = "no offload bundle where clang puts them, in .hip_fatbin"
    except OutOfTime as error:
        targets.gap = str(error)
    except (OSError, UserError) as error:
        targets.gap, targets.damaged = _reason(path, error), True
    targets.names = sorted(names, key=natural_order)
    return targets


def read_binary(path: Path) -> Binary:
    regular_file(path).open("rb").close()  # a wrong path is the user's slip, not a finding
    kernels: dict[str, list[str]] = {}
    gap = None
    try:
        for code in in_time(iter_code_objects(path)):
            if names := [str(kernel.name) for kernel in code.kernels if kernel.hostcall]:
                kernels.setdefault(code.target, []).extend(names)
    except (OSError, OutOfTime, UserError) as error:
        gap = _reason(path, error)
    return Binary(path, read_targets(path), kernels, gap)


def check_binary(binary: Binary, gpus: list[Gpu]) -> Iterator[Finding]:
    path, targets = binary.path, binary.targets
    if targets.damaged:
        cause = f"{path} is damaged, or is not a program or library."
        yield Finding("binary-unreadable", "error", cause, str(targets), Check(f"file -- {quote(str(path))}"))
        return
    if not targets.names:
        cause = f"Could not tell which GPUs {path} is for. A library that it loads may hold the code."
        yield Finding("binary-unknown", "warning", cause, str(targets), Check(f"ldd -- {quote(str(path))}"))
        return
    for target, gpu in {effective_target(gpu): gpu for gpu in gpus}.items():
        covered = targets.cover(target)
        if covered is None:
            cause = f"Could not tell whether {path} has code for {gpu}."
            yield Finding("binary-unknown", "note", cause, str(targets), Check("rocminfo | grep amdhsa"))
        elif not covered:
            yield _no_code(binary, gpu)
    if binary.hostcall_kernels:
        yield _hostcall(binary, gpus)
    if binary.kernels_gap:
        cause = f"Could not tell for every kernel in {path} whether it needs a hostcall buffer."
        advice = "With logging on, the runtime says when it refuses one."
        yield Finding(
            "hostcall-unknown",
            "warning",
            f"{cause} {advice}",
            binary.kernels_gap,
            Check("export AMD_LOG_LEVEL=1"),
        )


def _no_code(binary: Binary, gpu: Gpu) -> Finding:
    target = effective_target(gpu)
    cause = f'{binary.path} has no code for {target}: expect "invalid device function" or "no kernel image".'
    if binary.targets.cover(gpu.target):
        advice, fix = f"It has code for the real {gpu.target}.", f"unset {variable_for(gpu)}"
    elif binary.path.name == "train_gpt2amd":
        advice, fix = "Rebuild it.", f"make train_gpt2amd AMDGPU_TARGETS={gpu.target or target}"
    else:
        advice, fix = (
            "Rebuild it for that target.",
            f"export HIPCC_COMPILE_FLAGS_APPEND=--offload-arch={target}",
        )
    return Finding("binary-no-code", "error", f"{cause} {advice}", str(binary.targets), fix)


def _hostcall(binary: Binary, gpus: list[Gpu]) -> Finding:
    refused = {
        built: gpu
        for gpu in gpus
        for built in binary.hostcall_kernels
        if gpu.pcie_atomics is False and is_for(built, effective_target(gpu) or "")
    }
    names = sorted(
        {name for built in refused or binary.hostcall_kernels for name in binary.hostcall_kernels[built]}
    )
    if len(names) > MOST_KERNELS_SHOWN:
        names[MOST_KERNELS_SHOWN:] = [f"and {len(names) - MOST_KERNELS_SHOWN:,} more, which --json lists"]
    where = f"{next(iter(refused.values()))} has no" if refused else "a GPU has no"
    return Finding(
        "hostcall-refused" if refused else "hostcall-needed",
        "error" if refused else "note" if gpus and all(gpu.pcie_atomics for gpu in gpus) else "warning",
        f"Kernels in {binary.path} need a hostcall buffer (device assert, printf or malloc, or -O0). "
        f"They fail with hipErrorIllegalState (401) {'because' if refused else 'if'} {where} PCIe atomics. "
        "Rebuild without them.",
        "\n".join(names),
        "export HIPCC_COMPILE_FLAGS_APPEND='-O3 -DNDEBUG -mprintf-kind=buffered'",
    )


def _reason(path: Path, error: Exception) -> str:
    return str(error.strerror) if isinstance(error, OSError) else str(error).removeprefix(f"{path}: ")
