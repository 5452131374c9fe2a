"""Gemma 4, with and without its towers for pictures and sound."""

from llmhip._families.experts import read_experts, spell_experts
from llmhip._families.family import Family, Wrapper
from llmhip._families.reader import Reader, Settings
from llmhip._families.rope import LINEAR, read_rope
from llmhip._families.transformer import (
    FULL,
    SLIDING,
    read_attention_bias,
    read_head_size,
    read_kv_heads,
    read_transformer,
    read_window,
    spell_transformer,
    spell_window,
)
from llmhip._formats.model import BOTH, LIMITS, Config

_DEFAULTS = {
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
    "pad_token_id": 0, "tie_word_embeddings": True, "sliding_window": 512,
    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
}  # fmt: skip
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_HEAD_KEYS = {"head_dim", "num_key_value_heads"}
_EXPERT_KEYS = "num_experts", "moe_intermediate_size", "top_k_experts"


def _read_heads(read: Reader, windowed: str) -> Settings:
    """Older configs have two keys for the layers with no window, and newer ones list each of those layers."""
    own_kv_heads = read.flag("attention_k_eq_v") and read.settings.get("num_global_key_value_heads")
    older = {"head_dim": read.count("global_head_dim", LIMITS["head_size"])} | (
        {"num_key_value_heads": own_kv_heads} if own_kv_heads else {}
    )
    listed = read.inner("per_layer_config", {})
    by_layer = {key.lstrip("0") or "0": listed.inner(key, {}).settings for key in listed.settings}
    heads: dict[str, tuple[int, int]] = {}
    for layer, kind in enumerate(windowed):
        unlisted = older if kind == "0" and "per_layer_config" not in read.settings else {}
        own = by_layer.pop(str(layer), unlisted)
        of_layer = Reader(read.source, read.settings | own)
        shape = read_head_size(of_layer), read_kv_heads(of_layer)
        if own.keys() - _HEAD_KEYS or heads.setdefault(kind, shape) != shape:
            raise read.refuse("per_layer_config", "one head_dim and num_key_value_heads for each layer type")
    if by_layer:
        raise read.refuse("per_layer_config", f"layers from 0 to {len(windowed) - 1}")
    (size, kv_heads), (window_size, window_kv_heads) = heads["0"], heads.get("1", heads["0"])
    return {
        **{"head_size": size, "window_head_size": window_size if window_size != size else None},
        **{"kv_heads": kv_heads, "window_kv_heads": window_kv_heads if window_kv_heads != kv_heads else None},
    }


def _read_proportional(rope: Reader, head_size: int) -> Settings:
    pairs = int(rope.number("partial_rotary_factor", 1) * head_size // 2)
    if not 0 < pairs <= head_size // 2:
        raise rope.refuse("partial_rotary_factor", f"one that rotates some of {head_size} channels")
    return {
        "rope": rope.number("rope_theta"),
        "rope_factor": rope.number("factor", 1),
        "rope_pairs": pairs if pairs < head_size // 2 else None,
    }


def _read_ropes(read: Reader, features: Settings) -> Settings:
    read.require_unset("rope_scaling", "a setting that Transformers does not apply to this family")
    ropes = read.inner("rope_parameters", {} if read.settings.get("rope_parameters") else _ROPES)
    full, size = ropes.inner(FULL, {}), features["head_size"]
    is_proportional = full.settings.get("rope_type") == "proportional"
    found = _read_proportional(full, size) if is_proportional else read_rope(full, size, LINEAR)
    if "1" not in features["windowed"]:
        return found
    local = read_rope(ropes.inner(SLIDING, {}), features["window_head_size"] or size, LINEAR)
    return found | {"window_rope": local["rope"], "window_rope_factor": local.get("rope_factor")}


def _read_unified(read: Reader) -> Settings:
    """All but per-layer inputs and experts."""
    features = read_transformer(read, "hidden_activation") | read_attention_bias(read)
    features |= read_window(read, lambda i: (i + 1) % 6)
    features["windowed"] = features["windowed"][:-1] + "0"  # Transformers insists on it
    features |= _read_heads(read, features["windowed"])
    shared = read.count("num_kv_shared_layers", features["layers"] - 1, otherwise=0, least=0)
    return features | _read_ropes(read, features) | {
        "post_norms": 1, "qk_norm": 1, "value_norm": 1, "scale_embedding": 1, "layer_scales": 1,
        "score_divisor": 1, "logit_cap": read.number("final_logit_softcapping", 0),
        "keys_are_values": read.flag("attention_k_eq_v"), "shared_kv_layers": shared or None,
        "shared_kv_mlp": 2 * features["mlp"] if shared and read.flag("use_double_wide_mlp") else None,
    }  # fmt: skip


def _read(read: Reader) -> Settings:
    features = _read_unified(read)
    if channels := read.count("hidden_size_per_layer_input", LIMITS["channels"], otherwise=0, least=0):
        read.choice("vocab_size_per_layer_input", {features["vocab"]: True})
        features["layer_input"] = channels
    if read.flag("enable_moe_block"):
        features |= read_experts(read, *_EXPERT_KEYS) | {"mlps": BOTH}
    return features


def _spell_rope(theta: float, factor: float, share: float = 1) -> Settings:
    if share < 1:
        return {
            "rope_type": "proportional",
            "rope_theta": theta,
            "factor": factor,
            "partial_rotary_factor": share,
        }
    scaling: Settings = {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    return scaling | {"rope_theta": theta}


def _spell(config: Config) -> Settings:
    settings = spell_transformer(config, "hidden_activation") | spell_window(config)
    del settings["rope_scaling"], settings["rope_theta"]
    share = 2 * config.rope_pairs / config.head_size or 1
    ropes = {
        FULL: _spell_rope(config.rope, config.rope_factor, share),
        SLIDING: _spell_rope(config.window_rope or config.rope, config.window_rope_factor),
    }
    return settings | (spell_experts(config, *_EXPERT_KEYS) if config.experts else {}) | {
        "sliding_window": config.window or config.context, "rope_parameters": ropes,
        "head_dim": config.window_head_size or config.head_size, "global_head_dim": config.head_size,
        "num_key_value_heads": config.window_kv_heads or config.kv_heads,
        "num_global_key_value_heads": config.kv_heads, "attention_k_eq_v": bool(config.keys_are_values),
        "num_kv_shared_layers": config.shared_kv_layers, "use_double_wide_mlp": bool(config.shared_kv_mlp),
        "hidden_size_per_layer_input": config.layer_input, "vocab_size_per_layer_input": config.vocab,
        "enable_moe_block": bool(config.experts), "final_logit_softcapping": config.logit_cap or None,
    }  # fmt: skip


GEMMA4_TEXT = Family(
    "Gemma4ForCausalLM", _DEFAULTS, _read, _spell, modules={"experts": "experts", "router": "router.proj"}
)
GEMMA4_UNIFIED_TEXT = Family(
    "Gemma4UnifiedForCausalLM",
    _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    _read_unified,
    _spell,
)
GEMMA4 = Wrapper(
    ("gemma4_text",),
    body="model.language_model",
    head="lm_head",
    passthrough=("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."),
)
GEMMA4_UNIFIED = GEMMA4._replace(
    families=("gemma4_unified_text",), passthrough=("vision_embedder.", "embed_vision.", "embed_audio.")
)
