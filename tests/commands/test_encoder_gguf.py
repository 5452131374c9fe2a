"""Encoders as GGUF files, judged by llama.cpp's own tokens and embeddings."""

import json
from pathlib import Path

import numpy as np
import pytest

import llmhip as api
from tests.support.encoders import save_encoder
from tests.support.helpers import llmhip
from tests.support.llama_cpp import llama_cpp

TEXTS = ["a", "To be, or not: é", "that is the  Question"]


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("bert", "first"),
        ("roberta", "last"),
        ("xlm-roberta", "mean"),
        ("gemma3_text", "mean"),
    ],
)
def test_llama_cpp_gives_the_vectors_and_the_file_reads_back(require_tool, family, pooling):
    model = save_encoder("model", family, pooling, "aligned")
    expected = model.encode(TEXTS)
    api.convert("model", "model.gguf", precision="fp32")
    with llama_cpp(require_tool("llama-server"), "model.gguf", "--embeddings") as server:
        assert list(map(server.tokens, TEXTS)) == model.tokenizer(TEXTS)["input_ids"]
        answers = server.ask("/v1/embeddings", input=TEXTS)["data"]
    # llama.cpp takes GELU in its tanh form, from a table in fp16.
    np.testing.assert_allclose([each["embedding"] for each in answers], expected, rtol=0, atol=5e-4)
    np.testing.assert_allclose(api.embed("model.gguf", TEXTS, precision="fp32"), expected, rtol=0, atol=1e-5)


def test_another_bidirectional_decoder_is_refused():
    save_encoder("model", "qwen2", size="aligned", use_sliding_window=False, head_dim=32)
    assert "qwen2, cannot have bidirectional=1" in llmhip("convert", "model", "model.gguf", status=1)


def test_a_cased_word_list_is_refused_as_llama_cpp_would_lower_the_case():
    save_encoder("model", "bert")
    path = Path("model/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_lower_case": False}))
    assert "does not lower the case" in llmhip("convert", "model", "model.gguf", status=1)
