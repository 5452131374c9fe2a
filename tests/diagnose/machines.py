"""Made-up machines: the parts of /sys, /dev and /proc that the trainer and the Makefile read."""

import tarfile

NODES = "sys/class/kfd/kfd/topology/nodes"
VENDORS = {"amd": 0x1002, "nvidia": 0x10DE}


class Machine:
    def __init__(self, root):
        self.root = root
        self.gpus = 0
        root.mkdir()

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def write_properties(self, folder, **values):
        self.write(f"{folder}/properties", "".join(f"{key} {value}\n" for key, value in values.items()))

    def add_gpu(self, target, *, bus=None, memory_gib=24, atomics=True):
        """An AMD GPU in working order. The stand-in puts the nth GPU that it shows on bus 3 + n."""
        index = self.gpus
        self.gpus += 1
        node = f"{NODES}/{index + 1}"
        self.write_properties(f"{NODES}/0", cpu_cores_count=16, simd_count=0, gfx_target_version=0)
        self.write_properties(
            node,
            cpu_cores_count=0,
            simd_count=192,
            gfx_target_version=int(target[3:-2]) * 10000 + int(target[-2], 16) * 100 + int(target[-1], 16),
            location_id=(bus or 3 + index) << 8,
            domain=0,
            drm_render_minor=128 + index,
        )
        self.write_properties(f"{node}/mem_banks/0", heap_type=1, size_in_bytes=memory_gib << 30)
        self.write_properties(f"{node}/io_links/0", type=2, node_to=0, flags=1 if atomics else 13)
        self.write(f"{node}/gpu_id", f"{5000 + index}\n")
        self.write("dev/kfd")
        self.write(f"dev/dri/renderD{128 + index}")

    def add_pci_device(self, vendor, *, kind=0x030000, driver=None):
        folder = "sys/bus/pci/devices/0000:03:00.0"
        self.write(f"{folder}/vendor", f"{VENDORS[vendor]:#06x}\n")
        self.write(f"{folder}/class", f"{kind:#08x}\n")
        if driver:
            (self.root / folder / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")

    def unpack(self, archive):
        with tarfile.open(archive) as tree:
            for member in tree:
                if member.isfile():
                    self.write(member.name, tree.extractfile(member).read().decode())
