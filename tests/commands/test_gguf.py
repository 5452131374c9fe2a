"""GGUF files in real llama.cpp: its numbers against Transformers', and its greedy tokens against ours."""

import re
import subprocess
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers

from llmhip._gguf import architectures, layout, weights
from tests.support.adapters import with_adapters
from tests.support.families import GEMMA4_MIXTURE, family_model
from tests.support.helpers import ANY_SIZES, llmhip, train, transformers_model
from tests.support.llama_cpp import llama_cpp

PROMPT = "They'll say of the quick cat, 12 times\n"
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 50.0}
_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
_WHOLE_BLOCKS = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 64}
_GEMMA3 = {"num_hidden_layers": 7, "layer_types": None}
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 32}
_OWN_YARN = _YARN | {"beta_fast": 2.0, "truncate": False}
_QWEN2 = _NO_WINDOW | {"head_dim": 16, "hidden_size": 96}
_SMOLLM3 = _NO_WINDOW | {"no_rope_layer_interval": 4, "num_hidden_layers": 5}
_MAMBA2 = {"use_bias": False, "state_size": 6}
_GRANITE_HYBRID = {"mamba_d_state": 6}
_QWEN35 = {"attention_bias": False, "linear_key_head_dim": 9}
_AS_RELEASED = {"layer_types": None, "num_hidden_layers": 5, "tie_word_embeddings": True,
                "rope_parameters": _PLAIN_ROPE | {"partial_rotary_factor": 0.8}}  # fmt: skip
_GEMMA4_DENSE = {"attention_bias": False}
_GEMMA4_SCALED = {"full_attention": _LINEAR_ROPE, "sliding_attention": _PLAIN_ROPE | {"rope_theta": 20.0}}


def _layers(windowed, shared):
    kinds = ["sliding_attention" if letter == "1" else "full_attention" for letter in windowed]
    return {"num_hidden_layers": len(kinds), "layer_types": kinds, "num_kv_shared_layers": shared}


