"""Shows what was seen and what follows from it, as text or JSON."""

import json
from dataclasses import asdict, dataclass

import click

from llmhip._base.terminal import printable
from llmhip._diagnose.doctor.binary import Binary
from llmhip._diagnose.doctor.machine import Gpu, Machine
from llmhip._diagnose.doctor.override import effective_target
from llmhip._diagnose.doctor.pytorch import Torch
from llmhip._diagnose.doctor.toolchain import Rocm, Toolchain
from llmhip._diagnose.findings import Finding, as_object, print_findings

ATOMICS = {True: "PCIe atomics", False: "no PCIe atomics", None: "PCIe atomics unknown"}
KINDS = {True: "integrated", False: "discrete", None: "kind unknown"}


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    machine: Machine
    visible: list[Gpu]  # in HIP's order
    toolchain: Toolchain
    torch: Torch | None
    binary: Binary | None

    def index(self, gpu: Gpu) -> int | None:
        return self.visible.index(gpu) if gpu in self.visible else None


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report_as_object(report), indent=2))
        return
    for label, lines in _summary(report).items():
        for number, line in enumerate(lines or ["none found"]):
            click.echo(f"{'' if number else label:<10}{printable(line)}")
    click.echo("" if report.findings else "\nNo fault was found.")
    print_findings(report.findings, as_json)


def report_as_object(report: Report) -> dict[str, object]:
    machine, torch, binary = report.machine, report.torch, report.binary
    return {
        **as_object(report.findings),
        "gpus": [
            {**asdict(gpu), "index": report.index(gpu), "effective_target": effective_target(gpu)}
            for gpu in machine.gpus
        ],
        "kernel": machine.kernel,
        "driver": {"loaded": machine.driver_loaded, "version": machine.driver_version},
        "container": machine.container,
        "wsl2": machine.wsl2,
        "rocm": [asdict(rocm) for rocm in report.toolchain.installations],
        "compilers": [asdict(compiler) for compiler in report.toolchain.compilers],
        "torch": torch
        and {
            "path": torch.path,
            "version": torch.version,
            "build": torch.build,
            "runtime_version": torch.runtime_version,
            "targets": torch.targets.names or None,
        },
        "binary": binary
        and {
            "path": str(binary.path),
            "targets": binary.targets.names or None,
            "hostcall_kernels": binary.hostcall_kernels,
            "complete": not (binary.targets.gap or binary.kernels_gap),
        },
    }


def _summary(report: Report) -> dict[str, list[str]]:
    machine, torch, binary = report.machine, report.torch, report.binary
    system = [
        f"Linux {machine.kernel or 'of unknown version'}",
        f"amdgpu {machine.driver_version or 'loaded'}" if machine.driver_loaded else "amdgpu not loaded",
        *(name for name, found in (("container", machine.container), ("WSL2", machine.wsl2)) if found),
    ]
    unsure = machine.wsl2 or machine.withheld or machine.damaged
    rows = {
        "System": [", ".join(system)],
        "AMD GPUs": [_gpu(report, gpu) for gpu in machine.gpus] or (["could not tell"] if unsure else []),
        "ROCm": [_rocm(rocm) for rocm in report.toolchain.installations],
        "Compiler": [
            f"clang {compiler.clang_version or 'of unknown version'}, {compiler.path}"
            for compiler in report.toolchain.compilers
        ],
        "PyTorch": [line for line in (str(torch), str(torch.targets)) if line] if torch else [],
    }
    if binary:
        rows["Binary"] = [f"{binary.path}: {binary.targets}"]
        if not (binary.hostcall_kernels or binary.targets.gap or binary.kernels_gap):
            rows["Binary"].append("no kernel needs a hostcall buffer")
    return rows


def _gpu(report: Report, gpu: Gpu) -> str:
    index, posed = report.index(gpu), effective_target(gpu)
    parts = [
        (gpu.target or "target unknown") + (f" posing as {posed}" if posed != gpu.target else ""),
        f"{gpu.memory_bytes / 2**30:.1f} GiB" if gpu.memory_bytes else "memory unknown",
        KINDS[gpu.integrated],
        ATOMICS[gpu.pcie_atomics],
        gpu.pci_address,
    ]
    return f"{'not visible' if index is None else f'gpu:{index}'}  {', '.join(parts)}"


def _rocm(rocm: Rocm) -> str:
    version = rocm.version or (f"HIP {rocm.hip_version}" if rocm.hip_version else "unknown version")
    return f"{version}, in {rocm.path}"
