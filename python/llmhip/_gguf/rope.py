"""A stretched RoPE as llama.cpp takes it: a divisor for each frequency, or else YaRN's own settings."""

import math
from typing import Any, NamedTuple

import numpy as np

from llmhip._families import text_model_in
from llmhip._families.rope import ORIGINAL, rope_settings
from llmhip._formats.model import Array, Config, Model

STILL = 1e30  # a divisor that stops its pair of channels


class Yarn(NamedTuple):
    factor: float
    original_context: int


def stated_rope(model: Model) -> dict[str, Any]:
    """As in its config.json, for a model with divisors. Those cannot be traced back to a scaling."""
    if not model.origin or not model.config.rope_divisors or model.config.window_rope:
        return {}
    family, _, read = text_model_in("", model.origin)
    return rope_settings(read.with_defaults(family.defaults)).settings


def yarn_of(model: Model) -> Yarn | None:
    """If llama.cpp's gives the model's frequencies. It always blends those that turn 1 to 32 times."""
    config, stated = model.config, stated_rope(model)
    if not stated or config.rope <= 1:
        return None
    channels, original = config.channels_that_turn, stated[ORIGINAL]
    factor = float(stated.get("factor") or stated["max_position_embeddings"] / original)
    fast, slow = (channels / 2 * math.log(original / (2 * math.pi * turns), config.rope) for turns in (32, 1))
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), channels - 1)
    shares = np.clip((np.arange(channels // 2) - first) / max(last - first, 0.001), 0, 1)
    is_same = np.allclose(1 / (1 - shares + shares / factor), config.rope_divisors, rtol=1e-6)
    return Yarn(factor, original) if is_same else None


def rope_divisors(config: Config) -> Array:
    """The model's own, Llama 3's scaling, and one that stops each pair that does not turn."""
    channels = config.channels_that_turn
    divisors = np.array(config.rope_divisors or [1] * (channels // 2))
    if config.rope_context:
        turns = config.rope_context * config.rope ** -(np.arange(0, channels, 2) / channels) / (2 * math.pi)
        kept = np.clip((turns - config.rope_low) / (config.rope_high - config.rope_low), 0, 1)
        divisors = 1 / (kept + (1 - kept) / config.rope_factor / divisors)
    is_still = np.arange(channels // 2) >= (config.rope_pairs or channels)
    return np.where(is_still, STILL, divisors).astype(np.float32)


def settings_of_rope(config: Config, yarn: Yarn | None) -> dict[str, Any]:
    """The scaling is always stated, as Ollama gives a factor of 8 to some Gemma 3 files that state none."""
    factor = 1.0 if config.rope_context else config.rope_factor
    scaling: dict[str, Any] = {"type": "none" if factor == 1 else "linear", "factor": factor}
    gain = config.rope_gain
    if yarn:
        scaling = {"type": "yarn", "factor": yarn.factor, "original_context_length": yarn.original_context}
        gain /= 1 + 0.1 * math.log(max(yarn.factor, 1))  # which llama.cpp applies by itself
    if not math.isclose(gain, 1, rel_tol=1e-6):
        scaling["attn_factor"] = gain
    plain = {"rope.freq_base": config.rope, "rope.dimension_count": config.channels_that_turn}
    return plain | {f"rope.scaling.{key}": value for key, value in scaling.items()}
