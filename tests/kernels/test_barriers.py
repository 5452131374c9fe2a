"""Plants each way for a wave to pass a barrier with its LDS accesses unfinished."""

import subprocess

import pytest

from dev.amd.audit import audit

WORDS = {
    "gfx942": {"write": "ds_write_b32 v0, v1", "read": "ds_read_b32 v1, v0"},
    "gfx1100": {"write": "ds_store_b32 v0, v1", "read": "ds_load_b32 v1, v0"},
}
for words in WORDS.values():
    words.update(barrier="s_barrier", wait="s_waitcnt lgkmcnt(0)", wait_for_loads="s_waitcnt vmcnt(0)")
    words.update(wait_for_both="s_waitcnt vmcnt(1) lgkmcnt(0)", partial_wait="s_waitcnt vmcnt(0) lgkmcnt(1)")
WORDS["gfx1201"] = WORDS["gfx1100"] | {
    "barrier": "s_barrier_signal -1\\ns_barrier_wait -1",
    "wait": "s_wait_dscnt 0",
    "wait_for_loads": "s_wait_loadcnt 0",
    "wait_for_both": "s_wait_loadcnt_dscnt 0x100",
    "partial_wait": "s_wait_loadcnt_dscnt 0x001",
}

EARLY, BETWEEN = "before its LDS accesses have finished", "between a barrier's signal and its wait"
KERNELS = {
    "sound": ("write; wait; barrier; read", None),
    "one_wait_for_two_counters": ("write; wait_for_both; barrier", None),
    "shuffle": ("ds_bpermute_b32 v1, v0, v1; barrier", None),
    "write_that_is_jumped_over": ("s_branch 1f; write; s_endpgm; 1:; barrier", None),
    "wait_that_comes_later_in_the_file": (
        "write; s_branch 2f; 1:; barrier; s_endpgm; 2:; wait; s_branch 1b",
        None,
    ),
    "no_wait": ("write; barrier", EARLY),
    "read_that_another_wave_may_overwrite": ("read; barrier", EARLY),
    "wait_too_early": ("wait; write; barrier", EARLY),
    "wrong_counter": ("write; wait_for_loads; barrier", EARLY),
    "partial": ("write; write; partial_wait; barrier", EARLY),
    "branch_round_the_wait": ("write; s_cbranch_scc0 1f; wait; 1:; barrier", EARLY),
    "second_trip_of_a_loop": ("write; wait; 1:; barrier; write; s_cbranch_scc0 1b", EARLY),
    "long_jump": ("write; s_setpc_b64 s[0:1]; wait; barrier", "hides the paths"),
}
SPLIT = {
    "wait_after_the_signal": ("write; s_barrier_signal -1; wait; s_barrier_wait -1", EARLY),
    "read_before_the_others_arrive": ("s_barrier_signal -1; read; s_barrier_wait -1", BETWEEN),
}


@pytest.mark.parametrize("processor", WORDS)
def test_each_planted_fault_is_found(require_tool, tmp_path, processor):
    kernels = KERNELS | SPLIT if processor == "gfx1201" else KERNELS
    source = ""
    for name, (body, _) in kernels.items():
        text = "\\n".join(WORDS[processor].get(line, line) for line in body.split("; "))
        source += f'__attribute__((global)) void {name}() {{ asm volatile("{text}"); }}\n'
    path = tmp_path / "barriers.co"
    command = [
        require_tool("clang++-19"),
        "-x",
        "hip",
        "-O3",
        "-nogpulib",
        "-nogpuinc",
        "-c",
        "-",
        "-o",
        path,
    ]
    command += ["--cuda-device-only", "--no-gpu-bundle-output", f"--offload-arch={processor}"]
    subprocess.run(command, input=source, text=True, check=True)

    faults = audit([path], [])
    for name, (_, expected) in kernels.items():
        found = [fault for fault in faults if fault.startswith(f"{processor}: {name} ")]
        assert [expected in fault for fault in found] == [True] * bool(expected), name
