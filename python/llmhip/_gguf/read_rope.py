"""A GGUF file's stretched RoPE, traced back to the settings that Transformers has for it."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from llmhip._base.errors import UserError
from llmhip._families import config_from, settings_for
from llmhip._families.reader import Reader, Settings
from llmhip._families.rope import ORIGINAL
from llmhip._formats.model import Array, Config
from llmhip._gguf.rope import STILL, rope_divisors

_ORIGINAL_CONTEXTS = [2**power for power in (13, *range(4, 21))]  # Llama 3's first
_YARNS_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def stretched(plain: Config, read: Reader, tables: list[Array]) -> tuple[Config, Settings | None]:
    """With a config.json, if that says more than the features do.

    `tables` are the file's divisors of the frequencies: none, one list, or a short and a long one.
    """
    if any(table.shape != (plain.channels_that_turn // 2,) or not (table > 0).all() for table in tables):
        raise UserError(
            f"{read.source}: its table of RoPE frequencies is damaged. Download or copy it again."
        )
    gain = read.number("rope.scaling.attn_factor", 1)
    if read.settings.get("rope.scaling.type") == "yarn":
        if tables or not (found := _with_scaling(plain, _yarn(plain, read, gain))):
            raise read.refuse("rope.scaling.type", "'linear' or 'none' in such a model")
        return found
    divisors = tables[0] if tables else rope_divisors(plain)
    if (turning := np.count_nonzero(divisors < STILL / 2)) < len(divisors):
        plain = plain.changed(rope_pairs=turning)
    if gain == 1 and np.array_equal(divisors, rope_divisors(plain)):
        return plain, None
    if tables[1:] and (found := _with_scaling(plain, _longrope(plain, read, tables, gain))):
        return found
    for config, origin in filter(None, (_with_scaling(plain, each) for each in _guesses(divisors, gain))):
        is_same = np.allclose(rope_divisors(config), divisors, rtol=1e-5) and plain.rope_factor == 1
        if is_same and math.isclose(config.rope_gain, gain, rel_tol=1e-6) and config.context == plain.context:
            return config, origin
    return plain.changed(rope_divisors=tuple(divisors.tolist()), rope_gain=gain), None


def _original_context(plain: Config, read: Reader) -> int:
    return read.count("rope.scaling.original_context_length", 2**32, plain.context)


def _yarn(plain: Config, read: Reader, gain: float) -> Settings:
    factor = read.number("rope.scaling.factor", 1)
    stated = {ours: read.settings.get(f"rope.scaling.{key}") for ours, key in _YARNS_KEYS.items()}
    stated["llama_4_scaling_beta"] = read.settings.get("attention.temperature_scale")
    growth, damping = 0.1 * math.log(max(factor, 1)), read.settings.get("rope.scaling.yarn_log_multiplier", 0)
    return {key: value for key, value in stated.items() if value} | {
        "rope_type": "yarn",
        "factor": factor,
        ORIGINAL: _original_context(plain, read),
        "attention_factor": gain * (1 + growth) / (1 + damping * growth),
    }


def _longrope(plain: Config, read: Reader, tables: list[Array], gain: float) -> Settings:
    short, long = (table.tolist() for table in tables)
    factors = {"short_factor": short, "long_factor": long, "attention_factor": gain}
    return {"rope_type": "longrope", ORIGINAL: _original_context(plain, read), **factors}


def _guesses(divisors: Array, gain: float) -> Iterator[Settings]:
    """Llama 3's scaling and YaRN, as released models have them. The slowest frequency shows the factor."""
    factor = float(f"{divisors.max():.6g}")
    for kind in (
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "attention_factor": gain},
    ):
        yield from (kind | {"factor": factor, ORIGINAL: context} for context in _ORIGINAL_CONTEXTS)


def _with_scaling(plain: Config, scaling: Settings) -> tuple[Config, Settings] | None:
    """If the model's family takes that scaling."""
    if (spelled := settings_for(plain, None)) and not plain.window_rope:
        origin = spelled | {"rope_scaling": scaling, "rope_parameters": scaling | {"rope_theta": plain.rope}}
        if scaling["rope_type"] == "longrope":
            origin[ORIGINAL] = scaling[ORIGINAL]
        if "llama_4_scaling_beta" in scaling:
            origin |= {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"]}
        with suppress(UserError):
            return config_from("", origin), origin
    return None
