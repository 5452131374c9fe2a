"""What a PEFT folder's adapter_config.json says, and whether llmhip can honour it."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llmhip._base.errors import UserError
from llmhip._base.hub import fetch_folder, read_json
from llmhip._families import FAMILIES
from llmhip._families.reader import Reader
from llmhip._families.refusals import require_plain
from llmhip._formats.adapters import MAX_RANK, Lora
from llmhip._weights.peft_targets import Options

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each tensor's key
MERGE = "Merge it with PEFT's merge_and_unload, and give that model."
_WHOLE_MODELS = ("model*.safetensors", "pytorch_model*.bin")
# Options that are honoured, or that change nothing once an adapter has been trained.
_UNDERSTOOD = {
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout",
    "megatron_core", "peft_version", "qalora_group_size", "r", "revision", "runtime_config",
    "target_modules", "target_parameters", "use_rslora", "rank_pattern", "alpha_pattern",
}  # fmt: skip
# Any other must be unset, or one of these. The ways to start that are missing here rewrite the base.
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", "FEATURE_EXTRACTION"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class Described(NamedTuple):
    settings: Lora  # before any rank_pattern or alpha_pattern
    base: str  # as `load` takes it
    caveat: str
    options: Options  # all of CONFIG


def describe_peft_folder(source: str) -> Described | None:
    """None if it is not one."""
    folder = fetch_folder(source, CONFIG, "config.json")
    path = folder / CONFIG
    if not path.exists():
        if stray := next(folder.glob("adapter_model.*"), None):
            raise UserError(f"{stray}: has no {CONFIG} beside it. Put that back, or move the adapter away.")
        return None
    options, where = read_json(path), Path(source, CONFIG)
    for name, value in options.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise UserError(
                f"{where}: sets {name[:40]!r} to {repr(value)[:60]}, which llmhip does not support. {MERGE}"
            )
    _require_ranks_and_alphas(where, options)
    base = source if _holds_its_base(source) else options.get("base_model_name_or_path")
    if (folder / "config.json").exists():  # Axolotl saves the base's, as it was in training
        saved = Reader(source, read_json(folder / "config.json") | {"quantization_config": None})
        require_plain(saved, tuple(name for family in FAMILIES.values() for name in family.known_code))
        require_plain(saved.inner("text_config", {}))
    if not base or not isinstance(base, str):
        raise UserError(
            f"{where}: names no base model. Set base_model_name_or_path to its folder or hub name."
        )
    if options.get("revision") and base != source and not Path(base).exists():  # a folder has no revisions
        base += f"@{options['revision']}"
    dropout = "Its lora_dropout has no effect here: llmhip trains without dropout." * bool(
        options.get("lora_dropout")
    )
    return Described(at_rank(options, rank_and_scale(options)[0]), base, dropout, options)


def _require_ranks_and_alphas(where: Path, options: Options) -> None:
    def are_possible(ranks: list[Any], alphas: list[Any]) -> bool:
        return all(type(x) is int and 0 < x <= MAX_RANK for x in ranks) and all(
            type(x) in (int, float) and 0 < x < 1e9 for x in alphas
        )

    if not are_possible([options.get("r", 8)], [options.get("lora_alpha", 8)]):
        raise UserError(f"{where}: needs an r from 1 to {MAX_RANK}, and a lora_alpha above 0. Correct them.")
    ranks, alphas = (options.get(name) or {} for name in ("rank_pattern", "alpha_pattern"))
    if not (
        _is_by_pattern(ranks)
        and _is_by_pattern(alphas)
        and are_possible([*ranks.values()], [*alphas.values()])
    ):
        raise UserError(
            f"{where}: its rank_pattern and alpha_pattern must map regular expressions to ranks from 1 to "
            f"{MAX_RANK}, and to alphas above 0. Correct them."
        )


def _is_by_pattern(values: object) -> bool:
    try:
        return isinstance(values, dict) and all(map(_for_ends_of_names, values))
    except re.error:
        return False


def _for_ends_of_names(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def rank_and_scale(options: Options, module: str | None = None) -> tuple[int, float]:
    """Of a module, by its whole name, or else of those that no pattern matches. The first match counts."""

    def value(name: str, patterns: str) -> Any:
        listed = (options.get(patterns) or {}).items()
        matches = (x for pattern, x in listed if module and _for_ends_of_names(pattern).match(module))
        return next(matches, options.get(name, 8))

    rank = value("r", "rank_pattern")
    return rank, value("lora_alpha", "alpha_pattern") / (
        math.sqrt(rank) if options.get("use_rslora") else rank
    )


def at_rank(options: Options, rank: int) -> Lora:
    """With the alpha that keeps the scale, as the trainer's float holds it."""
    return Lora(rank, float(str(np.float32(rank_and_scale(options)[1] * rank))))


def _holds_its_base(source: str) -> bool:
    """Transformers then takes that one, but never from a folder on the hub."""
    folder = Path(source)
    return (folder / "config.json").exists() and any(any(folder.glob(name)) for name in _WHOLE_MODELS)
