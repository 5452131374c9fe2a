"""llama.cpp's architectures. There the name fixes most of the mathematics, and settings give the rest."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llmhip._base.errors import UserError
from llmhip._formats.model import ATTENTION, BOTH, DELTANET, DENSE, EXPERTS, MAMBA2, Config, Model
from llmhip._gguf import bert
from llmhip._gguf.rope import yarn_of

Features = dict[str, Any]
Settings = dict[str, Any]  # by their keys under the architecture's name
_MOST_LAYERS = 512
_ANY = object()
_STRETCH = "its scaling of RoPE"
_GLOSSES = {"renormalize": " (norm_topk_prob: false), as it always renormalises the chosen experts' weights"}


class Architecture(NamedTuple):
    name: str
    fixed: Callable[[Config], Features]  # what it computes whatever the file says, beside _IN_ALL
    settings: Callable[[Config], Settings] = lambda _: {}  # beside the usual ones
    modules: Mapping[str, tuple[str, ...]] = {}  # names that differ from those in weights.py
    fuses: tuple[str, ...] = ()  # the descriptor's keys for the matrices that it takes as one
    pairs_neighbours: bool = False  # in RoPE, where Transformers pairs channel i with i + d/2
    rope_tensors: tuple[str, ...] = ()  # that divide each frequency
    needs_rope_tensors: bool = False  # even if they are all ones
    takes_yarn: bool = False
    has_windows: bool = False
    layers_of_27b: int = 0  # by which llama.cpp knows to scale scores otherwise
    has_own_chats: bool = False  # a tokenizer model and a parser of replies, and in Ollama a template

    def score_divisor(self, config: Config) -> int:
        """Where no setting gives the scale of the scores."""
        return config.channels // config.heads if config.layers == self.layers_of_27b else config.head_size

    def unmet_by(self, config: Config) -> Features:
        """What it computes, where that model has something else."""
        fixed = _IN_ALL | self.fixed(config)
        return {key: x for key, x in fixed.items() if x is not _ANY and not config.has(key, x)}


_IN_ALL: Features = {
    "mixers": ATTENTION, "mlps": "1", "output_gate": 0, "rope_channels": 0, "post_norms": 0, "qk_norm": 0,
    "scale_embedding": 0, "attention_cap": 0, "logit_cap": 0, "embedding_scale": 1, "branch_scale": 1,
    "logit_divisor": 1, "window_head_size": 0, "window_kv_heads": 0, "rope_pairs": 0, "value_norm": 0,
    "keys_are_values": 0, "shared_kv_layers": 0, "shared_kv_mlp": 0, "layer_input": 0, "layer_scales": 0,
    "normed_residual": 0, "token_types": 0, "first_position": 0,
    # llama-server would keep the keys and values of a text's first tokens for the next text.
    "bidirectional": 0,
}  # fmt: skip
_NO_BIASES = {"qkv_bias": 0, "out_bias": 0, "mlp_bias": 0}
GRANITE_SCALES = {
    "embedding_scale": "embedding_scale",
    "branch_scale": "residual_scale",
    "logit_divisor": "logit_scale",
}
SCAN_SIZES = {
    "scan_state": "ssm.state_size",
    "scan_groups": "ssm.group_count",
    "scan_heads": "ssm.time_step_rank",
}


def _whole_heads(config: Config) -> Features:
    return {"head_size": config.channels // config.heads if config.channels % config.heads == 0 else 0}


def _gpt2(config: Config) -> Features:
    return _whole_heads(config) | {
        "norm": "layer", "activation": "gelu", "gated": 0, "qkv_bias": 1, "out_bias": 1, "mlp_bias": 1,
        "rope": 0, "kv_heads": config.heads, "score_divisor": config.head_size, "norm_offset": 0, "window": 0,
    }  # fmt: skip


def _bert(config: Config) -> Features:
    return _gpt2(config) | {
        "activation": "exact_gelu", "bidirectional": 1, "normed_residual": 1, "tied": 1,
        "token_types": config.token_types or 1, "first_position": _ANY,
    }  # fmt: skip


def _llama(config: Config) -> Features:
    return {
        "norm": "rms", "gated": 1, "activation": "silu", "rope": config.rope or 1e4, "rotated": "1",
        "window_rope": 0, "window_rope_factor": 1,
    }  # fmt: skip


def _bare(config: Config) -> Features:
    return _llama(config) | _NO_BIASES


def _gemma(config: Config) -> Features:
    period = _window_period(config)
    windowed = "1" * (period - 1) + "0" if period else "1"
    return _bare(config) | {"activation": "gelu", "post_norms": 1, "scale_embedding": 1, "windowed": windowed}


def _gemma2(config: Config) -> Features:
    caps = {"attention_cap": config.attention_cap or 50, "logit_cap": config.logit_cap or 30}
    return _gemma(config) | caps | {"tied": 1}


def _gemma3(config: Config) -> Features:
    """Its sliding layers never share the scaling of its full ones."""
    is_scaled = config.window and (config.rope_factor != 1 or config.rope_pairs or config.rope_divisors)
    window_rope = (config.window_rope or config.rope) if is_scaled else _ANY
    return _gemma(config) | {"qk_norm": 1, "logit_cap": _ANY, "window_rope": window_rope}


def _window_period(config: Config) -> int:
    """In llama.cpp, the last of every so many layers is full. 0 if none is."""
    return config.windowed.find("0") + 1


def _gemma_settings(config: Config) -> Settings:
    return {
        "attention.sliding_window": config.window,
        "attn_logit_softcapping": config.attention_cap,
        "final_logit_softcapping": config.logit_cap,
        "rope.freq_base_swa": config.window_rope or config.rope,
        **({"attention.sliding_window_pattern": _window_period(config)} if config.window else {}),
    }


def _gemma_embedding_settings(config: Config) -> Settings:
    """Its window is the tokens on both sides together."""
    return _gemma_settings(config) | {"attention.sliding_window": 2 * ((config.window or config.context) - 1)}


def _gemma4(config: Config) -> Features:
    free = (
        "windowed", "window_head_size", "window_kv_heads", "rope_pairs", "keys_are_values", "shared_kv_mlp",
        "layer_input", "layer_scales",
    )  # fmt: skip
    mlps = _experts("none") | {"mlps": BOTH} if config.experts else {"mlps": DENSE}
    return _gemma3(config) | dict.fromkeys(free, _ANY) | mlps | {
        "value_norm": 1, "score_divisor": 1, "norm_offset": 0, "rope_context": 0, "rope_gain": 1,
        "window": config.window or 1,  # llama.cpp needs a layer with one
        "shared_kv_layers": _ANY if _shares_as_llama_cpp_does(config) else 0,
    }  # fmt: skip


def _shares_as_llama_cpp_does(config: Config) -> bool:
    """There, full layers read the last layer that has keys and values, and windowed ones the one before."""
    own = config.layers - config.shared_kv_layers
    windows = [bool(config.window_of(layer)) for layer in range(config.layers)]
    return own >= 2 and not windows[own - 1] and (windows[own - 2] or not any(windows[own:]))


def _gemma4_settings(config: Config) -> Settings:
    layers, own = range(config.layers), config.layers - config.shared_kv_layers
    of_windows = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    wider = config.shared_kv_mlp or config.mlp
    return _gemma_settings(config) | {
        **dict.fromkeys(of_windows, config.window_head_size or config.head_size),
        "attention.scale": 1.0,
        "attention.sliding_window_pattern": [bool(config.window_of(layer)) for layer in layers],
        "attention.head_count_kv": [config.kv_heads_of(layer) for layer in layers],
        "attention.shared_kv_layers": config.shared_kv_layers,
        "feed_forward_length": [config.mlp if layer < own else wider for layer in layers],
        "embedding_length_per_layer_input": config.layer_input,
    }


def _phi3(config: Config) -> Features:
    fused = {"fused_qkv": 1, "score_divisor": config.head_size}
    return _bare(config) | _whole_heads(config) | fused | {"rope_channels": _ANY}


def _granite(config: Config) -> Features:
    rotated = "0" if config.rotated == "0" else "1"
    return _llama(config) | dict.fromkeys(GRANITE_SCALES, _ANY) | {"rotated": rotated}


def _granite_settings(config: Config) -> Settings:
    return {key: config.values[name] for name, key in GRANITE_SCALES.items()} | {
        "attention.scale": config.score_divisor**-0.5,
        "rope.scaling.finetuned": config.rotated == "1",  # its switch for RoPE
    }


def _mamba_layers(config: Config) -> Features:
    """Their heads together are twice as wide as the model, and a multiple of the state."""
    inner = 2 * config.channels
    return {
        "scan_bias": 0,
        "scan_norm_groups": config.scan_groups,
        "scan_heads": inner / (config.scan_head_size or 1),
        "scan_state": 0 if inner % (config.scan_state or 1) else _ANY,
    }


def _scan_settings(config: Config) -> Settings:
    sizes = {key: config.values[name] for name, key in SCAN_SIZES.items()}
    return {"ssm.conv_kernel": 4, "ssm.inner_size": config.scan_heads * config.scan_head_size, **sizes}


def _mamba2(config: Config) -> Features:
    return _mamba_layers(config) | {"mixers": MAMBA2, "mlps": "0", "norm": "rms", "rope": config.rope or 1e4}


def _mamba2_settings(config: Config) -> Settings:
    """llama.cpp's converter gives it no heads, but some builds size ssm_in by that count."""
    heads = {"attention.head_count": config.scan_heads, "attention.head_count_kv": 0}
    return _scan_settings(config) | heads | {"feed_forward_length": 0}


