"""GGUF files as models: against Transformers on their source, and llama.cpp on quantized ones."""

import json
import re
import struct
import subprocess
import tracemalloc
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

from llmhip import embed
from llmhip._cli import main
from llmhip._formats.shards import as_tokens, write_shard
from llmhip._models.sources import load
from llmhip._parity.torch_model import forward
from llmhip._tokenizers.encoder import Encoder
from tests.commands import test_gguf_text as texts
from tests.commands.test_gguf import MODELS, PROMPT, QUANTIZED, field, save
from tests.conftest import ROOT
from tests.support.chats import GEMMA4_TOKENS, save_gemma4_tokenizer, shipped_templates
from tests.support.encoders import save_encoder
from tests.support.families import save_family
from tests.support.helpers import ANY_SIZES, llmhip
from tests.support.llama_cpp import llama_cpp

PROSE = (ROOT / "LICENSE").read_text("utf-8")
# Their files hold only the frequencies of RoPE, from which no setting of Transformers follows.
UNTRACEABLE = ("qwen2 with its own ends of YaRN", "ministral3")


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(name, precision="fp32", **settings):
    model, ids = save(MODELS[name][0], **MODELS[name][1] | settings)
    llmhip("convert", "source", "model.gguf", "--precision", precision)
    return model, (ids * 9)[:60]


