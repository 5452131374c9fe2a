"""--prompts: several replies at a time, each as it would be alone."""

import json
import random
import subprocess

import pytest
import torch

from dev.gpu_check.speed import LLAMA_8B
from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from tests.support.families import family_model

dice = random.Random(0)
PROMPTS = [[dice.randrange(60) for _ in range(length)] for length in (7, 1, 19, 2, 12, 28, 5)]
LLAMA = "layers=2,channels=128,heads=4,kv_heads=2,vocab=4000,context=64,norm=rms,gated=1,mlp=200,rope=100"


def answer(trainer, model, flags, cwd, prompts=PROMPTS):
    """Each line's tokens, and all the events."""
    command = [trainer, "-e", model, *f"--converse --json -x 0 -m 0 -s 0 -b 1 -t 30 -g 7 {flags}".split()]
    lines = "".join(",".join(map(str, ids)) + "\n" for ids in prompts)
    output = subprocess.run(command, cwd=cwd, input=lines, text=True, capture_output=True, check=True).stdout
    events = list(map(json.loads, output.splitlines()))
    tokens = [event for event in events if event["event"] == "token"]
    return [
        [each["token"] for each in tokens if each["line"] == line] for line in range(len(prompts))
    ], events


@pytest.mark.parametrize("trainer", ["train_gpt2", "train_gpt2emu"])
@pytest.mark.parametrize("family", ["gemma4_text", "granitemoehybrid", "qwen3_5_text"])
def test_replies_of_different_lengths_are_transformers(make, tmp_path, family, trainer, monkeypatch):
    monkeypatch.setenv("LLMHIP_SKIP_SELF_TEST", "1")
    theirs = family_model(family)
    theirs.save_pretrained(tmp_path)
    write_model(tmp_path / "ours.safetensors", load(str(tmp_path)).model, "fp32")

    def greedy(ids, stop=None):
        reply = []
        while len(reply) < 6 and len(ids + reply) <= 30 and stop not in reply:
            reply.append(int(theirs(torch.tensor([ids + reply]), use_cache=False).logits[0, -1].argmax()))
        return reply

    stop = greedy(PROMPTS[1])[2]
    flags = f"--prompts 3 --temperature 0 --precision fp32 --stop-tokens {stop}"
    replies, _ = answer(make(f"build/{trainer}"), "ours.safetensors", flags, tmp_path)
    assert replies == [greedy(ids, stop) for ids in PROMPTS]


def test_fewer_are_answered_at_a_time_where_memory_is_short(make, tmp_path):
    trainer, flags = make("build/train_gpt2"), "--prompts 7 --threads 1 --head-chunk 2"
    replies, events = answer(trainer, LLAMA, flags, tmp_path)
    needed = next(event["total_bytes"] for event in events if event["event"] == "start")
    fitted, events = answer(trainer, LLAMA, f"{flags} --memory {(needed - 70_000) * 16 // 15}B", tmp_path)
    assert fitted == replies
    assert "4 prompts at a time" in str(events)


@pytest.mark.parametrize("mib", [16000, 15600, 15400])
def test_a_tight_card_streams_blocks_and_never_gives_up_the_cache(make, mib):
    flags = f"-e {LLAMA_8B} -x 0 -b 1 -t 4096 --converse --json --plan --memory {mib}MiB"
    plan = json.loads(subprocess.check_output([make("build/train_gpt2"), *flags.split()]))
    assert plan["fits"]
    assert plan["recompute"] < 3
