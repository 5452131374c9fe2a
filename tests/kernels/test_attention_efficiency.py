"""What can be counted of attention's speed without a GPU. The audit holds the counts in its machine code."""

import json
import math
import subprocess

import numpy as np
import pytest
import torch

from dev.amd.attention import audit_attention
from dev.amd.audit import read_entries
from dev.amd.targets import find_target
from dev.opcheck import Server
from dev.opcheck.attention import attention_backward, attention_decode
from dev.opcheck.checker import execute
from tests.conftest import FAMILIES

# For the forward pass, dQ and dK/dV: the resident tokens of a block and of a wave. A step streams 32.
ROWS = {
    ("gfx1100", 64): [(256, 32), (256, 32), (128, 16)],
    ("gfx1201", 128): [(128, 16), (128, 16), (64, 16)],
    ("gfx942", 96): [(128, 32)] * 3,
}
CHATS = [70, 13, 150, 41] + [1] * 46  # and padding


@pytest.fixture
def launches(make, tmp_path):
    """The emulator's counts for each kernel, on one row of documents of these lengths."""

    def run(family, documents, binary=None, NH=1, build=attention_backward, **options):
        problem = build(torch.bfloat16, B=1, T=sum(documents), NH=NH, **options)
        *_, arguments = problem.calls.values()
        positions = torch.cat([torch.arange(length) for length in documents])
        arguments["positions"][0] = positions[-1] if build is attention_decode else positions
        tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
        counts = tmp_path / "counts.jsonl"
        counts.unlink(missing_ok=True)
        environment = {"LLMHIP_EMU_ARCH": family, "LLMHIP_EMU_COUNTS": str(counts)}
        with Server([binary or make("build/op_server_emu")], "gpu", "bf16", env=environment) as server:
            server.replace_workspace(problem.channels)
            execute(server, problem, tensors, misaligned=False)
        return [json.loads(line) for line in counts.read_text().splitlines()]

    return run


@pytest.mark.parametrize("head_size", [64, 96, 128, 256, 512])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_bank_conflicts(launches, family, head_size):
    kernels = launches(family, [64], D=head_size)
    count = 4 if head_size > 256 else 3  # dK and dV then have a kernel each
    assert [(kernel["lds_cycles"] > 0, kernel["lds_conflicts"]) for kernel in kernels] == [(True, 0)] * count


def test_shared_keys_have_one_owner_and_are_not_copied(launches):
    assert [launch["blocks"] for launch in launches("gfx942", [128], NH=6, D=96, group=3)] == [6, 6, 2]


def unmasked_tiles(documents, window, rows, kernel):
    """The tiles of `rows` resident tokens by 32 streamed ones in which some query sees some key."""
    seen = torch.block_diag(*(torch.ones(length, length) for length in documents)).tril()
    seen = seen.triu(1 - window) if window else seen
    resident_first = seen.T if kernel == 2 else seen
    return int(torch.nn.functional.max_pool2d(resident_first[None], (rows, 32), ceil_mode=True).sum())


def wasted_work(launches, family, size, binary=None):
    """For chats and for a window: each kernel's LDS cycles beyond those of its unmasked tiles.

    A block pays to stage a tile, and a wave to multiply by it. Two short rows give both prices, in the
    usual binary.
    """
    rows = [([1], 0), ([64], 0), (CHATS, 0), ([300], 40)]
    measured = [
        launches(family, documents, program, D=size, window=window)
        for (documents, window), program in zip(rows, [None, None, binary, binary], strict=True)
    ]
    waste = []
    for kernel, grains in enumerate(ROWS[family, size]):
        tiles = np.array([[unmasked_tiles(*row, grain, kernel) for grain in grains] for row in rows])
        cycles = np.array([kernels[kernel]["lds_cycles"] for kernels in measured])
        prices = np.linalg.solve(tiles[:2], cycles[:2])
        assert min(prices) >= 1, "if no wave skips a tile, its block seems to pay for all"
        waste.append([round(extra) for extra in cycles[2:] - tiles[2:] @ prices])
    return waste


@pytest.mark.parametrize(("family", "size"), ROWS)
def test_no_block_or_wave_works_on_a_masked_tile(launches, family, size):
    assert wasted_work(launches, family, size) == [[0, 0]] * 3


def test_the_count_sees_a_wave_that_skips_nothing(launches, plant):
    binary = plant("op_server_emu", "gfx942", "attention_forward.hip", "sight.wave_needs(key)", "true")
    forward, *backward = wasted_work(launches, "gfx942", 96, binary)
    assert min(forward) > 0
    assert backward == [[0, 0]] * 2


def decode(launches, family, documents, **options):
    return launches(family, documents, build=attention_decode, **options)


