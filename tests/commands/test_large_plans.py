"""`llmhip plan` for models that are larger than a card, against their published sizes."""

import json
import re
import subprocess
import sys

import pytest

from llmhip._models.sources import describe_source

GIB = 2**30
JOB = "-b 1 -t 2048 --lora 16 --base-bits 4 --memory 24GiB"
QWEN3_30B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128,
             "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128,
             "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
             "vocab_size": 151936, "max_position_embeddings": 40960}  # fmt: skip
QWEN3_5_35B = {"model_type": "qwen3_5_moe", "text_config": {}}  # which are Transformers' defaults
GEMMA4 = {"model_type": "gemma4_text"}  # likewise: 30 layers, each with a table
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
             "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
             "max_position_embeddings": 131072}  # fmt: skip


@pytest.fixture
def plan(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))

    def ask(config, job, as_json=True):
        (tmp_path / "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "llmhip", "plan", tmp_path, *job.split(), *["--json"] * as_json]
        output = subprocess.check_output(command, text=True)
        return json.loads(output) if as_json else output

    return ask


@pytest.mark.parametrize(
    ("config", "gpus", "streams"), [(QWEN3_30B, 1, False), (QWEN3_5_35B, 1, True), (LLAMA_70B, 2, False)]
)
def test_they_fit_cards_of_24_gib(plan, config, gpus, streams):
    answer = plan(config, f"{JOB} --gpus {gpus}")
    assert (answer["fits"], answer["gpus"]) == (True, gpus)
    assert answer["total_bytes"] + answer["headroom_bytes"] <= 24 * GIB
    assert (answer["streamed_blocks"] > 0, answer["sharded_blocks"] > 0) == (streams, gpus > 1)


@pytest.mark.parametrize("gpus", [1, 2, 3])
def test_every_byte_of_llama_70b_is_somewhere(plan, gpus):
    answer = plan(LLAMA_70B, f"{JOB} --gpus {gpus}")
    block = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) * 4.5 / 8 + 2 * 2 * 8192
    table, adapters = 2 * 128256 * 8192, answer["gradient_bytes"] / 2
    sharded, streamed = answer["sharded_blocks"], answer["streamed_blocks"]
    blocks = 80 - sharded + sharded / gpus - streamed + 2  # with the two that are in use
    assert answer["host_tables"]
    assert answer["weight_bytes"] == pytest.approx(blocks * block + table + adapters, rel=1e-4)
    inputs = 79 * 2048 * 8192 * 2
    assert answer["host_bytes"] == pytest.approx(streamed * block + table + 6 * adapters + inputs, rel=1e-4)


@pytest.mark.parametrize(("config", "gpus"), [(QWEN3_5_35B, 1), (LLAMA_70B, 3)])
def test_its_flags_repeat_a_plan_and_no_fewer_blocks_would_do(plan, make, tmp_path, config, gpus):
    choices = re.findall(r"^  (--[a-z-]+ \d+) ", plan(config, f"{JOB} --gpus {gpus}", False), re.M)
    *pins, blocks = " ".join(choices).split()
    descriptor = describe_source(str(tmp_path)).config.descriptor
    command = [make("build/train_gpt2"), "--plan", "--json", "-e", descriptor, *JOB.split(), "-pn", str(gpus)]
    same, fewer = (
        json.loads(subprocess.run([*command, *pins, str(count), *last], capture_output=True).stdout)
        for count, last in ((blocks, []), (int(blocks) - 1, ["--stream-blocks", "0"] * (gpus > 1)))
    )
    assert (same, fewer["fits"]) == (plan(config, f"{JOB} --gpus {gpus}"), False)


def test_zero_divides_the_optimizer_state_among_the_cards(plan):
    whole, divided = (plan(GEMMA4, f"-b 1 --memory 192GiB --gpus 8 -z {stage}") for stage in (0, 1))
    assert divided["optimizer_bytes"] == pytest.approx(whole["optimizer_bytes"] / 8, rel=1e-3)


def test_a_long_pass_has_room_to_unpack_the_largest_nf4_matrix(plan):
    short, shorter, long = (
        plan(LLAMA_70B, f"-b 1 -t {rows} --lora 16 --base-bits 4 --memory 192GiB")["scratch_bytes"]
        for rows in (1536, 1024, 2048)
    )
    assert (long - short) - (short - shorter) == pytest.approx(2 * 8192 * 28672, abs=256)  # and a gap


def test_layers_own_tables_go_to_the_host_before_anything_is_recomputed(plan):
    roomy, short = (plan(GEMMA4, f"-b 1 -t 512 --lora 16 --memory {gib}GiB") for gib in (24, 9))
    tables = 2 * 30 * 262144 * 256
    assert (roomy["host_bytes"], short["recompute"], short["streamed_blocks"]) == (0, 1, 0)
    assert roomy["weight_bytes"] - short["weight_bytes"] == tables
    assert short["host_bytes"] == pytest.approx(tables, rel=1e-5)
