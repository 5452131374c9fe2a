"""A config.json is honoured as Transformers reads it, or refused by its key. Also `llmhip plan`."""

import copy
import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from llmhip import UserError
from llmhip._families import config_from
from llmhip._formats.model_file import write_model
from llmhip._models.sources import load
from llmhip._weights.hf_model import read_hf_config
from tests.support.families import SETTINGS, family_config, family_model, save_family
from tests.support.helpers import ANY_SIZES, llmhip

GIB = 2**30
SMOLLM_360M = {
    "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 960, "num_attention_heads": 15,
    "num_key_value_heads": 5, "intermediate_size": 2560, "vocab_size": 49152, "tie_word_embeddings": True,
}  # fmt: skip
LLAMA3_SCALING = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _work_in_a_fresh_folder(make, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMHIP_TRAINER", str(make("build/train_gpt2")))
    monkeypatch.chdir(tmp_path)


def write_config(settings):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("family", "older"),
    [
        *((family, {}) for family in SETTINGS if family != "granitemoehybrid"),
        ("granitemoehybrid", {"num_local_experts": 0, "mamba_d_state": 128}),
        ("qwen3_5_text", {"full_attention_interval": 3}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("gemma3", {"text_config": {"hidden_size": 2560}}),
        ("qwen3_5", {"text_config": {}, "tie_word_embeddings": True}),
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3_SCALING, "max_position_embeddings": 131072}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 3}),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 3}),
        (
            "gemma3_text",
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 3},
        ),
    ],
)
def test_missing_keys_and_older_spellings_mean_what_transformers_takes_them_to(family, older):
    spelled_out = json.loads(
        transformers.AutoConfig.for_model(family, **json.loads(json.dumps(older))).to_json_string(
            use_diff=False
        )
    )
    assert config_from("", {"model_type": family} | older) == config_from("", spelled_out)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("qwen3", "rope_parameters", {"rope_type": "longrope", "rope_theta": 1e4}),
        ("llama", "rope_scaling", "linear"),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_act", "gelu"),
        ("gemma2", "hidden_activation", "relu"),
        ("qwen3", "head_dim", 514),
        ("qwen3", "head_dim", 7),
        ("qwen2", "num_key_value_heads", 5),
        ("qwen2", "layer_types", ["chunked_attention"] * 32),
        ("mistral", "quantization_config", {"quant_method": "awq"}),
        ("gemma2", "use_bidirectional_attention", True),
        *((family, "is_causal", False) for family in ("gpt2", "mamba2", "qwen3_5_text")),
        ("llama", "is_causal", None),
        ("llama", "use_bidirectional_attention", True),
        ("qwen2", "auto_map", {"AutoModel": "modeling_qwen.Qwen2Model"}),
        ("gemma3_text", "text_config", {"is_causal": False}),
        ("gemma3_text", "partial_rotary_factor", 0.5),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("llama", "attention_chunk_size", 8),
        ("llama", "transformers_weights", "other.safetensors"),
        ("llama", "num_hidden_layers", 10**12),
        ("llama", "vocab_size", -1),
        ("llama", "hidden_size", "4096"),
        ("llama", "rms_norm_eps", float("nan")),
        ("smollm3", "no_rope_layers", [[1]] * 36),
        ("phi3", "auto_map", {"AutoModelForCausalLM": "modeling_phi3_v.Phi3VForCausalLM"}),
        ("phi3", "rope_scaling", {"type": "longrope", "short_factor": [1.0]}),
        ("qwen3_5_text", "partial_rotary_factor", 0.004),
        ("qwen3_5_text", "linear_num_key_heads", 5),
        ("qwen3_5_text", "hidden_act", "gelu_new"),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("granitemoe", "num_experts_per_tok", 9),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config", {"5": {"head_dim": 512}}),
        ("gemma4_text", "per_layer_config", {"5": {"intermediate_size": 8}}),
        ("gemma4_text", "per_layer_config", {"30": {}}),
        ("gemma4_text", "global_head_dim", 1024),
        ("gemma4_text", "vocab_size_per_layer_input", 1000),
        ("gemma4_text", "num_kv_shared_layers", 30),
        ("gemma4_text", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
        ("mamba2", "conv_kernel", 3),
        ("mamba2", "state_size", 256),
        ("mamba2", "expand", 3),
        ("gemma3", "text_config", {"final_logit_softcapping": 30.0}),
        ("mistral3", "text_config", {"model_type": "llama"}),
        ("qwen3_5", "text_config", None),
        ("llama", "model_type", "mixtral"),
        ("llama", "model_type", ["llama"]),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused_by_its_key(family, key, value):
    write_config({"model_type": family} | {key: value})
    for command in (["convert", "model", "out.safetensors"], ["plan", "model"]):
        said = llmhip(*command, status=1)
        assert said.startswith("error: model: ")
        assert key in said


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"d_model": 768, "ssm_cfg": {"layer": "Mamba2"}}, "converted for Transformers"),
        ({"model_type": "mamba2", "time_step_limit": [0.0, 0.1]}, "has a limit on Mamba-2's time step"),
        (
            {"model_type": "gemma3", "quantization_config": transformers.BitsAndBytesConfig().to_dict()},
            "has weights that are quantized by 'bitsandbytes'",
        ),
    ],
)
def test_a_refusal_says_in_words_what_is_missing(settings, words):
    write_config(settings)
    assert words in llmhip("plan", "model", status=1)


