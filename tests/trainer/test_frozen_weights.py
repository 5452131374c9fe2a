"""Frozen weights that are sharded over ranks or streamed from the host change no result and hang no rank."""

import copy
import functools
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from llmhip._formats.adapters import write_adapters
from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from llmhip._parity.comparison import FP32_LIMIT
from tests.support import adapters
from tests.support.adapters import errors, random_records, train_in_pytorch, write_records
from tests.support.families import family_model
from tests.support.helpers import llmhip
from tests.support.pairs import random_pairs, write_pairs
from tests.support.tiny_run import Result, eval_file, wait_for_step

RECORDS = random_records(
    [25, 2, 9, 14, 9, 17, 5, 3, 11, 20, 7]
)  # five rows of 24, so one rank has a row less
JOB = "-e adapters.safetensors -i records.bin -j records.bin -t 24 -l 1e-2 -c 0.1 --precision fp32"
# Five layers each, so that both slots are used again. In the last two, blocks differ in size.
MODELS = {
    "llama": {"num_hidden_layers": 5},
    "qwen3_5_moe_text": {
        "num_hidden_layers": 5,
        "layer_types": [f"{kind}_attention" for kind in ("linear", "full", "linear", "linear", "full")],
    },
    "gemma4_text": {},
}


@pytest.fixture(autouse=True)
def _machine(require_tool, monkeypatch, make):
    require_tool("mpirun")
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(make("build/rccl/librccl.so.1").parent))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder with the trainer's files, and the same model as PEFT has it."""

    @functools.cache
    def save(family, size):
        folder, base = tmp_path_factory.mktemp(family), family_model(family, size, **MODELS[family])
        model = adapters.with_adapters(base)
        base.save_pretrained(folder / "peft")
        model.save_pretrained(folder / "peft")
        ours = load(str(folder / "peft")).model
        write_model(folder / "base.safetensors", ours.base, "fp32")
        write_adapters(folder / "adapters.safetensors", ours.adapters, folder / "base.safetensors")
        write_records(folder / "records.bin", RECORDS)
        return folder, model

    return save


@pytest.fixture
def use(saved, tiny):
    def install(family="llama", size="odd"):
        folder, model = saved(family, size)
        shutil.copytree(folder, tiny.folder, dirs_exist_ok=True)
        return model

    return install


@pytest.fixture
def emulator(make):
    return make("build/train_gpt2emu")


def first_gradients(folder):
    """After one step with no clipping, Adam's first moment is a tenth of them. Each rank saves a range."""
    pieces = []
    for path in sorted(folder.glob("state_00000001_*.bin")):
        first, end = np.fromfile(path, np.int64, 2, offset=168)
        pieces.append(np.fromfile(path, np.float32, end - first, offset=1024))
    return 10 * np.concatenate(pieces)


def results(run):
    """All that a run reports, but for its times, notes and memory."""
    keys = {"step": ("loss", "norm"), "val": ("loss",), "sample": ("tokens",), "hellaswag": ("correct",)}
    return {(kind, key): run.of(kind, key) for kind in keys for key in keys[kind]}


def memory(run):
    return run.of("start", "total_bytes")[0]


def start_each(tiny, flags_of_each, status=0):
    return tiny.run_ranks([tiny.command(flags) for flags in flags_of_each], status)


# ---- The same losses and gradients


@pytest.mark.parametrize(
    ("family", "size", "bits"), [("llama", "odd", 16), ("qwen3_5_moe_text", "aligned", 4)]
)
def test_sharded_over_three_ranks_streamed_and_whole_all_match_peft(use, tiny, emulator, family, size, bits):
    model = use(family, size)
    model = adapters.round_to_nf4(copy.deepcopy(model)) if bits == 4 else model
    losses, exact = train_in_pytorch(model, RECORDS, 1)
    ways = {
        "whole": ("-b 2", {"ranks": 3}),
        "sharded": ("-b 2 --shard-blocks 5", {"ranks": 3}),
        "streamed": ("-b 5 --stream-blocks 5 --host-tables 1", {"trainer": emulator}),
    }
    for name, (flags, how) in ways.items():
        run = tiny(f"{JOB} --base-bits {bits} -x 1 -n 1 --max-norm 0 -o {name} {flags}", **how)
        assert run.losses == pytest.approx(losses, rel=FP32_LIMIT), name
        found = errors(adapters.by_pefts_names(first_gradients(tiny.folder / name), model), exact)
        assert max(found.values()) < FP32_LIMIT, (name, found)
    assert np.array_equal(*(first_gradients(tiny.folder / name) for name in ("whole", "sharded")))


