"""LoRA on packed records, against PEFT in float64 on the same records one at a time."""

import functools
import re
import shutil

import numpy as np
import pytest
import safetensors
import torch

from llmhip._formats.adapters import read_adapters, write_adapters
from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from llmhip._parity.comparison import BF16_FACTOR, FP32_LIMIT
from llmhip._weights.lora_targets import Targets
from llmhip._weights.names import Names
from tests.conftest import TARGETS
from tests.support import adapters
from tests.support.adapters import FAMILIES, errors, random_records, train_in_pytorch, write_records
from tests.support.tiny_run import wait_for_step

RECORDS = random_records([25, 2, 9, 14, 9, 17, 5, 3, 11, 20, 7])  # five rows of 24
STEP = "-e adapters.safetensors -i records.bin -j records.bin -t 24 -l 1e-2 -c 0.1"


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The trainer's files, PEFT's model, and what that learns."""

    @functools.cache
    def make(family, size, bits, names="all-linear"):
        folder, base = tmp_path_factory.mktemp(family), adapters.base_model(family, size)
        model = adapters.with_adapters(base, **({} if names == "all-linear" else adapters.targeting(names)))
        base.save_pretrained(folder / "peft")
        model.save_pretrained(folder / "peft")
        ours = load(str(folder / "peft")).model
        write_model(folder / "base.safetensors", ours.base, "fp32")
        targets = Targets(Names(ours.config, ours.origin)).for_trainer(names)
        write_adapters(
            folder / "adapters.safetensors", ours.adapters.on(targets), folder / "base.safetensors"
        )
        write_records(folder / "records.bin", RECORDS)
        model = adapters.round_to_nf4(model) if bits == 4 else model
        return folder, model, functools.cache(lambda *how: train_in_pytorch(model, RECORDS, *how))

    return make


@pytest.fixture
def assert_parity(job, tiny, make, monkeypatch):
    def check(target, family, size="aligned", bits=16, flags="", names="all-linear"):
        folder, model, learned = job(family, size, bits, names)
        targets = read_adapters(folder / "adapters.safetensors").settings.lora_targets
        shutil.copytree(folder, tiny.folder, dirs_exist_ok=True)
        gpu, precision = target.split("-")
        monkeypatch.setenv("LLMHIP_EMU_ARCH", gpu)
        monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")  # which takes as long as these models
        flags = f"{STEP} -b 6 -x 3 --dump-state state.bin --precision {precision} --base-bits {bits} {flags}"
        result = tiny(flags, trainer=make("build/train_gpt2" if gpu == "cpu" else "build/train_gpt2emu"))
        losses, exact = learned(3)
        found = errors(adapters.dumped_gradients(tiny.folder / "state.bin", model, 6 * 24, targets), exact)
        if precision == "fp32":
            assert max(found.values()) < FP32_LIMIT, found
            assert result.losses == pytest.approx(losses, rel=FP32_LIMIT)
        else:
            rival = errors(learned(1, torch.bfloat16)[1], exact)
            assert all(found[kind] < BF16_FACTOR * rival[kind] for kind in found), (found, rival)
            assert result.losses == pytest.approx(losses, rel=2**-7)
        assert result.of("start", "trained_parameters") == [model.get_nb_trainable_parameters()[0]]

    return check


@pytest.mark.parametrize(("size", "bits"), [("odd", 16), ("aligned", 4)])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma4_mixture"])
def test_every_family(assert_parity, family, size, bits):
    assert_parity("cpu-fp32", family, size, bits)


@pytest.mark.parametrize(("family", "names"), adapters.SOME_TARGETS)
def test_some_of_the_matrices(assert_parity, family, names):
    assert_parity("cpu-fp32", family, flags="-r 2 --slice 3", names=names)


def test_some_of_the_matrices_on_a_gpu(assert_parity):
    assert_parity("gfx942-fp32", "llama", "odd", names="q_proj,v_proj")


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(
    ("family", "size", "bits"),
    [
        ("gemma3_text", "aligned", 4),
        ("llama", "odd", 16),
        ("granitemoehybrid", "aligned", 4),
        ("qwen3_5_text", "aligned", 4),
        ("gemma4_text", "aligned", 4),
    ],
)
def test_every_gpu(assert_parity, family, size, bits, target):
    gpu, precision = target.split("-")
    assert_parity(f"{gpu}-{precision}", family, size, bits)


@pytest.mark.parametrize("target", ["gfx942-fp32", "gfx1100-fp32"])
def test_experts_on_a_gpu(assert_parity, target):
    assert_parity(target, "qwen3_5_moe_text", "aligned", 4, "-r 3 --offload 2 --slice 3")


@pytest.mark.parametrize("target", ["cpu-fp32", "gfx906-fp32"])
def test_blocks_of_nf4_run_on_across_rows(assert_parity, target):
    assert_parity(target, "gpt2", "odd", 4)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "gemma3_text", "granitemoehybrid", "qwen3_5_text", "gemma4_text"]
)
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cpu-fp32", "-r 0 --slice 2 --head-chunk 5"),
        ("cpu-fp32", "-r 2 --slice 1"),
        ("cpu-fp32", "-r 3"),
        ("gfx942-fp32", "-r 3 --offload 2 --slice 3"),
    ],
)
def test_fitting_changes_nothing(assert_parity, family, target, flags):
    assert_parity(target, family, bits=4, flags=flags)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("-b 11 -t 24", 1),
        ("-b 1 -t 128", 1),
        ("-b 9 -t 60 --pack 12 --slice 3", 1),
        ("-b 1 -d 144", 1),
        ("-b 2", 3),
        ("-b 2 -z 1", 3),
    ],
)
def test_rows_batches_and_ranks_change_nothing(job, tiny, require_tool, flags, ranks):
    """A step's batches and ranks have unlike numbers of targets, and some have none."""
    require_tool("mpirun")
    folder, _, learned = job("llama", "odd", 16)
    shutil.copytree(folder, tiny.folder, dirs_exist_ok=True)
    result, (losses, gradients) = tiny(f"{STEP} -x 3 -m -1 -v 1 {flags}", ranks=ranks), learned(3)
    assert result.losses == pytest.approx(losses, rel=1e-5)
    assert result.of("val", "loss")[:3] == pytest.approx(losses, rel=1e-5)
    norm = np.linalg.norm([np.linalg.norm(values) for values in gradients.values()])
    assert result.of("step", "norm")[0] == pytest.approx(norm, rel=1e-5)


