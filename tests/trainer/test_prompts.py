"""The trainer's prompts and its ways of drawing a token, against Transformers'."""

import subprocess

import pytest
import torch
import transformers

from llmhip._formats.model import Config
from llmhip._formats.model_file import write_model
from llmhip._formats.tokenizer import byte_tokenizer, write_tokenizer
from llmhip._parity import torch_model
from llmhip._parity.synthetic import random_model
from tests.support.helpers import GPT2, llmhip
from tests.support.tiny_run import TINY, Reference, T
from tests.trainer.test_trainer import coins

SAMPLE = "-x 0 -s 1"


@pytest.mark.parametrize(("k", "p"), [(0, 1), (1, 1), (5, 1), (0, 0.3), (0, 0), (20, 0.6), (1000, 1)])
def test_top_k_and_top_p(tiny, k, p):
    filters = [transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(k or TINY.vocab)]
    filters = transformers.LogitsProcessorList([*filters, transformers.TopPLogitsWarper(p)])
    weights, tokens = Reference(tiny.model).weights, [3, 200]
    for coin, _ in zip(coins(), range(T - 1), strict=False):
        logits = filters(None, torch_model.forward(TINY, weights, torch.tensor([tokens]))[:, -1])[0]
        tokens.append(int((logits.softmax(0).cumsum(0) <= coin).sum()))
    result = tiny(f"{SAMPLE} -g {T} --prompt-tokens 3,200 --temperature 0.7 --top-k {k} --top-p {p} --stream")
    assert result.of("sample", "tokens") == [result.of("token", "token")] == [tokens[2:]]


def test_a_prompt_longer_than_the_context_counts_by_its_end(tiny):
    write_tokenizer(tiny.folder / "tokenizer.bin", byte_tokenizer())
    long, short = (tiny(f"{SAMPLE} -g 20 --prompt {text}") for text in ("Supercalifragilistic", "gilistic"))
    assert long.of("sample", "tokens") == short.of("sample", "tokens")
    assert long.of("sample", "text")[0].startswith("Supercalifragilistic")


@pytest.mark.parametrize("markers", ["token", "text"])
def test_a_prompt_is_tokenized_as_gpt2_does(tiny, markers):
    """Through a model whose continuation depends on every token."""
    texts = [
        "Hello, world! It's 2024; we'll  see  \n\n  THEY'RE naïve...\tunbelievably 3.14159x ",
        "日本語のテキスト 😀😀 Ελληνικά и кириллица\r\n",
        " ' '' 's <|endoftext|> a_b-c   ",
    ]
    (tiny.folder / "text.txt").write_text("a b c")
    llmhip("prepare", tiny.folder / "text.txt", "-o", tiny.folder / "gpt2")
    write_model(tiny.folder / "model.bin", random_model(Config(1, 16, 1, 50257, 80)), "fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, split_special_tokens=markers == "text")

    def continuation(*prompt):
        command = [*tiny.command(f"{SAMPLE} -g 6 -t 80 --tokenizer gpt2/tokenizer.bin --stream"), *prompt]
        output = subprocess.check_output(command, cwd=tiny.folder, text=True)
        return [line for line in output.splitlines() if '"token"' in line]

    for text in texts:
        ids = ",".join(map(str, tokenizer.encode(text)))
        assert (
            continuation("--prompt", text, "--markers", markers)
            == continuation("--prompt-tokens", ids)
            != continuation("--prompt-tokens", f"0,{ids}")
        )


def test_a_prompt_needs_a_tokenizer(tiny):
    assert "--prompt: needs a tokenizer" in tiny(f"{SAMPLE} --prompt hello", status=1).stderr
