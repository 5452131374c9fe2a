"""The audit's rules for the main loops of the scan's aligned bf16 kernels."""

import re
from collections.abc import Iterator, Mapping

from dev.amd.disassembly import Instruction, count
from dev.amd.steps import depth_loops, fmas_per_read, measure_step
from dev.amd.targets import Target

KERNEL = re.compile(r"scan_(?P<kind>forward|backward|pairs|keys)_kernel<bf16, true>")

# In a step: the products of two 64 x 64 squares, and the global loads, which are two for each square and a
# few for the gates. One more of either would be work done twice.
PRODUCTS = {"forward": 8, "backward": 8, "pairs": 2, "keys": 3}
LOADS = {"forward": 18, "backward": 18, "pairs": 8, "keys": 13}
SWEEPS = ("forward", "backward")  # too few blocks run these for one to hide another's waits for memory

# For each matrix instruction: LDS reads, and all other instructions.
LIMITS = {"gfx1100": (3.2, 23), "gfx1201": (1.7, 20), "gfx942": (0.6, 11)}
LEAST_FMAS_PER_READ, LEAST_FMA_SHARE = 6.4, 0.55  # on gfx906, where a thread has 2 x 8 sums
THREADS = 256


def matrix_faults(code: list[Instruction], kind: str, processor: str, target: Target) -> Iterator[str]:
    """Prints the rest of the kernel's row."""
    if (step := measure_step(code, target)) is None:
        print()
        yield "has no loop with a barrier that both loads and multiplies"
        return
    reads, others = step.lds_reads / step.matrix, step.others / step.matrix
    print(f"  {step.matrix:6}  {reads:9.2f}  {others:6.1f}  {step.loads:5}  {step.cover:5}")
    product = (64 // 16) ** 3 // (THREADS // target.wave_size)  # a wave's matrix instructions
    most_reads, most_others = LIMITS[processor]
    if step.matrix > PRODUCTS[kind] * product:
        yield f"has {step.matrix} matrix instructions in a step that needs {PRODUCTS[kind] * product}"
    if reads > most_reads:
        yield f"reads LDS {reads:.2f} times per matrix instruction, over {most_reads}"
    if others > most_others:
        yield f"issues {others:.1f} other instructions per matrix instruction, over {most_others}"
    if step.loads > LOADS[kind]:
        yield f"has {step.loads} global loads in a step that needs {LOADS[kind]}"
    if kind in SWEEPS and step.cover < product:
        yield f"waits for a global load after {step.cover} matrix instructions, not {product}"


def fma_faults(code: list[Instruction]) -> Iterator[str]:
    """Prints the rest of the kernel's row."""
    fmas = fmas_per_read(code)
    share = min((count(loop, "v_fma") / len(loop) for loop in depth_loops(code)), default=0)
    print(f"  {fmas:9.1f}  {share:9.0%}")
    if fmas < LEAST_FMAS_PER_READ:
        yield f"does {fmas:.1f} FMAs for each LDS read, under {LEAST_FMAS_PER_READ}"
    if share < LEAST_FMA_SHARE:
        yield f"has a loop in which {share:.0%} of the instructions are FMAs, under {LEAST_FMA_SHARE:.0%}"


def audit_scan(processor: str, kernels: Mapping[str, list[Instruction]], target: Target) -> Iterator[str]:
    """Prints a table, and yields the faults."""
    matches = [match for name in kernels if (match := KERNEL.fullmatch(name))]
    if not matches or processor not in (*LIMITS, "gfx906"):
        return
    width = max(len(match[0]) for match in matches)
    columns = "matrix  LDS reads  others  loads  cover" if processor in LIMITS else "FMAs/read  FMA share"
    print(f"\n{f'{processor}, steps of the scan':<{width}}  {columns}")
    for match in matches:
        name, code = match[0], kernels[match[0]]
        print(f"{name:<{width}}", end="")
        faults = (
            matrix_faults(code, match["kind"], processor, target) if processor in LIMITS else fma_faults(code)
        )
        yield from (f"{name} {fault}" for fault in faults)
