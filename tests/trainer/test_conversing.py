"""--converse: turn after turn, against PyTorch on each whole conversation."""

import json
import subprocess

import pytest
import torch

from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from tests.support.families import family_model


@pytest.fixture
def converse(make, tmp_path):
    """Gives a function that takes a turn, and Transformers' model."""
    theirs, processes = family_model("gemma3_text"), []
    theirs.save_pretrained(tmp_path)
    write_model(tmp_path / "ours.safetensors", load(str(tmp_path)).model, "fp32")

    def start(flags, trainer="train_gpt2"):
        usual = (
            "-e ours.safetensors --converse --json -x 0 -m 0 -s 0 -b 1 -t 30 --temperature 0 --precision fp32"
        )
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [make(f"build/{trainer}"), *f"{usual} {flags}".split()]
        processes.append(process := subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))

        def turn(ids):
            print(*ids, sep=",", file=process.stdin, flush=True)
            tokens = []
            for event in map(json.loads, process.stdout):
                if event["event"] == "reply":
                    return tokens, event["cached"], event["stopped"]
                tokens += [event["token"]] if event["event"] == "token" else []
            return process.stderr.read()

        return turn

    def greedy(ids, count):
        for _ in range(count):
            ids = [*ids, int(theirs(torch.tensor([ids])).logits[0, -1].argmax())]
        return ids[-count:]

    yield start, greedy
    for process in processes:
        process.communicate()


@pytest.mark.parametrize("trainer", ["train_gpt2", "train_gpt2emu"])
def test_what_turns_share_is_computed_once(converse, trainer):
    start, greedy = converse
    turn, first = start("-g 5", trainer), [9, 8, 7, 6, 5, 4]
    reply = greedy(first, 4)
    assert turn(first) == (reply, 0, False)
    second = [*first, *reply, 11, 12]
    assert turn(second) == (greedy(second, 4), 9, False)
    assert turn(second) == (greedy(second, 4), 11, False)
    rewritten = [*first[:3], 20, *second[4:]]
    assert turn(rewritten) == (greedy(rewritten, 4), 3, False)


def test_a_reply_ends_at_a_stop_token_or_a_full_window(converse):
    start, greedy = converse
    reply = greedy([9, 8, 7], 28)
    stop = next(token for token in reply if token != reply[0])
    assert start(f"-g 99 --stop-tokens 0,{stop}")([9, 8, 7]) == (reply[: reply.index(stop) + 1], 0, True)
    turn = start(f"-g 99 --stop-tokens {min(set(range(67)) - set(reply))}")
    assert turn([9, 8, 7]) == (reply, 0, False)
    assert "has a line of 31 tokens, more than -t 30" in turn([1] * 31)
    assert "the token 67: expected a whole number from 0 to 66" in start("")([1, 67])