def test_new_adapters_start_as_pefts_do(tiny):
    plain, adapted = (tiny(f"-x 1 -l 0 {flags}") for flags in ("", "--lora 32 -o run"))
    assert adapted.losses == plain.losses
    with safetensors.safe_open(tiny.folder / "run/model_00000001.safetensors", "numpy") as file:
        down, up = file.get_tensor("fcprojdown[1]"), file.get_tensor("fcprojup[1]")
        assert "rank=32,alpha=32," in file.metadata()["adapters"]
        assert all(re.fullmatch(r"\w+(down|up)\[\d\]", name) for name in file.keys())  # noqa: SIM118
    assert not up.any()
    assert np.quantile(down * 64**0.5, [0, 0.25, 0.5, 1]) == pytest.approx([-1, -0.5, 0, 1], abs=0.06)


def test_frozen_tensors_get_no_product_and_no_state(tiny):
    result = tiny("-x 2 -n 2 --lora 8 -o run --profile")
    (count,) = result.of("start", "trained_parameters")
    assert count == 2 * 8 * (16 + 48 + 16 + 16 + 16 + 64 + 64 + 16)
    products = [e["shape"] for e in result.events if e.get("operation") == "linear_backward_weight"]
    assert sorted(products) == ["16x16x8", "16x64x8"]
    assert "embedding_backward" not in result.of("profile", "operation")
    assert 12 * count < (tiny.folder / "run/state_00000002_00000.bin").stat().st_size < 12 * count + 8192


def test_only_scored_rows_reach_the_head(tiny):
    write_records(tiny.folder / "records.bin", [(np.arange(13), np.arange(13) > 10)] * 4)
    result = tiny("-i records.bin -b 4 -t 12 -x 2 --profile")
    assert {shape for shape in result.of("profile", "shape") if shape.endswith("x384")} == {"8x16x384"}


# ---- The base


def test_a_run_keeps_its_base(tiny):
    flags = "-x 4 -n 2 -y 1 --lora 4 --base-bits 4"
    whole = tiny(f"{flags} -o whole").losses
    tiny(f"{flags} -o run --stop-at 2")
    original = (tiny.folder / "model.bin").read_bytes()
    (tiny.folder / "model.bin").write_bytes(original[:-4] + bytes(4))
    (tiny.folder / "run").rename(tiny.folder / "moved")
    assert tiny("-x 4 -n 2 -y 1 -o moved").losses == whole[2:]
    assert (tiny.folder / "moved/base.bin").read_bytes() == original

    (tiny.folder / "moved/base.bin").rename(tiny.folder / "elsewhere.bin")
    assert "their base model is not beside it" in tiny("-x 5 -y 1 -o moved", status=1).stderr
    assert "model.bin: is not the model that" in tiny("-x 5 -y 1 -o moved --base model.bin", status=1).stderr
    tiny("-x 5 -y 1 -o moved --base elsewhere.bin")
    assert (tiny.folder / "moved/base.bin").read_bytes() == original


