"""What can be counted of the GPU kernels' speed without a GPU, and the tuner that picks their tiles."""

import json
import re
import subprocess

import pytest
import torch

from dev.amd.targets import find_target
from dev.opcheck import Server, check, hybrid, scan, select
from dev.opcheck.attention import rotary_backward, rotary_forward
from dev.opcheck.cases import case
from dev.opcheck.checker import DTYPES, bits, execute
from dev.opcheck.elementwise import activate, copy_columns
from dev.opcheck.linear import (
    adapter_backward,
    adapter_forward,
    linear_backward_input,
    linear_backward_weight,
    linear_forward,
)
from dev.opcheck.norms import layernorm_backward, layernorm_forward
from dev.opcheck.optimizers import adamw, adamw8, descend, global_norm, momentum, rescale
from dev.opcheck.vocabulary import cross_entropy, embedding_backward, embedding_forward
from llmhip._formats.shards import write_shard
from llmhip._parity.synthetic import random_tokens
from tests.conftest import OTHER_MFMAS
from tests.support.helpers import train

TILES = {"gfx1100": ["128x128", "256x128"], "gfx1201": ["128x128", "256x128"], "sm80": ["128x128", "256x128"]}
TILES |= {"gfx942": ["128x128", "256x128", "256x256"], "gfx906": ["128x128"], "gfx1030": ["128x128"]}
PRODUCTS = [linear_forward, linear_backward_input, linear_backward_weight]


@pytest.fixture
def launches(make, tmp_path):
    """The emulator's counts for each launch of a problem, in bf16."""

    def run(family, problem, **environment):
        counts = tmp_path / "counts.jsonl"
        counts.unlink(missing_ok=True)
        environment |= {"LLMHIP_EMU_ARCH": family, "LLMHIP_EMU_COUNTS": str(counts)}
        with Server([make("build/op_server_emu")], "gpu", "bf16", env=environment) as server:
            server.replace_workspace(problem.channels)
            values = (value for call in problem.calls.values() for value in call.values())
            execute(server, problem, set(filter(torch.is_tensor, values)), misaligned=False)
        return [json.loads(line) for line in counts.read_text().splitlines()]

    return run


def tensors_of(problem):
    *_, arguments = problem.calls.values()
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("family", [*TILES, *OTHER_MFMAS])
def test_every_tile_is_right_and_gives_the_same_bits(make, family):
    cases = [case(product, N=264, C=136, OC=280) for product in PRODUCTS]
    cases += select(r"linear_backward_weight N=2\d\d\d")
    cases += [case(linear_forward, N=136, C=72, OC=264, nf4=True, R=8)]
    cases += [case(linear_backward_input, N=136, C=264, OC=72, nf4=True, R=8)]
    cases += select(r"linear_forward N=520 C=448|linear_backward_input N=264 C=8 OC=1024")  # staggered
    checksums = set()
    for tile in TILES.get(family) or find_target(family).gemm_tiles:
        environment = {"LLMHIP_EMU_ARCH": family, "LLMHIP_GEMM_TILE": tile}
        with Server([make("build/op_server_emu")], "gpu", "bf16", env=environment) as server:
            results = [result for each in cases for result in check(server, each)]
        assert [str(result) for result in results if not result.passed] == []
        checksums.add(tuple(result.checksum for result in results))
    assert len(checksums) == 1


