"""The trainer as a user meets it: its lines, schedules, data order, samples and first run."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from llmhip._formats.model import Config
from llmhip._formats.model_file import read_model, write_model
from llmhip._formats.shards import write_shard
from llmhip._formats.tokenizer import byte_tokenizer, write_tokenizer
from llmhip._parity import torch_model
from llmhip._parity.synthetic import random_model, random_tokens
from tests.conftest import ROOT
from tests.support.helpers import train
from tests.support.tiny_run import DataOrder

TINY = Config(layers=2, channels=16, heads=2, vocab=257, context=8)
STEP_LINE = re.compile(
    r"step [ \d]{4}/\d+ \| loss \d+\.\d{6} \(([+-]nan|[+-]\d+\.\d\d)z\)"
    r"\| norm \d+\.\d{4} \(([+-]nan|[+-]\d+\.\d\d)z\)"
    r"\| lr \d\.\d\de-\d\d \| \d+\.\d\d ms \| -100\.0% bf16 MFU \| \d+ tok/s"
)


@pytest.fixture
def folder(tmp_path):
    write_shard(tmp_path / "data.bin", random_tokens(TINY.vocab, 400))
    write_model(tmp_path / "model.bin", random_model(TINY), "fp32")
    return tmp_path


@pytest.fixture
def events(make, folder):
    """Events of one kind from a run on the tiny model."""

    def run(kind, *flags, trainer="train_gpt2"):
        files = ["-e", "model.bin", "-i", "data.bin", "-j", "data.bin", "-b", 2, "-s", 0, "--threads", 1]
        return [event for event in train(make(trainer), *files, *flags, cwd=folder) if event["event"] == kind]

    return run


def text_of(trainer, *flags, cwd):
    return subprocess.run(
        [trainer, *map(str, flags)], cwd=cwd, capture_output=True, text=True, check=True
    ).stdout


def reference_logits(model, tokens):
    weights = {
        name: torch.tensor(np.array(value), dtype=torch.float64) for name, value in model.weights.items()
    }
    return torch_model.forward(model.config, weights, torch.tensor(np.array(tokens, np.int64)))


def reference_loss(model, tokens, batch, B, T):
    window = np.array(tokens[batch * B * T :][: B * T + 1], np.int64)
    logits = reference_logits(model, window[:-1].reshape(B, T))
    return torch_model.token_losses(logits, torch.tensor(window[1:])).mean().item()


@pytest.mark.slow
def test_with_no_arguments_it_learns_words_in_few_lines(make, tmp_path):
    output = text_of(make("train_gpt2"), cwd=tmp_path)
    assert len(output.splitlines()) <= 60  # which leaves room in a hundred for what make prints
    assert not re.search(r"nanz|MFU|-100", output.partition("generating:")[0])
    assert float(re.findall(r"val loss (.*)", output)[-1]) < 2.1
    sources = [path for pattern in ("*.md", "docs/**/*.md", "llmc/**/*.[ch]") for path in ROOT.glob(pattern)]
    known = set(re.findall("[a-z]{3,}", " ".join(path.read_text() for path in sources).lower()))
    words = re.findall("[a-z]{3,}", output.split("---\n")[1].lower())
    assert sum(word in known for word in words) > max(0.6 * len(words), 10)
    assert "llmhip convert gpt2 gpt2_124M.bin" in output


def test_with_a_flag_of_llm_cs_the_built_in_text_gets_llm_cs_lines(make, tmp_path):
    output = text_of(make("train_gpt2"), "-x", 3, "-o", "run", cwd=tmp_path)
    assert len(STEP_LINE.findall(output)) == 3
    assert "small byte-level model" in output
    assert sorted(os.listdir(tmp_path / "run")) == ["main.log", "model_00000003.bin", "tokenizer.bin"]  # noqa: PTH208


def test_llm_cs_default_files_are_used_when_present(make, folder):
    shards = folder / "dev/data/tinyshakespeare"
    shards.mkdir(parents=True)
    for split in ("train", "val"):
        write_shard(shards / f"tiny_shakespeare_{split}.bin", random_tokens(TINY.vocab, 100))
    write_model(folder / "gpt2_124M_bf16.bin", random_model(TINY), "bf16")
    start = next(event for event in train(make("train_gpt2"), cwd=folder) if event["event"] == "start")
    assert (start["channels"], start["batch_size"], start["steps"]) == (16, 4, 100 // (4 * 8))


def test_step_lines_and_main_log_are_llm_cs(make, folder):
    flags = ["-e", "model.bin", "-i", "data.bin", "-j", "data.bin", "-x", 140, "-v", 70, "-s", 0, "-o", "a/b"]
    lines = [
        line for line in text_of(make("train_gpt2"), *flags, cwd=folder).split("\n") if line[:4] == "step"
    ]
    assert len(lines) == 140
    assert lines[0].startswith("step    1/140 | loss ")
    scores = [float(STEP_LINE.fullmatch(line)[1]) for line in lines]
    losses = np.array([float(line.split()[4]) for line in lines])
    assert np.isnan(scores[:128]).all()
    assert scores[-1] == pytest.approx((losses[-1] - losses[-128:].mean()) / losses[-128:].std(), abs=0.006)
    log = (folder / "a/b/main.log").read_text()
    assert re.findall(r"^s:(\d+) tel:\d+\.\d{4}$", log, re.M) == ["0", "70", "140"]
    steps = re.findall(r"^s:(\d+) trl:\d+\.\d{4} lr:0\.000300 norm:\d+\.\d\d tok/s:\d+$", log, re.M)
    assert steps == [str(step) for step in range(140)]


@pytest.mark.parametrize(
    ("schedule", "from_llm_c"),
    [
        ("cosine", [6e-5, 3.3e-4, 7.628299e-5, 6.016448e-5]),
        ("linear", [6e-5, 3.3e-4, 1.2e-4, 6.599998e-5]),
        ("constant", [6e-4] * 4),
        ("wsd", [6e-5, 6e-4, 2.181624e-4, 7.367312e-5]),
    ],
)
def test_schedules(events, schedule, from_llm_c):
    steps = events("step", "-k", schedule, "-l", 6e-4, "-u", 10, "-x", 100, "-q", 0.1)
    assert [steps[step]["lr"] for step in (0, 55, 90, 99)] == pytest.approx(from_llm_c, rel=1e-6)


def test_initial_weights_are_pytorchs(events, folder):
    events(
        "saved", "-e", "layers=2,channels=18,heads=3,vocab=300,context=9", "-x", 0, "-o", "run", "--seed", 7
    )
    weights = read_model(folder / "run/model_00000000.bin").weights
    generator = torch.Generator().manual_seed(7)
    matrices = [f"{kind}[{layer}]" for layer in (0, 1) for kind in ("qkvw", "attprojw", "fcw", "fcprojw")]
    for name in ["wte", "wpe", *matrices]:
        expected = torch.empty(weights[name].shape).normal_(
            0, 0.01 if "proj" in name else 0.02, generator=generator
        )
        np.testing.assert_allclose(weights.pop(name), expected, atol=1e-7)
    for name, values in weights.items():
        assert (values == (1 if re.match("ln.w", name) else 0)).all(), name


def test_batches_come_in_llm_cs_order(events, folder):
    shards = [random_tokens(TINY.vocab, 10 * 16 + 1, seed) for seed in range(3)]
    for index, tokens in enumerate(shards):
        write_shard(folder / f"part{index}.bin", tokens)
    from_llm_c = [(2, "1097583246"), (1, "6753091284"), (0, "2407653189"), (0, "23896")]
    model = read_model(folder / "model.bin")
    expected = [reference_loss(model, shards[s], int(b), 2, 8) for s, batches in from_llm_c for b in batches]
    steps = events("step", "-i", "part*.bin", "-l", 0, "-x", 35)
    assert [step["loss"] for step in steps] == pytest.approx(expected, rel=1e-5)


def test_a_last_shard_shorter_than_a_batch_is_passed_over(events, folder):
    write_shard(folder / "data_last.bin", random_tokens(TINY.vocab, 5))
    assert len(events("step", "-i", "data*.bin", "-x", 60)) == 60


@pytest.mark.parametrize(("flag", "batches"), [(3, [0, 1, 2]), (26, [*range(24), 0, 1])])
def test_validation_is_the_mean_over_the_first_batches(events, folder, flag, batches):
    model, tokens = read_model(folder / "model.bin"), random_tokens(TINY.vocab, 400)
    expected = np.mean([reference_loss(model, tokens, batch, 2, 8) for batch in batches])
    losses = [event["loss"] for event in events("val", "-m", flag, "-l", 0, "-x", 1)]
    assert losses == pytest.approx([expected] * 2, rel=1e-5)


def coins(state=1337):
    while True:
        state ^= state >> 12
        state ^= state << 25 & 2**64 - 1
        state ^= state >> 27
        yield (state * 0x2545F4914F6CDD1D % 2**64 >> 40) / 2**24


@pytest.mark.parametrize(
    ("trainer", "flags"), [("train_gpt2", ["-r", 2]), ("train_gpt2emu", ["--precision", "fp32"])]
)
def test_a_sample_longer_than_the_context_is_what_pytorch_would_draw(events, folder, trainer, flags):
    assert next(coins()) == pytest.approx(0.23031723)  # llm.c's first
    model, tokens, start = read_model(folder / "model.bin"), [TINY.vocab - 1], 0
    for coin, _ in zip(coins(), range(19), strict=False):
        if len(tokens) - start > TINY.context:
            start = len(tokens) - TINY.context // 2
        probabilities = reference_logits(model, [tokens[start:]])[0, -1].softmax(0)
        tokens.append(int((probabilities.cumsum(0) <= coin).sum()))
    (sample,) = events("sample", "-x", 0, "-m", 0, "-s", 1, "-g", 20, *flags, trainer=trainer)
    assert [int(token) for token in sample["text"].split()] == tokens[1:]


def test_sampling_survives_logits_far_below_zero(events, folder):
    model = random_model(TINY)
    model.weights["lnfw"][0], model.weights["lnfb"][0] = 0, 1
    samples = []
    for shift in (0, -110):  # the same for every token, so the probabilities do not change
        model.weights["wte"][:, 0] = 1
        model.weights["lnfb"][0] = shift
        write_model(folder / "model.bin", model, "fp32")
        samples += events("sample", "-x", 0, "-s", 1, "-g", 8)
    assert samples[0]["tokens"] == samples[1]["tokens"]


def test_samples_hold_no_control_codes(make, folder):
    write_tokenizer(folder / "tokenizer.bin", byte_tokenizer())
    flags = ["-e", TINY.descriptor, "-i", "data.bin", "-x", 0, "-g", 3000]
    text = text_of(make("train_gpt2"), *flags, cwd=folder).split("generating:")[1]
    assert len(set(text)) > 90
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)
    assert any(event["event"] == "sample" for event in train(make("train_gpt2"), *flags, cwd=folder))


@pytest.mark.parametrize("trainer", ["train_gpt2", "train_gpt2emu"])
def test_recomputing_changes_no_bit(events, folder, trainer):
    models = set()
    for level in range(3):
        (saved,) = events("saved", "-r", level, "-x", 3, "-d", 32, "-m", 0, "-o", level, trainer=trainer)
        models.add((folder / saved["path"]).read_bytes())
    assert len(models) == 1
    assert models != {(folder / "model.bin").read_bytes()}


def test_more_tokens_than_one_chunk_of_the_head(events, folder):
    tokens = random_tokens(TINY.vocab, 1100 * 8 + 1)
    write_shard(folder / "data.bin", tokens)
    whole, sliced = (events("step", "-a", 1, "-b", B, "-d", 8800, "-x", 2, "-m", 0) for B in (1100, 100))
    assert whole[0]["loss"] == pytest.approx(
        reference_loss(read_model(folder / "model.bin"), tokens, 0, 1100, 8)
    )
    for key in ("loss", "norm"):
        assert [step[key] for step in whole] == pytest.approx([step[key] for step in sliced], rel=1e-5)


@pytest.mark.parametrize(
    ("trainer", "stored", "version"), [("train_gpt2", "bf16", 3), ("train_gpt2emu", "fp32", 5)]
)
def test_a_model_in_either_precision_loads_on_either_device(events, folder, trainer, stored, version):
    original = random_model(TINY)
    write_model(folder / "model.bin", original, stored)
    (saved,) = events("saved", "-x", 0, "-m", 0, "-o", "run", trainer=trainer)
    path = folder / Path(saved["path"])
    assert np.fromfile(path, np.int32, 2).tolist() == [20240326, version]
    for name, values in read_model(path).weights.items():
        assert values.astype(np.float32).tolist() == torch.tensor(original.weights[name]).bfloat16().tolist()


def test_temperature_zero_takes_the_likeliest_token(events, folder):
    model, tokens = read_model(folder / "model.bin"), [TINY.vocab - 1]
    for _ in range(TINY.context):
        tokens.append(int(reference_logits(model, [tokens])[0, -1].argmax()))
    (sample,) = events("sample", "-x", 0, "-s", 1, "-g", len(tokens), "--temperature", 0)
    assert sample["tokens"] == tokens[1:]


@pytest.mark.parametrize("trainer", ["train_gpt2", "train_gpt2emu"])
def test_the_profile_accounts_for_a_step(events, trainer):
    rows = events("profile", "--profile", "-x", 3, "-m", 1, "-s", 2, "-g", 2, trainer=trainer)
    assert sum(row["percent"] for row in rows) == pytest.approx(100, abs=0.01)
    assert [row["calls"] for row in rows if row["operation"] == "layernorm_backward"] == [2 * TINY.layers + 1]
    flops = sum(row["gflops"] * row["ms"] * 1e6 for row in rows if row["operation"].startswith("linear"))
    weights = 12 * TINY.layers * TINY.channels**2 + TINY.padded_vocab * TINY.channels
    assert flops == pytest.approx(6 * weights * 2 * TINY.context, rel=1e-4)
    losses = [
        [step["loss"] for step in events("step", *flags, trainer=trainer)]
        for flags in (["-x", 2], ["-x", 2, "--profile"])
    ]
    assert losses[0] == losses[1]


def test_a_saved_model_finds_its_own_tokenizer(events, folder):
    write_tokenizer(folder / "bytes.bin", byte_tokenizer())
    flags = ["-x", 0, "-s", 1, "-g", 30]
    (first,) = events("sample", *flags, "--tokenizer", "bytes.bin", "-o", "run")
    (again,) = events("sample", *flags, "-e", "run/model_00000000.bin")
    assert first["text"] == again["text"] != " ".join(map(str, first["tokens"])) + " "


LLM_C_FLAGS = shlex.split("""
    -i data.bin -j data.bin -e model.bin -o run -n 2 -nk 1 -nm 4 -y 1 -b 2 -t 8 -d 32 -x 3 -k wsd -l 0.001
    -u 1 -q 0.1 -c 0.1 -sl 7 -sg 7 -v 2 -m 2 -s 2 -g 4 -h 1 -a 0 -f 0 -w 0 -ge 2 -r 2 -z 2 -lg 1
    -pi mpi -pn 8 -pr 3 -pg 4 -ps 127.0.0.1 -pf meet
