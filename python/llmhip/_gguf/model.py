"""A model's settings for llama.cpp, and the form of it that runs there."""

from dataclasses import replace
from functools import partial

import numpy as np

from llmhip._formats.model import ATTENTION, LIMITS, MAMBA2, LazyWeights, Model
from llmhip._gguf import bert
from llmhip._gguf.architectures import Architecture, Settings
from llmhip._gguf.rope import settings_of_rope, stated_rope, yarn_of


def in_a_form_that_runs(model: Model, architecture: Architecture) -> tuple[Model, list[str]]:
    """The same model with only what llama.cpp computes and all that it expects, and caveats for the user."""
    model = bert.from_position_zero(model) if model.config.first_position else model
    config, caveats = model.config, []
    if config.context < (
        stated := min(stated_rope(model).get("max_position_embeddings", 0), LIMITS["context"])
    ):
        caveats.append(
            f"The file's context is {config.context:,} tokens, not {stated:,}: past that length the model "
            "scales positions differently, and llmhip does not run it. For the longer one, convert it to a "
            "Hugging Face folder and use llama.cpp's converter."
        )
    if not architecture.has_windows:
        if 0 < config.window < config.context:  # within its own length, a window changes nothing
            caveats.append(
                f"llama.cpp has no sliding window for {architecture.name}, so the file's context is the "
                f"window: {config.window:,} tokens, not {config.context:,}."
            )
            config = config.changed(context=config.window)
    elif architecture.name == "gemma2" and not config.window:  # which must have one
        config = config.changed(window=config.context, windowed="10")
    if architecture.has_windows and config.window and "0" not in config.windowed:
        caveats.append(
            "llama.cpp needs a layer with no window, so the file has one more, which does nothing."
        )
        config = config.changed(layers=config.layers + 1, windowed="1" * config.layers + "0")
    if architecture.name != "mamba2" and ATTENTION not in config.mixers:
        caveats.append("llama.cpp needs a layer of attention, so the file has one, which does nothing.")
        config = config.changed(layers=config.layers + 1, mixers=config.mixers * config.layers + ATTENTION)
    if MAMBA2 in config.mixers:  # whose convolution always has a bias there
        config = config.changed(conv_bias=1)
    zeros = {tensor.name: partial(np.zeros, tensor.shape, np.float32) for tensor in config.tensors()}
    own = {name: partial(model.weights.__getitem__, name) for name in model.weights}
    return replace(model, config=config, weights=LazyWeights({**zeros, **own})), caveats


def settings_for(model: Model, architecture: Architecture) -> Settings:
    config = model.config
    settings: Settings = {
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.channels,
        "feed_forward_length": config.mlp,
        "vocab_size": config.vocab,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        f"attention.layer_norm{'_rms' * (config.norm == 'rms')}_epsilon": config.norm_eps,
    }
    if config.bidirectional:
        settings["attention.causal"] = False
    if config.experts:
        settings |= {
            "expert_count": config.experts,
            "expert_used_count": config.active_experts,
            **dict.fromkeys(["feed_forward_length", "expert_feed_forward_length"], config.expert_mlp),
            "expert_shared_feed_forward_length": 0 if config.shared_expert == "none" else config.mlp,
        }
    if config.rope:
        settings |= settings_of_rope(config, yarn_of(model) if architecture.takes_yarn else None)
    return settings | architecture.settings(config)