def test_cutting_only_the_last_wave_is_right_and_gives_the_same_bits_with_every_tile(make, tmp_path):
    """On two units, the third tile of rows is a wave of its own."""
    product = case(linear_forward, N=520, C=520, OC=8, residual=True, R=8)
    checksums = set()
    for tile in TILES["gfx942"]:
        counts = tmp_path / f"{tile}.jsonl"
        environment = {"LLMHIP_EMU_ARCH": "gfx942", "LLMHIP_EMU_UNITS": "2", "LLMHIP_GEMM_TILE": tile}
        environment["LLMHIP_EMU_COUNTS"] = str(counts)
        with Server([make("build/op_server_emu")], "gpu", "bf16", env=environment) as server:
            (result,) = check(server, product)
        assert result.passed, str(result)
        checksums.add(result.checksum)
        blocks = [json.loads(line)["blocks"] for line in counts.read_text().splitlines()]
        assert blocks[1:4] == [512 // int(tile[:3]), 2, 1]  # whole rows, two slices, and their sum
    assert len(checksums) == 1


@pytest.mark.parametrize(("tile", "share"), [("128x128", 0.5), ("256x128", 1), ("256x256", 1)])
def test_cdnas_large_tiles_load_whole_cache_lines(launches, tile, share):
    rows, cols = map(int, tile.split("x"))
    for problem in [
        linear_forward(torch.bfloat16, N=rows, C=128, OC=cols),
        linear_backward_input(torch.bfloat16, N=rows, C=cols, OC=128),
        linear_backward_weight(torch.bfloat16, N=128, C=cols, OC=rows),
    ]:
        *_, gemm = launches("gfx942", problem, LLMHIP_GEMM_TILE=tile)
        assert 2 * (rows + cols) * 128 == share * 128 * gemm["loaded_lines"], gemm


@pytest.mark.parametrize(
    ("family", "units", "chiplets"),
    [("gfx942", 304, 8), ("gfx942", 228, 6), ("gfx942", 76, 2), ("gfx942", 80, 4)],
    ids=["MI300X", "MI300A", "a quarter of an MI300X", "cut-down chiplets"],
)
def test_a_chiplet_loads_only_its_own_weights(launches, family, units, chiplets):
    """The output is two tiles high and 24 wide, so each chiplet needs all of the input and some weights."""
    N, C, OC = 136, 64, 24 * 128
    card = {"LLMHIP_EMU_UNITS": str(units), "LLMHIP_EMU_CHIPLETS": str(chiplets)}
    *_, gemm = launches(family, linear_forward(torch.bfloat16, N, C, OC), LLMHIP_GEMM_TILE="128x128", **card)
    assert gemm["chiplet_lines"] == chiplets * N + OC  # a row is one line


@pytest.mark.parametrize(("family", "tile"), [("gfx1100", "128x128"), ("gfx942", "256x128")])
def test_each_256_rows_start_on_another_memory_channel(launches, family, tile):
    """Rows of 1,024 bytes begin on four channels, and every tile's first row on the same one."""
    for problem in [
        linear_forward(torch.bfloat16, N=776, C=512, OC=8),
        linear_backward_input(torch.bfloat16, N=776, C=8, OC=512),
        adapter_forward(torch.bfloat16, N=1024, C=512, R=8),
    ]:
        *_, gemm = launches(family, problem, LLMHIP_GEMM_TILE=tile, LLMHIP_EMU_UNITS="1")
        assert gemm["first_channels"] == 4, gemm


@pytest.mark.parametrize("family", ["gfx1100", "gfx942"])
def test_decoding_reads_each_weight_once_in_one_launch(launches, family):
    C, OC, R = 2080, 16, 8
    inputs = 2 * (C + R) * OC // 8  # for each eight rows, and no cache is assumed
    for nf4, weights in [(False, 2 * C * OC), (True, C * OC // 2 + 4 * C * OC // 32)]:
        (launch,) = launches(family, linear_forward(torch.bfloat16, N=1, C=C, OC=OC, nf4=nf4, R=R))
        assert launch["global_bytes"] == weights + 2 * OC * R + inputs + 2 * OC
    (launch,) = launches(family, adapter_forward(torch.bfloat16, N=1, C=C, R=R))
    assert launch["global_bytes"] == 2 * (R * C + C + R)


@pytest.mark.parametrize(("family", "tile"), [(family, tile) for family in TILES for tile in TILES[family]])
def test_no_bank_conflicts_in_the_gemm(launches, family, tile):
    for product in PRODUCTS:
        *_, gemm = launches(family, product(torch.bfloat16, N=136, C=136, OC=136), LLMHIP_GEMM_TILE=tile)
        assert tile.replace("x", ", ") + ", true>" in gemm["kernel"]
        assert gemm["lds_cycles"] > 0
        assert gemm["lds_conflicts"] == 0, gemm


@pytest.mark.parametrize("family", TILES)
def test_no_bank_conflicts_with_nf4_or_adapters(launches, family):
    kernels = [
        *launches(family, linear_forward(torch.bfloat16, N=8, C=64, OC=64, nf4=True, R=16)),
        *launches(family, linear_backward_input(torch.bfloat16, N=8, C=64, OC=64, nf4=True, R=16)),
        *launches(family, adapter_forward(torch.bfloat16, N=64, C=64, R=16)),
        *launches(family, adapter_backward(torch.bfloat16, N=64, OC=64, rank=16)),
    ]
    assert [(kernel["lds_cycles"] > 0, kernel["lds_conflicts"]) for kernel in kernels] == [(True, 0)] * 5


@pytest.mark.parametrize("product", PRODUCTS[:2])
def test_nf4_and_an_adapter_take_one_launch_that_reads_each_code_once(launches, product):
    (gemm,) = launches("gfx1100", product(torch.bfloat16, N=128, C=128, OC=128, nf4=True, R=32))
    runs = 128 * 128 // 8  # each has 4 bytes of codes and loads its scale, which no cache is assumed to hold
    assert gemm["global_bytes"] == 2 * (2 * 128 * 128 + 2 * 128 * 32) + (4 + 4) * runs


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("family", ["gfx1100", "gfx942"])
@pytest.mark.parametrize("product", PRODUCTS[:2])
def test_unpacking_nf4_first_gives_the_same_bits(make, product, family, precision):
    problem = product(DTYPES[precision], N=9, C=520, OC=520, nf4=True, R=8, unpacks=True)
    (call,), tensors = problem.calls.values(), tensors_of(problem)
    scratch, out = tensors["unpacked"], tensors["out" if "out" in tensors else "dinp"]
    with Server([make("build/op_server_emu")], "gpu", precision, env={"LLMHIP_EMU_ARCH": family}) as server:
        server.replace_workspace(problem.channels)
        first = execute(server, problem, tensors.values(), misaligned=False)
        call["unpacked"] = None
        in_tiles = execute(server, problem, tensors.values(), misaligned=False)
    assert first[out] == in_tiles[out] != bits(out)
    assert first[scratch] != in_tiles[scratch]


@pytest.mark.parametrize("product", PRODUCTS[:2])
def test_unpacking_decodes_each_weight_once_for_all_rows(launches, product):
    problem = product(torch.bfloat16, N=264, C=128, OC=128, nf4=True, unpacks=True)
    unpack, *_, gemm = launches("gfx1100", problem)
    assert unpack["global_bytes"] == (4 + 4 + 16) * 128 * 128 // 8  # a Run's codes and scale, and the Run
    assert re.search(r"gemm_kernel<\w+::\w+Product<", gemm["kernel"])  # and not Coded


@pytest.mark.parametrize(("rows", "unpacked"), [(2048, 7), (2040, 0)])
def test_a_step_unpacks_nf4_from_2048_rows_on(make, tmp_path, monkeypatch, rows, unpacked):
    """A layer has four matrices, and the first needs no gradient for its input."""
    write_shard(tmp_path / "data.bin", random_tokens(8, 5000))
    monkeypatch.setenv("LLMHIP_EMU_COUNTS", str(counts := tmp_path / "counts.jsonl"))
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
    monkeypatch.setenv("LLMHIP_EMU_ARCH", "gfx942")
    flags = "-e layers=1,channels=8,heads=1,vocab=8,context=8 -i data.bin -x 1 -s 0 --lora 8 --base-bits 4"
    train(make("train_gpt2emu"), *flags.split(), "-b", rows // 8, cwd=tmp_path)
    assert counts.read_text().count("unpack_nf4_kernel") == unpacked
    assert ("Coded" in counts.read_text()) == (not unpacked)


def test_an_adapters_products_take_one_launch_of_thin_tiles_and_four_blocks_a_unit(launches):
    for problem, result_bytes in [
        (adapter_forward(torch.bfloat16, N=256, C=1152, R=16), 2),
        (linear_backward_weight(torch.bfloat16, N=1152, C=256, OC=16), 4),
    ]:
        (gemm,) = launches("gfx1100", problem, LLMHIP_EMU_UNITS="3")
        assert "64, 64, true>" in gemm["kernel"]
        assert gemm["blocks"] == 4 * 3
        # The wide operand once, as many loads of the thin one, and three slices' sums. A tile's
        # lanes all load those, even past the edge, and then the result is stored.
        sums = 3 * 4 * 256 * (16 + 64)
        assert gemm["global_bytes"] == 2 * (2 * 256 * 1152) + sums + result_bytes * 256 * 16


def test_an_adapter_goes_backward_in_two_launches_though_both_are_sliced(launches):
    kernels = launches("gfx1100", adapter_backward(torch.bfloat16, N=512, OC=512, rank=8))
    assert [kernel["blocks"] for kernel in kernels] == [8 * 2] * 2


def test_frozen_norms_leave_no_sums(launches):
    N, D = 64, 128
    (norm,) = launches("gfx1100", layernorm_backward(torch.bfloat16, N=40, C=D, frozen=True))
    assert norm["global_bytes"] == 2 * (3 * 40 * D + D)
    frozen, learning = (
        launches(
            "gfx1100", rotary_backward(torch.bfloat16, N=N, NH=2, NKV=1, D=D, normed=True, frozen=frozen)
        )
        for frozen in (True, False)
    )
    assert (len(frozen), len(learning)) == (1, 3)
    assert learning[0]["global_bytes"] - frozen[0]["global_bytes"] == frozen[0]["blocks"] * 2 * 4 * D


def test_the_counter_sees_conflicts_without_the_swizzle(plant, make, tmp_path):
    binary = plant("op_server_emu", "gfx1201", "tile.h", "^ swizzle * 16", "^ swizzle * 0")
    counts = tmp_path / "counts.jsonl"
    environment = {"LLMHIP_EMU_ARCH": "gfx1201", "LLMHIP_EMU_COUNTS": str(counts)}
    with Server([binary], "gpu", "bf16", env=environment) as server:
        assert all(result.passed for result in check(server, case(linear_forward, N=8, C=32, OC=8)))
    # Eight lanes read the same 16 bytes of eight 64-byte rows: four cycles where one would do. There are 4
    # waves, 2 steps, 4 + 4 fragments, and 4 such groups of lanes.
    assert json.loads(counts.read_text().splitlines()[0])["lds_conflicts"] == 4 * 2 * 8 * 4 * 3


# How often each tensor has to cross the bus: 2 for one that is read and written.
@pytest.mark.parametrize(
    ("operation", "shape", "crossings"),
    [
        (embedding_forward, {"N": 256, "C": 768, "V": 256, "T": 256}, {"out": 1, "wte": 1, "wpe": 1}),
        (layernorm_forward, {"N": 320, "C": 768}, {"out": 1, "inp": 1}),
        (
            layernorm_backward,
            {"N": 320, "C": 768, "residual": True},
            {"dinp": 1, "dresidual": 1, "dout": 1, "inp": 1},
        ),
        (
            layernorm_forward,
            {"N": 320, "C": 768, "rms": True, "bias": False, "residual": True},
            {"out": 1, "inp": 1, "residual": 1},
        ),
        (cross_entropy, {"N": 4, "V": 50257, "Vp": 50304}, {"logits": 2}),
        (global_norm, {"count": 80_000}, {"values": 1}),
        (adamw, {"count": 80_000}, {"params": 1, "master": 2, "m": 2, "v": 2, "grads": 1}),
        (adamw8, {"count": 80_000}, {"params": 1, "master": 2, "moments": 2, "grads": 1}),
        (momentum, {"count": 80_000}, {"m": 2, "grads": 2}),
        (rescale, {"rows": 256, "cols": 256}, {"out": 1, "inp": 1}),
        (rescale, {"rows": 64, "cols": 256, "addend": True}, {"out": 1, "inp": 1, "addend": 1}),
        (activate, {"N": 64, "C": 256, "activation": "gelu"}, {"out": 1, "gate": 1, "inp": 1}),
        (copy_columns, {"N": 64, "C": 256, "accumulate": True}, {"out": 2, "inp": 1}),
        (descend, {"count": 80_000}, {"params": 1, "master": 2, "direction": 1}),
    ],
)
def test_memory_bound_kernels_move_little_more_than_they_must(launches, operation, shape, crossings):
    problem = operation(torch.bfloat16, **shape)
    needed = sum(tensors_of(problem)[name].nbytes * times for name, times in crossings.items())
    assert needed <= sum(launch["global_bytes"] for launch in launches("gfx1100", problem)) <= 1.1 * needed


MAMBA_NORM = {"N": 40, "groups": 1, "group": 3072, "gate": "first", "weight": "own"}
DELTA_NORM = {"N": 40, "groups": 4, "group": 128, "gate": "last", "weight": "shared"}


# Each has so many tensors with a row for each token, which have to cross the bus once.
@pytest.mark.parametrize(
    ("operation", "shape", "tensors"),
    [
        (hybrid.output_gate_forward, {"N": 8, "C": 512}, 3),
        (hybrid.output_gate_backward, {"N": 8, "C": 512}, 5),
        (hybrid.conv_forward, {"N": 512, "X": 64, "bias": True}, 2),
        (hybrid.conv_backward, {"N": 512, "X": 64, "bias": True}, 3),
        (hybrid.conv_backward, {"N": 512, "X": 64, "bias": True, "frozen": True}, 3),
        (hybrid.group_norm_forward, MAMBA_NORM, 3),
        (hybrid.group_norm_forward, DELTA_NORM, 3),
        (hybrid.group_norm_backward, MAMBA_NORM, 5),
        (hybrid.group_norm_backward, DELTA_NORM, 5),
        (hybrid.group_norm_backward, {"N": 40, "groups": 4, "group": 128}, 3),
    ],
)
def test_convolutions_and_gates_move_little_more_than_they_must(launches, operation, shape, tensors):
    problem = operation(torch.bfloat16, **shape)
    needed = tensors * tensors_of(problem)["inp"].nbytes
    assert needed <= sum(launch["global_bytes"] for launch in launches("gfx1100", problem)) <= 1.1 * needed


@pytest.mark.parametrize("family", ["gfx942", "gfx1100", "gfx1201"])
def test_no_bank_conflicts_in_the_scan(launches, family):
    problem = scan.scan_backward(torch.bfloat16, B=1, T=64, H=1, G=1, K=128, V=64, delta=True, frozen=True)
    *multiplying, _ = launches(family, problem)
    assert [(kernel["lds_cycles"] > 0, kernel["lds_conflicts"]) for kernel in multiplying] == [(True, 0)] * 5


def test_every_chunk_of_a_scan_moves_as_many_bytes(launches):
    def moved(chunks):
        problem = scan.scan_backward(torch.bfloat16, B=1, T=64 * chunks, H=2, G=1, K=64, V=64, delta=True)
        return sum(launch["global_bytes"] for launch in launches("gfx1100", problem))

    one, two, six = map(moved, (1, 2, 6))
    assert six - one == 5 * (two - one) > 0


@pytest.mark.parametrize("delta", [False, True])
def test_decoding_reads_and_writes_a_scans_state_once_in_one_launch(launches, delta):
    H, K, V = 2, 128, 64
    problem = scan.scan_forward(torch.bfloat16, B=1, T=71, H=H, G=1, K=K, V=V, delta=delta, calls="70+1")
    _, _, step = launches("gfx1100", problem)
    # Each row of the state also loads q and k, and no cache is assumed.
    assert step["global_bytes"] == H * V * K * (4 + 4 + 2 + 2)


def test_the_embeddings_and_biases_gradients_read_their_input_once(launches):
    problem = embedding_backward(torch.bfloat16, N=256, C=768, V=256)
    tensors = tensors_of(problem)
    (table,) = launches("gfx1100", problem)
    assert table["global_bytes"] == tensors["dout"].nbytes + 2 * 4 * 768 * len(tensors["ids"].unique())
    *_, bias, total = launches("gfx1100", linear_backward_weight(torch.bfloat16, 512, 64, 256, bias=True))
    assert 1 <= (bias["global_bytes"] + total["global_bytes"]) / (2 * 512 * 256) <= 1.1


def test_rotary_touches_queries_and_keys_once_and_values_never(launches):
    N, NH, NKV, D = 64, 6, 2, 128
    for problem in rotary_forward, rotary_backward:
        (launch,) = launches("gfx1100", problem(torch.bfloat16, N=N, NH=NH, NKV=NKV, D=D))
        # A bf16 read and written, and an fp32 of the table, which the counter does not find in a cache.
        assert launch["global_bytes"] == N * (NH + NKV) * D * (2 + 2 + 4)


def test_the_tuner_tries_every_tile_once_and_remembers(make, tmp_path, monkeypatch, tile_cache):
    write_shard(tmp_path / "data.bin", random_tokens(100, 2000))
    counts = tmp_path / "counts.jsonl"
    monkeypatch.setenv("LLMHIP_EMU_COUNTS", str(counts))
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")

    def run(family, steps):
        monkeypatch.setenv("LLMHIP_EMU_ARCH", family)
        counts.unlink(missing_ok=True)
        flags = [
            "-e",
            "layers=1,channels=16,heads=1,vocab=100,context=136",
            "-i",
            "data.bin",
            "-b",
            1,
            "-s",
            0,
        ]
        events = train(make("train_gpt2emu"), *flags, "-x", steps, cwd=tmp_path)
        kernels = [json.loads(line)["kernel"] for line in counts.read_text().splitlines()]
        tiles = ["x".join(name.split(", ")[1:3]) for name in kernels if "gemm" in name and "Forward" in name]
        return [event["loss"] for event in events if event["event"] == "step"], tiles[
            ::5
        ]  # each step's first

    losses, tiles = run("gfx1100", 8)
    winner = tiles[-1]
    assert tiles == ["128x128", "256x128"] * 3 + [winner] * 2
    assert f"linear_forward:136x48x16+0/8\t{winner}\n" in tile_cache.read_text()

    tile_cache.write_text("damaged\n" + tile_cache.read_text().replace("\t128x128", "\t256x128"))
    assert run("gfx1100", 2) == (losses[:2], ["256x128"] * 2)
    assert run("gfx942", 3)[1] == TILES["gfx942"]  # another device starts afresh


@pytest.mark.parametrize(
    ("product", "light", "heavy"),
    [
        (linear_forward, {}, {"activation": "silu", "gated": True}),  # an MLP's gate, and its up projection
        (linear_forward, {"R": 8}, {"R": 48}),
        (linear_backward_input, {}, {"addend": True}),
        (linear_backward_weight, {}, {"accumulate": True}),
    ],
)
def test_the_tuner_gives_every_tile_the_same_work(launches, product, light, heavy):
    problem, other = (product(torch.bfloat16, N=136, C=8, OC=136, **work) for work in (light, heavy))
    ((name, first),), (second,) = problem.calls.items(), other.calls.values()
    problem.calls.update({f"{name} {i}": call for i, call in enumerate([second, first, second])})
    kernels = [launch["kernel"] for launch in launches("gfx1100", problem) if "gemm" in launch["kernel"]]
    assert [int(kernel.split(", ")[1]) for kernel in kernels] == [128, 128, 256, 256]


def test_an_unknown_tile_is_refused(make, monkeypatch):
    monkeypatch.setenv("LLMHIP_GEMM_TILE", "64x64")
    result = subprocess.run([make("train_gpt2emu")], capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "LLMHIP_GEMM_TILE=64x64: expected 128x128" in result.stderr
