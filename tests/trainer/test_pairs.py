"""The embedding tasks, against sentence-transformers in float64 on padded batches."""

import functools
import itertools
import json
import shutil
import struct
import subprocess

import numpy as np
import pytest
import scipy.stats
import torch
from safetensors.numpy import load_file

from llmhip._formats.adapters import write_adapters
from llmhip._formats.model import Model
from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from llmhip._parity.comparison import BF16_FACTOR, FP32_LIMIT
from llmhip._weights.names import Names
from llmhip._weights.state_dict import take_apart
from tests.support import adapters, pairs
from tests.support.adapters import FAMILIES, errors
from tests.support.pairs import random_pairs, random_scores, write_pairs
from tests.support.tiny_run import Result

DATA = {"pair-score": (random_pairs(7), random_scores(7)), "pair": (random_pairs(7, width=3), None)}


def flags_for(task):
    return f"--task {task} -e model.safetensors -i {task}.bin -j {task}.bin -t 16 -c 0.1"


def batch(task, indices):
    return [[values[i] for i in indices] if values else None for values in DATA[task]]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder with the trainer's files, and the same model in PyTorch. With `bits`, it has adapters."""

    @functools.cache
    def make(family, bits=None):
        folder, base = (
            tmp_path_factory.mktemp(family),
            adapters.base_model(family, "aligned" if bits else "odd"),
        )
        base.save_pretrained(folder / "theirs")
        write_model(folder / "base.safetensors", ours := load(str(folder / "theirs")).model, "fp32")
        model = adapters.with_adapters(base) if bits else base
        if bits:
            model.save_pretrained(folder / "theirs")
            trained = load(str(folder / "theirs")).model.adapters
            write_adapters(folder / "model.safetensors", trained, folder / "base.safetensors")
        else:
            (folder / "base.safetensors").rename(folder / "model.safetensors")
        shutil.rmtree(folder / "theirs")
        for task, data in DATA.items():
            write_pairs(folder / f"{task}.bin", *data)
        return folder, adapters.round_to_nf4(model) if bits == 4 else model, ours.config

    return make


@pytest.fixture
def use(saved, tiny):
    def copy(family="llama", bits=None):
        folder, model, _ = saved(family, bits)
        shutil.copytree(folder, tiny.folder, dirs_exist_ok=True)
        return model

    return copy


# ---- Losses and gradients


def by_name(values, config, model):
    """From a value for each of the trainer's parameters, to PyTorch's tensors. An untied head has none."""
    if hasattr(model, "peft_config"):
        return adapters.by_pefts_names(values, model)
    tensors = [tensor for tensor in config.padded_tensors() if tensor.kind != "headw"]
    *pieces, rest = np.split(values, np.cumsum([np.prod(tensor.shape) for tensor in tensors]))
    stored = {tensor.name: piece.reshape(tensor.shape) for tensor, piece in zip(tensors, pieces, strict=True)}
    for name, rows in ((each.name, each.shape[0]) for each in config.tensors() if each.name in stored):
        stored[name], padding = np.split(stored[name], [rows])
        assert not padding.any()
    assert not rest.size
    state = take_apart(Model(config, stored), Names(config), "float32")
    return {key: x.read() for key, x in state.items() if not key.endswith(("lm_head.weight", "layer_scalar"))}


def dumped_gradients(path, config, model):
    return by_name(np.fromfile(path, np.float32, offset=1028), config, model)


def moves_in(state, config, model):
    """From `model` to a checkpoint's master weights, since its model file is rounded to bf16."""
    count = int(np.fromfile(state, np.int64, 1, offset=4 * 44)[0])
    masters = by_name(np.fromfile(state, np.float32, count, offset=1024 + 8 * count), config, model)
    return {
        name: last - model.get_parameter(name).detach().double().numpy() for name, last in masters.items()
    }


def assert_moves(ours, exact, rivals):
    """Adam moves a weight by about the rate, whatever its gradient. So bf16 reverses a few moves, which
    hides a wrong rate from their error, but it hardly changes their length."""
    ours, rivals, exact = [
        np.concatenate([moves[name].ravel() for name in exact]) for moves in (ours, rivals, exact)
    ]
    length = np.linalg.norm
    assert length(ours) == pytest.approx(length(exact), rel=2**-6), "the updates have the wrong length"
    assert length(ours - exact) < BF16_FACTOR * length(rivals - exact)