def _granite_hybrid(config: Config) -> Features:
    return _granite(config) | _mamba_layers(config) | {"mixers": config.mixers.replace(DELTANET, MAMBA2)}


def _experts(shared: str) -> Features:
    return {"mlps": EXPERTS, "renormalize": 1, "shared_expert": shared}


def _granite_hybrid_moe(config: Config) -> Features:
    return _granite_hybrid(config) | _experts("added")


def _granite_hybrid_settings(config: Config) -> Settings:
    kv_heads = [config.kv_heads * (config.mixer_of(i) == ATTENTION) for i in range(config.layers)]
    return _granite_settings(config) | _scan_settings(config) | {"attention.head_count_kv": kv_heads}


def _attention_period(config: Config) -> int:
    """llama.cpp needs layers of both kinds. A model with no attention is given a last layer of it."""
    return max(config.mixers.find(ATTENTION) + 1 or config.layers + 1, 2)


def _qwen35(config: Config) -> Features:
    return _bare(config) | {
        "mixers": DELTANET * (_attention_period(config) - 1) + ATTENTION, "qk_norm": 1, "output_gate": 1,
        "rope_channels": _ANY, "scan_state": config.scan_head_size, "scan_bias": 0, "conv_bias": 0,
    }  # fmt: skip


def _qwen35_settings(config: Config) -> Settings:
    """The sections share the frequencies among a picture's three positions, which on text are equal."""
    pairs = config.channels_that_turn // 2
    return _scan_settings(config) | {
        "full_attention_interval": _attention_period(config),
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }


