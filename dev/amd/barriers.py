"""The audit's rule for barriers: on every path, a wave's LDS accesses have finished before it arrives at one.

The instruction waits for other waves, but not for memory. LLVM is meant to turn a fence into that wait, yet
some versions leave it out on gfx12 (llvm-project#159282), and some drop it at the top of a loop (#211684).
Reads count too, since another wave may overwrite what they read. Neither emulator can see such a race.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from dev.amd.disassembly import Instruction
from dev.amd.waits import successors

Test = Callable[[Instruction], bool]

# Shuffles count on the same counter, but touch no memory. A flat address may be one in LDS.
_ACCESS = re.compile(r"ds_(?!b?permute|swizzle|nop)|flat_")


def accesses_lds(instruction: Instruction) -> bool:
    return bool(_ACCESS.match(instruction.mnemonic))


def waits_for_lds(instruction: Instruction) -> bool:
    """For all of it: the last access is the last to finish."""
    if instruction.mnemonic == "s_waitcnt":
        return "lgkmcnt(0)" in instruction.operands
    # On gfx12 it has its own counter, which is the low byte of a wait for two.
    return instruction.mnemonic.endswith("_dscnt") and not instruction.words[0] & 0xFF


def named(*mnemonics: str) -> Test:
    return lambda instruction: instruction.mnemonic in mnemonics


def reached(code: Sequence[Instruction], start: Test, goal: Test, unless: Test) -> list[Instruction]:
    """Each goal that some path leads to from a start, with no `unless` on the way."""
    at = {instruction.address: instruction for instruction in code}
    ahead = [address for instruction in filter(start, code) for address in successors(instruction)]
    goals = []
    while ahead:
        if (instruction := at.pop(ahead.pop(), None)) is None or unless(instruction):
            continue
        if goal(instruction):
            goals.append(instruction)
        else:
            ahead += successors(instruction)
    return sorted(goals)


def barrier_faults(code: Sequence[Instruction]) -> Iterator[str]:
    signals, arrives = named("s_barrier_signal"), named("s_barrier_signal", "s_barrier")
    if not any(map(arrives, code)):
        return
    for jump in filter(named("s_setpc_b64", "s_swappc_b64"), code):
        yield f"has a call or a long jump at {jump.address:#x}, which hides the paths to its barriers"
    for barrier in reached(code, accesses_lds, arrives, unless=waits_for_lds):
        yield f"can reach the barrier at {barrier.address:#x} before its LDS accesses have finished"
    for access in reached(code, signals, accesses_lds, unless=named("s_barrier_wait")):
        yield f"accesses LDS at {access.address:#x}, between a barrier's signal and its wait"