@functools.cache
def learned(model, task, B, steps, dtype=torch.float64):
    batches = [batch(task, range(7)[first : first + B]) for first in range(0, 7, B)]
    return pairs.train_in_pytorch(model, [batches] * steps, dtype)


@pytest.fixture
def assert_parity(saved, use, tiny, make, monkeypatch):
    def check(target, family, task, flags="", bits=None, B=7):
        model, (gpu, precision) = use(family, bits), target.split("-")
        monkeypatch.setenv("LLMHIP_EMU_ARCH", gpu)
        monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
        flags += f" {flags_for(task)} -a 1 -b {B} -d {-(-7 // B) * B * 16} -x 2 --precision {precision}"
        flags += " -o run -n 2" * (precision == "bf16")
        trainer = make("build/train_gpt2" if gpu == "cpu" else "build/train_gpt2emu")
        result = tiny(f"{flags} --base-bits {bits or 16} --dump-state state.bin", trainer=trainer)
        losses, norms, exact, moves = learned(model, task, B, 2)
        state, config = tiny.folder / "state.bin", saved(family, bits)[2]
        found = errors(dumped_gradients(state, config, model), exact)
        state.unlink()
        if precision == "fp32":
            assert all(error < FP32_LIMIT for error in found.values()), found
            assert result.losses == pytest.approx(losses, rel=FP32_LIMIT)
            assert result.of("step", "norm") == pytest.approx(norms, rel=FP32_LIMIT)
        else:
            *_, rival_gradients, rival_moves = learned(model, task, B, 2, torch.bfloat16)
            rival = errors(rival_gradients, exact)
            assert all(found[kind] < BF16_FACTOR * rival[kind] for kind in found), (found, rival)
            assert result.losses[0] == pytest.approx(losses[0], rel=2**-7)
            assert_moves(
                moves_in(tiny.folder / "run/state_00000002_00000.bin", config, model), moves, rival_moves
            )

    return check


@pytest.mark.parametrize("task", DATA)
@pytest.mark.parametrize("family", [*FAMILIES, "gemma4_mixture"])
def test_every_family_whole_and_sliced(assert_parity, family, task):
    for flags in ("", "--slice 1", "--slice 3 -r 3"):
        assert_parity("cpu-fp32", family, task, flags)


@pytest.mark.parametrize(("family", "task", "bits"), [("gpt2", "pair", 16), ("llama", "pair-score", 4)])
def test_adapters(assert_parity, family, task, bits):
    for flags in ("", "--slice 2"):
        assert_parity("cpu-fp32", family, task, flags, bits)


@pytest.mark.parametrize("task", DATA)
def test_a_step_averages_its_batches_though_the_last_is_short(assert_parity, task):
    assert_parity("cpu-fp32", "qwen2", task, "--slice 2", B=3)


@pytest.mark.parametrize(
    ("target", "family", "task", "flags", "bits"),
    [
        ("gfx1100-fp32", "gemma2", "pair-score", "", None),
        ("gfx1100-fp32", "llama", "pair-score", "--slice 3 -r 3 --offload 2", None),
        ("gfx942-fp32", "gpt2", "pair", "--slice 5", None),
        ("gfx1100-bf16", "gemma2", "pair-score", "--slice 4", None),
        ("gfx942-bf16", "llama", "pair", "", None),
        ("gfx1100-bf16", "llama", "pair-score", "--slice 4", 4),
    ],
)
def test_under_the_emulator(assert_parity, target, family, task, flags, bits):
    assert_parity(target, family, task, flags, bits)


@pytest.mark.parametrize(("rate", "bits"), [(0.9e-3, None), (1.1e-3, 4)])
def test_a_learning_rate_that_is_a_tenth_off_is_caught_in_bf16(assert_parity, rate, bits):
    with pytest.raises(AssertionError, match="the updates have the wrong length"):
        assert_parity("gfx1100-bf16", "llama", "pair-score", f"--slice 4 -l {rate}", bits)


