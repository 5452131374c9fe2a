"""What the trainer promises of any model holds for one with Mamba-2, DeltaNet and attention in turn."""

import json
import subprocess

import pytest

from tests.support.tiny_run import (
    Run,
    assert_recomputing_threads_and_resuming_change_no_bit,
    assert_refused,
    eval_file,
)

HYBRID = (
    "layers=4,channels=16,heads=2,vocab=257,context=256,norm=rms,gated=1,mlp=24,rope=100,rope_channels=4,"
    "mixers=mdam,mlps=0111,scan_heads=4,scan_head_size=8,scan_groups=2,scan_state=16,conv_bias=1,scan_bias=1,"
    "output_gate=1,embedding_scale=3,branch_scale=0.5,logit_divisor=2,fused_mlp=1"
)
NEW = f"-e {HYBRID} -t 64 -l 1e-2"


@pytest.mark.parametrize("method", ["", "--lora 4"])
def test_recomputing_threads_and_resuming_change_no_bit(tiny, method):
    assert_recomputing_threads_and_resuming_change_no_bit(tiny, f"{NEW} {method} -d 256 -c 0.1")


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adamw8"])
def test_it_learns_and_sharding_the_state_changes_nothing(tiny, require_tool, optimizer):
    require_tool("mpirun")
    flags = f"{NEW} -b 1 -x 12 -a 1 --optimizer {optimizer}"
    whole, sharded = (tiny(f"{flags} -z {stage}", ranks=2).losses for stage in (0, 1))
    assert whole[-1] < whole[0] - 0.3
    assert sharded == pytest.approx(whole, abs=1e-4)


@pytest.fixture
def emulated(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
    return Run(make("build/train_gpt2emu"), tmp_path)


def test_offloading_changes_no_bit(emulated):
    for folder, flags in [("kept", ""), ("offloaded", "-r 3 --offload 2")]:
        emulated(f"{NEW} -b 1 -x 2 -o {folder} {flags}")
    assert emulated.saved("offloaded", 2) == emulated.saved("kept", 2)


def test_hellaswag_puts_more_and_shorter_rows_in_the_same_memory(tiny, emulated):
    examples = [(i % 4, [i + 1, 7], *([9 * i + j, j] for j in range(4))) for i in range(6)]
    (tiny.folder / "eval.bin").write_bytes(eval_file(examples))
    flags = f"-e {HYBRID} -b 1 -x 0 -h 1 --hellaswag eval.bin --precision fp32"
    assert (
        emulated(f"{flags} -t 256").of("hellaswag", "correct")
        == tiny(f"{flags} -t 4").of("hellaswag", "correct")
        != []
    )


def converse(run, flags, turns):
    """The tokens of every reply, and how many earlier ones each turn found in the cache."""
    command = run.command(f"-e run/model_00000020.safetensors -x 0 -t 64 -g 4 --converse {flags}")
    lines = "".join(",".join(map(str, turn)) + "\n" for turn in turns)
    output = subprocess.run(
        command, cwd=run.folder, input=lines, text=True, capture_output=True, check=True
    ).stdout
    events = list(map(json.loads, output.splitlines()))
    return ([event[key] for event in events if key in event] for key in ("token", "cached"))


def test_a_state_goes_on_with_a_conversation_and_starts_again_if_that_is_rewritten(tiny):
    tiny(f"{NEW} -x 20 -o run")
    first = list(range(1, 52))
    reply, _ = converse(tiny, "", [first])
    turns = [first, [*first, *reply, 5], [*first[:9], 99, 7]]
    tokens, cached = converse(tiny, "", turns)
    assert cached == [0, 53, 0]
    assert list(converse(tiny, "-r 3", turns)) == [tokens, [0, 0, 0]]  # which has no cache


def test_memory_is_linear_in_the_length_and_a_state_is_not(tiny):
    def total(flags):
        return tiny(f"--plan -e {HYBRID},mixers=md -b 1 --head-chunk 128 --memory 1TiB {flags}").events[0][
            "total_bytes"
        ]

    first, second, third = (total(f"-t {T}") for T in (2048, 4096, 6144))
    assert third - second == pytest.approx(second - first, rel=0.01)
    assert len({total(f"-t {T} -x 0 -s 1") - total(f"-t {T} -x 0") for T in (128, 4096)}) == 1


@pytest.mark.parametrize(("mlps", "words"), [("0", "layer norms"), ("01", "GELU and layer norms")])
def test_the_plan_names_an_activation_only_if_there_is_an_mlp(make, mlps, words):
    command = [make("build/train_gpt2"), "--plan", "-r", "2", "-e", f"{HYBRID},mlps={mlps}"]
    assert f"recomputes {words}," in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("mixers=amx", "expected an a, an m or a d for each layer"),
        ("scan_state=129", "scan_state is 129, but must be from 1 to 128"),
        ("scan_groups=3", "scan_groups must divide scan_heads"),
        ("scan_norm_groups=5", "scan_norm_groups must divide"),
        ("rope_channels=10", "rope_channels must be even, and at most head_size"),
        ("rope_divisors=1:2:3", "a number for each pair of rotated channels"),
        ("rope_divisors=1:2,context=4 -t 8", "is above the context length"),
        ("post_norms=1", "branch_scale cannot go with post_norms"),
    ],
)
def test_an_impossible_model_is_refused(tiny, change, message):
    assert_refused(tiny, f"-e {HYBRID},{change} -x 1", message)
