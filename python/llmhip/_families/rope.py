"""Rotary positions, and the ways of stretching them."""

import math
from collections.abc import Callable, Mapping

from llmhip._families.reader import Reader, Settings
from llmhip._formats.model import LIMITS, Config

ORIGINAL = "original_max_position_embeddings"
Scaling = Callable[[Reader, int], Settings]  # given the channels of a head that turn


def _linear(rope: Reader, _: int) -> Settings:
    return {"rope_factor": rope.number("factor")}


def _llama3(rope: Reader, channels: int) -> Settings:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if low >= high:
        raise rope.refuse("high_freq_factor", "one above low_freq_factor")
    return _linear(rope, channels) | {
        "rope_context": rope.count(ORIGINAL),
        "rope_low": low,
        "rope_high": high,
    }


def _stretch(rope: Reader) -> float:
    return rope.number("factor", rope.count("max_position_embeddings", 2**63) / rope.count(ORIGINAL, least=2))


def _yarn(rope: Reader, channels: int) -> Settings:
    """Frequencies that turn often in the original context stay, slow ones are divided, and the rest blend."""
    theta, factor = rope.number("rope_theta"), _stretch(rope)
    if theta <= 1:
        raise rope.refuse("rope_theta", "one above 1")

    def optional(key: str, otherwise: float) -> float:
        return rope.number(key) if rope.settings.get(key) else otherwise

    def frequency_that_turns(times: float) -> float:
        return channels / 2 * math.log(rope.count(ORIGINAL) / (2 * math.pi * times), theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = (
        frequency_that_turns(optional("beta_fast", 32)),
        frequency_that_turns(optional("beta_slow", 1)),
    )
    if rope.settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    shares = (min(max((i - first) / (last - first or 0.001), 0), 1) for i in range(channels // 2))
    above, below = optional("mscale", 0), optional("mscale_all_dim", 0)
    # Qwen's users add YaRN to a config, and leave its max_position_embeddings as it was.
    context = max(rope.count("max_position_embeddings", 2**63), round(factor * rope.count(ORIGINAL)))
    return {
        "context": min(context, LIMITS["context"]),
        "rope_divisors": tuple(1 / (1 - share + share / factor) for share in shares),
        "rope_gain": rope.number(
            "attention_factor", gain(above) / gain(below) if above and below else gain(1)
        ),
    }


def longrope(rope: Reader, channels: int) -> Settings:
    """The context ends at the original one. A longer row would take long_factor, from its first token on."""
    original = rope.count(ORIGINAL, least=2)
    return {
        "rope_divisors": rope.numbers("short_factor", channels // 2),
        "rope_gain": rope.number(
            "attention_factor", math.sqrt(1 + math.log(max(_stretch(rope), 1), original))
        ),
        "context": min(original, rope.count("max_position_embeddings", 2**63)),
    }


LINEAR: Mapping[str, Scaling] = {"linear": _linear}
USUAL: Mapping[str, Scaling] = {**LINEAR, "llama3": _llama3, "yarn": _yarn}


def rope_settings(read: Reader) -> Reader:
    """Of a model with one RoPE, from the older keys or the newer."""
    context = read.settings.get("max_position_embeddings")
    outer = {key: read.settings.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    key = "rope_scaling" if read.settings.get("rope_scaling") else "rope_parameters"
    rope = read.inner(key, outer | {ORIGINAL: context})
    for kind in ("full_attention", "sliding_attention"):
        rope.require_unset(kind, "a RoPE for each kind of layer, in a family that has one for all")
    rope.settings["max_position_embeddings"] = context
    if original := read.settings.get(ORIGINAL):  # this one wins, unlike the others
        rope.settings[ORIGINAL] = original
    return rope


def read_rope(
    rope: Reader, head_size: int, scalings: Mapping[str, Scaling] = USUAL, may_be_partial: bool = False
) -> Settings:
    kind_key = "rope_type" if "rope_type" in rope.settings else "type"
    scaling = rope.choice(kind_key, {None: None, "default": None, **scalings})
    if not may_be_partial:
        rope.choice("partial_rotary_factor", {1: 1, None: 1})
    channels = int(head_size * rope.number("partial_rotary_factor", 1))
    if channels % 2 or not 0 < channels <= head_size:
        raise rope.refuse("partial_rotary_factor", f"one that rotates an even number of {head_size} channels")
    return {
        "rope": rope.number("rope_theta"),
        "rope_channels": channels if channels < head_size else None,
        **(scaling(rope, channels) if scaling else {}),
    }


def spell_rope(config: Config) -> Settings:
    """In both the older and the newer form. Divisors cannot be traced back to a scaling."""
    rope: Settings = {"rope_type": "default"}
    if config.rope_factor != 1 or config.rope_context:
        rope = {"rope_type": "linear", "factor": config.rope_factor}
    if config.rope_context:
        rope |= {"rope_type": "llama3", ORIGINAL: config.rope_context}
        rope |= {"low_freq_factor": config.rope_low, "high_freq_factor": config.rope_high}
    return {
        "rope_theta": config.rope,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "rope_parameters": rope | {"rope_theta": config.rope},
    }


def spell_partial_rope(config: Config) -> Settings:
    channels = config.channels_that_turn
    share = channels / config.head_size
    is_exact = int(config.head_size * share) == channels  # Transformers rounds down
    return {"partial_rotary_factor": share if is_exact else math.nextafter(share, 1)}
