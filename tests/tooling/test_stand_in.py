"""The stand-in for libamdhip64, under a small program that was linked against the real one."""

import json
import os
import socket
import struct
import subprocess

import pytest

from llmhip._diagnose.code_objects import parse_code_object

PROGRAM = r"""
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 256))) void
KERNEL plain(char small, double wide, int *out) { *out = small + wide; }
KERNEL asserting(char, double, int *) { // writes to the hostcall buffer, as an assert would
    **(volatile int **)((char *)__builtin_amdgcn_implicitarg_ptr() + 80) = 1;
}

// Takes pairs of a command and a number, and prints the status of each.
int main(int argc, char **argv) {
    char small = 7, *memory = nullptr;
    double wide = 2.5;
    void *arguments[] = {&small, &wide, &memory};
    for (int i = 1; i < argc; i += 2) {
        int n = atoi(argv[i + 1]), status = -1;
        auto is = [&](const char *command) { return strcmp(argv[i], command) == 0; };
        if (is("plain")) status = hipLaunchKernel((void *)plain, 3, n, arguments, 0, nullptr);
        if (is("asserting")) status = hipLaunchKernel((void *)asserting, 3, n, arguments, 0, nullptr);
        if (is("device")) status = hipSetDevice(n);
        if (is("allocate")) status = hipMalloc((void **)&memory, size_t(n) << 20);
        if (is("free")) status = hipFree(memory + n);
        if (is("upload")) status = hipMemcpyAsync(memory + n, &wide, 8, hipMemcpyHostToDevice, nullptr);
        if (is("wait")) status = hipStreamSynchronize(nullptr);
        if (is("last")) status = hipGetLastError();
        printf("%d ", status);
    }
}
"""


@pytest.fixture(scope="module")
def start(make, require_tool, tmp_path_factory):
    library = make("build/stand_in/libamdhip64.so")
    folder = tmp_path_factory.mktemp("stand_in")
    (folder / "program.hip").write_text(PROGRAM)
    flags = "-x hip -O3 -nogpulib -nogpuinc -D__HIP_PLATFORM_AMD__ -mcode-object-version=5 -fPIC"
    targets = "--offload-arch=gfx1100 --offload-arch=gfx90a:xnack-"
    for command in (f"{flags} {targets} -c program.hip", "program.o -lamdhip64 -o program"):
        subprocess.run([require_tool("clang++-19"), *command.split()], cwd=folder, check=True)

    def start(commands, **settings):
        variables = {f"LLMHIP_STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
        environment = {**os.environ, "LD_LIBRARY_PATH": str(library.parent), **variables}
        return subprocess.Popen(
            [folder / "program", *commands.split()], env=environment, stdout=subprocess.PIPE
        )

    return start


def statuses(process):
    return [int(word) for word in process.communicate(timeout=60)[0].split()]


@pytest.mark.parametrize(
    ("commands", "settings", "expected"),
    [
        ("plain 256 plain 257 plain 1025 plain 0", {}, [0, 719, 1, 1]),
        ("plain 64 asserting 64", {}, [0, 0]),
        ("plain 64 asserting 64", {"devices": "atomics=0"}, [0, 401]),
        ("plain 64", {"devices": "target=gfx1101"}, [98]),
        ("plain 64", {"devices": "target=gfx90a:sramecc+:xnack-"}, [0]),
        ("plain 64", {"devices": "target=gfx90a:sramecc+:xnack+"}, [98]),
        (
            "plain 64 device 1 plain 64 device 2",
            {"devices": "target=gfx1100;target=gfx1036"},
            [0, 0, 98, 101],
        ),
        ("device 1 plain 64", {"devices": "target=gfx1036;target=gfx1100"}, [0, 98]),
        ("device 0", {"devices": ""}, [100]),
        ("allocate 5 allocate 4 free 8 free 0 allocate 4", {"devices": "memory=10,held=6"}, [2, 0, 1, 0, 0]),
        (f"allocate 1 upload {2**20 - 8} upload {2**20 - 7}", {}, [0, 0, 1]),
        ("wait 0 wait 0 wait 0", {"faults": "hipStreamSynchronize:2:719"}, [0, 719, 0]),
        ("wait 0 wait 0 wait 0 device 0", {"faults": "hipStreamSynchronize:2+:719"}, [0, 719, 719, 0]),
        ("wait 0 device 0 wait 0 device 0", {"faults": "hipStreamSynchronize:2++:719"}, [0, 0, 719, 719]),
        ("plain 257 wait 0 last 0", {"version": 60200000}, [719, 0, 0]),
        ("plain 257 wait 0 last 0 last 0", {"version": 70000000}, [719, 0, 719, 0]),
    ],
)
def test_statuses(start, commands, settings, expected):
    assert statuses(start(commands, **settings)) == expected


@pytest.mark.parametrize(("answer", "status"), [(b"\0", 0), (b"\1", 700)])
def test_the_executor_gets_code_arguments_and_memory(start, tmp_path, answer, status):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "s"))
        server.listen()
        server.settimeout(60)
        process = start("allocate 1 upload 8 plain 64 wait 0", executor=tmp_path / "s")
        with server.accept()[0] as connection, connection.makefile("rb") as stream:
            launch = json.loads(stream.readline())
            code, arguments = stream.read(launch["code_object_bytes"]), stream.read(launch["argument_bytes"])
            ((address, size),) = launch["allocations"]
            memory = os.open(launch["memory"], os.O_RDONLY)
            contents = os.pread(memory, 16, address - launch["base"])
            os.close(memory)
            connection.sendall(answer)

    assert (launch["kernel"], launch["grid"], launch["block"]) == ("plain", [3, 1, 1], [64, 1, 1])
    assert parse_code_object(code).target == "gfx1100"
    assert arguments.startswith(struct.pack("bdP", 7, 2.5, address))
    assert (size, contents) == (2**20, b"\xff" * 8 + struct.pack("d", 2.5))
    assert statuses(process) == [0, 0, 0, status]
