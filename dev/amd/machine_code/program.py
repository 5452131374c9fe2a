"""A code object in memory, and the running of its kernels through dispatch.c."""

import ctypes
import io
import struct
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_uint64, c_void_p
from dataclasses import dataclass
from enum import IntEnum

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from dev.amd.disassembly import Instruction, disassemble

from .tinygrad_isa import Compiler

Kind = IntEnum("Kind", "UNKNOWN COMPILED CORRECTED BARRIER END", start=0)
FAULTS = [
    "",
    "cannot be emulated",
    "touches memory outside every allocation",
    "jumps out of the code",
    "is in a loop that does not end",
    "needs every lane, but some are switched off",
    "finds no address space for its waves",
]
KINDS = {"s_barrier": Kind.BARRIER, "s_barrier_wait": Kind.BARRIER, "s_endpgm": Kind.END}
WHOLE_WAVE = ("v_wmma", "v_mfma", "v_permlanex16")
TTMP9 = 117  # where gfx12 has the block index
Prepare = CFUNCTYPE(None, c_uint64)


class Step(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("bytes", c_int),
        ("function", c_void_p),
        ("whole_wave", c_bool),
        ("buffers", c_int * 6),
    )


class Dispatch(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("code", "code_bytes", "entry", "arguments")),
        ("steps", POINTER(Step)),
        ("prepare", Prepare),
        *((name, c_int) for name in ("blocks", "threads", "lanes", "lds_bytes", "scratch_bytes")),
        ("block_register", c_int),
        *((name, c_uint64) for name in ("executed", "last_address")),
    )


class KernelFault(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    library: ctypes.CDLL  # dispatch.c and corrections.c
    compiler: Compiler
    correction: Callable[[str, Instruction], str | None]  # the function in corrections.c, if any


class Program:
    def __init__(self, machine: Machine, image: bytes, processor: str) -> None:
        self._machine, self._processor = machine, processor
        elf = ELFFile(io.BytesIO(image))
        segments = list(elf.iter_segments("PT_LOAD"))
        self._memory = ctypes.create_string_buffer(max(s["p_vaddr"] + s["p_memsz"] for s in segments))
        for segment in segments:
            ctypes.memmove(self._address(segment["p_vaddr"]), segment.data(), segment["p_filesz"])
        self._symbols = {
            symbol.name: symbol["st_value"]
            for table in elf.iter_sections()
            if isinstance(table, SymbolTableSection)
            for symbol in table.iter_symbols()
        }
        functions = disassemble(image, processor)
        self._instructions = {each.address: each for code in functions.values() for each in code}
        self._steps = (Step * (len(self._memory) // 4 + 1))()
        self._complaint = ""

    def run(self, kernel: str, blocks: int, threads: int, arguments: bytes, lds_bytes: int = 0) -> int:
        """Returns how many instructions the waves have executed."""
        # Scalar loads may read a little past the last argument.
        segment = ctypes.create_string_buffer(arguments, len(arguments) + 64)
        dispatch = self._describe(kernel)
        dispatch.blocks, dispatch.threads, dispatch.arguments = blocks, threads, ctypes.addressof(segment)
        dispatch.lds_bytes += lds_bytes
        self._complaint = ""
        if fault := FAULTS[self._machine.library.run(ctypes.byref(dispatch))]:
            instruction = self._instructions.get(dispatch.last_address)
            raise KernelFault(f"`{instruction}` at {dispatch.last_address:#x} {fault}{self._complaint}")
        return int(dispatch.executed)

    def _address(self, offset: int) -> int:
        return ctypes.addressof(self._memory) + offset

    def _describe(self, kernel: str) -> Dispatch:
        """Reads the kernel descriptor, as LLVM's AMDGPUUsage lays it out."""
        descriptor = self._symbols[f"{kernel}.kd"]
        lds, scratch, entry, rsrc2, properties = struct.unpack_from("<II8xq28xIH", self._memory, descriptor)
        user_registers, wants_arguments_alone = rsrc2 >> 1 & 31, properties & 0x7F == 1 << 3
        if not wants_arguments_alone:
            raise KernelFault("it wants more in its first scalar registers than the address of its arguments")
        return Dispatch(
            code=self._address(0),
            code_bytes=len(self._memory),
            entry=self._address(descriptor + entry),
            steps=self._steps,
            prepare=Prepare(self._prepare),
            lanes=32 if properties >> 10 & 1 else 64,
            lds_bytes=lds,
            scratch_bytes=scratch,
            block_register=TTMP9 if self._processor.startswith("gfx12") else user_registers,
        )

    def _prepare(self, word: int) -> None:
        try:
            self._steps[word] = self._step(self._instructions[4 * word])
        except Exception as error:  # it cannot pass through C
            self._complaint = f": {error!r}"

    def _step(self, instruction: Instruction) -> Step:
        size, whole_wave = 4 * len(instruction.words), instruction.mnemonic.startswith(WHOLE_WAVE)
        if instruction.mnemonic in KINDS:
            return Step(KINDS[instruction.mnemonic], size)
        if name := self._machine.correction(self._processor, instruction):
            return Step(Kind.CORRECTED, size, ctypes.cast(self._machine.library[name], c_void_p), whole_wave)
        function, buffers = self._machine.compiler.function(self._processor, instruction)
        return Step(Kind.COMPILED, size, function, whole_wave, buffers)