_LLAMAS_ROPE: dict[str, Any] = {"pairs_neighbours": True, "rope_tensors": ("rope_freqs",)}
_QWEN35: dict[str, Any] = {
    "takes_yarn": True,
    "modules": {"ln2w": ("post_attention_norm.weight",), "scaninw": ("attn_gate.weight", "attn_qkv.weight")},
}
ARCHITECTURES = (
    Architecture("gpt2", _gpt2, fuses=("fused_qkv",)),
    Architecture("qwen2", lambda c: _bare(c) | _whole_heads(c) | {"qkv_bias": 1}, takes_yarn=True),
    Architecture("phi3", _phi3, modules={"gatew": ("ffn_up.weight",)}, fuses=("fused_qkv", "fused_mlp"),
                 rope_tensors=("rope_factors_short", "rope_factors_long")),
    Architecture("llama", _llama, **_LLAMAS_ROPE),
    Architecture("qwen3", lambda c: _bare(c) | {"qk_norm": 1}, takes_yarn=True),
    Architecture("smollm3", lambda c: _bare(c) | {"rotated": "1110"}, pairs_neighbours=True, takes_yarn=True),
    Architecture("gemma2", _gemma2, _gemma_settings, takes_yarn=True, has_windows=True, layers_of_27b=46),
    Architecture("gemma3", _gemma3, _gemma_settings, has_windows=True, layers_of_27b=62),
    Architecture("gemma4", _gemma4, _gemma4_settings, rope_tensors=("rope_freqs",), needs_rope_tensors=True,
                 has_windows=True, has_own_chats=True),
    Architecture("granite", _granite, _granite_settings, **_LLAMAS_ROPE),
    Architecture("mamba2", _mamba2, _mamba2_settings),
    Architecture("granitehybrid", _granite_hybrid, _granite_hybrid_settings, **_LLAMAS_ROPE),
    Architecture("qwen35", _qwen35, _qwen35_settings, **_QWEN35),
    Architecture("qwen3moe", lambda c: _bare(c) | _experts("none") | {"qk_norm": 1}, takes_yarn=True),
    Architecture("granitemoe", lambda c: _granite(c) | _experts("none"), _granite_settings, **_LLAMAS_ROPE),
    Architecture("granitehybrid", _granite_hybrid_moe, _granite_hybrid_settings, **_LLAMAS_ROPE),
    Architecture("qwen35moe", lambda c: _qwen35(c) | _experts("gated"), _qwen35_settings, **_QWEN35),
    Architecture("bert", _bert, modules=bert.MODULES),
    Architecture("gemma-embedding", lambda c: _gemma3(c) | {"bidirectional": 1}, _gemma_embedding_settings,
                 has_windows=True),
)  # fmt: skip


