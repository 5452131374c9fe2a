"""Each family's config.json, as the trainer's features. Nothing else knows a family by name."""

from contextlib import suppress
from typing import NamedTuple

from llmhip._base.errors import UserError
from llmhip._families import (
    bert,
    gemma,
    gemma4,
    granite,
    llama,
    mamba2,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from llmhip._families.experts import BALANCE
from llmhip._families.family import Family, Wrapper
from llmhip._families.gpt2 import read_gpt2
from llmhip._families.reader import Reader, Settings
from llmhip._families.refusals import require_plain
from llmhip._families.transformer import in_both_directions
from llmhip._formats.model import ATTENTION, Config

# By model_type. A new model exports as the first that computes it.
FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "smollm3": smollm3.SMOLLM3,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3_TEXT,
    "granite": granite.GRANITE,
    "phi3": phi3.PHI3,
    "ministral3": mistral.MINISTRAL3,
    "mamba2": mamba2.FAMILY,
    "granitemoehybrid": granite.GRANITE_HYBRID,
    "qwen3_5_text": qwen3_5.QWEN3_5_TEXT,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE_TEXT,
    "granitemoe": granite.GRANITE_MOE,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED_TEXT,
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
}
WRAPPERS = {
    "gemma3": gemma.GEMMA3,
    "mistral3": mistral.MISTRAL3,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "gemma4": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
}
MODEL_TYPES = ("gpt2", *FAMILIES, *WRAPPERS)
_TIED = "tie_word_embeddings"


class TextModel(NamedTuple):
    """Within a config.json."""

    family: Family
    wrapper: Wrapper | None
    read: Reader  # of its own keys, with a model_type of FAMILIES


def text_model_in(source: str, settings: Settings) -> TextModel:
    """For any model but GPT-2."""
    outer, model_type = Reader(source, settings), settings.get("model_type")
    if model_type in list(FAMILIES):
        _require_no_text_config(outer)
        return TextModel(FAMILIES[model_type], None, outer)
    if model_type is None:
        raise UserError(
            f"{source}: its config.json has no model_type, so it is in the format of another library, such "
            "as mamba_ssm. Choose a copy that was converted for Transformers; its name often ends in -hf."
        )
    read = outer.inner("text_config", {})
    if model_type not in list(WRAPPERS):
        raise UserError(
            f"{source}: its model_type is {repr(model_type)[:60]}, a family that llmhip cannot run. "
            f"Choose a model of one of these: {', '.join(MODEL_TYPES)}."
        )
    wrapper = WRAPPERS[model_type]
    require_plain(outer)
    if settings.get("text_config") is None:
        raise outer.refuse("text_config", "the settings of a text model")
    name = read.choice("model_type", {None: wrapper.families[0]} | {name: name for name in wrapper.families})
    for key in wrapper.ignored:
        read.require_unset(key, "a setting that Transformers applies only to the text model alone")
    read.settings["model_type"] = name
    if _TIED in settings:  # it may stand in either place
        read.settings[_TIED] = bool(outer.flag(_TIED) or read.flag(_TIED))
    return TextModel(FAMILIES[name], wrapper, read)


def _require_no_text_config(read: Reader) -> None:
    if read.settings.get("text_config"):
        raise read.lacks("text_config", "a second set of settings inside those of a text model")


def config_from(source: str, settings: Settings) -> Config:
    if settings.get("model_type") == "gpt2":
        require_plain(read := Reader(source, settings))
        _require_no_text_config(read)
        return read_gpt2(read)
    family, _, read = text_model_in(source, settings)
    read = read.with_defaults(family.defaults)
    require_plain(read, family.known_code, takes_is_causal=True)
    features = family.read(read)
    if read.settings.get("is_causal") is False and not features.get("bidirectional"):
        if set(features.get("mixers", "")) - {ATTENTION}:
            raise read.lacks("is_causal", "bidirectional attention beside recurrent layers")
        features = in_both_directions(features, features.get("window") or 0)
    config = Config(**features)
    if config.fault:
        raise UserError(f"{source}: is past the trainer's limits: {config.fault}")
    return config


def balance_asked_by(settings: Settings) -> float:
    """The weight with which Transformers would add the experts' balancing loss, or 0."""
    family, _, read = text_model_in("", settings)
    own = family.defaults | read.settings
    weight = own.get(BALANCE) if own.get("output_router_logits") and BALANCE in family.defaults else 0
    return max(weight, 0) if isinstance(weight, int | float) else 0


def with_tying(settings: Settings, is_tied: bool) -> Settings:
    inner = {"text_config": settings["text_config"] | {_TIED: is_tied}} if settings.get("text_config") else {}
    return settings | inner | {_TIED: is_tied}


def settings_for(config: Config, origin: Settings | None) -> Settings | None:
    """Its own config.json, or else that of the first family that computes just this model."""
    if origin and _describes(origin, config):
        return origin
    is_whole = config.channels % config.heads == 0
    spellings = (
        {"model_type": name, "architectures": [family.architecture], **family.spell(config), **masking}
        for masking in ({}, {"is_causal": False})[: 1 + config.bidirectional]
        for name, family in FAMILIES.items()
        if is_whole or not family.needs_whole_heads
    )
    return next((settings for settings in spellings if _describes(settings, config)), None)


def _describes(settings: Settings, config: Config) -> bool:
    with suppress(UserError):
        return config_from("", settings) == config
    return False
