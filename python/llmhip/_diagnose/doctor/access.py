"""Whether the runtime can reach a GPU at all: driver, device nodes, container and WSL2."""

import errno
import os
from collections.abc import Iterator
from shlex import quote

from llmhip._diagnose.doctor.machine import WSL2_CUDA, Gpu, Machine
from llmhip._diagnose.doctor.sysroot import Sysroot
from llmhip._diagnose.findings import Check, Finding, Severity

KERNEL_LOG = Check("sudo dmesg | grep -i -e amdgpu -e kfd")
PASS_DEVICES = "docker run -it --device /dev/kfd --device /dev/dri IMAGE"


def reachable_gpus(root: Sysroot, machine: Machine) -> list[Gpu]:
    """The runtime skips a render node that is absent or withheld, but not one that is forbidden."""
    return [gpu for gpu in machine.gpus if root.open_error(gpu.render_node) in (0, errno.EACCES)]


def check_access(root: Sysroot, machine: Machine) -> Iterator[Finding]:
    if machine.gpus:
        yield from _check_devices(root, machine)
    if machine.withheld:
        yield Finding(
            "gpu-withheld",
            "note" if machine.gpus else "error",
            "The host has an AMD GPU that was not passed into this container or job. Pass it in, or ask the "
            "scheduler for it.",
            "\n".join(machine.withheld),
            PASS_DEVICES,
        )
    if machine.damaged:
        yield Finding(
            "topology-unreadable",
            "warning",
            "Could not tell which GPUs there are: part of the driver's list is unreadable.",
            "\n".join(machine.damaged),
            KERNEL_LOG,
        )
    if not machine.withheld and not machine.damaged:  # which would hide a GPU's address
        yield from _check_wsl2(machine) if machine.wsl2 and not machine.gpus else _check_bus(machine)


def _check_devices(root: Sysroot, machine: Machine) -> Iterator[Finding]:
    devices = ["/dev/kfd", *(gpu.render_node for gpu in machine.gpus)]
    errors = {device: error for device in devices if (error := root.open_error(device))}
    if forbidden := [device for device, error in errors.items() if error == errno.EACCES]:
        yield _forbidden(root, machine, forbidden)
    absent = {device: error for device, error in errors.items() if error != errno.EACCES}
    if not absent:
        return
    evidence = "\n".join(f"{device}: {os.strerror(error)}" for device, error in absent.items())
    fatal = "/dev/kfd" in absent or set(devices[1:]) <= absent.keys()
    outcome = "can use no GPU" if fatal else "numbers the other GPUs from 0"
    if machine.container or errno.EPERM in absent.values():
        cause = (
            f"Some of the host's GPU devices were not passed into this container or job, so HIP {outcome}."
        )
        yield Finding("device-not-passed", "error" if fatal else "note", cause, evidence, PASS_DEVICES)
    else:
        cause = f"The driver lists an AMD GPU whose device nodes cannot be opened, so HIP {outcome}."
        yield Finding("device-missing", "error" if fatal else "warning", cause, evidence, KERNEL_LOG)


def _forbidden(root: Sysroot, machine: Machine, devices: list[str]) -> Finding:
    lines, groups = [], set()
    for device in devices:
        try:
            status = root.locate(device).stat()
        except OSError:
            lines.append(f"{device}: permission denied, at a folder above it")
        else:
            lines.append(
                f"{device}: permission denied (group {status.st_gid}, mode {status.st_mode & 0o777:o})"
            )
            groups.add(status.st_gid)
    lines.append(f"your groups: {' '.join(map(str, sorted({os.getegid(), *os.getgroups()})))}")
    if machine.container:  # whose group names need not match the host's
        advice = "Start the container in the group that owns them (with Podman, --group-add keep-groups)."
        fix = PASS_DEVICES.replace(
            "IMAGE", "".join(f"--group-add {gid} " for gid in sorted(groups)) + "IMAGE"
        )
    else:
        advice = "Join the groups that own them, then log in again."
        fix = 'sudo usermod -aG render,video "$USER"'
    cause = f"You have no permission to open the GPU's devices, so HIP finds no GPU. {advice}"
    return Finding("device-permission", "error", cause, "\n".join(lines), fix)


def _check_wsl2(machine: Machine) -> Iterator[Finding]:
    if machine.nvidia_driver:
        cause = "Windows has NVIDIA's driver. If the GPU is NVIDIA's, llmhip has a build for it."
        yield Finding("nvidia-gpu", "note", cause, f"{WSL2_CUDA} exists", "make train_gpt2cu")
    yield Finding(
        "wsl2",
        "warning",
        "Could not tell which GPU there is, as this is WSL2. An AMD card needs AMD's Windows driver for WSL2 "
        "and the WSL build of ROCm. Under WSL2 it is normal for /dev/kfd to be absent and amd-smi to fail. "
        "llmhip uses the CPU here only with --device cpu.",
        "/dev/dxg exists",
        Check("rocminfo | grep -e gfx -e 'Marketing Name'"),
    )


def _check_bus(machine: Machine) -> Iterator[Finding]:
    """The cards that the compute driver does not list."""
    listed = {gpu.pci_address.partition(".")[0] for gpu in machine.gpus}  # partitions differ after the dot
    cards = [card for card in machine.bus if card.vendor == "AMD"]
    severity: Severity = "warning" if machine.gpus else "error"
    for card in cards:
        if card.address.partition(".")[0] in listed:
            continue
        evidence = f"PCI device {card.address}: driver {card.driver or 'missing'}"
        if card.driver == "amdgpu":
            cause = "amdgpu has left a GPU out of compute (KFD), as it does with old cards and firmware."
            yield Finding("gpu-not-in-kfd", severity, cause, evidence, KERNEL_LOG)
        elif card.driver:
            cause = (
                f"An AMD GPU is held by the driver {card.driver}, not amdgpu. Find the setting that binds it."
            )
            fix = f"grep -r -e {quote(card.driver)} -e amdgpu /proc/cmdline /etc/modprobe.d; {KERNEL_LOG}"
            yield Finding("driver-other", severity, cause, evidence, Check(fix))
        else:
            cause = "An AMD GPU has no driver. Load amdgpu on the host; Secure Boot can block the module."
            yield Finding("driver-missing", severity, cause, evidence, f"sudo modprobe amdgpu; {KERNEL_LOG}")
    if not machine.gpus and not cards:
        yield _no_amd_gpu(machine)


def _no_amd_gpu(machine: Machine) -> Finding:
    if machine.nvidia_driver:
        cause = "This machine's GPU is NVIDIA's, which ROCm cannot use. llmhip has a build for it."
        return Finding("nvidia-gpu", "note", cause, "/dev/nvidiactl exists", "make train_gpt2cu")
    if machine.bus:
        evidence = f"PCI device {machine.bus[0].address} is NVIDIA's, and /dev/nvidiactl is absent"
        cause, fix = (
            ("The host's NVIDIA GPU was not passed into this container.", "docker run -it --gpus all IMAGE")
            if machine.container
            else (
                "The NVIDIA GPU has no driver loaded. Install NVIDIA's, reboot, and check it.",
                Check("nvidia-smi"),
            )
        )
        return Finding("nvidia-unusable", "error", cause, evidence, fix)
    return Finding(
        "no-gpu",
        "warning",
        "No AMD GPU was found, so the trainer will use the CPU.",
        f"none in {machine.kfd}/topology or /sys/bus/pci/devices, and no /dev/dxg",
        Check("lspci -nn -d 1002:"),
    )
