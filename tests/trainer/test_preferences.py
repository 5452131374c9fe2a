"""DPO and ORPO, against TRL's losses in float64 on padded batches."""

import functools
import math

import numpy as np
import pytest
import torch

from llmhip._formats.adapters import write_adapters
from llmhip._formats.model import Model
from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from llmhip._parity.comparison import BF16_FACTOR, FP32_LIMIT
from llmhip._weights.names import Names
from llmhip._weights.state_dict import take_apart
from tests.support import adapters
from tests.support.preferences import BETA, random_preferences, train_in_trl, write_preferences
from tests.support.tiny_run import assert_recomputing_threads_and_resuming_change_no_bit, assert_refused

TASKS = ["dpo", "orpo"]
PAIRS, HELD_OUT = random_preferences(7), random_preferences(9, seed=1)
STEPS = 3


@pytest.fixture
def flags(tiny):
    write_preferences(tiny.folder / "pairs.bin", PAIRS)
    write_preferences(tiny.folder / "held.bin", HELD_OUT)
    model = "layers=2,channels=16,heads=2,vocab=65,rope=100"
    return f"-i pairs.bin -j held.bin -t 16 -m -1 --beta {BETA} -e {model}"


@functools.cache
def models(family, bits):
    """The base, and what is trained. With `bits`, that has adapters."""
    base = adapters.base_model(family, "aligned" if bits else "odd")
    model = adapters.with_adapters(base) if bits else base
    return base, adapters.round_to_nf4(model) if bits == 4 else model


@functools.cache
def learned(task, family, bits, dtype=torch.float64):
    return train_in_trl(task, models(family, bits)[1], PAIRS, HELD_OUT, STEPS, dtype)


def save(folder, base, model):
    base.save_pretrained(folder / "theirs")
    ours = load(str(folder / "theirs")).model
    write_model(folder / ("model.safetensors" if model is base else "base.safetensors"), ours, "fp32")
    if model is not base:
        model.save_pretrained(folder / "theirs")
        trained = load(str(folder / "theirs")).model.adapters
        write_adapters(folder / "model.safetensors", trained, folder / "base.safetensors")
    return ours.config


def dumped_gradients(path, config, model):
    values = np.fromfile(path, np.float32, offset=1028)
    path.unlink()
    if hasattr(model, "peft_config"):
        return adapters.by_pefts_names(values, model)
    tensors = config.padded_tensors()
    pieces = np.split(values, np.cumsum([np.prod(tensor.shape) for tensor in tensors])[:-1])
    padded = {tensor.name: piece.reshape(tensor.shape) for tensor, piece in zip(tensors, pieces, strict=True)}
    stored = {tensor.name: padded[tensor.name][: tensor.shape[0]] for tensor in config.tensors()}
    state = take_apart(Model(config, stored), Names(config), "float32")
    return {name: state[name].read() for name, _ in model.named_parameters()}


@pytest.fixture
def assert_parity(tiny, flags, make, monkeypatch):
    def check(task, family, *fits, bits=None, target="cpu-fp32", ranks=1):
        (base, model), (gpu, precision) = models(family, bits), target.split("-")
        config = save(tiny.folder, base, model)
        monkeypatch.setenv("LLMHIP_EMU_ARCH", gpu)
        monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
        trainer = make("build/train_gpt2" if gpu == "cpu" else "build/train_gpt2emu")
        usual = f"{flags} --task {task} -e model.safetensors -b 7 -x {STEPS} --base-bits {bits or 16}"
        usual += f" --precision {precision}" + " --dump-state state.bin" * (ranks == 1)
        losses, norms, exact, (val_loss, accuracy) = learned(task, family, bits)
        for fit in fits:
            result = tiny(f"{usual} {fit}", trainer=trainer, ranks=ranks)
            if task == "dpo":
                first = [result.losses[0], result.of("val", "loss")[0], result.of("val", "accuracy")[0]]
                assert first == pytest.approx([math.log(2), math.log(2), 0], abs=1e-9)
                assert result.losses[-1] < result.losses[0]
            if precision == "fp32":
                assert result.losses == pytest.approx(losses, rel=FP32_LIMIT)
                assert result.of("step", "norm") == pytest.approx(norms, rel=FP32_LIMIT)
                assert result.of("val", "loss")[-1] == pytest.approx(val_loss, rel=FP32_LIMIT)
                assert result.of("val", "accuracy")[-1] == pytest.approx(accuracy)
            if ranks == 1:
                found = adapters.errors(dumped_gradients(tiny.folder / "state.bin", config, model), exact)
                limits = dict.fromkeys(found, FP32_LIMIT)
                if precision == "bf16":
                    rival = adapters.errors(learned(task, family, bits, torch.bfloat16)[2], exact)
                    limits = {kind: BF16_FACTOR * error for kind, error in rival.items()}
                assert all(found[kind] < limits[kind] for kind in found), (found, limits)

    return check