def logits_of(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()


def tensors_of(model):
    return {name: torch.tensor(values.astype(np.float32)) for name, values in model.weights.items()}


def assert_same_logits(path, model, ids):
    read, expected = load(path).model, logits_of(model, ids)
    logits = forward(read.config, tensors_of(read), torch.tensor([ids]))[0].numpy()
    assert np.abs(logits - expected).max() < 1e-4 * expected.std()


def rewritten(settings=(), tensors=lambda _: None, architecture=None):
    """model.gguf with other settings, of which None removes one. `tensors` changes a dict of those."""
    reader = gguf.GGUFReader("model.gguf")
    own, name = (
        {key: x.contents() for key, x in reader.fields.items()},
        field("model.gguf", "general.architecture"),
    )
    writer = gguf.GGUFWriter("other.gguf", architecture or name)
    for key, value in (own | dict(settings)).items():
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(re.sub(rf"^{name}\.", f"{architecture or name}.", key), value, kind)
    tensors(stored := {each.name: np.array(each.data) for each in reader.tensors})
    for key, values in stored.items():
        writer.add_tensor(key, values)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    return "other.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip_in_fp32_gives_transformers_the_same_logits_and_tokens(name):
    model, ids = exported(name)
    if name in UNTRACEABLE:
        assert_same_logits("model.gguf", model, ids)
        assert "no family of Transformers" in llmhip("convert", "model.gguf", "back", status=1)
        return
    assert "not used" not in llmhip("convert", "model.gguf", "back")
    back = transformers.AutoModelForCausalLM.from_pretrained("back", attn_implementation="eager", **ANY_SIZES)
    expected, tokens = logits_of(model, ids), transformers.PreTrainedTokenizerFast.from_pretrained("back")
    assert np.abs(logits_of(back, ids) - expected).max() < 1e-4 * expected.std()
    assert (tokens.encode(PROMPT) * 9)[:60] == ids


@pytest.mark.parametrize("name", ["llama", "qwen2 with YaRN", "ministral3", "phi3", "gemma4 as 26B-A4B"])
def test_a_second_export_is_the_same_file(name):
    exported(name, "bf16")
    llmhip("convert", "model.gguf", "again.gguf", "--precision", "bf16")
    first, second = map(gguf.GGUFReader, ["model.gguf", "again.gguf"])
    assert [x.contents() for x in first.fields.values()] == [x.contents() for x in second.fields.values()]
    for a, b in zip(first.tensors, second.tensors, strict=True):
        np.testing.assert_allclose(*(gguf.dequantize(x.data, x.tensor_type) for x in (a, b)), rtol=2**-8)


def stacked(name, *parts, axis=0):
    def change(tensors):
        for key in [key for key in tensors if f".{parts[0]}." in key]:
            halves = [tensors.pop(key.replace(parts[0], part)) for part in parts]
            tensors[key.replace(parts[0], name)] = np.concatenate(halves, axis)

    return change


def with_spare(*names):
    return lambda tensors: tensors.update(dict.fromkeys(names, np.ones((2, 2), np.float32)))


_UNSTATED = dict.fromkeys(["llama.attention.key_length", "llama.rope.scaling.type", "llama.vocab_size"])
_MISTRAL3 = {
    "llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0, "llama.context_length": 256,
    "llama.rope.scaling.original_context_length": 64, "llama.rope.scaling.yarn_log_multiplier": 1.0,
    "llama.attention.temperature_scale": 0.1,
}  # fmt: skip
_AS_MINISTRAL3 = {"rope_parameters": {
    "rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64,
    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}}  # fmt: skip
# What llama.cpp's own converter writes otherwise: the model, its settings, and the arguments of `rewritten`.
THEIR_FORMS = {
    "defaults": ("mistral", {"hidden_size": 60, "sliding_window": None}, (_UNSTATED,)),
    "gemma2's defaults": ("gemma2", {}, ({"gemma2.attention.sliding_window_pattern": None},)),
    "gemma3's defaults": ("gemma3", {}, ({"gemma3.attention.sliding_window_pattern": None},)),
    "mistral3": ("ministral3", _AS_MINISTRAL3, (_MISTRAL3, lambda x: x.pop("rope_freqs.weight"), "mistral3")),
    "one matrix for q, k and v": ("llama", {}, ({}, stacked("attn_qkv", "attn_q", "attn_k", "attn_v"))),
    "DeltaNet's gate": ("qwen3_5_text", {}, ({}, stacked("attn_qkv_gate", "attn_qkv", "attn_gate"))),
    "DeltaNet's rates": ("qwen3_5_text", {}, ({}, stacked("ssm_beta_alpha", "ssm_beta", "ssm_alpha"))),
    "fused experts": (
        "gemma4 as 26B-A4B", {}, ({}, stacked("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1))),
    "keys of a layer that shares": ("gemma4 as E2B", {}, ({}, with_spare("blk.4.attn_k.weight"))),
    "a draft layer": ("qwen3_5_text", {}, (
        {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}, with_spare("blk.2.nextn.enorm.weight"))),
}  # fmt: skip


@pytest.mark.parametrize("form", THEIR_FORMS)
def test_the_forms_of_llama_cpps_converter_are_read(form):
    name, settings, changes = THEIR_FORMS[form]
    model, ids = exported(name, **settings)
    assert_same_logits(rewritten(*changes), model, ids)
    assert not load("other.gguf").caveat
    assert load("other.gguf").model.config.context == 64


@pytest.mark.slow
def test_a_file_from_llama_quantize_gives_llama_cpps_perplexity(require_tool, test_data):
    llmhip("convert", "HuggingFaceTB/SmolLM2-135M", "whole.gguf")
    subprocess.run([require_tool("llama-quantize"), "whole.gguf", "q.gguf", "q4_k_m", "1"], check=True)
    Path("text.txt").write_text(text := (test_data / "tinyshakespeare.txt").read_text()[:6000])
    # It adds half a stride to the context, which makes windows of 256 tokens. It scores 255 of each.
    windows = ["-c", "129", "-b", "129", "--ppl-stride", "255", "--chunks", "4"]
    flags = ["-m", "q.gguf", "-f", "text.txt", "-t", "1", *windows]
    said = subprocess.run(
        [require_tool("llama-perplexity"), *flags], check=True, capture_output=True, text=True
    )
    theirs = float(re.search(r"\[4\]([\d.]+)", said.stdout + said.stderr)[1])

    ids = Encoder(load("q.gguf").tokenizer).encode_prompt(text)
    write_shard(Path("text.bin"), as_tokens(ids[: 4 * 255 + 1]))
    ours = json.loads(llmhip("eval", "q.gguf", "text.bin", "-t", 255, "--json"))
    assert ours["perplexity"] == pytest.approx(theirs, rel=0.01)
    for path in Path().glob("*.gguf"):
        path.unlink()  # which pytest would keep


def test_a_table_whose_columns_cut_through_blocks_is_read_a_layer_at_a_time():
    save("gemma4_text", spare_rows=2**14, **QUANTIZED["gemma4_text"] | {"hidden_size_per_layer_input": 384})
    llmhip("convert", "source", "model.gguf", "--precision", "q4_k_m")
    table = next(x for x in gguf.GGUFReader("model.gguf").tensors if x.name == "per_layer_token_embd.weight")
    weights = load("model.gguf").model.weights
    tracemalloc.start()
    try:
        second, peak = weights["inputtable[1]"], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (table.tensor_type.name, second.dtype.name) == ("Q6_K", "bfloat16")
    assert np.array_equal(
        second, gguf.dequantize(table.data, table.tensor_type)[:, 384:].astype(second.dtype)
    )
    assert peak < 4 * table.n_elements


@pytest.mark.parametrize("name", texts.TOKENIZERS)
def test_a_tokenizer_comes_back_with_its_ids_and_its_text(name):
    _, source = texts.export(texts.TOKENIZERS[name](), "{{ bos_token }}" + texts.TURNS)
    assert_same_tokenizer(source, texts.TRIED)
    assert (
        list(map(Encoder(load("model.gguf").tokenizer).encode_prompt, texts.TRIED))
        == source(texts.TRIED).input_ids
    )
    assert json.loads(Path("back/generation_config.json").read_bytes())["eos_token_id"] == [1, 3]


def assert_same_tokenizer(source, tried):
    llmhip("convert", "model.gguf", "back")
    back = transformers.AutoTokenizer.from_pretrained("back")
    ids = source(tried, add_special_tokens=False).input_ids
    assert back(tried, add_special_tokens=False).input_ids == ids
    decoded = ([x.decode(each, skip_special_tokens=True).lstrip() for each in ids] for x in (source, back))
    assert next(decoded) == next(decoded)
    assert back.apply_chat_template(texts.CHAT).input_ids == source.apply_chat_template(texts.CHAT).input_ids


def test_gemma_4s_visible_tokens_are_special_again():
    source = save_gemma4_tokenizer("source", shipped_templates()["gemma4"], texts.TRAINED_ON)
    texts.export_gemma4(source)
    assert_same_tokenizer(source, [*texts.TRIED, " a ".join(GEMMA4_TOKENS)])


def test_gemma_4_starts_and_stops_as_in_llama_cpp_though_its_file_does_not_say_so(require_tool):
    source = save_gemma4_tokenizer("source", shipped_templates()["gemma4"], texts.TRAINED_ON)
    texts.export_gemma4(source)
    early = {"add_bos_token": False, "eot_token_id": None, "eom_token_id": None}
    llmhip("convert", rewritten({f"tokenizer.ggml.{key}": x for key, x in early.items()}), "back")
    stops = transformers.GenerationConfig.from_pretrained("back").eos_token_id
    with llama_cpp(require_tool("llama-server"), "other.gguf") as llama:
        ids = llama.tokens("the")
        assert transformers.AutoTokenizer.from_pretrained("back").encode("the") == ids
        marks = source.convert_tokens_to_ids(["<eos>", *GEMMA4_TOKENS])
        ends = {x for x in marks if llama.greedy(ids, 2, logit_bias=[[x, 99]])["stop_type"] == "eos"}
    assert set(stops) == ends > {source.eos_token_id}


@pytest.mark.parametrize(
    ("stated", "options"),
    [
        ({"normalizer.lowercase": False}, {"do_lower_case": False}),
        ({"normalizer.strip_accents": False}, {"strip_accents": False}),
        ({"add_eos_token": False, "add_sep_token": True, "eos_token_id": 0}, {}),
    ],
    ids=["cased", "with accents", "ends with its separator"],
)
def test_a_word_list_splits_text_as_its_file_says(stated, options):
    vocab = save_encoder("source", "bert").tokenizer.get_vocab()
    llmhip("convert", "source", "model.gguf")
    llmhip("convert", rewritten({f"tokenizer.ggml.{key}": x for key, x in stated.items()}), "back")
    text, usual = "To be é", transformers.BertTokenizer(vocab)
    expected = transformers.BertTokenizer(vocab, **options).encode(text)
    assert transformers.AutoTokenizer.from_pretrained("back").encode(text) == expected
    assert (expected != usual.encode(text)) == bool(options)


def test_a_tokenizer_joins_accents_if_its_file_says_so():
    texts.export(texts.trained())
    for path, joins in (("model.gguf", False), (rewritten({"tokenizer.ggml.normalizer.nfc": True}), True)):
        encode = Encoder(load(path).tokenizer).encode_prompt
        assert (encode("cafe\u0301") == encode("café")) == joins


def test_phi_3s_special_tokens_swallow_spaces_again():
    tokenizer = texts.stripping(texts.TOKENIZERS["llama2"](), ["<unk>", "<|endoftext|>"])
    tokenizer = texts.stripping(tokenizer, [*texts.MARKERS[1:], "<think>", "▁▁"], rstrip=True)
    assert_same_tokenizer(texts.export(tokenizer, "<s>" + texts.TURNS)[1], ["<over>\n a"])


@pytest.mark.parametrize("lora", [0, 4])
def test_a_run_from_a_gguf_file_trains_chats_and_exports_again(lora, require_tool):
    save_family("source", "llama", size="aligned")
    llmhip("convert", "source", "base.gguf", "--precision", "q4_k_m")
    chat = {"messages": [{"role": "user", "content": "say"}, {"role": "assistant", "content": "they say"}]}
    Path("chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 8)
    flags = ["--val-fraction", 0, "-x", 40, "-l", 0.01, "--lora", lora, "--precision", "fp32"]
    assert "base.gguf is quantized (Q5_0, Q8_0)" in llmhip(
        "train",
        "chats.jsonl",
        "-o",
        "run",
        "--init",
        "base.gguf",
        "--chat-template",
        "chatml",
        "--task",
        "chat",
        *flags,
    )
    Path("base.gguf").unlink()
    llmhip("convert", "run", "tuned.gguf", "--precision", "q4_k_m")
    for model in ("run", "tuned.gguf"):
        reply = CliRunner().invoke(main, ["chat", model, "--temperature", "0"], input="say\n")
        assert reply.stdout.strip() == "they say"
    with llama_cpp(require_tool("llama-server"), "tuned.gguf") as llama:
        assert llama.chat(chat["messages"][:1], 20) == ("they say", "stop")


@pytest.mark.parametrize(("lora", "precision"), [(4, "q4_k_m"), (0, "q4_0")])
def test_a_fine_tune_survives_an_export_in_the_type_of_its_base(lora, precision):
    save_family("source", "llama", size="aligned", hidden_size=256)
    assert "stochastically" not in llmhip("convert", "source", "base.gguf", "--precision", precision)
    Path("text.txt").write_text(PROSE)
    flags = ["--val-fraction", 0, "-x", 1, "-t", 16, "-b", 1, "-l", 3e-3 if lora else 3e-4, "--lora", lora]
    llmhip("train", "text.txt", "-o", "run", "--init", "base.gguf", "--precision", "fp32", *flags)
    llmhip("convert", "run", "folder")
    for source in ("run", "folder"):
        assert "stochastically" in llmhip("convert", source, f"{source}.gguf", "--precision", precision)
    assert Path("run.gguf").read_bytes() == Path("folder.gguf").read_bytes()
    base, trained, stored = (
        np.concatenate([x.ravel() for x in load(name).model.weights.values() if x.ndim > 1], dtype=float)
        for name in ("base.gguf", "run", "run.gguf")
    )
    update = trained - base
    assert (stored - base) @ update / (update @ update) == pytest.approx(1, abs=0.1)


def test_every_command_takes_it_whatever_its_name():
    exported("llama")
    Path("model.gguf").rename("sha256-0123")  # as Ollama names it
    Path("text.txt").write_text(PROMPT * 3)
    for command in (
        ["sample", "--tokens", 9, "--seed", 1],
        ["eval", "text.txt"],
        ["plan", "--memory", "1GiB"],
    ):
        said = [
            llmhip(command[0], model, *command[1:]).replace(model, "") for model in ("source", "sha256-0123")
        ]
        assert said[0] == said[1]


def test_an_embedder_keeps_its_settings():
    save_family("source", "llama")
    words = PROSE.split()
    pairs = [{"anchor": a, "positive": f"{a} {b}"} for a, b in pairwise(words[:40])]
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in pairs))
    llmhip(
        "train", "pairs.jsonl", "-o", "run", "--init", "source", "--task", "pair", "-x", 1, "-t", 12, "-b", 4
    )
    llmhip("convert", "run", "model.gguf", "--precision", "fp32")
    tried = ["short", " ".join(words[:30])]  # which is cut
    np.testing.assert_allclose(embed("model.gguf", tried), embed("run", tried), atol=1e-5)


def test_a_split_model_is_read_from_any_part_and_needs_them_all(require_tool):
    model, ids = exported("llama")
    subprocess.run(
        [require_tool("llama-gguf-split"), "--split-max-tensors", "14", "model.gguf", "m"], check=True
    )
    first, second, third = sorted(map(str, Path().glob("m-*")))
    for part in (first, third):
        assert_same_logits(part, model, ids)
    Path(second).rename("renamed.gguf")
    assert f"{second} is not beside it" in llmhip("sample", first, status=1)
    assert "its name does not say which" in llmhip("sample", "renamed.gguf", status=1)


def _filled(name, value):
    return lambda tensors: tensors[name].fill(value)


REFUSED = {
    "its architecture is 'falcon', which llmhip cannot run": ({}, lambda _: None, "falcon"),
    "holds LoRA adapters": ({"general.type": "adapter"},),
    "projector (mmproj)": ({}, lambda _: None, "clip"),
    "stored rotated (prism.hadamard)": ({"prism.hadamard.version": 1},),
    "holds no weights": ({}, dict.clear),
    "lacks the tensor blk.1.ffn_up.weight": ({}, lambda tensors: tensors.pop("blk.1.ffn_up.weight")),
    "has the tensor 'blk.0.attn_sinks.weight'": ({}, with_spare("blk.0.attn_sinks.weight")),
    "has the tensor 'blk.1.": ({"llama.block_count": 1},),
    "but its settings imply (40, 66)": ({"llama.attention.head_count": 4},),
    "sets llama.embedding_length to None": ({"llama.embedding_length": None},),
    "sets llama.rope.scaling.type to 'ntk'": ({"llama.rope.scaling.type": "ntk"},),
    "sets llama.pooling_type to 4": ({"llama.pooling_type": 4},),
    "has rope_channels=4": ({"llama.rope.dimension_count": 4},),
    "RoPE frequencies is damaged": ({}, _filled("rope_freqs.weight", 0)),
    "blk.1.ffn_up.weight holds nan": ({}, _filled("blk.1.ffn_up.weight", np.nan)),
    "splits text as 'falcon'": ({"tokenizer.ggml.pre": "falcon"},),
    "of the kind 'rwkv'": ({"tokenizer.ggml.model": "rwkv"},),
    "it lacks 'merges'": ({"tokenizer.ggml.merges": None},),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_refused_by_name(cause):
    exported("llama")
    rewritten(*REFUSED[cause])
    for command in (["sample", "other.gguf"], ["convert", "other.gguf", "out/model.safetensors"]):
        said = llmhip(*command, status=1)
        assert said.startswith("error: other.gguf: ")
        assert cause in said
    assert not Path("out").exists()


def test_a_setting_that_is_not_used_is_named():
    exported("llama")
    rewritten({"llama.attention.sliding_window": 4, "tokenizer.ggml.suppress_tokens": [5]})
    for command in (["convert", "other.gguf", "back"], ["sample", "other.gguf", "--tokens", 1]):
        said = llmhip(*command)
        assert "are not used: 'attention.sliding_window, tokenizer.ggml.suppress_tokens'" in said


def test_a_damaged_file_is_refused_wherever_it_is_cut():
    exported("llama")
    whole, start = Path("model.gguf").read_bytes(), gguf.GGUFReader("model.gguf").data_offset
    of_type = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    damaged = {whole[:end]: "is cut short" for end in [*range(4, start, 61), start, len(whole) - 40]} | {
        b"": "does not start as a GGUF file",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
        b"GGUF" + struct.pack(">I", 3) + whole[8:]: "is big-endian",
        b"GGUF" + struct.pack("<I", 1) + whole[8:]: "in version 1 of GGUF",
        whole[:of_type] + struct.pack("<I", 199) + whole[of_type + 4 :]: "has weights of type 199",
        whole[:of_type] + struct.pack("<I", 26) + whole[of_type + 4 :]: "is in I32",
    }
    for contents, cause in damaged.items():
        Path("cut.gguf").write_bytes(contents)
        assert cause in llmhip("sample", "cut.gguf", status=1), len(contents)
    assert "No such file" in llmhip("sample", "absent.gguf", status=1)
    assert "Name one of them, such as cut.gguf" in llmhip("sample", ".", status=1)


def test_inspect_describes_it():
    model, _ = exported("llama", "q8_0", **QUANTIZED["llama"])
    facts = json.loads(llmhip("inspect", "model.gguf", "--json"))
    assert (facts["kind"], facts["architecture"], facts["layers"]) == ("GGUF file", "llama", 2)
    assert (facts["parameters"], facts["tensor_types"]) == (model.num_parameters(), ["F32", "Q8_0"])