def test_padding_costs_nothing_and_only_what_did_not_fit_goes_forward_twice(tiny):
    lengths = [[30, 2], [1, 7], [5, 3], [8, 8]]
    write_pairs(tiny.folder / "pairs.bin", [list(map(np.arange, record)) for record in lengths])

    def rows_forward(flags):
        model = "layers=1,channels=8,heads=1,vocab=65,rope=100,context=8192"
        result = tiny(f"--task pair -e {model} -j pairs.bin -a 1 -b 4 -t 8192 -x 1 --profile {flags}")
        keys = (result.of("profile", key) for key in ("operation", "shape", "calls"))
        return {
            shape.removesuffix("x8x24"): calls
            for operation, shape, calls in zip(*keys, strict=True)
            if operation == "linear_forward" and shape.endswith("x8x24")
        }

    assert rows_forward("") == {"64": 1}
    assert rows_forward("--slice 2") == {"56": 1, "8": 2}


# ---- False negatives


def with_false_negatives():
    texts = [text for record in random_pairs(12, seed=1) for text in record]
    # Two anchors have one positive, one anchor has three, and a record comes twice. Anchors and
    # positives also stand as hard negatives, one in its own record, and an anchor is a positive.
    numbers = [(0, 1, 2), (3, 1, 4), (5, 6, 7), (5, 8, 9), (5, 2, 6), (10, 11, 0), (10, 11, 0), (12, 3, 12)]
    return [[texts[number] for number in record] for record in numbers]


@pytest.mark.parametrize(("width", "flags", "ranks"), [(2, "", 1), (3, "--slice 2", 1), (3, "", 3)])
def test_false_negatives_are_masked(require_tool, saved, use, tiny, width, flags, ranks):
    model, records = use(), [record[:width] for record in with_false_negatives()]
    write_pairs(tiny.folder / "pair.bin", records)
    flags += f" {flags_for('pair')} -b 8 -x 2 -m -1"
    if ranks > 1:
        require_tool("mpirun")
    else:
        flags += " -a 1 --dump-state state.bin"
    result = tiny(flags, ranks=ranks)
    losses, norms, exact, _ = pairs.train_in_pytorch(
        model, [[(records, None)]] * 2, loss_of=pairs.masked_loss_of
    )
    assert pairs.loss_of(pairs.embedder(model), records, None) > 1.1 * losses[0]
    assert result.losses == pytest.approx(losses, rel=FP32_LIMIT)
    assert result.of("step", "norm") == pytest.approx(norms, rel=FP32_LIMIT)
    assert result.of("val", "loss")[0] == pytest.approx(losses[0], rel=FP32_LIMIT)
    if ranks == 1:
        found = errors(dumped_gradients(tiny.folder / "state.bin", saved("llama", None)[2], model), exact)
        assert all(error < FP32_LIMIT for error in found.values()), found


def test_a_false_negative_that_is_nearer_costs_no_accuracy(use, tiny):
    """Each anchor has two positives, of which one is nearer. It is also a hard negative, at a cosine of 1."""
    model, anchors = use(), [anchor for anchor, _ in random_pairs(10)]
    records = [[anchor, np.append(anchor, last), anchor] for anchor in anchors for last in (7, 8)]
    write_pairs(tiny.folder / "val.bin", records)
    logits, targets = pairs.masked_logits(pairs.embedder(model), records)
    expected = (logits.argmax(1) == targets).double().mean().item()
    assert expected > 0.5
    result = tiny(f"{flags_for('pair')} -j val.bin -b 4 -x 0 -m -1")
    assert result.of("val", "accuracy") == pytest.approx([expected])


def test_a_batch_with_no_true_negative_has_no_loss(use, tiny):
    use()
    write_pairs(tiny.folder / "pair.bin", [[anchor, np.arange(5)] for anchor, _ in random_pairs(4)])
    result = tiny(f"{flags_for('pair')} -b 4 -x 2")
    assert result.losses == result.of("step", "norm") == [0, 0]


# ---- The order of the data


def test_an_epoch_takes_each_record_once_and_ends_on_a_short_batch(use, tiny):
    model = pairs.embedder(use())
    result = tiny(f"{flags_for('pair')} -b 6 -l 0 --epochs 4")
    with torch.no_grad():
        splits = [([j for j in range(7) if j != i], [i]) for i in range(7)]
        expected = [[pairs.loss_of(model, *batch("pair", part)).item() for part in split] for split in splits]
    epochs = np.reshape(result.losses, (4, 2)).tolist()
    left_over = [expected.index(pytest.approx(losses, abs=1e-4)) for losses in epochs]
    assert len(set(left_over)) > 1


