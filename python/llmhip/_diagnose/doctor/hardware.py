"""What can be wrong with a GPU that the runtime does reach."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from llmhip._diagnose.doctor.machine import Gpu, Machine
from llmhip._diagnose.doctor.sysroot import Sysroot
from llmhip._diagnose.findings import Check, Finding

NOTABLE_SHARE = 0.25  # where the trainer warns too


def check_atomics(gpus: list[Gpu]) -> Iterator[Finding]:
    if lacking := [gpu for gpu in gpus if gpu.pcie_atomics is False]:
        yield Finding(
            "no-pcie-atomics",
            "warning",
            "A GPU has no PCIe atomics, so HIP refuses any kernel that needs a hostcall buffer (device "
            "assert, printf or malloc, or -O0) with hipErrorIllegalState (401). llmhip's kernels need none. "
            "For others, use a slot wired to the CPU, or in a VM pass through only the card's function 0.",
            "\n".join(f"{gpu}: the link from node {gpu.node} to the CPU has no atomics" for gpu in lacking),
            Check("sudo lspci -vvv | grep -e '^[0-9a-f]' -e AtomicOps"),
        )


def check_memory(root: Sysroot, machine: Machine, gpus: list[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        gpu_id = _number(root, f"{machine.kfd}/topology/nodes/{gpu.node}/gpu_id")
        files = root.glob(f"{machine.kfd}/proc", f"[0-9]*/vram_{gpu_id}")
        holders = {PurePosixPath(path).parent.name: size for path in files if (size := _number(root, path))}
        device = f"/sys/class/drm/{PurePosixPath(gpu.render_node).name}/device"
        used = max(sum(holders.values()), _number(root, f"{device}/mem_info_vram_used"))
        if not gpu.memory_bytes or used <= gpu.memory_bytes * NOTABLE_SHARE:
            continue
        lines = [f"{used >> 20:,} of {gpu.memory_bytes >> 20:,} MiB in use"]
        for pid, size in holders.items():
            # KFD gives the host's process ids, which mean something else, or nothing, in a container.
            name = "" if machine.container else root.text(f"/proc/{pid}/comm")
            lines.append(f"{name or 'a process'} (pid {pid}, {size >> 20:,} MiB)")
        cause = f"Other programs hold much of the memory of {gpu}. Stop them if your run does not fit."
        yield Finding(
            "memory-held", "warning", cause, "\n".join(lines), Check(f"sudo fuser -v {gpu.render_node}")
        )


def _number(root: Sysroot, path: str) -> int:
    try:
        return int(root.text(path))
    except ValueError:
        return 0
