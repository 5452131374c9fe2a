"""The keys that most families share with Llama: the sizes, attention and the gated MLP."""

from collections.abc import Callable

from llmhip._families.reader import Reader, Settings
from llmhip._families.rope import spell_rope
from llmhip._formats.model import LIMITS, Config

FULL, SLIDING = "full_attention", "sliding_attention"
DEFAULTS = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu",
    "rope_theta": 1e4,
}  # fmt: skip
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def read_stack(read: Reader, epsilon_key: str = "rms_norm_eps") -> Settings:
    """What a model has whatever its layers are."""
    return {
        "layers": read.count("num_hidden_layers", LIMITS["layers"]),
        "channels": read.count("hidden_size", LIMITS["channels"]),
        "vocab": read.count("vocab_size", LIMITS["vocab"]),
        "context": min(read.count("max_position_embeddings", 2**63), LIMITS["context"]),
        "norm": "rms",
        "norm_eps": read.number(epsilon_key),
        "tied": read.flag("tie_word_embeddings"),
    }


def spell_stack(config: Config, epsilon_key: str = "rms_norm_eps") -> Settings:
    return {
        "vocab_size": config.vocab,
        "num_hidden_layers": config.layers,
        "hidden_size": config.channels,
        "max_position_embeddings": config.context,
        epsilon_key: config.norm_eps,
        "tie_word_embeddings": bool(config.tied),
    }


def read_head_size(read: Reader) -> int:
    channels, heads = read.count("hidden_size", LIMITS["channels"]), read.count("num_attention_heads", 2**14)
    size = read.count("head_dim", otherwise=channels // heads)
    if size % 2 or not 0 < size <= LIMITS["head_size"]:
        key = "head_dim" if read.settings.get("head_dim") else "num_attention_heads"
        raise read.refuse(key, f"heads with an even number of channels, up to {LIMITS['head_size']}")
    return size


def read_kv_heads(read: Reader) -> int:
    heads = read.count("num_attention_heads", 2**14)
    kv_heads = read.count("num_key_value_heads", heads, heads)
    if heads % kv_heads:
        raise read.refuse("num_key_value_heads", f"a number that divides the {heads} heads")
    return kv_heads


def read_pad_token(read: Reader, vocab: int) -> int | None:
    pad = read.count("pad_token_id", vocab - 1, vocab, -vocab)
    return None if pad == vocab else pad % vocab


def read_transformer(
    read: Reader, activation_key: str = "hidden_act", mlp_key: str = "intermediate_size"
) -> Settings:
    """All but RoPE, and with no biases."""
    stack, heads = read_stack(read), read.count("num_attention_heads", 2**14)
    return stack | {
        **{"heads": heads, "kv_heads": read_kv_heads(read), "head_size": read_head_size(read)},
        **{"mlp": read.count(mlp_key, LIMITS["mlp"]), "gated": 1},
        **{"qkv_bias": 0, "out_bias": 0, "mlp_bias": 0},
        "activation": read.choice(activation_key, _ACTIVATIONS),
        "pad_token": read_pad_token(read, stack["vocab"]),
    }


def spell_transformer(config: Config, activation_key: str = "hidden_act") -> Settings:
    """With RoPE and the biases."""
    return spell_stack(config) | spell_rope(config) | {
        "intermediate_size": config.mlp, "head_dim": config.head_size,
        "num_attention_heads": config.heads, "num_key_value_heads": config.kv_heads,
        activation_key: "silu" if config.activation == "silu" else "gelu_pytorch_tanh",
        "attention_bias": bool(config.out_bias), "mlp_bias": bool(config.mlp_bias),
        "pad_token_id": config.pad_token if config.pad_token >= 0 else None,
    }  # fmt: skip


def read_attention_bias(read: Reader) -> Settings:
    return dict.fromkeys(["qkv_bias", "out_bias"], read.flag("attention_bias"))


def read_window(read: Reader, is_sliding: Callable[[int], object], is_used: int = 1) -> Settings:
    window = read.count("sliding_window", 2**63, 0) if is_used else 0
    layers = read.by_layer(
        "layer_types", {FULL: "0", SLIDING: "1"}, lambda i: "1" if window and is_sliding(i) else "0"
    )
    if "1" in layers and not window:
        raise read.refuse("layer_types", f"{FULL!r} where there is no sliding window")
    return {"window": min(window, LIMITS["context"]) or None, "windowed": layers}


def read_window_of_all(read: Reader) -> Settings:
    read.require_unset("layer_types", "a kind for each layer, in a family whose layers are alike")
    return read_window(read, lambda _: True)


def in_both_directions(features: Settings, reach: int) -> Settings:
    """In a layer with a window, a token then sees `reach` tokens on either side."""
    window = features.get("window") and min(reach + 1, LIMITS["context"])
    return features | {"bidirectional": 1, "window": window}


def spell_window(config: Config) -> Settings:
    return {
        "sliding_window": config.window or None,
        "use_sliding_window": bool(config.window),
        "layer_types": [SLIDING if config.window_of(layer) else FULL for layer in range(config.layers)],
    }