""")


def test_every_flag_of_llm_cs_is_taken_and_listed(make, folder):
    output = text_of(make("train_gpt2"), *LLM_C_FLAGS, cwd=folder)
    assert "step    3/3" in output
    assert [
        note for note in ("-z 2: ", "-w 0: ", "-lg: ", "-pn 8 is ignored") if output.count(note) != 1
    ] == []
    listing = text_of(make("train_gpt2"), "-h", cwd=folder)
    assert listing == text_of(make("train_gpt2"), "--help", cwd=folder)
    assert sorted(re.findall(r"^  (-\w+) +--", listing, re.M)) == sorted(LLM_C_FLAGS[::2])


def test_d12_starts_with_llm_cs_weights(events, folder):
    events("saved", "-e", "gpt2:d12,layers=1", "-t", 8, "-x", 0, "-m", 0, "-o", "run")
    weights = read_model(folder / "run/model_00000000.bin").weights
    assert weights["wte"][0, :4] == pytest.approx([0.0385383, 0.02974568, 0.01801434, -0.04211043], abs=1e-8)
    assert weights["wpe"][0, :4] == pytest.approx(
        [-0.00916236, -0.01861477, -0.02947023, -0.00321659], abs=1e-8
    )


def test_nanogpts_shards_give_the_same_run(events, folder):
    random_tokens(TINY.vocab, 400).tofile(folder / "bare.bin")
    bare = events("step", "-i", "bare.bin", "--headerless", "-x", 30)
    assert [step["loss"] for step in bare] == [step["loss"] for step in events("step", "-x", 30)]


@pytest.mark.parametrize(("count", "header"), [(2**31 - 1, True), (5 * 10**9, False)])
def test_a_shard_of_many_gigabytes(events, folder, count, header):
    B, tokens = 1024, random_tokens(TINY.vocab, 1024 * 8 + 1)
    order = DataOrder([range(count)], batch_tokens=B * 8)
    firsts = [order.next()[0] for _ in range(8)]
    assert max(firsts) > count / 2
    with (folder / "huge.bin").open("wb") as file:  # sparse: all but these batches is zeros
        file.write(np.array([20240520, 1, count, *[0] * 253], np.int32).tobytes() if header else b"")
        start = file.tell()
        file.truncate(start + 2 * count)
        for first in firsts:
            file.seek(start + 2 * first)
            file.write(tokens.tobytes())
    steps = events("step", "-i", "huge.bin", "--headerless", "-b", B, "-x", 8, "-l", 0, "-m", 0)
    (folder / "huge.bin").unlink()
    expected = reference_loss(read_model(folder / "model.bin"), tokens, 0, B, 8)
    assert [step["loss"] for step in steps] == pytest.approx([expected] * 8, rel=1e-5)


def test_more_than_two_billion_logits_in_a_batch(events, folder):
    config, B = Config(layers=1, channels=8, heads=1, vocab=50257, context=8), 5400
    assert B * 8 * config.vocab > 2**31
    tokens = np.tile(
        random_tokens(config.vocab, 100 * 8), B // 100 + 1
    )  # the same hundred rows, over and over
    write_shard(folder / "data.bin", tokens)
    write_model(folder / "model.bin", random_model(config), "fp32")
    (whole,), (part,) = (events("step", "-a", 1, "-b", rows, "-x", 1, "-m", 0) for rows in (B, 100))
    assert whole["loss"] == pytest.approx(reference_loss(read_model(folder / "model.bin"), tokens, 0, 100, 8))
    assert whole["norm"] == pytest.approx(part["norm"], rel=1e-4)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_average_time_leaves_out_the_first_step_unless_it_is_alone(tiny, steps):
    result = tiny(f"-x {steps}")
    times = result.of("step", "ms")
    assert result.of("end", "average_ms") == pytest.approx([np.mean(times[1:] or times)], abs=1e-3)