# ---- Losses and gradients


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", [*adapters.FAMILIES, "gemma4_mixture"])
def test_every_family_whole_and_sliced(assert_parity, family, task):
    assert_parity(task, family, "", "--slice 1 -r 3 --head-chunk 8")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("family", "bits"), [("gpt2", 16), ("llama", 4), ("qwen3_5_moe_text", 16)])
def test_adapters(assert_parity, family, bits, task):
    """They have been trained before, and the reference is the model with them."""
    assert_parity(task, family, "", "--slice 3 --head-chunk 8", bits=bits)


@pytest.mark.parametrize("task", TASKS)
def test_accumulated_batches_are_one_batch_though_the_last_is_short(assert_parity, task):
    assert_parity(task, "qwen2", f"-b 3 -d {9 * 16}")


@pytest.mark.parametrize(
    ("target", "task", "family", "fit", "bits"),
    [
        ("gfx1100-fp32", "orpo", "gemma2", "--slice 3 -r 3 --offload 2", None),
        ("gfx942-bf16", "dpo", "llama", "--slice 4", None),
        ("gfx1100-bf16", "dpo", "llama", "--stream-blocks 2", 4),
    ],
)
def test_under_the_emulator(assert_parity, target, task, family, fit, bits):
    assert_parity(task, family, fit, bits=bits, target=target)


@pytest.mark.parametrize(
    ("task", "ranks", "fit", "bits"),
    [("dpo", 2, "-z 1", None), ("orpo", 8, "", None), ("dpo", 3, "--shard-blocks 2 --slice 2", 4)],
)
def test_ranks_learn_what_one_would(require_tool, assert_parity, task, ranks, fit, bits):
    require_tool("mpirun")
    assert_parity(task, "llama", fit, bits=bits, ranks=ranks)


def test_each_pair_meets_its_own_reference_in_every_epoch(tiny, flags):
    result = tiny(f"{flags} --task dpo -b 3 -l 0 --epochs 3")
    assert result.losses == pytest.approx([math.log(2)] * 9, abs=1e-5)


def test_orpo_stays_finite_once_a_reply_is_certain(tiny, flags):
    write_preferences(
        tiny.folder / "pairs.bin", [[(np.array([1, last]), np.array([0, 1])) for last in (2, 3)]]
    )
    losses = tiny(f"{flags} --task orpo -b 1 -l 0.3 -x 60 -m 0").losses
    assert losses[-1] < 1e-7


@pytest.mark.parametrize(("more", "heads"), [("--lora 2", 1), ("", 2)])
def test_a_step_goes_forward_once_and_a_frozen_head_too(tiny, flags, more, heads):
    result = tiny(f"{flags} --task dpo -b 7 -x 1 -m 0 --profile {more}")
    calls = list(zip(result.of("profile", "operation"), result.of("profile", "calls"), strict=True))
    assert [count for name, count in calls if name == "attention_forward"] == [2]  # layers
    assert [count for name, count in calls if name == "cross_entropy"] == [heads]


# ---- Checkpoints


@pytest.mark.parametrize("more", ["--task dpo", "--task dpo --lora 2", "--task orpo"])
def test_resuming_changes_no_bit(tiny, flags, more):
    assert_recomputing_threads_and_resuming_change_no_bit(tiny, f"{flags} {more} -b 4")


def test_a_resumed_run_keeps_its_reference_on_other_ranks_and_through_a_part_with_no_validation(
    require_tool, tiny, flags
):
    require_tool("mpirun")
    flags += " --task dpo -b 4 -x 4 -v 1 -y 1 --keep-best"
    whole = tiny(f"{flags} -o whole")
    tiny(f"{flags} -o run --stop-at 1", ranks=2)
    tiny(f"{flags.removesuffix('--keep-best')} -o run --stop-at 2 -m 0")
    tiny(f"{flags} -o run --stop-at 3")
    resumed = tiny(f"{flags} -o run", ranks=3)
    assert not resumed.of("reference", "pairs")
    assert whole.of("reference", "pairs") == [len(PAIRS) + len(HELD_OUT)]
    assert resumed.of("val", "loss") == pytest.approx(whole.of("val", "loss")[3:], rel=FP32_LIMIT)


def test_data_that_the_reference_never_scored_is_refused(tiny, flags):
    flags += " --task dpo -b 4 -x 2 -y 1 -o run"
    tiny(f"{flags} --stop-at 1 -m 0")
    assert_refused(tiny, flags, "held.bin: is not the validation data whose reference scores")
    write_preferences(tiny.folder / "pairs.bin", PAIRS[::-1])
    assert_refused(tiny, f"{flags} -m 0", "pairs.bin: is not the training data whose reference scores")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "holds preferences, which --task text cannot learn from. Use --task dpo"),
        ("--task pair", "holds preferences, which --task pair cannot learn from"),
        ("--task orpo -i val.bin", "holds plain text, which --task orpo cannot learn from"),
        ("--task dpo -t 13", "has a text of 14 tokens"),
        ("--task dpo --balance 0.1", "--balance 0.1: is for training a mixture of experts on text or chats"),
        ("--task dpo -h 1", "not for preferences"),
    ],
)
def test_refusals(tiny, flags, more, message):
    assert_refused(tiny, f"{flags} {more}", message)