def test_a_batch_with_nothing_to_rank_has_no_loss(use, tiny):
    use()
    write_pairs(tiny.folder / "tied.bin", random_pairs(5), [2.0] * 5)
    result = tiny(f"{flags_for('pair-score')} -i tied.bin -j tied.bin -b 4 -m -1")
    assert result.losses == result.of("step", "norm") == result.of("val", "loss") == [0, 0]
    assert result.of("val", "spearman") == [None, None]


# ---- Validation and embedding


def unit_embeddings(model, records):
    values = pairs.embeddings_of(model, [text for record in records for text in record])
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).reshape(len(records), len(records[0]), -1)


def test_validation_gives_the_mean_loss_and_spearmans_correlation(use, tiny):
    model, (records, scores) = use(), DATA["pair-score"]
    write_pairs(tiny.folder / "val_0.bin", records[:2], scores[:2])
    write_pairs(tiny.folder / "val_1.bin", records[2:], scores[2:])
    result = tiny(f"{flags_for('pair-score')} -j val_*.bin -b 4 -x 0 -m -1")
    with torch.no_grad():
        first, last = (
            pairs.loss_of(pairs.embedder(model), *batch("pair-score", part))
            for part in np.split(np.arange(7), [4])
        )
    assert result.of("val", "loss") == pytest.approx([(4 * first + 3 * last).item() / 7], rel=FP32_LIMIT)
    cosines = unit_embeddings(model, records).prod(axis=1).sum(axis=1)
    assert result.of("val", "spearman") == pytest.approx([scipy.stats.spearmanr(cosines, scores).statistic])


def test_retrieval_is_among_all_batches_and_a_copy_of_the_positive_is_right(use, tiny):
    model = use()
    records = random_pairs(20, width=3)
    for record in records[::2]:
        record[1] = np.append(record[0], 7)
    records += records[:10]
    write_pairs(tiny.folder / "val.bin", records)
    units = unit_embeddings(model, records)
    cosines = np.einsum("ac,rtc->art", units[:, 0], units[:, 1:])
    expected = np.mean(cosines[range(30), range(30), 0] > cosines.max(axis=(1, 2)) - 1e-9)
    assert 0.2 < expected < 0.9
    assert tiny(f"{flags_for('pair')} -j val.bin -b 4 -x 0 -m -1").of("val", "accuracy") == pytest.approx(
        [expected]
    )


def test_retrieval_takes_4096_records_at_a_time(tiny):
    """Each anchor is its own positive, but for the last, which is the first's."""
    texts = [np.array(ids) for ids in itertools.product(range(64), repeat=2)]
    records = [[text, text] for text in texts] + [[texts[0], np.array([64])]]
    write_pairs(tiny.folder / "val.bin", records)
    assert tiny("--task pair -b 100 -x 0 -m -1").of("val", "accuracy") == [1]
    write_pairs(tiny.folder / "val.bin", records[::-1][:4095] + records[:2])
    assert tiny("--task pair -b 100 -x 0 -m -1").of("val", "accuracy") == pytest.approx([4096 / 4097])