# Each family's settings in tests/support, less what llama.cpp lacks. Then the architecture that it gets.
MODELS = {
    "gpt2": ("gpt2", {}, "gpt2"),
    "llama": ("llama", {}, "llama"),
    "mistral": ("mistral", {"sliding_window": 62}, "llama"),
    "qwen2": ("qwen2", _QWEN2, "qwen2"),
    "qwen2 with narrow heads": ("qwen2", _NO_WINDOW, "llama"),
    "qwen3": ("qwen3", {"rope_parameters": _PLAIN_ROPE}, "qwen3"),
    "smollm3": ("smollm3", _SMOLLM3, "smollm3"),
    "gemma2": ("gemma2", {"rope_parameters": _LINEAR_ROPE}, "gemma2"),
    "gemma2 as deep as 27B": ("gemma2", {"num_hidden_layers": 46, "head_dim": 4}, "gemma2"),
    "gemma2 with no window": ("gemma2", {"layer_types": ["full_attention"] * 2}, "gemma2"),
    "gemma3 with no full layer": ("gemma3_text", {"layer_types": None}, "gemma3"),
    "gemma3": ("gemma3_text", _GEMMA3, "gemma3"),
    "gemma3 with every other layer full": ("gemma3_text", {"tie_word_embeddings": False}, "gemma3"),
    "gemma3 with no window": ("gemma3_text", {"layer_types": ["full_attention"] * 2}, "gemma3"),
    "gemma4 as E2B": ("gemma4_text", {}, "gemma4"),
    "multimodal gemma4": ("gemma4", _layers("110110110", 3) | {"use_double_wide_mlp": False}, "gemma4"),
    "gemma4 as 31B": ("gemma4_unified_text", _GEMMA4_DENSE, "gemma4"),
    "gemma4 as 26B-A4B": ("gemma4_text", GEMMA4_MIXTURE, "gemma4"),
    "gemma4 with a scaled RoPE and no cap": (
        "gemma4_text", {"rope_parameters": _GEMMA4_SCALED, "final_logit_softcapping": None}, "gemma4"),
    "qwen2 with YaRN": ("qwen2", _QWEN2 | {"rope_parameters": _YARN}, "qwen2"),
    "qwen2 with its own ends of YaRN": ("qwen2", _QWEN2 | {"rope_parameters": _OWN_YARN}, "llama"),
    "qwen3 with YaRN's own gain": ("qwen3", {"rope_parameters": _YARN | {"attention_factor": 1.5}}, "qwen3"),
    "smollm3 with YaRN": ("smollm3", _SMOLLM3 | {"rope_parameters": _YARN}, "smollm3"),
    "gemma2 with YaRN": ("gemma2", {"rope_parameters": _YARN}, "gemma2"),
    "ministral3": ("ministral3", {}, "llama"),
    "phi3": ("phi3", {"sliding_window": None}, "phi3"),
    "phi3 with a plain RoPE": ("phi3", {"sliding_window": None, "rope_parameters": _PLAIN_ROPE}, "phi3"),
    "granite": ("granite", {}, "granite"),
    "mamba2": ("mamba2", _MAMBA2, "mamba2"),
    "mamba2 with no bias at all": ("mamba2", _MAMBA2 | {"use_conv_bias": False}, "mamba2"),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE_HYBRID, "granitehybrid"),
    "granitemoehybrid with RoPE": ("granitemoehybrid", _GRANITE_HYBRID | {
        "position_embedding_type": "rope", "rope_parameters": _YARN, "layer_types": ["attention", "mamba"],
    }, "granitehybrid"),
    "granitemoehybrid with no Mamba": ("granitemoehybrid", {"layer_types": ["attention"] * 2}, "granite"),
    "granitemoehybrid with no attention": (
        "granitemoehybrid", _GRANITE_HYBRID | {"layer_types": ["mamba"] * 2}, "granitehybrid"),
    "qwen3_5_text": ("qwen3_5_text", _QWEN35, "qwen35"),
    "qwen3_5 with no attention": ("qwen3_5_text", _QWEN35 | {"layer_types": None}, "qwen35"),
    "qwen3_moe": ("qwen3_moe", _NO_WINDOW | {"norm_topk_prob": True}, "qwen3moe"),
    "granitemoe": ("granitemoe", {}, "granitemoe"),
    "granitemoehybrid with experts": (
        "granitemoehybrid", _GRANITE_HYBRID | {"num_local_experts": 4}, "granitehybrid"),
    "multimodal qwen3_5_moe": ("qwen3_5_moe", _QWEN35, "qwen35moe"),
    "multimodal qwen3_5": ("qwen3_5", _QWEN35 | _AS_RELEASED, "qwen35"),
    "multimodal gemma3": ("gemma3", {}, "gemma3"),
    "multimodal mistral3": ("mistral3", {"sliding_window": None}, "llama"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(require_tool):
    return lambda path: llama_cpp(require_tool("llama-server"), path)


def save(family, spare_rows=3, **settings):
    """Returns the model and PROMPT's ids. All tokens are ASCII, as the server fails on half a character."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=64, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([PROMPT], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    settings["vocab_size"] = tokenizer.get_vocab_size() + spare_rows
    if family == "gpt2":
        model = transformers_model(n_positions=64, **settings)
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight.data += 1  # or one token is the likeliest after every text
    else:
        model = family_model(family, **settings)
    model.get_output_embeddings().weight.data[1] = 0  # so that </s> is never the likeliest
    model.save_pretrained("source")
    tokenizer.save("source/tokenizer.json")
    return model, tokenizer.encode(PROMPT).ids


def field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def error_of(llama, model, ids):
    """Of the logits after `ids`, as a share of their spread."""
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0).numpy()
    return np.std(llama.log_probabilities(ids, len(expected)) - expected) / np.std(expected)


# llama.cpp takes GELU from a table in fp16, whose step is 1e-3.
CLOSE = 3e-3


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_the_same_model(name, server, make):
    family, settings, architecture = MODELS[name]
    model, ids = save(family, **settings)
    assert_llama_cpp_computes("source", model, ids, server, make)
    assert field("model.gguf", "general.architecture") == architecture


@pytest.mark.parametrize(
    "name", ["phi3", "granite", "mamba2", "granitemoehybrid", "multimodal qwen3_5", "gemma4 as 26B-A4B"]
)
def test_llama_cpp_computes_a_base_with_its_adapters(name, server, make):
    family, settings, _ = MODELS[name]
    _, ids = save(family, **settings)
    adapted = with_adapters(transformers.AutoModelForCausalLM.from_pretrained("source", **ANY_SIZES))
    adapted.save_pretrained("adapter")
    assert_llama_cpp_computes("adapter", adapted, ids, server, make)


def assert_llama_cpp_computes(source, model, ids, server, make):
    llmhip("convert", source, "model.gguf", "--precision", "fp32")
    llmhip("convert", source, "model.safetensors")
    count = 60 - len(ids)  # past the windows, and the 32 positions that RoPE is scaled from
    flags = ["-x", 0, "-m", 0, "-s", 1, "-g", count + 1, "-b", 1, "-t", 64, "--temperature", 0]
    flags += ["-e", "model.safetensors", "--prompt-tokens", ",".join(map(str, ids))]
    events = train(make("build/train_gpt2"), *flags, cwd=".")
    ours = next(event["tokens"] for event in events if event["event"] == "sample")
    with server("model.gguf") as llama:
        assert llama.tokens(PROMPT) == ids
        assert error_of(llama, model, (ids * 9)[:60]) < CLOSE
        assert llama.greedy(PROMPT, count)["tokens"] == ours


def changed(**fields):
    every = [architecture._replace(**fields) for architecture in architectures.ARCHITECTURES]
    return architectures, "ARCHITECTURES", every


def without_heads_tiled(kind):
    return layout, "_BY_VALUE_HEAD", {k: x for k, x in layout._BY_VALUE_HEAD.items() if k != kind}


MISTAKES = {
    "no permutation": ("llama", changed(pairs_neighbours=False)),
    "no scaling of RoPE": ("llama", (weights, "rope_divisors", lambda c: np.ones(5, np.float32))),
    "no longrope": ("phi3", (weights, "rope_divisors", lambda c: np.ones(6, np.float32))),
    "every pair turns": ("gemma4 as 31B", (weights, "rope_divisors", lambda c: np.ones(11, np.float32))),
    "the usual scale of scores": ("gemma2 as deep as 27B", changed(layers_of_27b=0)),
    **{f"{kind} in our order": ("qwen3_5_text", without_heads_tiled(kind)) for kind in layout._BY_VALUE_HEAD},
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_shows(mistake, server, monkeypatch):
    name, planted = MISTAKES[mistake]
    model, ids = save(MODELS[name][0], **MODELS[name][1])
    monkeypatch.setattr(*planted)
    llmhip("convert", "source", "model.gguf", "--precision", "fp32")
    with server("model.gguf") as llama:
        assert error_of(llama, model, (ids * 9)[:60]) > 10 * CLOSE


# Every matrix has rows of whole blocks.
QUANTIZED = {
    "llama": _WHOLE_BLOCKS,
    "gemma2": _WHOLE_BLOCKS,
    "gpt2": {"n_embd": 96},
    "phi3": {"size": "aligned", "sliding_window": None},
    "mamba2": {"size": "aligned", "use_bias": False},
    "granitemoehybrid": {"size": "aligned"},
    "qwen3_5_text": {"size": "aligned", "attention_bias": False},
    "gemma4_text": _layers("10", 0) | {"size": "aligned"},
    "gemma4": GEMMA4_MIXTURE | {"size": "aligned", "moe_intermediate_size": 32},
}


@pytest.mark.parametrize("family", QUANTIZED)
@pytest.mark.parametrize("precision", ["q8_0", "q4_0"])
def test_quantizing_gives_llama_quantizes_very_bytes(family, precision, require_tool):
    save(family, **QUANTIZED[family])
    llmhip("convert", "source", "whole.gguf", "--precision", "fp32")
    llmhip("convert", "source", "ours.gguf", "--precision", precision)
    command = [require_tool("llama-quantize"), "--output-tensor-type", "q8_0", "whole.gguf", "theirs.gguf"]
    subprocess.run([*command, precision, "1"], check=True, capture_output=True)
    ours, theirs = (
        {each.name: (each.tensor_type, each.data.tobytes()) for each in gguf.GGUFReader(path).tensors}
        for path in ("ours.gguf", "theirs.gguf")
    )
    assert ours == theirs
    assert field("ours.gguf", "general.file_type") == field("theirs.gguf", "general.file_type")


# Each limit is a few times what one rounding of the weights costs: 2^-11, 2^-8, 1/127 and 1/8 of their size.
NARROWER = [(None, "F16", 3e-3), ("bf16", "BF16", 2e-2), ("q8_0", "Q8_0", 4e-2), ("q4_0", "Q4_0", 0.4)]


@pytest.mark.parametrize(
    "family", ["phi3", "mamba2", "granitemoehybrid", "qwen3_5_text", "gemma4_text", "gemma4"]
)
def test_llama_cpp_runs_every_precision(family, server):
    """Its convolution and its scan stop at a tensor that is not in fp32."""
    model, ids = save(family, **QUANTIZED[family])
    for precision, stored, limit in NARROWER:
        llmhip("convert", "source", f"{stored}.gguf", "--precision", precision or "fp16")
        assert stored in types_in(f"{stored}.gguf").values()
        with server(f"{stored}.gguf") as llama:
            if precision == "q4_0":  # whose rounding would hide any mistake
                model, limit = rounded_to_q4_0(model), NARROWER[2][2]
            assert error_of(llama, model, ids) < limit, stored


def rounded_to_q4_0(model):
    for name, weight in model.named_parameters():
        if (weight.ndim == 2 or "experts." in name) and not re.search("router|model_proj|vision|audio", name):
            is_as_head = weight is model.lm_head.weight or "embed_tokens_per_layer" in name
            type_ = gguf.GGMLQuantizationType["Q8_0" if is_as_head else "Q4_0"]
            weight.data = torch.tensor(gguf.dequantize(gguf.quantize(weight.data.numpy(), type_), type_))
    return model


@pytest.mark.parametrize(("precision", "stored", "limit"), NARROWER)
def test_narrower_files_stay_close(precision, stored, limit, server):
    model, ids = save("llama", **_WHOLE_BLOCKS | {"intermediate_size": 75})
    said = llmhip("convert", "source", "model.gguf", *(["--precision", precision] if precision else []))
    types, is_quantized = types_in("model.gguf"), stored.startswith("Q")
    assert types["blk.0.attn_q.weight"] == stored
    assert types["blk.0.ffn_down.weight"] == ("F16" if is_quantized else stored)
    assert ("2 matrices are in fp16" in said) == is_quantized
    with server("model.gguf") as llama:
        assert error_of(llama, model, ids) < limit


@pytest.mark.parametrize(("rope", "stated"), [(_PLAIN_ROPE, ["none", 1]), (_LINEAR_ROPE, ["linear", 2])])
def test_a_long_gemma_3_leaves_ollama_no_scaling_to_guess(rope, stated, server):
    ropes = {"full_attention": dict(rope), "sliding_attention": dict(_PLAIN_ROPE)}
    model, ids = save("gemma3_text", max_position_embeddings=131072, rope_parameters=ropes)
    llmhip("convert", "source", "model.gguf", "--precision", "fp32")
    assert [field("model.gguf", f"gemma3.rope.scaling.{key}") for key in ("type", "factor")] == stated
    # By this key, Ollama takes a file for one of its own old ones, and patches it.
    assert "gemma3.rope.local.freq_base" not in gguf.GGUFReader("model.gguf").fields
    with server("model.gguf") as llama:
        assert error_of(llama, model, (ids * 9)[:60]) < CLOSE


def test_the_table_of_per_layer_inputs_is_never_whole_in_memory():
    vocab, channels = 2**14, 256
    save("gemma4_text", spare_rows=vocab, hidden_size_per_layer_input=channels)
    tracemalloc.start()
    try:
        llmhip("convert", "source", "model.gguf", "--precision", "q8_0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    table = next(x for x in gguf.GGUFReader("model.gguf").tensors if x.name == layout.LAYER_INPUTS)
    assert peak < 4 * table.n_elements / 2
    stored = safetensors.numpy.load_file("source/model.safetensors")["model.embed_tokens_per_layer.weight"]
    assert table.data.tobytes() == gguf.quantize(stored, table.tensor_type).tobytes()


def test_a_context_that_ends_where_rope_changes_is_told():
    save("phi3", sliding_window=None)
    assert "The file's context is 64 tokens, not 256" in llmhip("convert", "source", "model.gguf")
    assert field("model.gguf", "phi3.context_length") == 64


def test_a_window_that_llama_cpp_lacks_becomes_the_context():
    save("mistral")
    assert "the file's context is the window: 5 tokens, not 64" in llmhip("convert", "source", "model.gguf")
    assert field("model.gguf", "llama.context_length") == 5


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("smollm3", {}, "rotated=10"),
        ("llama", {"hidden_act": "gelu_new"}, "activation=gelu"),
        ("qwen3", {"attention_bias": True}, "qk_norm=1"),
        ("gemma2", {"tie_word_embeddings": False}, "tied=0"),
        ("gemma2", {"final_logit_softcapping": None}, "logit_cap=0"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "windowed=01"),
        ("gemma4_text", _layers("01110", 2), "shared_kv_layers=2"),
        ("gemma4_text", _layers("10010", 2), "shared_kv_layers=2"),
        ("gemma4_text", _layers("00", 0), "window=0"),
        ("gemma4_unified_text", {}, "qkv_bias=1, out_bias=1"),
        ("qwen3", {"rope_parameters": _OWN_YARN}, "its scaling of RoPE"),
        ("qwen3_moe", {"norm_topk_prob": False}, "renormalize=0 (norm_topk_prob: false)"),
        ("mamba2", {"state_size": 6}, "scan_bias=1"),
        ("mamba2", {"use_bias": False}, "scan_state=5"),
        ("mamba2", _MAMBA2 | {"expand": 1, "num_heads": 3}, "scan_heads=3"),
        ("qwen3_5_text", {"attention_bias": False}, "scan_state=7"),
        ("qwen3_5_text", _QWEN35 | {"layer_types": ["full_attention", "linear_attention"]}, "mixers=ad"),
        ("qwen3_5_text", _QWEN35 | {"layer_types": ["full_attention"] * 2}, "mixers=a."),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(family, settings, named):
    save(family, **settings)
    assert f"cannot have {named}" in llmhip("convert", "source", "out/model.gguf", status=1)
    assert not Path("out").exists()


@pytest.mark.parametrize("precision", ["fp16", "q8_0", "q4_0"])
def test_a_weight_that_would_overflow_is_refused_and_leaves_nothing(precision):
    model, _ = save("llama")
    model.lm_head.weight.data[-1, -1] = 7e4
    model.save_pretrained("source")
    said = llmhip("convert", "source", "out/model.gguf", "--precision", precision, status=1)
    assert "output.weight reaches 7e+04" in said
    assert not Path("out").exists()
    llmhip("convert", "source", "out/model.gguf", "--precision", "bf16")


def test_nothing_is_replaced():
    save("llama")
    assert "Modelfile: for Ollama" in llmhip("convert", "source", "a.gguf")
    Path("c.Modelfile").write_text("mine")
    before = {path: path.read_bytes() for path in Path().glob("*") if path.is_file()}
    assert "-f Modelfile " in llmhip("convert", "source", "a.gguf")
    assert "already exists" in llmhip("convert", "source", "a.gguf", "--precision", "q8_0", status=1)
    assert "-f b.Modelfile " in llmhip("convert", "source", "b.GGUF")
    assert "-f c.2.Modelfile " in llmhip("convert", "source", "c.gguf")
    assert Path("c.2.Modelfile").read_text().startswith("FROM ./c.gguf\n")
    assert before == {path: path.read_bytes() for path in before}
    assert len(list(Path().iterdir())) == len(before) + 5


def test_what_cannot_be_a_gguf_file_is_refused():
    save("llama")
    assert "only a GGUF file can be in q4_0" in llmhip(
        "convert", "source", "x", "--precision", "q4_0", status=2
    )
    assert "Modelfile cannot hold" in llmhip("convert", "source", "a\nSYSTEM b.gguf", status=1)
    Path("older.gguf").mkdir()
    assert "is a folder" in llmhip("convert", "source", "older.gguf", status=1)
    Path("source/tokenizer.json").unlink()
    assert "no tokenizer" in llmhip("convert", "source", "model.gguf", status=1)
    assert sorted(path.name for path in Path().iterdir()) == ["older.gguf", "source"]
