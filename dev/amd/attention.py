"""The audit's rules for the main loops of the aligned bf16 attention kernels."""

import re
from collections.abc import Iterator, Mapping

from dev.amd.disassembly import Instruction
from dev.amd.steps import Step, fmas_per_read, measure_step
from dev.amd.targets import Target

KERNEL = re.compile(r"attention_(?P<kind>\w+)_kernel<bf16, (?P<size>\d+), true>")
STREAMED_TILES = {"forward": 2, "query_gradient": 3, "key_value_gradient": 4}
STREAMED_TILES |= {"wide_query_gradient": 3, "wide_key_gradient": 3, "wide_value_gradient": 2}
STATISTICS_LOADS = {"key_value_gradient": 8, "wide_key_gradient": 2, "wide_value_gradient": 1}

# Where a matrix instruction may have more than one LDS read. A lane has 256 registers. On gfx1100 a fragment
# takes two reads, so 1 needs 32 rows in a wave, which these heads have no room for. The fractions are the
# scores that waves exchange where even 16 rows do not fit in one.
READ_LIMITS: dict[str, dict[str, dict[int, float]]] = {
    "gfx942": {},
    "gfx1201": {
        "forward": {512: 1.38},
        "query_gradient": {256: 1.17},
        "key_value_gradient": {128: 1.25, 256: 1.75},
        "wide_query_gradient": {512: 1.5},
        "wide_key_gradient": {512: 1.5},
        "wide_value_gradient": {512: 1.38},
    },
    "gfx1100": {
        "forward": {128: 2, 256: 2.13, 512: 2.38},
        "query_gradient": {96: 2, 128: 2, 256: 2.17},
        "key_value_gradient": {64: 2, 96: 2, 128: 2.25, 256: 2.75},
        "wide_query_gradient": {512: 2.5},
        "wide_key_gradient": {512: 2.5},
        "wide_value_gradient": {512: 2.38},
    },
}
# At 96 channels, dK and dV would take 192 registers, and do not divide between two waves.
LEAST_FMAS, FEWER_FMAS = 16, {"attention_key_value_gradient_kernel<bf16, 96, true>": 8}  # a read, on gfx906
LEAST_COVER = 0.25  # of a step's matrix instructions: the shortest phase has a third


def step_faults(step: Step, processor: str, kind: str, size: int) -> Iterator[str]:
    limit = READ_LIMITS[processor].get(kind, {}).get(size, 1)
    if step.lds_reads > limit * step.matrix:
        yield f"reads LDS {step.lds_reads / step.matrix:.2f} times per matrix instruction, over {limit}"
    streamed = STREAMED_TILES[kind] * max(2, size // 64) + STATISTICS_LOADS.get(kind, 0)
    if step.loads > streamed:
        yield f"has {step.loads} global loads in a step that streams {streamed}: keep the rest resident"
    if step.cover < LEAST_COVER * step.matrix:
        yield f"waits for a global load after {step.cover} of a step's {step.matrix} matrix instructions"


def audit_attention(
    processor: str, kernels: Mapping[str, list[Instruction]], target: Target
) -> Iterator[str]:
    """Prints a table, and yields the faults."""
    matches = [match for name in kernels if (match := KERNEL.fullmatch(name))]
    if processor == "gfx906":
        for name in (match[0] for match in matches):
            if (fmas := fmas_per_read(kernels[name])) < (least := FEWER_FMAS.get(name, LEAST_FMAS)):
                yield f"{name} does {fmas:.1f} FMAs for each LDS read, under {least}"
    if not matches or processor not in READ_LIMITS:
        return
    width = max(len(match[0]) for match in matches)
    print(f"\n{f'{processor}, steps of attention':<{width}}  matrix  LDS reads  ratio  loads  cover")
    for match in matches:
        name, step = match[0], measure_step(kernels[match[0]], target)
        if step is None:
            yield f"{name} has no loop with a barrier that both loads and multiplies"
            continue
        print(
            f"{name:<{width}}  {step.matrix:6}  {step.lds_reads:9}  {step.lds_reads / step.matrix:5.2f}  "
            f"{step.loads:5}  {step.cover:5}"
        )
        faults = step_faults(step, processor, match["kind"], int(match["size"]))
        yield from (f"{name} {fault}" for fault in faults)
