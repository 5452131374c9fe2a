"""--precision q4_k_m against llama-quantize: the same type for every tensor, and no more error."""

import ctypes
import math
import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from llmhip._gguf import file, k_quants
from llmhip._gguf.encoding import encode
from llmhip._gguf.erasure import needs_dither
from tests.commands.test_gguf import error_of, field, save, types_in
from tests.support.families import GEMMA4_MIXTURE
from tests.support.helpers import llmhip
from tests.support.llama_cpp import llama_cpp

_WIDE = {"size": "aligned", "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
_NARROW = {"hidden_size": 32, "head_dim": 16, "num_attention_heads": 2, "intermediate_size": 32}
_DEEP = _NARROW | {"num_hidden_layers": 80, "num_key_value_heads": 1}
_HYBRID = {"num_hidden_layers": 9, "layer_types": ["mamba", "attention", "attention"] * 3}
_QWEN35 = _WIDE | {"num_hidden_layers": 8, "layer_types": None, "attention_bias": False}
_WINDOWS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}

# The family and its settings, and the quantized types that it must show.
MIXES = {
    "llama": ("llama", _WIDE | {"num_hidden_layers": 9}, "Q4_K Q6_K"),
    "tied, with narrow rows": ("gemma2", _WIDE | {"hidden_size": 96, "num_hidden_layers": 4}, "Q5_0 Q8_0"),
    "rows of no whole blocks": ("llama", _WIDE | {"intermediate_size": 75}, "F16 Q4_K"),
    "as deep as Llama 70B": ("llama", _DEEP, "Q5_1"),
    "as deep as Llama 65B": ("llama", _DEEP | {"num_key_value_heads": 2}, "Q5_0"),
    "as deep as Qwen2 72B": ("qwen2", _DEEP | _NO_WINDOW, "Q5_1"),
    "gpt2": ("gpt2", {"n_embd": 256, "n_head": 4, "n_layer": 4}, "Q4_K Q6_K"),
    "phi3": ("phi3", _WIDE | {"sliding_window": None, "head_dim": 64, "rope_parameters": None}, "Q4_K Q6_K"),
    "mamba2": ("mamba2", _WIDE | {"use_bias": False, "num_heads": 16}, "Q4_K Q6_K"),
    "granite hybrid with experts": ("granitemoehybrid", _WIDE | _HYBRID | {"num_local_experts": 3}, "Q6_K"),
    "eight experts": ("granitemoe", _WIDE | {"num_local_experts": 8}, "Q5_K Q8_0"),
    "qwen3_moe": ("qwen3_moe", _WIDE | _NO_WINDOW | {"norm_topk_prob": True}, "Q4_K Q5_0 Q8_0"),
    "qwen3_5": ("qwen3_5_text", _QWEN35, "Q4_K Q6_K"),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN35 | {"moe_intermediate_size": 32}, "Q4_K Q6_K"),
    "gemma4 as E2B": ("gemma4_text", _WIDE | _WINDOWS | {"num_kv_shared_layers": 2}, "Q4_K Q6_K"),
    "gemma4 as 26B-A4B": (
        "gemma4_text", _WIDE | GEMMA4_MIXTURE | _WINDOWS | {"moe_intermediate_size": 32}, "Q4_K Q6_K"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantize_both_ways(name, require_tool):
    model, ids = save(MIXES[name][0], **MIXES[name][1])
    llmhip("convert", "source", "whole.gguf", "--precision", "fp32")
    said = llmhip("convert", "source", "ours.gguf", "--precision", "q4_k_m")
    command = [require_tool("llama-quantize"), "whole.gguf", "theirs.gguf", "q4_k_m", "1"]
    subprocess.run(command, check=True, capture_output=True)
    return model, ids, said


def decoded(path):
    return {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", MIXES)
def test_each_tensor_has_llama_quantizes_type_and_no_more_error(name, require_tool):
    said = quantize_both_ways(name, require_tool)[2]
    types = types_in("ours.gguf")
    assert types == types_in("theirs.gguf")
    assert set(types.values()) >= set(MIXES[name][2].split())
    assert ("not a multiple of 256" in said) == ("Q5_0" in types.values())
    assert field("ours.gguf", "general.file_type") == field("theirs.gguf", "general.file_type")
    exact, ours, theirs = map(decoded, ["whole.gguf", "ours.gguf", "theirs.gguf"])
    for type_ in set(types.values()):  # a tensor may have too few blocks to compare
        keys = [key for key in types if types[key] == type_]
        errors = [math.hypot(*(np.linalg.norm(x[key] - exact[key]) for key in keys)) for x in (ours, theirs)]
        assert errors[0] <= 1.02 * errors[1], type_


@pytest.mark.parametrize("name", ["llama", "eight experts", "mamba2"])
def test_llama_cpp_runs_it_as_well_as_its_own(name, require_tool):
    model, ids, _ = quantize_both_ways(name, require_tool)
    errors = []
    for path in ("ours.gguf", "theirs.gguf"):
        with llama_cpp(require_tool("llama-server"), path) as llama:
            errors.append(np.mean([error_of(llama, model, ids[:n]) for n in range(1, len(ids))]))
    assert errors[0] < 1.25 * errors[1] < 0.6  # two roundings of a few hundred logits scatter that much


_random = np.random.default_rng(0)
_SIZE = 2**16
AWKWARD = {
    "heavy tails": _random.standard_t(3, _SIZE),
    "too small for a normal fp16 scale": 1e-4 * _random.normal(size=_SIZE),
    "up to the largest fp16": 65504 * _random.uniform(-1, 1, _SIZE),
    "negative": -_random.uniform(1, 2, _SIZE),
    "positive": _random.uniform(1, 2, _SIZE),
    "equal in each group": _random.normal(size=_SIZE // 32).repeat(32),
    "groups of unlike sizes": _random.normal(size=_SIZE) * _random.lognormal(size=_SIZE // 32).repeat(32),
    "mostly zero": _random.normal(size=_SIZE) * (_random.random(_SIZE) < 0.05),
    "zero": np.zeros(_SIZE),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type_", k_quants.ENCODERS, ids=lambda type_: type_.name)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_weights_are_rounded_as_well_as_by_ggml(name, type_, require_tool):
    values = AWKWARD[name].astype(np.float32)
    ours = k_quants.ENCODERS[type_](values, None)
    theirs = np.empty_like(ours)
    ggml = ctypes.CDLL(str(Path(require_tool("llama-quantize")).resolve().parents[1] / "lib/libggml-base.so"))
    getattr(ggml, f"quantize_row_q{type_.name[1:]}_ref")(values.ctypes, theirs.ctypes, ctypes.c_int64(_SIZE))
    errors = [np.linalg.norm(gguf.dequantize(each, type_).ravel() - values) for each in (ours, theirs)]
    assert errors[0] <= 1.02 * errors[1]
    assert np.array_equal(values, AWKWARD[name].astype(np.float32))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type_", ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"])
def test_awkward_weights_are_not_taken_for_a_fine_tune(type_):
    pruned = AWKWARD["heavy tails"] * (np.arange(_SIZE) % 4 < 2)
    for name, values in (AWKWARD | {"pruned": pruned}).items():
        assert not needs_dither(values.astype(np.float32), gguf.GGMLQuantizationType[type_]), name


@pytest.mark.parametrize(
    "types", ["Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "Q5_0 Q4_0", "Q4_0 Q5_0"]
)
def test_a_small_update_to_a_quantized_matrix_is_kept_on_average(types):
    first, last = (gguf.GGMLQuantizationType[types.split()[i]] for i in (0, -1))
    generator = np.random.default_rng(1)
    original, noise = generator.standard_normal((2, _SIZE), np.float32)
    base = gguf.dequantize(encode(original, first), first).ravel()
    update, dither = 0.4 * (base - original).std() * noise, generator.random(_SIZE, np.float32) - 0.5
    assert needs_dither(base + update, last)
    assert needs_dither(original + update, last) is False
    assert needs_dither(base.astype(ml_dtypes.bfloat16).astype(np.float32), last) is None  # as it is read

    def kept(dither):
        stored = gguf.dequantize(encode(base + update, last, dither), last).ravel()
        return (stored - base) @ update / (update @ update)

    assert kept(dither) == pytest.approx(1, abs=0.1)
    assert abs(kept(None) - 1) > 0.5


@pytest.mark.parametrize("is_dithered", [False, True])
def test_the_bytes_do_not_depend_on_how_the_work_is_shared(monkeypatch, is_dithered):
    monkeypatch.setattr(file, "needs_dither", lambda _, type_: is_dithered and type_.name[0] == "Q")
    save("llama", **_WIDE)
    llmhip("convert", "source", "a.gguf", "--precision", "q4_k_m")
    monkeypatch.setattr(file, "CHUNK", 3 * 256)
    llmhip("convert", "source", "b.gguf", "--precision", "q4_k_m")
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