@pytest.mark.parametrize(("family", "bits"), [("gemma3_text", None), ("gpt2", 16)])
def test_embed_answers_at_a_full_batch_an_empty_line_and_the_end(use, tiny, family, bits):
    texts = [text for record in DATA["pair"][0] for text in record]
    lines = [",".join(map(str, text)) + "\n" for text in texts]
    expected, values = pairs.embeddings_of(use(family, bits), texts), []
    command = tiny.command("-e model.safetensors --embed -b 8 -t 13 --slice 2")
    with subprocess.Popen(
        command, cwd=tiny.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        events = (
            event["values"] for event in map(json.loads, process.stdout) if event["event"] == "embedding"
        )
        for written, count in ((lines[:8], 8), ([*lines[8:11], "\n"], 3)):
            print(*written, sep="", end="", file=process.stdin, flush=True)
            values += itertools.islice(events, count)
        process.stdin.writelines(lines[11:])
        process.stdin.close()
        values += events
    assert process.returncode == 0
    assert np.linalg.norm(values - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [("1,2,3,4,5", "5 tokens, more than -t 4"), ("1,257", "the token 257"), ("hi", "the token hi")],
)
def test_embed_refuses_a_bad_line(tiny, line, message):
    result = subprocess.run(
        tiny.command("--embed -t 4"), cwd=tiny.folder, input=line, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert message in result.stderr


# ---- Checkpoints and ranks


def weights(tiny, name):
    return load_file(tiny.folder / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("task", "flags"),
    [("pair-score", ""), ("pair", "-d 96 --optimizer adamw8 --slice 2"), ("pair", "--lora 2")],
)
def test_resuming_is_exact(use, tiny, task, flags):
    use()
    flags += f" {flags_for(task)} -b 3 -x 8 -m -1 -v 2 --keep-best -y 1"
    whole = tiny(f"{flags} -o whole")
    parts = [tiny(f"{flags} -o parts {end}") for end in ("--stop-at 1", "--stop-at 5", "")]
    assert [loss for part in parts for loss in part.losses] == whole.losses
    assert "Changed" not in parts[-1].notes
    for name in ("model_00000008.safetensors", "state_00000008_00000.bin"):
        assert (tiny.folder / "parts" / name).read_bytes() == (tiny.folder / "whole" / name).read_bytes()
    assert whole.of("best", "loss")[-1] == min(whole.of("val", "loss")) < whole.of("val", "loss")[0]
    assert f"was trained with --task {task}." in tiny("-y 1 -o parts", status=2).stderr


def test_an_untied_head_is_saved_as_it_came(use, tiny):
    use()
    start = tiny(f"{flags_for('pair')} -x 2 -c 10 -o run")
    before, after = weights(tiny, "model"), weights(tiny, "run/model_00000002")
    assert [name for name in before if np.array_equal(before[name], after[name])] == ["headw"]
    frozen = start.of("start", "parameters")[0] - start.of("start", "trained_parameters")[0]
    assert frozen == before["headw"].size


@pytest.mark.parametrize(("task", "flags"), [("pair-score", "-z 1 -d 96"), ("pair", "--slice 1")])
def test_one_and_three_ranks_agree(require_tool, use, tiny, task, flags):
    """The last batch has one record, which leaves a rank with no text."""
    require_tool("mpirun")
    use()
    flags += f" {flags_for(task)} -b 3 -x 6 -m -1 -v 3 -y 1"
    one = tiny(f"{flags} -o one")
    parts = tiny(f"{flags} -o several --stop-at 4", ranks=3), tiny(f"{flags} -o several")
    measure = "accuracy" if task == "pair" else "spearman"
    for kind, key in (("step", "loss"), ("step", "norm"), ("val", "loss"), ("val", measure)):
        assert parts[0].of(kind, key) + parts[1].of(kind, key) == pytest.approx(
            one.of(kind, key), rel=FP32_LIMIT, abs=1e-6
        )
    assert "order of the data" not in parts[1].notes


@pytest.mark.parametrize("timing", ["early", "late"])
def test_gpus_share_their_embeddings_over_rccl(make, use, tiny, timing):
    use()
    flags = f"{flags_for('pair-score')} -b 4 -x 2 --precision fp32"
    variables = {
        "LD_LIBRARY_PATH": str(make("build/rccl/librccl.so.1").parent),
        "LLMHIP_SKIP_SELF_TEST": "1",
        "LLMHIP_STAND_IN_RCCL": timing,
    }
    processes = [
        tiny.start(
            f"{flags} -pi fs -pf meet -pn 2 -pr {rank}", variables, trainer=make("build/train_gpt2emu")
        )
        for rank in range(2)
    ]
    first, _ = map(Result, processes)
    one = tiny(flags)
    for key in ("loss", "norm"):
        assert first.of("step", key) == pytest.approx(one.of("step", key), rel=FP32_LIMIT)


# ---- Memory

SMOLLM_360M = "layers=32,channels=960,heads=15,kv_heads=5,mlp=2560,vocab=49152,context=8192"
GEMMA_2_2B = (
    "layers=26,channels=2304,heads=8,kv_heads=4,head_size=256,mlp=9216,vocab=256000,context=8192,post_norms=1"
)


def plan(tiny, model, flags):
    modern = "norm=rms,rope=10000,gated=1,qkv_bias=0,out_bias=0,mlp_bias=0"
    (answer,) = tiny(f"-e {model},{modern} --task pair-score --plan --memory 20GiB {flags}").events
    assert answer["total_bytes"] + answer["headroom_bytes"] <= 20 * 2**30
    return answer


@pytest.mark.parametrize(
    ("model", "flags", "parameters"),
    [
        (SMOLLM_360M, "-b 64 -t 8192", 361_821_120),
        (SMOLLM_360M, "-b 65536 -t 8192", 361_821_120),
        (GEMMA_2_2B, "-b 12 -t 128", 2_614_341_888),
    ],
)
def test_the_jobs_that_ran_out_of_memory_fit_20_gib(tiny, model, flags, parameters):
    answer = plan(tiny, model, flags)
    assert (answer["gradient_bytes"], answer["logit_bytes"]) == (4 * parameters, 0)


def test_an_untied_head_takes_memory_only_for_its_weights(tiny):
    tied, untied = (plan(tiny, f"{SMOLLM_360M},tied={tied}", "-b 4 -t 64") for tied in (1, 0))
    assert untied["total_bytes"] - tied["total_bytes"] == pytest.approx(2 * 49152 * 960, abs=256)


def test_a_cap_on_memory_slices_the_batch(tiny):
    write_pairs(tiny.folder / "pairs.bin", random_pairs(300), random_scores(300))
    flags = "--task pair-score -e layers=2,channels=32,heads=2,vocab=65 -i pairs.bin -b 300 -t 1024 -x 2"
    whole = tiny(flags)
    lean = tiny(f"{flags} --memory {whole.of('start', 'total_bytes')[0] // 2}B")
    assert "tokens go through the model at a time" in lean.notes
    assert "recomputes GELU," in lean.notes
    assert lean.losses == pytest.approx(whole.losses, rel=1e-5)


# ---- Bad input


def damage(offset, value):
    return lambda data: (
        data[:offset] + struct.pack("<f" if isinstance(value, float) else "<I", value) + data[offset:][4:]
    )


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (
            bytes,
            "-t 4",
            "has a text of 6 tokens, and the trainer does not truncate texts. Raise -t from 4 to 6",
        ),
        (
            bytes,
            "--task text",
            "pairs.bin: holds pairs with scores, which --task text cannot learn from. Use --task pair-score",
        ),
        (bytes, "-i wide_2.bin", "wide_2.bin: holds pairs without scores, which --task pair-score cannot"),
        (bytes, "-m 1", "val.bin: holds plain text, which --task pair-score cannot"),
        (bytes, "-i [pw]*.bin", "wide_2.bin: holds pairs without scores, but pairs.bin does not"),
        (bytes, "--task pair -i wide_*.bin", "wide_3.bin: has 3 texts a record, but wide_2.bin has 2"),
        (damage(4, 2), "", "pairs.bin: is a shard of version 2"),
        (damage(12, 0), "", "pairs.bin: its header lists 0 records"),
        (damage(12, 2**31 - 1), "", "pairs.bin: its header lists 2147483647 records"),
        (damage(16, 3), "", "pairs.bin: its header lists 3 texts a record"),
        (damage(1028, 257), "", "pairs.bin: the token at offset 1 has id 257"),
        (damage(1028, 2**31), "", "pairs.bin: the token at offset 1 has id 2147483648"),
        (damage(-16, 0), "", "pairs.bin: is damaged: its records do not add up"),
        (damage(-8, float("nan")), "", "pairs.bin: its record 2 has the score nan"),
        (damage(-4, float("inf")), "", "pairs.bin: its record 3 has the score inf"),
        (lambda data: data[:-4], "", "bytes for them"),
    ],
)
def test_bad_shards_are_named_before_the_first_step(tiny, change, flags, message):
    write_pairs(path := tiny.folder / "pairs.bin", random_pairs(3, longest=6), [0.0, 1.0, 2.0])
    path.write_bytes(change(path.read_bytes()))
    for width in (2, 3):
        write_pairs(tiny.folder / f"wide_{width}.bin", random_pairs(2, width))
    result = tiny(f"--task pair-score -i pairs.bin {flags}", status=1)
    assert message in result.stderr
    assert not result.of("start", "steps")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task pair", "--task pair: needs shards of pairs"),
        ("--task pair -h 1", "-h 1: is for predicting tokens"),
        ("--task pair --plan -e d12 -b 65537", "at most 65536 records"),
        ("--task pair --plan -e d12 -b 8 -t 16 -d 64", "multiple of the 128 in a batch (-b 8 -t 16)"),
        ("--embed", "--embed: needs --json"),
    ],
)
def test_flags_that_cannot_work(tiny, flags, message):
    result = subprocess.run([tiny.trainer, *flags.split()], cwd=tiny.folder, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