@pytest.mark.parametrize("family", MODELS)
def test_sharding_changes_no_bit_of_a_run(use, tiny, family):
    """With slices, validation, samples that only rank 0 prints, and a rank that has no HellaSwag example."""
    use(family)
    examples = [(index, [3, 4 + index], [5], [6, 7], [8], [9, 10]) for index in range(4)]
    (tiny.folder / "eval.bin").write_bytes(eval_file(examples))
    flags = f"{JOB} -b 2 --slice 1 --base-bits 4 -x 3 -m -1 -v 2 -s 2 -g 5 --prompt-tokens 5,6 --keep-best"
    flags += " -h 1 --hellaswag eval.bin -t 8 -i pieces.bin -j pieces.bin"
    write_records(tiny.folder / "pieces.bin", random_records([3, 9, 4, 4, 7, 4, 2, 6, 5] * 2))
    whole = tiny(f"{flags} -o whole", ranks=3)
    assert all(results(whole).values())
    for index, how in enumerate(["--shard-blocks 5", "--shard-blocks 3 -r 3"]):
        assert results(tiny(f"{flags} {how} -o run{index}", ranks=3)) == results(whole)
        assert tiny.saved(f"run{index}", 3) == tiny.saved("whole", 3)


def test_ranks_with_unlike_numbers_of_passes_over_pairs(use, tiny):
    """In the last batch, one rank has no text at all."""
    use()
    write_pairs(tiny.folder / "pairs.bin", random_pairs(8))
    flags = f"{JOB} --task pair -i pairs.bin -j pairs.bin -t 16 -b 7 --slice 1 -x 2 -m -1 -v 1"
    whole = tiny(f"{flags} -o whole", ranks=3)
    assert results(tiny(f"{flags} --shard-blocks 5 -o sharded", ranks=3)) == results(whole)
    assert tiny.saved("sharded", 2) == tiny.saved("whole", 2)


SMALL = "-e layers=5,channels=16,heads=2,vocab=257,context=12 --lora 2"


@pytest.mark.parametrize(("engine", "timing"), [("rccl", "early"), ("rccl", "late"), ("mpi", "late")])
def test_gpus_gather_shards_from_their_own_memory_and_from_the_hosts(tiny, emulator, engine, timing):
    flags = f"{SMALL} --base-bits 4 -x 2 -m 1 -s 2 -g 3 -z 1 --collectives {engine}"
    how = {"ranks": 3, "trainer": emulator}
    variables = {"LLMHIP_STAND_IN_RCCL": timing, "LLMHIP_EMU_COPIES": timing}
    sharded = tiny(f"{flags} --shard-blocks 5 --stream-blocks 2 --offload 2", **how, variables=variables)
    assert results(sharded) == results(tiny(flags, **how))


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_streaming_and_tables_in_host_memory_change_no_bit(use, tiny, emulator, family):
    """Llama has an untied embedding, and Gemma 4 a table in each layer."""
    use(family)
    write_records(tiny.folder / "short.bin", random_records([5, 4, 9]))
    flags = f"{JOB} --precision bf16 -i short.bin -t 8 -b 1 -x 2 -r 3"
    whole = tiny(f"{flags} -o whole", trainer=emulator)
    for timing, how in (("late", "--host-tables 1"), ("early", "--stream-blocks 4 --offload 2")):
        run = tiny(f"{flags} {how} -o {timing}", trainer=emulator, variables={"LLMHIP_EMU_COPIES": timing})
        assert results(run) == results(whole)
        assert tiny.saved(timing, 2) == tiny.saved("whole", 2)
        assert memory(run) < memory(whole)


def test_an_adapter_whose_base_does_not_fit_generates_pefts_text(use, tiny, emulator):
    model = use("llama", "aligned")
    flags = f"{JOB} -x 0 -b 1 -t 8 -s 1 -g 5 --temperature 0 --prompt-tokens 5,6,7"
    lean = json.loads(
        subprocess.check_output(tiny.command(f"{flags} -r 3 --plan --memory 1GiB"), cwd=tiny.folder)
    )
    short = (lean["total_bytes"] - lean["weight_bytes"] // 4) * 16 // 15
    run = tiny(f"{flags} --memory {short}B", trainer=emulator)
    assert re.search(r"--recompute 1 .* blocks are streamed", run.notes, re.S)  # so it keeps its cache
    expected = model.generate(input_ids=torch.arange(5, 8)[None], max_new_tokens=4, do_sample=False)
    assert run.of("sample", "tokens") == [expected[0, 3:].tolist()]


# ---- Ranks agree on one fit


def test_all_ranks_follow_the_one_with_the_least_memory(use, tiny):
    use("llama", "aligned")
    flags = f"{JOB} -b 2 -x 2 -m 1 --device cpu"
    least = memory(tiny(f"{flags} --slice 1 -r 3 --shard-blocks 5", ranks=3))
    run = start_each(tiny, [flags, f"{flags} --memory {least * 16 // 15 + 1}B", flags])
    assert re.search(r"--slice 1 .*--recompute 2 .* 5 of 5 blocks are sharded over 3 ranks", run.notes, re.S)
    assert results(run) == results(tiny(f"{flags} --slice 1", ranks=3))


@pytest.mark.parametrize("other", ["--shard-blocks 2", "-s 1", "-g 9"])
def test_ranks_that_would_make_unlike_passes_are_refused(tiny, other):
    flags = "--lora 2 -x 1 --shard-blocks 1"
    assert "do not all have the same job" in start_each(tiny, [flags, f"{flags} {other}"], status=1).stderr


def test_a_rank_whose_allocation_is_refused_takes_the_others_with_it(tiny, make):
    runtime = make("build/stand_in/libamdhip64.so").parent
    flags = "-e layers=12,channels=512,heads=8,vocab=257,context=12 --lora 2 -x 1 -b 1 -r 3 --offload 0"
    command = tiny.command(f"{flags} --collectives mpi --device gpu:0", trainer=make("build/train_gpt2amd"))
    ranks = [
        ["env", f"LD_LIBRARY_PATH={runtime}", f"LLMHIP_STAND_IN_FAULTS={faults}", *command]
        for faults in ("", "hipMalloc:1:2")
    ]
    assert "blocks are sharded over 2 ranks" in tiny.run_ranks(ranks).notes


# ---- Nothing is lost


@pytest.mark.slow
def test_a_killed_rank_loses_nothing(use, tiny):
    use()
    flags = f"{JOB} -b 1 --base-bits 4 -x 60 -n 2 -nk 2 -y 1"
    whole = tiny(f"{flags} -o whole", ranks=3).losses
    process = tiny.start(f"{flags} -o run --shard-blocks 5", ranks=3)
    wait_for_step(process, 5)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(children[1]), signal.SIGKILL)
    process.stdout.read()
    assert Result(process, status=None).status != 0
    resumed = tiny(f"{flags} -o run --shard-blocks 4", ranks=3)
    assert 4 <= (first := resumed.of("start", "first_step")[0]) < 60
    assert resumed.losses == whole[first:]
    assert tiny.saved("run", 60) == tiny.saved("whole", 60)