@pytest.mark.parametrize(
    ("family", "scaling"),
    [
        ("llama", {"attention_factor": 1.3, "beta_fast": 16, "beta_slow": 2}),
        ("qwen3", {"factor": None, "truncate": False}),
        ("qwen3_5_text", {}),
        ("gemma3_text", {"truncate": False}),
    ],
)
def test_yarn_has_transformers_frequencies_at_a_real_size(family, scaling):
    usual = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    settings = {"model_type": family, "max_position_embeddings": 32768, "rope_scaling": usual | scaling}
    ours, config = config_from("", settings), transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    kind = "full_attention" if family == "gemma3_text" else None
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](config, layer_type=kind)
    plain = ours.rope ** -torch.linspace(0, 1, len(frequencies) + 1, dtype=torch.float64)[:-1]
    assert ours.rope_divisors == pytest.approx((plain / frequencies).tolist(), rel=1e-5)
    assert ours.rope_gain == pytest.approx(gain)


def test_yarn_lengthens_the_context_of_a_config_that_keeps_its_old_one():
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
    model, tokenizer = save_family("model", "qwen3", rope_parameters=yarn)
    Path("text.txt").write_text(text := "a b " * 50)
    ids = torch.tensor([tokenizer.encode(text)])
    assert model.config.max_position_embeddings < ids.shape[1] < 256
    ours = json.loads(llmhip("eval", "model", "text.txt", "-t", 256, "--json"))["loss"]
    assert ours == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)
    assert "at most 256" in llmhip("eval", "model", "text.txt", "-t", 257, status=1)


def test_phi_3_needs_none_of_its_own_code_and_stays_within_its_short_context():
    code = {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM",
    }
    save_family("model", "phi3", auto_map=code)
    llmhip("convert", "model", "export")
    assert "auto_map" not in Path("export/config.json").read_text()
    Path("text.txt").write_text("a b " * 99)
    assert "at most 64" in llmhip("eval", "model", "text.txt", "-t", 65, status=1)
    assert "model takes at most 64." in llmhip("plan", "model", "-t", 65, "--memory", "1GiB", status=1)


def test_a_few_vectors_in_fp32_do_not_double_a_runs_copy():
    family_model("qwen3_5_text").bfloat16().save_pretrained("model")
    state, key = safetensors.torch.load_file("model/model.safetensors"), "model.layers.0.linear_attn.A_log"
    state[key] = torch.rand(6)
    safetensors.torch.save_file(state, "changed")
    Path("changed").replace("model/model.safetensors")
    write_model(Path("copy.safetensors"), load("model").model)
    copied = safetensors.torch.load_file("copy.safetensors")
    assert torch.equal(copied.pop("decay[0]"), state[key])
    assert {values.dtype for values in copied.values()} == {torch.bfloat16}


def logits_by(settings):
    """Of a model whose weights follow from its shapes."""
    write_config(settings)
    config = transformers.AutoConfig.from_pretrained("model")
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", **ANY_SIZES
    ).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(mean=weight.ndim == 1, std=0.2)
        return model(torch.arange(5, 29)[None], use_cache=False).logits


def meaning_of(settings):
    write_config(settings)
    try:
        return read_hf_config("model")[0]
    except UserError:
        return None


@pytest.mark.parametrize("family", ["gpt2", *SETTINGS])
def test_no_key_that_we_ignore_changes_transformers_logits(family):
    """Tries each flag and number of the family's config, and the keys that any config may add."""
    small = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=32)
    config = small if family == "gpt2" else family_config(family)
    settings = json.loads(config.to_json_string(use_diff=False))
    others = {
        "is_causal": False,
        "sliding_window": 3,
        "rope_theta": 7.0,
        "original_max_position_embeddings": 8,
    }
    outputs = ("return_dict", "output_router_logits")
    others |= {
        key: not value for key, value in settings.items() if type(value) is bool and key not in outputs
    }
    others |= {key: value * 2 for key, value in settings.items() if type(value) in (int, float)}
    ours, theirs = meaning_of(settings), logits_by(settings)
    assert ours
    for key, value in others.items():
        if meaning_of(changed := settings | {key: value}) == ours:
            assert torch.allclose(logits_by(changed), theirs, atol=1e-5), key