def architecture_for(model: Model, origin: str) -> Architecture:
    """The first that computes just this model."""
    config, is_yarn = model.config, bool(yarn_of(model))
    is_stretched = config.rope_context or config.rope_divisors or config.rope_gain != 1
    if config.layers > _MOST_LAYERS:
        raise UserError(
            f"{origin}: has {config.layers} layers, and llama.cpp takes {_MOST_LAYERS} at most. "
            "Convert it to a Hugging Face folder."
        )

    def differences(architecture: Architecture) -> list[str]:
        features = architecture.unmet_by(config)
        can_stretch = architecture.rope_tensors or (is_yarn and architecture.takes_yarn)
        stretch = [_STRETCH] if is_stretched and not can_stretch else []
        return [*(f"{key}={config.values[key]}{_GLOSSES.get(key, '')}" for key in features), *stretch]

    def distance(architecture: Architecture) -> tuple[bool, int, bool]:
        """A mixture is nearer to any other mixture than to a model without experts."""
        found = differences(architecture)
        return f"mlps={config.mlps}" in found, len(found), _STRETCH not in found

    nearest = min(ARCHITECTURES, key=distance)
    if unmet := differences(nearest):
        raise UserError(
            f"{origin}: llama.cpp has no architecture for this model. The nearest, {nearest.name}, cannot "
            f"have {', '.join(unmet)}. Convert it to a Hugging Face folder or a .safetensors file."
        )
    return nearest
