"""Greedy sampling from GPT-2 124M, through the cache of keys and values, against Transformers."""

import pytest
import torch
import transformers

from tests.support.helpers import GPT2, llmhip, train

TOKENS = 100


@pytest.mark.usefixtures("test_data")  # like the other tests that download GPT-2
def test_greedy_gpt2_gives_the_tokens_of_transformers(make, tmp_path):
    llmhip("convert", GPT2, tmp_path / "gpt2.bin")
    flags = ["-e", "gpt2.bin", "-b", 1, "-t", TOKENS, "-x", 0, "-m", 0, "-s", 1, "-g", TOKENS + 1]
    events = train(make("train_gpt2"), *flags, "--temperature", 0, cwd=tmp_path)
    (tmp_path / "gpt2.bin").unlink()  # half a gigabyte
    (sample,) = (event for event in events if event["event"] == "sample")

    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    end_of_text = torch.tensor([[model.config.eos_token_id]])
    model.generation_config.eos_token_id = None  # the trainer goes on past the end of a text
    expected = model.generate(end_of_text, max_new_tokens=TOKENS, do_sample=False)[0, 1:].tolist()
    assert len(set(expected)) > 10  # a text that only repeats itself would hide a faulty cache
    assert sample["tokens"] == expected