def test_llama_3s_original_context_may_stand_outside_its_scaling():
    inside = json.loads(family_config("llama").to_json_string())
    outside = json.loads(json.dumps(inside)) | {"original_max_position_embeddings": 8}
    inside["rope_parameters"]["original_max_position_embeddings"] = 8
    assert torch.equal(logits_by(outside), logits_by(inside))
    assert meaning_of(outside) == meaning_of(inside)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda state: state.pop("model.layers.1.mlp.up_proj.weight"),
            "layers.1.mlp.up_proj.weight is missing",
        ),
        (lambda state: state.update({"score.weight": torch.ones(2)}), "has the tensor 'score.weight'"),
        (lambda state: state["model.norm.weight"].fill_(torch.inf), "the weight lnfw holds inf"),
        (lambda state: state.update({"model.norm.weight": torch.ones(18, dtype=torch.int8)}), "is quantized"),
    ],
)
def test_weights_that_are_not_the_configs_are_refused(change, cause):
    family_model("qwen3").save_pretrained("model")
    change(state := safetensors.torch.load_file("model/model.safetensors"))
    safetensors.torch.save_file({key: value.clone() for key, value in state.items()}, "changed")
    Path("changed").replace("model/model.safetensors")
    assert cause in llmhip("convert", "model", "out.safetensors", status=1)
    assert not Path("out.safetensors").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"layers=2", b"layers=3"),
        (b"layers=2", b"layers=999999999999"),
        (b"qk_norm=1", b"qk_worm=1"),
        (b"kv_heads=2", b"kv_heads=4"),
        (b"norm=rms", b"norm=\\u001b[2J"),
        (b'"F32"', b'"I32"'),
        (b'"data_offsets":[0,', b'"data_offsets":[99999999999999999999,'),
        (b'"llmhip"', b'"other"'),
        (b'"lnfw"', b'"lnfb"'),
        (b"}}", b"}"),
        (b"{", b"[" * 100_000),
    ],
    ids=lambda text: text[:20].decode(),
)
def test_a_hostile_model_file_is_refused_by_both_readers(make, old, new):
    family_model("qwen3").save_pretrained("model")
    llmhip("convert", "model", "bad.safetensors")
    content = Path("bad.safetensors").read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    assert old in content[8:end]
    header = content[8:end].replace(old, new, 1)
    Path("bad.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
    command = [make("build/train_gpt2"), "-e", "bad.safetensors", "--plan"]
    trainer = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert trainer.returncode == 1
    for said in (trainer.stderr, llmhip("convert", "bad.safetensors", "export", status=1)):
        assert said.startswith("error: bad.safetensors: ")
        assert "\x1b" not in said


def test_only_gpt2_goes_into_llm_cs_format():
    family_model("llama").save_pretrained("model")
    assert "End the name in .safetensors" in llmhip("convert", "model", "out.bin", status=1)


@pytest.mark.parametrize(
    ("error", "advice"),
    [("GatedRepoError", "Accept its terms at"), ("RepositoryNotFoundError", "has no such model")],
)
def test_a_gated_or_missing_hub_model(monkeypatch, error, advice):
    def refuse(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    for command in (["plan", "owner/name"], ["convert", "owner/name", "a.safetensors"]):
        said = llmhip(*command, status=1)
        assert advice in said
        assert "hf auth login" in said


def test_conversion_holds_one_tensor_and_not_the_model():
    """From a sparse file of 0.5 GB, which is 1 GB in fp32."""
    sizes = {"num_hidden_layers": 30, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 8192}
    config = family_config("mistral", "aligned", **sizes, num_attention_heads=8)
    config.save_pretrained("model")
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    entries, end = {}, 0
    for name, tensor in state.items():
        entries[name] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [end, end := end + 2 * tensor.numel()],
        }
    with Path("model/model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header := json.dumps(entries).encode())) + header)
        file.truncate(file.tell() + end)
    script = "import llmhip, sys; llmhip.convert(*sys.argv[1:], precision='fp32')"
    script += "; print(open('/proc/self/status').read())"
    for pair in (("model", "a.safetensors"), ("a.safetensors", "export")):
        status = subprocess.check_output([sys.executable, "-c", script, *pair], text=True)
        assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < end / 2
    for name in ("a.safetensors", "export/model.safetensors"):
        assert Path(name).stat().st_size > 2 * end
        Path(name).unlink()


def plan(*options):
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "llmhip", "plan", "model", "--json", *options])
    )