@pytest.mark.parametrize(("family", "busy"), [("gfx906", 176), ("gfx942", 512)])
def test_decoding_llama_8b_at_4096_tokens_fills_the_card(launches, family, busy):
    """Those cards have 60 and 304 compute units."""
    NH, NKV, D = 32, 8, 128
    split, merge = decode(launches, family, [4096], NH=NH, group=NH // NKV, D=D, channels=512)
    splits = (merge["global_bytes"] - NH * D * 2) / (NH * D * 4)  # those that had keys
    assert split["blocks"] >= splits * NKV == busy
    assert split["global_bytes"] + merge["global_bytes"] <= 1.16 * 4096 * 2 * NKV * D * 2


@pytest.mark.parametrize(
    ("documents", "window", "keys"), [([200], 0, 200), ([150, 136], 0, 136), ([301], 72, 72)]
)
@pytest.mark.parametrize(("group", "D"), [(1, 64), (7, 96), (16, 512)])
def test_decoding_reads_each_seen_key_and_value_once(launches, group, D, documents, window, keys):
    NH = 2 * group
    split, _ = decode(launches, "gfx1100", documents, NH=NH, group=group, D=D, window=window)
    queries_and_outputs = math.ceil(keys / 64) * NH * D * (2 + 4)
    assert split["global_bytes"] - queries_and_outputs == keys * 2 * 2 * D * 2


def test_decoding_a_short_context_is_one_launch(launches):
    assert len(decode(launches, "gfx1100", [64], D=64)) == 1


def test_a_sequence_decodes_to_the_same_bits_in_a_batch(make):
    batch, alone = (attention_decode(torch.float32, B=B, T=700, NH=1, D=8) for B in (3, 1))
    (together,), (apart,) = batch.calls.values(), alone.calls.values()
    apart["queries"][0], apart["cache"][0] = together["queries"][2], together["cache"][0]
    with Server([make("build/op_server_emu")], "gpu", "fp32", env={"LLMHIP_EMU_UNITS": "1"}) as server:
        server.replace_workspace(batch.channels)
        last_rows = {
            execute(server, problem, filter(torch.is_tensor, call.values()), False)[call["out"]][-8 * 4 :]
            for problem, call in [(batch, together), (alone, apart)]
        }
    assert len(last_rows) == 1


# One step of a kernel, in gfx1201's instructions.
LOAD, WAIT = "global_load_b128 v[0:3], v4, s[0:1]\\n", "s_wait_loadcnt 0\\n"
BARRIER, READ = "s_barrier_signal -1\\ns_barrier_wait -1\\n", "ds_load_b128 v[8:11], v5\\n"
PRODUCTS = (READ + "v_wmma_f32_16x16x16_bf16 v[16:23], v[8:11], v[12:15], v[16:23]\\n") * 8


@pytest.fixture
def audit_loop(require_tool, tmp_path):
    """The audit's faults in a forward kernel that loops over these instructions."""
    require_tool("llvm-objdump-19")
    require_tool("ld.lld-19")

    def run(processor, body):
        source = f"""struct bf16;
        template <class, int, bool> __attribute__((global)) void attention_forward_kernel(int steps) {{
            _Pragma("unroll 1") for (int i = 0; i < steps; i++) asm volatile("{body}");
        }}
        template __attribute__((global)) void attention_forward_kernel<bf16, 64, true>(int);"""
        command = [require_tool("clang++-19"), "-x", "hip", "-O3", "-nogpulib", "-nogpuinc", "-c", "-"]
        command += ["--cuda-device-only", "--no-gpu-bundle-output", f"--offload-arch={processor}"]
        subprocess.run([*command, "-o", tmp_path / "loop.co"], input=source, text=True, check=True)
        (entry,) = read_entries([tmp_path / "loop.co"])[processor]
        return list(audit_attention(processor, {entry.name: entry.code}, find_target(processor)))

    return run


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (WAIT + BARRIER + 4 * LOAD + PRODUCTS, None),
        (LOAD + "s_wait_loadcnt 1\\n" + BARRIER + PRODUCTS, None),
        (WAIT + BARRIER + LOAD + PRODUCTS + READ, "reads LDS 1.12 times per matrix instruction, over 1"),
        (WAIT + BARRIER + 5 * LOAD + PRODUCTS, "has 5 global loads in a step that streams 4"),
        (LOAD + WAIT + BARRIER + PRODUCTS, "waits for a global load after 0 of a step's 8"),
        (LOAD + "s_wait_loadcnt_dscnt 1\\n" + BARRIER + PRODUCTS, "waits for a global load after 0"),
        (LOAD + PRODUCTS + WAIT, "has no loop with a barrier"),
    ],
    ids=["sound", "partial wait", "extra read", "not resident", "drained", "drained with LDS", "no barrier"],
)
def test_the_audit_judges_a_step(audit_loop, step, fault):
    assert [fault in found for found in audit_loop("gfx1201", step)] == [True] * bool(fault)


def test_the_audit_wants_16_fmas_for_a_read_on_gfx906(audit_loop):
    read, fma = "ds_read_b128 v[8:11], v5\\n", "v_fmac_f32 v0, v1, v8\\n"
    assert audit_loop("gfx906", read + 16 * fma) == []
    assert audit_loop("gfx906", read + 15 * fma) == [
        "attention_forward_kernel<bf16, 64, true> does 15.0 FMAs for each LDS read, under 16"
    ]