def test_a_base_from_a_descriptor_is_kept_too(tiny):
    flags = "-e layers=2,channels=16,heads=2,vocab=257 --lora 2 -x 4 -n 2 -y 1"
    whole = tiny(f"{flags} -o whole").losses
    tiny(f"{flags} -o run --stop-at 2")
    assert tiny(f"{flags} -o run").losses == whole[2:]


def test_only_our_own_copy_is_cleared_away(tiny):
    (run := tiny.folder / "run").mkdir()
    (run / "base.safetensors").write_text("mine")
    (run / "base.bin.partial").write_bytes((tiny.folder / "model.bin").read_bytes()[:3000])
    tiny("-x 1 --lora 2 -o run")
    assert [name for name in tiny.names("run") if "base" in name] == ["base.bin", "base.safetensors.1"]
    assert (run / "base.safetensors.1").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--base-bits 4", "--base-bits 4: is for a frozen model with adapters. Add --lora 16"),
        ("--lora-alpha 4", "--lora-alpha: is for a frozen model"),
        ("--lora-targets o_proj", "--lora-targets: is for adapters. Add --lora 16"),
        (
            "--lora 2 --lora-targets c_attn",
            "'c_attn' is not a matrix that the trainer knows. Choose from q_proj,",
        ),
        ("--lora 2 --lora-targets q_proj", "has no q_proj. Choose from qkv_proj,o_proj,up_proj,down_proj."),
        ("-y 1 -o run --lora-targets o_proj", "was trained with all-linear"),
        ("--lora 2 --lora-alpha 0", "no effect"),
        ("--lora 2000", "at most 1024"),
        ("--lora 2 --base-bits 8", "expected one of 16|4"),
        ("--base model.bin", "is for a file of adapters"),
        ("-e layers=1,channels=8,heads=1 --lora 2 --base-bits 4 -o new", "needs a model file"),
        ("-y 1 -o run --lora 8", "was trained with 4"),
        ("-y 1 -o run --lora 0", "was trained with 4"),
        ("-y 1 -o run --lora-alpha 8", "was trained with 4"),
        ("-y 1 -o run --base-bits 4", "was trained with 16"),
        ("-y 1 -o full --lora 4", "was trained with 0"),
    ],
)
def test_flags_that_disagree(tiny, flags, message):
    tiny("-x 1 -n 1 -o run --lora 4"), tiny("-x 1 -n 1 -o full")
    assert message in tiny(f"-x 2 {flags}", status=2).stderr


@pytest.mark.parametrize(
    ("trainer", "flags"),
    [
        ("train_gpt2", "--base-bits 4 --optimizer adamw8"),
        ("train_gpt2", "--optimizer muon"),
        ("train_gpt2emu", "--base-bits 4"),
    ],
)
def test_a_run_that_is_killed_resumes_bit_for_bit(make, tiny, trainer, flags):
    write_records(tiny.folder / "records.bin", random_records([3, 9, 4, 4, 7, 4, 2, 6, 5] * 3))
    steps, trainer = 300 if trainer == "train_gpt2" else 12, make(f"build/{trainer}")
    flags += f" -i records.bin -j records.bin -m -1 -v 5 --keep-best --lora 3 -x {steps} -n 3 -nk 2 -y 1"
    whole = tiny(f"{flags} -o whole", trainer=trainer).losses
    with tiny.start(f"{flags} -o run", trainer=trainer) as process:
        wait_for_step(process, 5)
        process.kill()
    resumed = tiny(f"{flags} -o run", trainer=trainer)
    assert 3 <= (first := resumed.of("start", "first_step")[0]) < steps
    assert resumed.losses == whole[first:]
    for name in (f"model_{steps:08}.safetensors", f"state_{steps:08}_00000.bin", "best.safetensors"):
        assert (tiny.folder / "run" / name).read_bytes() == (tiny.folder / "whole" / name).read_bytes()


def test_decoding_with_a_cache_is_pefts(job, tiny):
    folder, model, _ = job("qwen3", "aligned", 4)
    shutil.copytree(folder, tiny.folder, dirs_exist_ok=True)
    flags = "-e adapters.safetensors --base-bits 4 -x 0 -s 1 -t 32 -g 21 --temperature 0"
    flags += " --prompt-tokens 5,6,7,8,9,10"
    expected = model.generate(input_ids=torch.arange(5, 11)[None], max_new_tokens=20, do_sample=False)
    assert tiny(flags).of("sample", "tokens") == [expected[0, 6:].tolist()]