def test_smollm_360m_fits_16_gib_at_64_by_8192():
    write_config(SMOLLM_360M | {"max_position_embeddings": 8192})
    answer = plan("-b64", "-t8192", "--memory", "16GiB")
    assert answer["fits"]
    assert answer["total_bytes"] + answer["headroom_bytes"] <= 16 * GIB
    assert answer["tokens_per_pass"] == 8192 * answer["slice"]
    assert answer["weight_bytes"] == pytest.approx(2 * 361_821_120, rel=1e-4)


LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
            "max_position_embeddings": 131072}  # fmt: skip


@pytest.mark.parametrize(
    ("job", "gib", "bits"),
    [
        ("-b4 -t2048", 20, 16),
        ("-b4 -t2048 --base-bits 4 --optimizer adamw8", 8, 4.5),
        ("-b1 -t49152 --base-bits 4", 16, 4.5),
    ],
)
def test_llama_8b_fits_with_lora(job, gib, bits):
    write_config(LLAMA_8B)
    answer = plan("--lora", "16", *job.split(), "--memory", f"{gib}GiB")
    assert answer["fits"]
    assert answer["total_bytes"] + answer["headroom_bytes"] <= gib * GIB
    assert answer["offload_inputs"] == (answer["host_bytes"] > 0) == ("49152" in job)
    frozen = 6_979_321_856 * bits / 8 + 2 * 1_050_939_392
    assert answer["weight_bytes"] == frozen + answer["gradient_bytes"] / 2
    assert 1 <= answer["gradient_bytes"] / (4 * 41_943_040) < 1.2  # PEFT's count, and the zeros beside it


@pytest.mark.parametrize(
    ("job", "way_out"),
    [
        ("--device cpu --memory 100GiB", "--optimizer adamw8"),
        ("--memory 20GiB", "--lora 16"),
        ("--memory 12GiB", "--lora 16 --base-bits 4"),
        ("--memory 12GiB --lora 8 --offload 0", "--base-bits 4"),
        ("--memory 7300MiB --offload 0", "--lora 16 --base-bits 4 --optimizer adamw8"),
        ("--memory 4GiB", "--lora 16"),  # streamed
        ("--memory 1GiB", ""),
    ],
)
def test_the_plan_names_the_least_drastic_way_to_fit(make, job, way_out):
    write_config(LLAMA_8B)
    command = [
        make("build/train_gpt2"),
        "--plan",
        "--json",
        "-e",
        read_hf_config("model")[0].descriptor,
        *job.split(),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, json.loads(result.stdout)["would_fit_with"]) == (3, way_out)
    assert (f"that fits is: {way_out}\n" in result.stderr) == bool(way_out)
    assert subprocess.run([*command, *way_out.split()], capture_output=True).returncode == (
        0 if way_out else 3
    )


def test_a_model_that_nothing_would_fit_is_told_what_a_4_bit_base_needs():
    write_config({"model_type": "qwen3_5", "text_config": {}})
    job = ["plan", "model", "-t", 32768]
    said = llmhip(*job, "--memory", "8GiB", status=3)
    need = int(re.search(r"Even with --lora 16 --base-bits 4 it needs (\d+) MiB", said)[1])
    for mib, status in [(need + 512, 0), (need + 511, 3)]:  # with the runtime's headroom
        said = llmhip(*job, "--lora", 16, "--base-bits", 4, "--memory", f"{mib}MiB", status=status)
        assert "Even with" not in said


def test_all_of_gemma_2_2b_fits_20_gib_with_offload():
    write_config({"model_type": "gemma2"})  # whose defaults are the 2B model
    answer = plan("-b12", "-t128", "--memory", "20GiB")
    assert (answer["fits"], answer["offload"]) == (True, True)
    assert answer["gradient_bytes"] == pytest.approx(4 * 2_614_341_888, rel=1e-4)
    assert "nothing fits" in llmhip("plan", "model/config.json", "--memory", "8GiB", status=3)


@pytest.mark.parametrize(
    ("settings", "job", "gib"),
    [
        ({"model_type": "mamba2"}, "--task pair-score -b8 -t512 --lora 16", 20),
        ({"model_type": "qwen3_5", "text_config": {}}, "-b1 -t8192 --lora 16 --base-bits 4", 12),
    ],
    ids=["Mamba-Codestral 7B", "Qwen3.5 9B"],  # which are those families' defaults
)
def test_hybrids_fit_with_lora(settings, job, gib):
    write_config(settings)
    answer = plan(*job.split(), "--memory", f"{gib}GiB")
    assert answer["fits"]
    assert answer["weight_bytes"] > 0.6 * gib * GIB