def test_a_signal_saves_a_sharded_run_which_resumes_on_one_rank(use, tiny):
    use()
    flags = f"{JOB} -b 1 -m 1 --keep-best -y 1 -o run --shard-blocks 5"
    process = tiny.start(f"{flags} -x 1000000", ranks=3)
    wait_for_step(process, 2)
    process.send_signal(signal.SIGUSR1)
    (step,) = map(int, re.findall(r'"stopped","step":(\d+)', process.stdout.read()))
    Result(process, status=None)
    resumed = tiny(f"{flags} -x {step + 1}")
    assert resumed.of("start", "first_step") == [step]
    assert "with one rank, nothing is sharded" in resumed.notes


@pytest.mark.parametrize("flags", ["--shard-blocks 5", "--stream-blocks 5", "--host-tables 1"])
def test_a_base_from_a_descriptor_is_saved_whole(tiny, emulator, flags):
    how = {"ranks": 3} if "shard" in flags else {"trainer": emulator}
    for folder, more in (("whole", ""), ("lean", flags)):
        tiny(
            f"-e layers=5,channels=16,heads=2,vocab=257,context=12,tied=0 --lora 2 -x 1 -o {folder} {more}",
            **how,
        )
    assert (
        len({(tiny.folder / folder / "base.safetensors").read_bytes() for folder in ("whole", "lean")}) == 1
    )


# ---- Flags and commands


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shard-blocks 1", "--shard-blocks 1: is for frozen weights, and this run has none"),
        ("--lora 2 --stream-blocks 1", "--stream-blocks 1: moves weights from a GPU to the host"),
        ("--lora 2 --host-tables 1", "--host-tables 1: moves tables from a GPU to the host"),
        ("--lora 2 --shard-blocks 1 --stream-blocks 2", "can stream only their shards"),
        ("--lora 2 --shard-blocks 1 --converse -x 0", "--converse runs on one"),
    ],
)
def test_flags_that_cannot_work(tiny, flags, message):
    assert message in tiny(flags, status=2).stderr


def test_llmhip_train_shards_over_its_ranks(tiny, monkeypatch):
    monkeypatch.chdir(tiny.folder)
    monkeypatch.setenv("LLMHIP_TRAINER", str(tiny.trainer))
    for name, value in {
        "rmaps_base_oversubscribe": "1",
        "btl": "self,vader",
        "oob_tcp_if_include": "lo",
    }.items():
        monkeypatch.setenv(f"OMPI_MCA_{name}", value)
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    Path("notes.txt").write_text("".join(f"line {number}\n" for number in range(500)))
    job = "train notes.txt --init layers=5,channels=64,heads=2 --tokenizer bytes -t 16 -b 2 --device cpu"
    llmhip(*job.split(), "-x", 1, "-o", "base")
    job = "train notes.txt --init base --lora 2 -t 16 -b 2 -x 2 -g 3 --device cpu --threads 1 --gpus 2 --json"
    whole, sharded = (
        [json.loads(line) for line in llmhip(*f"{job} {more}".split()).splitlines() if line[0] == "{"]
        for more in ("-o whole", "-o sharded --shard-blocks 5")
    )

    def values(events, key):
        return [event[key] for event in events if key in event]

    assert values(sharded, "loss") == values(whole, "loss") != []
    assert values(sharded, "total_bytes") < values(whole, "total_bytes")
