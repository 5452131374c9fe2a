"""What each AMD processor offers a kernel. The figures are those of LLVM's AMDGPU back end."""

import re
from dataclasses import dataclass, replace

from llmhip._base.errors import UserError
from llmhip._diagnose.code_objects import Kernel

SIMDS = 4  # that share one pool of LDS: a compute unit on gfx9, a pair of them from gfx10 on


@dataclass(frozen=True)
class Target:
    wave_size: int
    most_waves: int  # on a SIMD
    registers: int  # vector registers in a SIMD, for each lane
    register_step: int  # a wave gets a multiple of this
    lds_pool: int
    lds_limit: int = 64 << 10  # for one block
    matrix_instruction: str | None = None  # for 16x16x16 in bf16

    @property
    def is_cdna(self) -> bool:
        """With the bf16 matrix instruction that the kernels use. Its tiles of 256 rows are 64 deep."""
        return "mfma" in (self.matrix_instruction or "")

    @property
    def gemm_tiles(self) -> tuple[str, ...]:
        """Those that the tuner chooses among in bf16."""
        count = 1 if not self.matrix_instruction else 3 if self.is_cdna else 2
        return ("128x128", "256x128", "256x256")[:count]

    def uses(self, kernel_name: str) -> bool:
        """False for a GEMM tile that is too large for this target, and is compiled to nothing."""
        tile = re.match(r"gemm_kernel<.*, (256), (\d+), true>", kernel_name)
        return not tile or "x".join(tile.groups()) in self.gemm_tiles

    def occupancy(self, kernel: Kernel) -> int:
        """Waves on each SIMD, with blocks as large as the kernel allows."""
        steps = max(1, -(-kernel.vector_registers // self.register_step))
        limits = [self.most_waves, self.registers // (steps * self.register_step)]
        if self.wave_size == 64:  # only gfx9 has too few scalar registers to go round
            limits.append(10 - sum(kernel.scalar_registers > count for count in (80, 88, 100)))
        if kernel.lds_bytes:
            waves_in_block = -(-kernel.most_threads // self.wave_size)
            limits.append(-(-(self.lds_pool // kernel.lds_bytes * waves_in_block) // SIMDS))
        return min(limits)


_WMMA = "v_wmma_f32_16x16x16_bf16"
_GCN = Target(wave_size=64, most_waves=10, registers=256, register_step=4, lds_pool=64 << 10)
_CDNA2 = replace(_GCN, most_waves=8, registers=512, register_step=8)
_CDNA3 = replace(_CDNA2, matrix_instruction="v_mfma_f32_16x16x16_bf16")
_RDNA2 = Target(wave_size=32, most_waves=16, registers=1024, register_step=16, lds_pool=128 << 10)
_TARGETS = {
    "gfx90a": replace(_CDNA2, matrix_instruction="v_mfma_f32_16x16x16bf16_1k"),
    "gfx90.": _GCN,
    "gfx94.": _CDNA3,
    "gfx950": replace(_CDNA3, lds_pool=160 << 10, lds_limit=160 << 10),
    "gfx101.": replace(_RDNA2, most_waves=20, register_step=8),
    "gfx103.": _RDNA2,
    "gfx110[01]|gfx1151|gfx120.": replace(_RDNA2, registers=1536, register_step=24, matrix_instruction=_WMMA),
    "gfx11..": replace(_RDNA2, matrix_instruction=_WMMA),
}


def find_target(processor: str) -> Target:
    for pattern, target in _TARGETS.items():
        if re.fullmatch(pattern, processor):
            return target
    raise UserError(f"{processor}: is unknown. Add it to dev/amd/targets.py.")
