"""Gemma 2, and Gemma 3 with and without its vision tower."""

from llmhip._families.family import Family, Wrapper
from llmhip._families.reader import Reader, Settings
from llmhip._families.rope import LINEAR, ORIGINAL, read_rope, rope_settings
from llmhip._families.transformer import (
    DEFAULTS,
    FULL,
    SLIDING,
    in_both_directions,
    read_attention_bias,
    read_transformer,
    read_window,
    spell_transformer,
    spell_window,
)
from llmhip._formats.model import Config

_DEFAULTS = DEFAULTS | {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0,
    "tie_word_embeddings": True, "query_pre_attn_scalar": 256, "sliding_window": 4096,
}  # fmt: skip
_DEFAULTS_2 = _DEFAULTS | {
    "vocab_size": 256000, "max_position_embeddings": 8192, "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}  # fmt: skip
_DEFAULTS_3 = _DEFAULTS | {
    "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}  # fmt: skip


def _read_either(read: Reader, period: int) -> Settings:
    return {
        **read_transformer(read, "hidden_activation"),
        **read_attention_bias(read),
        **read_window(read, lambda i: (i + 1) % period),
        **{"norm_offset": 1, "post_norms": 1, "scale_embedding": 1},
        "score_divisor": read.number("query_pre_attn_scalar"),
        "logit_cap": read.number("final_logit_softcapping", 0),
    }


def _read_2(read: Reader) -> Settings:
    features = _read_either(read, 2)
    features["attention_cap"] = read.number("attn_logit_softcapping", 0)
    return features | read_rope(rope_settings(read), features["head_size"])


def _read_3(read: Reader) -> Settings:
    read.require_unset("attn_logit_softcapping", "a cap on attention that Transformers does not apply")
    read.choice("partial_rotary_factor", {1: 1, None: 1})
    features = _read_either(read, read.count("sliding_window_pattern")) | {"qk_norm": 1}
    if read.flag("use_bidirectional_attention"):  # a window then reaches half of sliding_window each way
        features = in_both_directions(features, read.count("sliding_window", 2**63, 0) // 2)
    ropes, older = read.inner("rope_parameters", {}), read.inner("rope_scaling", {}).settings
    context = read.settings["max_position_embeddings"]
    full = ropes.inner(FULL, {"rope_theta": read.settings["rope_theta"], ORIGINAL: context})
    full.settings |= older | ({"rope_type": older["type"]} if "type" in older.keys() - {"rope_type"} else {})
    full.settings |= {"max_position_embeddings": context, "truncate": ropes.settings.get("truncate", True)}
    sliding = ropes.inner(SLIDING, {"rope_theta": read.settings["rope_local_base_freq"]})
    local = read_rope(sliding, features["head_size"], LINEAR)
    features |= {"window_rope": local["rope"], "window_rope_factor": local.get("rope_factor")}
    return features | read_rope(full, features["head_size"])


def _spell_2(config: Config) -> Settings:
    return {
        **spell_transformer(config, "hidden_activation"),
        **spell_window(config),
        "sliding_window": config.window or config.context,  # it makes that mask even if unused
        "query_pre_attn_scalar": int(config.score_divisor),
        "attn_logit_softcapping": config.attention_cap or None,
        "final_logit_softcapping": config.logit_cap or None,
    }


def _spell_3(config: Config) -> Settings:
    settings, factor = _spell_2(config), config.window_rope_factor
    scaling: Settings = {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    ropes = {FULL: settings["rope_parameters"], SLIDING: scaling | {"rope_theta": config.window_rope}}
    if config.bidirectional:
        settings["use_bidirectional_attention"] = True
        settings["sliding_window"] = 2 * (settings["sliding_window"] - 1)
    return settings | {"rope_parameters": ropes, "rope_local_base_freq": config.window_rope}


GEMMA2 = Family("Gemma2ForCausalLM", _DEFAULTS_2, _read_2, _spell_2, needs_whole_heads=True)
GEMMA3_TEXT = Family("Gemma3ForCausalLM", _DEFAULTS_3, _read_3, _spell_3, needs_whole_heads=True)
GEMMA3 = Wrapper(
    ("gemma3_text",),
    body="language_model.model",
    head="language_model.lm_head",
    passthrough=("vision_tower.", "multi_modal_projector."),
    ignored=("final_logit_softcapping",),
)
