"""What the kernel says of the GPUs and their driver. llmc/machine/machine.c is the trainer's counterpart."""

import errno
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from llmhip._diagnose.doctor.sysroot import Sysroot
from llmhip._diagnose.doctor.targets import DESCRIBED, INTEGRATED, target_name

KFD_FOLDERS = ("/sys/class/kfd/kfd", "/sys/devices/virtual/kfd/kfd")
WSL2_CUDA = "/usr/lib/wsl/lib/libcuda.so.1"  # which NVIDIA's Windows driver puts there
VENDORS = {"0x1002": "AMD", "0x10de": "NVIDIA"}
GPU_CLASSES = ("0x03", "0x12")  # display, accelerator
VIDEO_HEAPS = (1, 2)  # with a large BAR, with a small one
MI300A = 29856  # an APU that shares its target with cards
XGMI = 11
LINK_ENABLED = 1
LINK_LACKS_ATOMICS = 4 | 8  # 32-bit and 64-bit


@dataclass(frozen=True)
class Gpu:
    """None stands for what neither the kernel nor the table of targets says."""

    node: int
    target: str | None
    memory_bytes: int | None
    integrated: bool | None
    pcie_atomics: bool | None
    pci_address: str
    uuid: str | None
    render_node: str

    def __str__(self) -> str:
        return f"{self.target or 'the GPU'} at {self.pci_address}"


@dataclass(frozen=True)
class PciGpu:
    address: str
    vendor: str
    driver: str | None


@dataclass
class Machine:
    kfd: str
    kernel: str | None
    driver_loaded: bool
    driver_version: str | None  # only AMD's packaged module has one
    container: bool
    wsl2: bool
    nvidia_driver: bool
    bus: list[PciGpu]
    gpus: list[Gpu] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)  # the files that say so, each with its error
    damaged: list[str] = field(default_factory=list)


def read_machine(root: Sysroot) -> Machine:
    kfd = next(filter(root.exists, KFD_FOLDERS), KFD_FOLDERS[0])
    machine = Machine(
        kfd=kfd,
        kernel=root.text("/proc/sys/kernel/osrelease") or None,
        driver_loaded=root.exists(kfd) or root.text("/sys/module/amdgpu/initstate") == "live",
        driver_version=root.text("/sys/module/amdgpu/version") or None,
        container=root.exists("/.dockerenv") or root.exists("/run/.containerenv"),
        wsl2=root.exists("/dev/dxg"),
        nvidia_driver=root.exists("/dev/nvidiactl") or root.exists(WSL2_CUDA),
        bus=[gpu for folder in root.glob("/sys/bus/pci/devices", "*") if (gpu := _pci_gpu(root, folder))],
    )
    _add_topology(root, machine)
    return machine


def _add_topology(root: Sysroot, machine: Machine) -> None:
    folder = f"{machine.kfd}/topology/nodes"
    try:
        numbers = [int(name) for name in root.names(folder) if name.isdecimal()]
    except OSError as error:
        if error.errno != errno.ENOENT:
            machine.damaged.append(f"{folder}: {error.strerror}")
        return
    nodes = {}
    for number in numbers:
        path = f"{folder}/{number}/properties"
        try:
            nodes[number] = _properties(root.read(path))
        except OSError as error:
            faults = machine.withheld if isinstance(error, PermissionError) else machine.damaged
            faults.append(f"{path}: {error.strerror}")
    cpus = {number for number, values in nodes.items() if values.get("cpu_cores_count")}
    for number, values in nodes.items():
        if values.get("simd_count"):
            machine.gpus.append(_gpu(root, f"{folder}/{number}", number, values, cpus))
        elif "simd_count" not in values and number not in cpus:
            machine.damaged.append(f"{folder}/{number}/properties: has no simd_count")


def _properties(text: str) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"^(\w+) (\d{1,20})\s*$", text, re.MULTILINE)}


def _tables(root: Sysroot, folder: str) -> Iterator[dict[str, int]]:
    return (_properties(root.text(f"{each}/properties")) for each in root.glob(folder, "*"))


def _gpu(root: Sysroot, folder: str, node: int, values: dict[str, int], cpus: set[int]) -> Gpu:
    banks, links = _tables(root, f"{folder}/mem_banks"), _tables(root, f"{folder}/io_links")
    memory = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in VIDEO_HEAPS)
    version, location = values.get("gfx_target_version"), values.get("location_id", 0)
    target = target_name(version // 10000, version // 100 % 100, version % 100) if version else None
    bus, device, function = location >> 8 & 255, location >> 3 & 31, location & 7
    return Gpu(
        node=node,
        target=target,
        memory_bytes=memory or None,
        integrated=(target in INTEGRATED or values.get("device_id") == MI300A)
        if target in DESCRIBED
        else None,
        pcie_atomics=next((_has_atomics(link) for link in links if link.get("node_to") in cpus), None),
        pci_address=f"{values.get('domain', 0):04x}:{bus:02x}:{device:02x}.{function}",
        uuid=f"GPU-{values['unique_id']:016x}" if values.get("unique_id") else None,
        render_node=f"/dev/dri/renderD{values.get('drm_render_minor', 0)}",
    )


def _has_atomics(link: dict[str, int]) -> bool | None:
    if link.get("type") == XGMI:
        return True
    flags = link.get("flags", 0)
    return flags & LINK_LACKS_ATOMICS != LINK_LACKS_ATOMICS if flags & LINK_ENABLED else None


def _pci_gpu(root: Sysroot, folder: str) -> PciGpu | None:
    vendor = VENDORS.get(root.text(f"{folder}/vendor"))
    if not vendor or not root.text(f"{folder}/class").startswith(GPU_CLASSES):
        return None
    driver = None
    with suppress(OSError):
        driver = (root.locate(folder) / "driver").readlink().name
    return PciGpu(PurePosixPath(folder).name, vendor, driver)
