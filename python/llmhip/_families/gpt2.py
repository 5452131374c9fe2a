"""GPT-2, which the trainer makes of a descriptor that gives only a shape."""

from typing import Any

from llmhip._base.errors import UserError
from llmhip._families.reader import Reader, Settings
from llmhip._formats.model import Config

# GPT-2's sizes, with their keys in config.json and the values that Transformers assumes.
_SIZES = {
    "layers": ("n_layer", 12),
    "channels": ("n_embd", 768),
    "heads": ("n_head", 12),
    "vocab": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
}
# Other names under which Transformers takes the same sizes.
_ALIASES = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
# Options that change the mathematics, with the values that the trainer computes, the default first.
_OPTIONS: dict[str, list[Any]] = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "tie_word_embeddings": [True],
}


def read_gpt2(read: Reader) -> Config:
    source = read.source
    settings = read.settings | {
        key: read.settings[alias] for alias, key in _ALIASES.items() if alias in read.settings
    }
    config = Config(**{field: settings.get(key, default) for field, (key, default) in _SIZES.items()})
    if config.fault:
        raise UserError(f"{source}: describes an impossible model: {config!s:.200}: {config.fault}")
    for option, supported in (_OPTIONS | {"n_inner": [4 * config.channels, None]}).items():
        if settings.get(option, supported[0]) not in supported:
            raise UserError(
                f"{source}: sets {option} to {settings[option]!r}, but the trainer has only "
                f"{supported[0]!r}. Choose a model without that option."
            )
    return config


def spell_gpt2(config: Config) -> Settings:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{key: getattr(config, field) for field, (key, _) in _SIZES.items()},
        **{option: supported[0] for option, supported in _OPTIONS.items()},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    }
