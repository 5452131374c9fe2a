"""A code object's instructions and its kernels' plain names, from LLVM's tools."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from llmhip._base.errors import UserError
from llmhip._diagnose.code_objects import CodeObject

_LINE = re.compile(r"^[0-9a-f]+ <(.+)>:$|^\t(\S+) *(.*?) *// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    mnemonic: str
    operands: str
    words: tuple[int, ...]

    @property
    def destination(self) -> int | None:
        """Of a branch."""
        if not self.mnemonic.startswith(("s_branch", "s_cbranch")):
            return None
        return self.address + 4 + 4 * ((self.words[0] & 0x7FFF) - (self.words[0] & 0x8000))

    def __str__(self) -> str:
        return f"{self.mnemonic} {self.operands}".strip()


def count(code: Sequence[Instruction], mnemonics: str | tuple[str, ...]) -> int:
    return sum(instruction.mnemonic.startswith(mnemonics) for instruction in code)


@cache
def llvm_tool(name: str) -> str:
    """ROCm's, or else the newest that is installed."""
    rocm = os.environ.get("ROCM_PATH") or "/opt/rocm"
    for candidate in [f"{rocm}/llvm/bin/{name}", *(f"{name}-{n}" for n in range(30, 17, -1)), name]:
        if path := shutil.which(candidate):
            return path
    raise UserError(f"{name} is not installed. It comes with ROCm, or with: sudo apt install llvm-19")


def run_llvm(name: str, *arguments: str, data: bytes = b"") -> bytes:
    result = subprocess.run([llvm_tool(name), *arguments], input=data, capture_output=True, check=False)
    if result.returncode:
        raise UserError(f"{name} failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def disassemble(image: bytes, processor: str) -> dict[str, list[Instruction]]:
    """The instructions under each symbol of an ELF file."""
    functions: dict[str, list[Instruction]] = {}
    listing = run_llvm("llvm-objdump", "--disassemble", f"--mcpu={processor}", "-", data=image).decode()
    for symbol, mnemonic, operands, address, encoding in _LINE.findall(listing):
        if symbol:
            instructions = functions[symbol] = []
        else:
            words = tuple(int(word, 16) for word in encoding.split())
            instructions.append(Instruction(int(address, 16), mnemonic, operands, words))
    return functions


def plain_names(code_objects: Sequence[CodeObject]) -> dict[str, str]:
    """Each kernel as its source names it: gemm_kernel<ForwardProduct<bf16>, 256, 128, true>."""
    mangled = sorted({kernel.name for code in code_objects for kernel in code.kernels})
    lines = run_llvm("llvm-cxxfilt", data="\n".join(mangled).encode()).decode().splitlines()
    noise = re.compile(r"^void |gpu::|\(anonymous namespace\)::|\([^()]*\)$")
    return {name: noise.sub("", line) for name, line in zip(mangled, lines, strict=True)}
