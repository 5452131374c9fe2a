"""Runs the launches that the stand-in sends. stand_in/executor.c describes them."""

import ctypes
import json
import mmap
import socketserver
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from llmhip._diagnose.code_objects import parse_code_object

from .program import KernelFault, Machine, Program

MAP_FIXED_NOREPLACE = 0x100000
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = (
    ctypes.c_size_t,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
libc.munmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t)


@contextmanager
def device_memory(launch: dict[str, Any]) -> Iterator[None]:
    """Maps each allocation at the address that the program knows it by, and nothing between them."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED_NOREPLACE
    with Path(launch["memory"]).open("r+b") as file, ExitStack() as mappings:
        for address, size in launch["allocations"]:
            if libc.mmap(address, size, access, flags, file.fileno(), address - launch["base"]) != address:
                raise OSError(ctypes.get_errno(), f"cannot map device memory at {address:#x}")
            mappings.callback(libc.munmap, address, size)
        yield


class Executor:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._programs: dict[bytes, Program] = {}
        self.launched: set[str] = set()
        self.faults: list[tuple[str, str]] = []  # the kernel, and what it did
        self.instructions = 0

    def run(self, launch: dict[str, Any], image: bytes, arguments: bytes) -> bool:
        if image not in self._programs:
            self._programs[image] = Program(self._machine, image, parse_code_object(image).processor)
        kernel, (blocks, *more_blocks), (threads, *more_threads) = (
            launch[key] for key in ("kernel", "grid", "block")
        )
        self.launched.add(kernel)
        try:
            if max(more_blocks + more_threads) > 1:
                raise KernelFault("only launches of one dimension are emulated")
            with device_memory(launch):
                program = self._programs[image]
                self.instructions += program.run(kernel, blocks, threads, arguments, launch["lds_bytes"])
        except KernelFault as fault:
            self.faults.append((kernel, str(fault)))
            return False
        return True

    @contextmanager
    def listening(self) -> Iterator[str]:
        """Serves from a thread, on the socket whose path it gives."""
        executor = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                launch = json.loads(self.rfile.readline())
                image = self.rfile.read(launch["code_object_bytes"])
                arguments = self.rfile.read(launch["argument_bytes"])
                self.wfile.write(b"\0" if executor.run(launch, image, arguments) else b"\1")

        with (
            tempfile.TemporaryDirectory(prefix="llmhip-") as folder,
            socketserver.UnixStreamServer(f"{folder}/executor", Handler) as server,
        ):
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"{folder}/executor"
            finally:
                server.shutdown()
